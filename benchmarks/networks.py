"""The networks: how well each learns, how its time grows with the length, and how soon Llama
matches `iccl:linear`.
"""

import collections
import tempfile

import numpy as np
from steps import step_seconds
from timing import run_parts, whole_process

import iccl_jax as iccl
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolving import resolve

NETWORKS = ("llama", "mamba2", "gated_deltanet")
SOONER = (
    "--network=llama",
    "--tokens=paired",
    "--points=128",
    "--layers=5",
    "--batch_size=32",
    "--steps=2600",
)


def error_over_d(model: iccl.TrainedModel, examples: int) -> str:
    tasks = iccl.family_tasks(iccl.LinearFamily(), num_tasks=1, dims=model.dims)
    found = iccl.evaluate(
        {"": model}, tasks, examples, past_queries="dropped", num_probes=8, transfer=False
    )
    found = found.averaged / model.dims
    return (
        f"MSE/d {found.generalization.item():.4f} +- {found.generalization_se.item():.4f} after "
        f"{examples} examples"
    )


def trained(*flags: str) -> tuple[iccl.TrainedModel, float]:
    with tempfile.TemporaryDirectory() as folder:
        seconds = whole_process("-m", "iccl_jax", "train", f"--out={folder}", *flags).seconds
        return iccl.load_model(folder), seconds


def quality() -> None:
    for network in NETWORKS:
        model, seconds = trained(
            f"--network={network}", "--tokens=paired", "--dims=5", "--points=11"
        )
        print(f"{network}: {error_over_d(model, 10)}, in {seconds:.0f} s", flush=True)


def lengths() -> None:
    for network in NETWORKS:
        settings = resolve(
            iccl.TrainSettings(network=network, tokens="paired", dims=5, points=2560, batch_size=4)
        )
        short, long = (step_seconds(settings, points, in_a_row=2) for points in (256, 2560))
        print(
            f"{network}: {short * 1e3:.0f} ms at 256 points, {long * 1e3:.0f} ms at 2,560; "
            f"{long / short:.1f} times"
        )


def time_to_quality() -> None:
    """The older recipe is not run to its end: each of its lengths is timed, and counted as often as
    it occurs.
    """
    older = resolve(iccl.TrainSettings(dims=20, points=128, margin=0, steps=6400, query_key_gain=1))
    curriculum = make_recipe(older).curriculum
    counts = collections.Counter(curriculum.stage(step).points for step in range(6400))
    theirs = np.dot(
        list(counts.values()), [step_seconds(older, points, in_a_row=2) for points in counts]
    )
    model, ours = trained(*SOONER)
    print(
        f"iccl:linear: {error_over_d(iccl.load_model('iccl:linear'), 40)}, in {theirs:.0f} s of "
        "steps"
    )
    print(
        f"Llama: {error_over_d(model, 40)}, in {ours:.0f} s in all; {theirs / ours:.1f} times "
        "sooner"
    )


if __name__ == "__main__":
    run_parts(__doc__, quality, lengths, time_to_quality)
