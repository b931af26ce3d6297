"""Training against PyTorch on the CPU: one step at equal size, and the whole process to a given error."""

import itertools
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import torch_gpt2
from timing import median_seconds, run_parts, whole_process

import iccl_jax as iccl
from iccl_jax._src.networks.architecture import Precision
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.step import State, Stepper

TARGET = 0.10
STEPS_TIMED = 10


def step_seconds(recipe_name: str, dims: int, points: int) -> tuple[float, float]:
    """Returns our time for a step and PyTorch's, sampling and the optimiser included."""
    settings = iccl.TrainSettings(dims=dims, points=points, recipe=recipe_name).resolved()
    recipe, tasks, numbers = make_recipe(settings), settings.tasks(), itertools.count(1)
    stepper = Stepper(settings.architecture, Precision(), recipe.optimizer, settings.batch_size)
    params = recipe.initial_params(0, settings.architecture)
    state = State(params, recipe.optimizer.init(params))

    def ours() -> State:
        nonlocal state
        for number in itertools.islice(numbers, STEPS_TIMED):
            state, _ = stepper.step(state, jax.random.key(0), tasks, number, dims, points, points)
        return state

    theirs = torch_gpt2.make_step(torch_gpt2.Regressor(dims, points), recipe_name, dims, points, 1500)
    timed = (ours, lambda: [theirs() for _ in range(STEPS_TIMED)])
    return tuple(median_seconds(work) / STEPS_TIMED for work in timed)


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
        f"PyTorch {' '.join(flags)}: MSE/d {result['error']:.3f} after {result['steps']} steps, {process.seconds:.0f} s"
    )
    return process.seconds


def step() -> None:
    for recipe, (dims, points) in itertools.product(["garg", "fast"], [(5, 11), (20, 41)]):
        ours, theirs = step_seconds(recipe, dims, points)
        print(
            f"A {recipe} step, d={dims}, {points} points: {ours * 1e3:.1f} ms; PyTorch {theirs * 1e3:.1f} ms; "
            f"{theirs / ours:.2f} times faster"
        )


def process() -> None:
    seconds, error = our_run(seed=0)
    print(f"iccl train: MSE/d {error:.3f}, {seconds:.1f} s")
    print(f"  {torch_run('--recipe=fast', '--steps=1500') / seconds:.1f} times faster")


def recipes() -> None:
    """Counts the steps that each recipe needs, which no machine changes."""
    print("The fast recipe, after 1,500 steps:", ", ".join(f"{our_run(seed)[1]:.3f}" for seed in range(3)))
    torch_run("--recipe=garg", "--steps=100000", f"--target={TARGET}")


if __name__ == "__main__":
    run_parts(__doc__, step, process, recipes)
