"""Remark A.3 of Li et al. (2026): what do the training length, the learning rate, the width and the
heads change?
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import xarray as xr
from jax import Array

import iccl_jax as iccl

DIMS = 5
TRAINING = iccl.TrainSettings(dims=DIMS, tokens="paired", steps=400, batch_size=32)
GRID = {"points": (11, 21, 41), "learning_rate": (0.003, 0.01), "width": (32, 64), "heads": (1, 4)}


def linear_task(key: Array, points: int) -> tuple[Array, Array]:
    weight_key, input_key = jax.random.split(key)
    xs = jax.random.normal(input_key, (points, DIMS))
    return xs, xs @ jax.random.normal(weight_key, (DIMS,))


def run(
    out: Path,
    training: iccl.TrainSettings = TRAINING,
    grid: Mapping[str, Sequence] = GRID,
    seeds: Sequence[int] = range(5),
    num_prompts: int = 1024,
) -> tuple[xr.Dataset, dict]:
    """Returns every cell's errors on the shortest prompts of the grid, which all its
    models take.
    """
    cells = iccl.train_grid(out, training, grid, seeds)
    return iccl.evaluate_grid(out, sampler=linear_task, num_prompts=num_prompts), cells
