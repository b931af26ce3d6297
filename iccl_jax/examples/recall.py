"""How `iccl:recall` is trained: it imitates the recall filter, on streams with ever more live
dimensions.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import iccl_jax as iccl

DIMS = 5
NOISE = 0.1
NETWORK = {"dims": DIMS, "network": "llama", "tokens": "paired", "read_out": "weights", "layers": 8}


def stage(live_dims: int, points: int, change_rate: float, steps: int) -> iccl.TrainSettings:
    """The filter's predictions have far less noise than the labels, most of all just after a
    change.
    """
    return iccl.TrainSettings(
        teacher=iccl.recall_filter(0.1, 0.7, noise_std=NOISE),
        covariance=(1.0,) * live_dims + (0.0,) * (DIMS - live_dims),
        noise_std=NOISE,
        points=points,
        change_rate=change_rate,
        return_rate=0.6,
        steps=steps,
        batch_size=32,
    )


# Recall starts where tasks are small and short, and then carries over.
STAGES = (
    stage(live_dims=2, points=20, change_rate=0.22, steps=4000),
    stage(live_dims=3, points=32, change_rate=0.15, steps=5000),
    stage(live_dims=4, points=44, change_rate=0.115, steps=7000),
    stage(live_dims=5, points=56, change_rate=0.09, steps=22_000),
)


def run(out: Path, stages: Sequence[iccl.TrainSettings] = STAGES) -> iccl.TrainedModel:
    start: dict = NETWORK
    for number, settings in enumerate(stages):
        folder = out / f"stage_{number}"
        model = iccl.train(folder, dataclasses.replace(settings, **start))
        start = {"init_from": str(folder)}
    return model
