"""Sweeps that are refused at once, because they would take days or fill the disk."""

import math
import shutil
from pathlib import Path

import jax

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.predictors.reordering import ignores_earlier_order
from iccl_jax._src.sweeps.grid import SweepGrid

_MAX_SECONDS = 2 * 86400
_MAX_SUMMARY_NUMBERS = 2**25
# Rough speeds of two CPU cores, only to tell hours from days. An accelerator is counted as twenty
# times that.
_NUMBERS_A_SECOND = 1e7
_POINTS_A_SECOND = 5e4
_SECONDS_A_CALL = 0.002
_ALTERNATIVES = (
    "Use `orders=sample:N` or a coarser grid; `iccl plan` finds the best order without listing "
    "them all."
)


def _size(count: int) -> str:
    return f"{count:,}" if count < 10**15 else f"about 10^{round(math.log10(count))}"


def refuse_if_slow(grid: SweepGrid) -> None:
    numbers = min(grid.cells, 10**100) * grid.num_tasks
    is_fast = ignores_earlier_order(grid.predictor) and len(grid.axes["decay"]) == 1
    work = numbers / _NUMBERS_A_SECOND * (1 if is_fast else 1 + grid.num_tasks / 2)
    mean_points = sum(grid.axes["examples"]) / len(grid.axes["examples"]) + 8
    measured = (
        numbers / math.prod(len(grid.axes[name]) for name in grid.tuned_axes) * len(grid.learners)
    )
    work += measured * mean_points * grid.settings.prompts / _POINTS_A_SECOND
    speed = jax.process_count() * (
        1 if jax.default_backend() == "cpu" else 20 * jax.local_device_count()
    )
    settings = grid.cells // grid.orders.count
    seconds = work / speed + settings / len(grid.axes["examples"]) * _SECONDS_A_CALL
    if seconds > _MAX_SECONDS:
        raise InputError(
            f"The grid has {_size(grid.cells)} cells over {_size(grid.orders.count)} orders, "
            f"which would take {_size(round(seconds / 86400))} days or more, with `summary` too. "
            f"{_ALTERNATIVES}"
        )
    if settings * grid.num_tasks * len(grid.learner_names) > _MAX_SUMMARY_NUMBERS:
        raise InputError(
            f"Even one order has {settings:,} cells of {grid.num_tasks} tasks. Split the grid "
            "into several sweeps."
        )


def refuse_if_large(grid: SweepGrid, folder: Path) -> None:
    arrays = len(grid.variables) * len(grid.learner_names)
    needed = 0 if grid.settings.summary else 4 * arrays * grid.cells * grid.num_tasks
    written = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    free = shutil.disk_usage(
        next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())
    ).free
    if needed - written > free:
        raise InputError(
            f"The grid has {_size(grid.cells)} cells, which take {needed / 1e9:,.1f} GB, but the "
            f"disk has {free / 1e9:,.1f} GB free. `summary` keeps only the mean, spread, best and "
            f"worst over orders. {_ALTERNATIVES}"
        )
