"""Task diversity (Raventós et al. 2023): from how many training tasks on does a model learn new
ones?
"""

from collections.abc import Sequence
from pathlib import Path

import jax
import xarray as xr
from jax import Array

import iccl_jax as iccl

DIMS = 4
NOISE = 0.5
TRAINING = iccl.TrainSettings(
    dims=DIMS, noise_std=NOISE, points=9, network="llama", tokens="paired", width=48, steps=2000
)


def new_tasks(key: Array, points: int) -> tuple[Array, Array]:
    weight_key, input_key, noise_key = jax.random.split(key, 3)
    xs = jax.random.normal(input_key, (points, DIMS))
    return xs, xs @ jax.random.normal(weight_key, (DIMS,)) + NOISE * jax.random.normal(
        noise_key, (points,)
    )


def run(
    out: Path,
    training: iccl.TrainSettings = TRAINING,
    pool_sizes: Sequence[int] = (4, 16, 64, 256, 1024),
    seeds: Sequence[int] = range(5),
    num_prompts: int = 4096,
) -> tuple[xr.Dataset, dict]:
    """Returns the errors on tasks that are in no pool, beside the best learners for the pool and
    for all tasks.
    """
    cells = iccl.train_grid(out, training, {"pool_size": pool_sizes}, seeds)

    def errors(cell: str) -> xr.Dataset:
        learners: dict = {
            "llama": cells[cell],
            "discrete_bayes": iccl.discrete_bayes(iccl.task_pool(out / cell), noise_std=NOISE),
            "ridge": iccl.ridge(NOISE**2),
        }
        return iccl.errors_by_position(learners, new_tasks, 9, num_prompts=num_prompts)

    return xr.concat(map(errors, cells), "pool_size").assign_coords(
        pool_size=list(pool_sizes)
    ), cells
