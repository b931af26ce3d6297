"""Training against PyTorch on the CPU: one step at equal size, and the whole process to a given
error.
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch_gpt2
from release import compare, released_checkout
from steps import step_seconds, torch_step_seconds
from timing import run_parts, whole_process

import iccl_jax as iccl
from iccl_jax._src.training.resolving import resolve

TARGET = 0.10
STEPS_TIMED = 10


def both_steps(recipe: str, dims: int, points: int) -> tuple[float, float]:
    """Returns our time for a step and PyTorch's, sampling and the optimiser included."""
    settings = resolve(
        iccl.TrainSettings(dims=dims, points=points, margin=0, recipe=recipe, precision="float32")
    )
    ours = step_seconds(settings, points, in_a_row=STEPS_TIMED)
    return ours, torch_step_seconds(settings, in_a_row=STEPS_TIMED)


def our_run(seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--out={folder}", "--dims=5", "--points=11", "--steps=1500", f"--seed={seed}"]
        seconds = whole_process("-m", "iccl_jax", "train", *flags).seconds
        torch.manual_seed(0)
        xs, ys = (array.numpy() for array in torch_gpt2.sample(8192, 11, 5))
        return seconds, float(np.mean((iccl.load_model(folder)(xs, ys) - ys)[:, 10] ** 2) / 5)


def torch_run(*flags: str) -> float:
    process = whole_process(Path(torch_gpt2.__file__), *flags)
    result = json.loads(process.output)
    print(
        f"PyTorch {' '.join(flags)}: MSE/d {result['error']:.3f} after {result['steps']} steps, "
        f"{process.seconds:.0f} s"
    )
    return process.seconds


def step() -> None:
    for recipe, (dims, points) in itertools.product(["garg", "fast"], [(5, 11), (20, 41)]):
        ours, theirs = both_steps(recipe, dims, points)
        print(
            f"A {recipe} step, d={dims}, {points} points: {ours * 1e3:.1f} ms; PyTorch "
            f"{theirs * 1e3:.1f} ms; {theirs / ours:.2f} times faster"
        )


def process() -> None:
    seconds, error = our_run(seed=0)
    print(f"iccl train: MSE/d {error:.3f}, {seconds:.1f} s")
    print(f"  {torch_run('--recipe=fast', '--steps=1500') / seconds:.1f} times faster")


def beside_the_release() -> None:
    flags = ["--out={out}", "--dims=5", "--points=11", "--steps=1500"]
    with released_checkout() as released:
        compare("1,500 steps at d = 5", released, "-m", "iccl_jax", "train", *flags)


def recipes() -> None:
    """Counts the steps that each recipe needs, which no machine changes."""
    print(
        "The fast recipe, after 1,500 steps:",
        ", ".join(f"{our_run(seed)[1]:.3f}" for seed in range(3)),
    )
    torch_run("--recipe=garg", "--steps=100000", f"--target={TARGET}")


if __name__ == "__main__":
    run_parts(__doc__, step, process, beside_the_release, recipes)
