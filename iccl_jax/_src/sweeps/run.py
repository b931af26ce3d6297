"""Running a sweep, or resuming it."""

import collections
import contextlib
import os
import signal
from collections.abc import Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import xarray as xr

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.base.signals import Interrupted, deferred_signals
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.predictors.predictor import scope_of
from iccl_jax._src.report import style
from iccl_jax._src.report.results import write_netcdf
from iccl_jax._src.storage import files
from iccl_jax._src.storage.run_folder import RunFolder
from iccl_jax._src.sweeps import compute, figure, limits, summary
from iccl_jax._src.sweeps.build import make_grid
from iccl_jax._src.sweeps.grid import SweepGrid, Unit
from iccl_jax._src.sweeps.identity import identity, keep_tasks, table_tasks, with_stored_layout
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.sweeps.store import NAME, Store
from iccl_jax._src.sweeps.summary import Tally

_SUMMARY = "summary.nc"
_SAVES_UNDER_WAY = 6


def _require_numbers(grid: SweepGrid, unit: Unit, found: Tally) -> None:
    """Stops before the predictor's NaN, or an infinity that it has no cause for, is stored as a
    result.
    """
    means = found.mean[:, 0, ..., -1]  # [metrics, degrees, M] of the theory
    is_wrong = np.isnan(means) if scope_of(grid.predictor).infinity_cause else ~np.isfinite(means)
    for metric, angle, count in np.argwhere(is_wrong)[:1]:
        raise InputError(
            f"The predictor's {grid.metrics[metric]} is {means[metric, angle, count]} at M = "
            f"{grid.axes['examples'][count]} and {grid.axes['degrees'][unit.degrees[angle]]:g} "
            "degrees. It has no value there, or the errors overflow float32. Narrow the grid, or "
            "rescale the tasks, in a new `out`."
        )


def _open_units(store: Store) -> list[Unit]:
    """Returns this host's share of the units that are not yet saved whole."""
    own = list(store.grid.units(store.chunk_size))[jax.process_index() :: jax.process_count()]
    waiting = [unit for unit in own if not store.is_done(unit)]
    if damaged := sum(map(store.was_marked, waiting)):
        note(f"{damaged} saved parts of {store.folder} are damaged, and are made again.")
    if len(waiting) < len(own):
        note(f"Resuming {store.folder}: {len(own) - len(waiting)} of {len(own)} parts are done.")
    return waiting


def _work(store: Store) -> Generator[bool, None, None]:
    """Computes and saves this host's open units, and yields after each chunk."""
    grid = store.grid
    make = compute.chunk_maker(store.grid)
    # One thread waits for the disk while this one computes. It saves in order, so a marker follows
    # its chunks.
    saving: collections.deque[Future] = collections.deque()
    with ThreadPoolExecutor(1) as writer:
        for unit in progress(_open_units(store), "sweeping"):
            found = None
            for start in unit.orders:
                chunk = make(unit, start)
                saving.append(writer.submit(store.write, unit, start, chunk))
                new = summary.tally(
                    [chunk[name] for name in grid.metrics], start, by_position=grid.settings.summary
                )
                found = summary.merged(found, new)
                _require_numbers(grid, unit, new)
                if start == unit.orders[-1]:
                    saving.append(writer.submit(store.mark_done, unit, found))
                while len(saving) > _SAVES_UNDER_WAY:
                    saving.popleft().result()
                yield True
        for save in saving:
            save.result()


def _compute(store: Store) -> None:
    """Several hosts heed a signal together, between chunks, or those that did not get it would wait
    for ever.
    """
    is_alone = jax.process_count() == 1
    with contextlib.closing(_work(store)) as chunks, contextlib.ExitStack() as stack:
        signals = [] if is_alone else stack.enter_context(deferred_signals())
        is_working = True
        while is_working:
            with devices.together(), files.writing_to(store.folder):
                has_more = next(chunks, False)
            if devices.on_any_host(bool(signals)):
                message = (
                    f"Stopped. The parts that are done stay in {store.folder}; run the same "
                    "command again."
                )
                raise Interrupted(message, signals[0] if signals else signal.SIGTERM)
            is_working = devices.on_any_host(has_more)


