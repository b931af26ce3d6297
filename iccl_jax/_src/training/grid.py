"""Training a grid of settings, with some seeds in each cell."""

import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.storage import files, grids, user_code
from iccl_jax._src.storage.grids import Value
from iccl_jax._src.storage.models import diverged_at, load_model, seed_runs
from iccl_jax._src.storage.run_folder import RunFolder
from iccl_jax._src.training.folders import Recording, begun_as, explain_changes, seed_folders
from iccl_jax._src.training.loop import train_runs
from iccl_jax._src.training.own_prompts import OwnPrompts
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.resolving import resolve
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.train import divergence

_MOST_RUNS = 10_000


def _checked_values(name: str, values: Any, settings: TrainSettings) -> list[Value]:
    if name == "seed":
        raise InputError("Give the seeds as `seeds`, and not in `grid`.")
    names = [
        field.name
        for field in dataclasses.fields(TrainSettings)
        if field.name not in ("seed", "tasks")
    ]
    checks.one_of("A setting of `grid`", name, names)
    if getattr(settings, name) != getattr(TrainSettings, name):
        raise InputError(f"`{name}` is in the grid, so it takes no value of its own.")
    listed = [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    plain = [value.item() if isinstance(value, np.generic) else value for value in listed]
    if not plain or not all(isinstance(value, Value) for value in plain):
        raise InputError(
            f"The grid of {name} must list numbers or names, such as [1, 2], but got "
            f"{values!r:.80}."
        )
    # As its folder's name gives it back, so that 1 and 1.0 are one cell.
    return list(dict.fromkeys(grids.read_value(grids.value_text(value)) for value in plain))


def _cell_settings(settings: TrainSettings, values: Mapping[str, Value]) -> TrainSettings:
    changes: dict[str, Any] = dict(values)
    for field in dataclasses.fields(TrainSettings):
        value = changes.get(field.name)
        if isinstance(value, int | float) and field.type == tuple[float, ...] | None:
            changes[field.name] = (float(value),)
        elif isinstance(value, int) and field.type in (float, float | None):
            changes[field.name] = float(value)
        elif isinstance(value, str) and field.type in (int, float, int | None, float | None):
            raise InputError(f"The grid of {field.name} must list numbers, but holds {value!r}.")
    return dataclasses.replace(settings, **changes)


def _resolved_cell(folder: Path, settings: TrainSettings, own_prompts: OwnPrompts) -> ResolvedRun:
    try:
        own = _cell_settings(settings, grids.cell_values(folder.name))
        return resolve(own, begun_as(seed_runs(folder)), own_prompts)
    except InputError as error:
        raise InputError(f"In the cell {folder.name}: {error}") from error


def _require_same_grid(
    parent: Path, names: Sequence[str], settings: TrainSettings, own_prompts: OwnPrompts
) -> None:
    """A grid may gain values and seeds.

    Under other settings, new cells could not be compared with the old ones.
    """
    cells = grids.cell_folders(parent)
    others = sorted(path.name for path in parent.glob("[!.]*") if path not in cells)
    if others and (not cells or files.MANIFEST in others):
        raise InputError(
            f"{parent} already holds other files, such as {others[0]}. Use a new or empty `out`."
        )
    for cell in cells:
        if (earlier := list(grids.cell_values(cell.name))) != list(names):
            raise InputError(
                f"{parent} holds a grid of {', '.join(earlier)}. Give those, in that order, or "
                "use another `out`."
            )
    for folder in itertools.islice((run for cell in cells for run in seed_runs(cell)), 1):
        seed = int(folder.name.removeprefix("seed_"))
        wanted = dataclasses.replace(
            _resolved_cell(folder.parent, settings, own_prompts), seed=seed
        ).without_code()
        explain_changes(folder, wanted)
        RunFolder(folder, "train").require_same(wanted)


def _share(folders: Sequence[Path], share: str | None) -> Sequence[Path]:
    """Neighbours stay together, as they tend to share a program."""
    if share is None:
        return folders
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", share)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(
            f"`share` must be I/N, for a job I from 0 to N - 1, such as 0/4, but got {share!r}."
        )
    job, jobs = map(int, match.groups())
    return folders[job * len(folders) // jobs : (job + 1) * len(folders) // jobs]


def train_grid(
    out: str | os.PathLike,
    settings: TrainSettings,
    grid: Mapping[str, Iterable[Value]],
    seeds: Iterable[int] | None = None,
    recording: Recording | None = None,
    *,
    share: str | None = None,
) -> dict[str, dict[int, TrainedModel]]:
    """Trains or resumes every combination of some settings' values, in folders such as
    `layers=2,width=64/seed_1`.

    Each run equals that of `train` with the same settings. Runs that differ only in numbers, such
    as the seed or the learning rate, train as one program. A run that diverges is marked, and the
    others go on.

    Args:
        out: The grid's folder, which `evaluate_grid` takes. A later call may add values and seeds.
        settings: What all cells share.
        grid: The values of each setting that varies, as in
            `{"layers": [1, 2, 4], "width": [32, 64]}`.
        seeds: Those of every cell. By default the one of `settings`.
        recording: As in `train`.
        share: `"I/N"` trains only the I-th of N equal shares of the runs, counted from 0, as one
            job of an array.

    Returns:
        Each cell's name, with the model of each seed that did not diverge. Any measurement takes
        that.

    Examples:
        >>> import iccl_jax as iccl
        >>> settings = iccl.TrainSettings(dims=2, layers=1, width=8, steps=2, recipe="garg")
        >>> list(iccl.train_grid("grid", settings, {"learning_rate": [0.01, 0.1]}))
        ['learning_rate=0.01', 'learning_rate=0.1']
    """
    if not isinstance(grid, Mapping) or not grid:
        raise InputError(
            "`grid` must give values for at least one setting, as in {'layers': [1, 2]}."
        )
    if seeds is not None and settings.seed != TrainSettings.seed:
        raise InputError("Give `seed` or `seeds`, not both.")
    parent = files.local_path(out)
    axes = {name: _checked_values(name, values, settings) for name, values in grid.items()}
    numbers = list(seed_folders(parent / "cell", [settings.seed] if seeds is None else seeds))
    if (size := math.prod(map(len, axes.values())) * len(numbers)) > _MOST_RUNS:
        raise InputError(f"The grid has {size:,} runs, but the limit is {_MOST_RUNS:,}.")
    for name in ("network", "teacher"):
        if isinstance(given := getattr(settings, name), str) and user_code.names_python_file(given):
            # Loaded once, so that cells share their program.
            loaded: dict[str, Any] = {name: user_code.load(given, name)}
            settings = dataclasses.replace(settings, **loaded)
    own_prompts = OwnPrompts()
    _require_same_grid(parent, list(axes), settings, own_prompts)
    runs: dict[Path, ResolvedRun] = {}
    for values in itertools.product(*axes.values()):
        cell = parent / grids.cell_name(dict(zip(axes, values, strict=True)))
        resolved = _resolved_cell(cell, settings, own_prompts)
        for seed, folder in seed_folders(cell, numbers).items():
            runs[folder] = dataclasses.replace(resolved, seed=seed)
    runs = {folder: runs[folder] for folder in _share(list(runs), share)}
    train_runs(
        {folder: run for folder, run in runs.items() if not diverged_at(folder)},
        recording or Recording(),
    )
    return _models(runs)


def _models(runs: Mapping[Path, ResolvedRun]) -> dict[str, dict[int, TrainedModel]]:
    models: dict[str, dict[int, TrainedModel]] = {}
    for folder, run in runs.items():
        if not diverged_at(folder):
            models.setdefault(folder.parent.name, {})[run.seed] = load_model(
                folder, network=run.own_network
            )
        elif devices.is_lead_host():
            note(f"warning: {divergence(folder)} It is marked as diverged.")
    if runs and not models:
        raise InputError("Every run diverged. Check the labels, or lower `learning_rate`.")
    return models
