"""`iccl sweep`."""

import contextlib
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import jax
import xarray as xr

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.report import style
from iccl_jax._src.report.results import write_netcdf
from iccl_jax._src.storage import files
from iccl_jax._src.sweeps import compute, summary
from iccl_jax._src.sweeps.grid import Grid, make_grid
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.sweeps.store import NAME, Store

_MAX_SECONDS, _MAX_SUMMARY_NUMBERS = 2 * 86400, 2**25
# Rough speeds of two CPU cores, only to tell hours from days. An accelerator is counted as twenty times that.
_NUMBERS_A_SECOND, _POINTS_A_SECOND, _SECONDS_A_CALL = 1e7, 5e4, 0.002
_ALTERNATIVES = "Use --orders=sample:N or a coarser grid; `iccl plan` finds the best order without listing them all."


def _size(count: int) -> str:
    return f"{count:,}" if count < 10**15 else f"about 10^{round(math.log10(count))}"


def _refuse_if_slow(grid: Grid) -> None:
    numbers = min(grid.cells, 10**100) * grid.num_tasks
    is_fast = compute.has_fast_path(grid.predictor) and grid.axes["decay"] == (1,)
    work = numbers / _NUMBERS_A_SECOND * (1 if is_fast else 1 + grid.num_tasks / 2)
    mean_points = sum(grid.axes["examples"]) / len(grid.axes["examples"]) + 8
    measured = numbers / len(grid.axes["train_length"]) / len(grid.axes["decay"]) * len(grid.learners)
    work += measured * mean_points * grid.settings.prompts / _POINTS_A_SECOND
    speed = jax.process_count() * (1 if jax.default_backend() == "cpu" else 20 * jax.local_device_count())
    settings = grid.cells // grid.orders.count
    seconds = work / speed + settings / len(grid.axes["examples"]) * _SECONDS_A_CALL
    if seconds > _MAX_SECONDS:
        raise InputError(
            f"The grid has {_size(grid.cells)} cells over {_size(grid.orders.count)} orders, which would take "
            f"{_size(round(seconds / 86400))} days or more, with --summary too. {_ALTERNATIVES}"
        )
    if settings * grid.num_tasks * len(grid.learner_names) > _MAX_SUMMARY_NUMBERS:
        raise InputError(
            f"Even one order has {settings:,} cells of {grid.num_tasks} tasks. Split the grid into several sweeps."
        )


def _refuse_if_large(grid: Grid, folder: Path) -> None:
    arrays = len(grid.variables) * len(grid.learner_names)
    needed = 0 if grid.settings.summary else 4 * arrays * grid.cells * grid.num_tasks
    written = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    free = shutil.disk_usage(next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())).free
    if needed - written > free:
        raise InputError(
            f"The grid has {_size(grid.cells)} cells, which take {needed / 1e9:,.1f} GB, but the disk has "
            f"{free / 1e9:,.1f} GB free. --summary keeps only the mean, spread, best and worst over orders. "
            f"{_ALTERNATIVES}"
        )


def _compute(store: Store) -> None:
    """Does this host's share of the units that are still open."""
    grid = store.grid
    make = compute.chunk_maker(grid)
    own = list(grid.units(store.chunk_size))[jax.process_index() :: jax.process_count()]
    waiting = [unit for unit in own if not store.is_done(unit)]
    if len(waiting) < len(own):
        note(f"Resuming {store.folder}: {len(own) - len(waiting)} of {len(own)} parts are done.")
    for unit in progress(waiting, "sweeping"):
        found = None
        for start in unit.orders:
            chunk = make(unit, grid.orders.between(start, min(start + unit.orders.step, unit.orders.stop)))
            if not grid.settings.summary:
                store.write(unit, start, chunk)
            found = summary.merged(
                found, summary.tally([chunk[m] for m in grid.metrics], start, by_position=grid.settings.summary)
            )
        store.mark_done(unit, found)  # type: ignore[arg-type]


def _finish(store: Store) -> None:
    dataset = store.summary()
    write_netcdf(store.folder / "summary.nc", dataset.assign_attrs(study="sweep"))
    with style.panels(*summary.panels(dataset), height=3.2) as (figure, axes):
        summary.draw(dataset, axes)
        style.shared_legend(figure)
    style.save_figure(figure, store.folder / "sweep")
    store.finish(dataset)


def _note_missing(grid: Grid) -> None:
    for name in grid.learners:
        if dropped := [count for count in grid.axes["examples"] if not compute.fits(grid, name, count)]:
            cells = grid.cells // len(grid.axes["examples"]) * len(dropped)
            note(
                f"{cells:,} of {name}'s {grid.cells:,} cells are missing: from M = {min(dropped)} on, a prompt is past "
                "its trained length."
            )


def sweep(
    out: str | os.PathLike,
    settings: SweepSettings,
    *,
    learners: Mapping[str, Learner] | None = None,
    chunk_size: int | None = None,
) -> xr.Dataset:
    """Computes a grid of errors on every device and host, or resumes it, and returns `out/sweep.zarr`, opened lazily.

    Args:
        out: The sweep's folder, which all hosts must share. Other settings than it was begun with are refused.
        settings: The grid, and the predictor.
        learners: Any learners to measure beside the predictor and `settings.model`, by name.
        chunk_size: Orders at a time. It changes no value, and a resumed sweep keeps the one that it began with.
    """
    folder, grid = Path(out).expanduser(), make_grid(settings, learners or {})
    size = checks.whole_number("chunk_size", grid.default_chunk_size if chunk_size is None else chunk_size, most=2**20)
    _refuse_if_slow(grid)
    identity = grid.identity()
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.writing_to(folder))
        with devices.together():
            if devices.is_lead_host():
                _refuse_if_large(grid, folder)
                if manifest := stack.enter_context(files.owned_folder(folder, "sweep")):
                    files.require_same_settings(folder, manifest["settings"], identity)
                else:
                    files.write_manifest(folder, "sweep", identity, chunk_size=size)
                if not (folder / NAME).exists():
                    Store(folder, grid, manifest["chunk_size"] if manifest else size).create()
                _note_missing(grid)
        if not (folder / NAME).exists():
            store = Store(folder, grid, files.read_manifest(folder, "sweep")["chunk_size"])
            with devices.together(), files.writing_to(folder):
                _compute(store)
            with devices.together():
                if devices.is_lead_host():
                    _finish(store)
    return xr.open_dataset(folder / NAME, engine="zarr")