def _publish(folder: Path, dataset: xr.Dataset) -> None:
    write_netcdf(folder / _SUMMARY, dataset.assign_attrs(study="sweep"))
    style.save_figure(figure.EXHIBIT.figure(dataset), folder / "sweep")


def _finish(store: Store) -> None:
    dataset = store.summary()
    cause = scope_of(store.grid.predictor).infinity_cause
    if cause and any(np.isinf(dataset[f"{name}_total_worst"]).any() for name in store.grid.metrics):
        note(f"Some errors are infinite: their query {cause}.")
    _publish(store.folder, dataset)
    store.finish(dataset)


def _restore(store: Store) -> None:
    """For a finished sweep: draws a missing figure again, and reopens the store if cells or their
    summary are gone.
    """
    folder = store.folder
    lacking = sum(not store.has_all_chunks(unit) for unit in store.grid.units(store.chunk_size))
    has_summary = (folder / _SUMMARY).exists()
    if lacking or not (has_summary or store.grid.settings.summary):
        note(f"{folder} lacks {f'{lacking} parts' if lacking else _SUMMARY}. That is made again.")
        store.reopen()
    elif not (has_summary and (folder / "sweep.png").exists() and (folder / "sweep.pdf").exists()):
        _publish(
            folder,
            xr.load_dataset(folder / _SUMMARY) if has_summary else xr.load_dataset(folder / NAME),
        )


def _note_missing(grid: SweepGrid) -> None:
    for name in grid.learners:
        if dropped := [
            count for count in grid.axes["examples"] if not compute.fits(grid, name, count)
        ]:
            cells = grid.cells // len(grid.axes["examples"]) * len(dropped)
            note(
                f"{cells:,} of {name}'s {grid.cells:,} cells are missing: from M = {min(dropped)} "
                "on, a prompt is past its trained length."
            )


def sweep(
    out: str | os.PathLike,
    settings: SweepSettings,
    *,
    learners: Mapping[str, Learner] | None = None,
    chunk_size: int | None = None,
) -> xr.Dataset:
    """Computes a grid of errors on every device and host, or resumes it, and returns
    `out/sweep.zarr`, opened lazily.

    Args:
        out: The sweep's folder, which all hosts must share. Other settings than it was begun with
            are refused.
        settings: The grid, and the predictor.
        learners: Any learners to measure beside the predictor and `settings.model`, by name.
        chunk_size: Orders at a time. It changes no value, and a resumed sweep keeps the one that it
            began with.

    Examples:
        >>> import iccl_jax as iccl
        >>> settings = iccl.SweepSettings(num_tasks=3, degrees=(30,), examples=(5, 20))
        >>> iccl.sweep("sweep", settings).forgetting.shape
        (6, 1, 2, 3)
    """
    folder = files.local_path(out)
    settings = with_stored_layout(folder, settings)
    grid = make_grid(settings, table_tasks(folder, settings), learners or {})
    size = checks.whole_number(
        "chunk_size", grid.default_chunk_size if chunk_size is None else chunk_size, most=2**20
    )
    limits.refuse_if_slow(grid)
    wanted = identity(grid)
    run_folder = RunFolder(folder, "sweep")
    with contextlib.ExitStack() as stack:
        stack.enter_context(files.writing_to(folder))
        with devices.together(), files.writing_to(folder):
            if devices.is_lead_host():
                limits.refuse_if_large(grid, folder)
                stack.enter_context(run_folder.claimed(wanted, chunk_size=size))
                keep_tasks(folder, grid)
                store = Store(folder, grid, run_folder.manifest()["chunk_size"])
                if store.is_finished:
                    _restore(store)
                if not store.is_finished:
                    store.create()
                _note_missing(grid)
        store = Store(folder, grid, run_folder.manifest()["chunk_size"])
        if not store.is_finished:
            _compute(store)
            with devices.together(), files.writing_to(folder):
                if devices.is_lead_host():
                    _finish(store)
    return xr.open_dataset(folder / NAME, engine="zarr")
