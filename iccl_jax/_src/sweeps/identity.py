"""What must be the same when a sweep resumes, and the tasks that it keeps from the user's table."""

import dataclasses
import math
from pathlib import Path

import jax
import numpy as np

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.pytrees import digest, is_numeric_tree, short_hash
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.predictors.predictor import Predictor, description_of, predict
from iccl_jax._src.storage import files
from iccl_jax._src.storage.run_folder import RunFolder
from iccl_jax._src.sweeps.grid import MAX_TASKS, SweepGrid
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.tables.sources import TaskSource
from iccl_jax._src.tables.task_tables import for_predictor, read_tasks, readings_with_ids
from iccl_jax._src.tasks.linear import OwnInputTasks
from iccl_jax._src.tasks.prompts import past_queries_of
from iccl_jax._src.tasks.tasks import FittedTasks, LinearTasks, Tasks

_TASKS = "tasks.npz"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredSweep:
    """A manifest's settings. Files count by their content, and an infinite N is the text `inf`."""

    geometry: str = "drift"
    summary: bool = False
    seed: int = 0
    noise_std: tuple[float, ...] = (0.0,)
    train_length: tuple[float | str, ...]
    decay: tuple[float, ...] = (1.0,)
    degrees: tuple[float, ...]
    examples: tuple[int, ...]
    num_tasks: int
    dims: int
    orders: object = "all"
    predictor: str
    past_queries: str = "zero"
    table: str | None = None
    model: dict[str, str] = dataclasses.field(default_factory=dict)
    model_past_queries: dict[str, str] = dataclasses.field(default_factory=dict)
    prompts: int | None = None
    rate: tuple[float, ...] | None = None
    input_overlap: tuple[float, ...] | None = None
    cue_overlap: tuple[float, ...] | None = None
    grid: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)


def _predictor_fingerprint(grid: SweepGrid) -> str:
    """A digest of its numbers or, where a user's class keeps them to itself, of its rounded errors
    on one cell.
    """
    if is_numeric_tree(grid.predictor) and isinstance(grid.predictor, Predictor):
        return digest(grid.predictor)
    tasks = grid.tasks_at(grid.task_point(grid.axes["degrees"][-1]))
    errors = [
        predict(grid.predictor, name, tasks, grid.axes["examples"][-1]).total
        for name in grid.metrics
    ]
    return short_hash(" ".join(f"{error:.3g}" for error in np.ravel(errors)).encode())


def identity(grid: SweepGrid) -> StoredSweep:
    settings = grid.settings
    axes = grid.axes
    return StoredSweep(
        geometry=settings.geometry,
        summary=settings.summary,
        seed=settings.seed,
        noise_std=axes["noise_std"],
        train_length=tuple(
            length if math.isfinite(length) else str(length) for length in axes["train_length"]
        ),
        decay=axes["decay"],
        degrees=axes["degrees"],
        examples=axes["examples"],
        num_tasks=grid.num_tasks,
        dims=grid.dims,
        orders=settings.orders
        if isinstance(settings.orders, str)
        else np.asarray(settings.orders).tolist(),
        predictor=f"{description_of(grid.predictor)} {_predictor_fingerprint(grid)}",
        past_queries=past_queries_of(grid.predictor),
        table=None if grid.own_tasks is None else digest(grid.own_tasks),
        model={name: fingerprint(learner, grid.dims) for name, learner in grid.learners.items()},
        model_past_queries={name: grid.past_queries_for(name) for name in grid.learners},
        prompts=settings.prompts if grid.learners else None,
        rate=axes.get("rate"),
        input_overlap=axes.get("input_overlap"),
        cue_overlap=axes.get("cue_overlap"),
        grid={name: axes[name] for name in grid.own_axes},
    )


def with_stored_layout(folder: Path, settings: SweepSettings) -> SweepSettings:
    """A sweep that has begun keeps its layout, whatever the default has become."""
    stored = RunFolder(folder, "sweep").settings(StoredSweep)
    if (
        stored is None
        or settings.past_queries is not None
        or set(stored.model_past_queries.values()) - {stored.past_queries}
    ):
        return settings
    return dataclasses.replace(settings, past_queries=stored.past_queries)


def _reading_options(settings: SweepSettings) -> dict[str, object]:
    """The flags that say how the table is read, where they are not at their defaults."""
    names = {field.name for field in dataclasses.fields(TaskSource)} - {"weights", "data"}
    return {
        name: value
        for name in sorted(names)
        if (value := getattr(settings, name)) != getattr(TaskSource, name)
    }


def _table_path(settings: SweepSettings) -> Path:
    return Path(settings.weights or settings.data or "").expanduser()


def keep_tasks(folder: Path, grid: SweepGrid) -> None:
    """Stores the tasks of a user's table with what they were read from, so that no later reader can
    change them.
    """
    if grid.own_tasks is None or (folder / _TASKS).exists():
        return
    with files.atomic(folder / _TASKS) as scratch:
        np.savez_compressed(
            scratch,
            **{name: np.asarray(values) for name, values in vars(grid.own_tasks).items()},  # type: ignore[arg-type]
            checksum=files.checksum(_table_path(grid.settings)),
            options=repr(_reading_options(grid.settings)),
        )


def _kept_tasks(folder: Path, settings: SweepSettings) -> Tasks | None:
    """Returns the stored tasks, unless the user has changed the file or its flags since."""
    kept = files.read_arrays(folder / _TASKS)
    path = _table_path(settings)
    if kept is None or kept["options"] != repr(_reading_options(settings)):
        return None
    if path.is_file() and kept["checksum"] != files.checksum(path):
        return None
    shared = {name: jax.device_put(kept[name]) for name in ("covariance", "noise_std", "weights")}
    if "covariances" not in kept:
        return (FittedTasks if settings.data else LinearTasks)(**shared)
    own = {name: jax.device_put(kept[name]) for name in ("covariances", "means")}
    return OwnInputTasks(**shared, **own, is_shared=bool(kept["is_shared"]), is_fitted=True)


def table_tasks(folder: Path, settings: SweepSettings) -> Tasks | None:
    """Returns the tasks of the user's table.

    A stored sweep goes on with those that it read when it began.
    """
    if not (settings.weights or settings.data):
        return None
    noise = None if settings.noise_std is None else 0.0
    begun_as = RunFolder(folder, "sweep").settings(StoredSweep)
    stored = begun_as.table if begun_as else None
    if stored and (kept := _kept_tasks(folder, settings)) is not None:
        note(f"Using the {len(kept)} tasks that {folder} read when it began.")
        return kept
    # A sweep without tasks.npz has only their digest, and may have taken ids, a header or totals
    # for data.
    for named in (
        readings_with_ids(settings, noise) if stored and not (folder / _TASKS).exists() else ()
    ):
        if digest(named.tasks) == stored:
            note(f"{folder} keeps the tasks that it began with. Check them: {named.summary}")
            return named.tasks
    named = read_tasks(for_predictor(settings, settings.predictor), noise, max_tasks=MAX_TASKS)
    note(named.summary)
    return named.tasks
