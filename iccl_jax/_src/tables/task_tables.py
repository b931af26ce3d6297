"""Regression tasks from a user's table of weights, or of examples."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.tables import cells, tables
from iccl_jax._src.tables.margins import TASK_NAMES
from iccl_jax._src.tables.sheets import MAX_BYTES, Sheet, TableFormat, read_sheet
from iccl_jax._src.tasks.fit import fit_tasks
from iccl_jax._src.tasks.tasks import Tasks, linear_tasks

_MAX_DIMS, _MAX_TASKS = 4096, 4096
_TARGET_NAMES = re.compile("y|target|label|response|outcome", re.I)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSource(TableFormat):
    """A user's tasks."""

    weights: str | None = setting(None, help="A table with a row of weights for each task, or a .npy file.")
    data: str | None = setting(None, help="A table of examples: a task column, features and a target.")
    task_column: str | None = setting(None, help="--data: a name or 0-based number. Default: `task`, or the first.")
    target_column: str | None = setting(None, help="--data: a name or 0-based number. Default: `y`, or the last.")


@dataclasses.dataclass(frozen=True)
class NamedTasks:
    """`summary` says what was read and what was skipped."""

    tasks: Tasks
    names: tuple[str, ...]
    summary: str


def _check_size(path: Path, num_tasks: int, dims: int) -> None:
    if not (0 < num_tasks <= _MAX_TASKS and 0 < dims <= _MAX_DIMS):
        raise InputError(
            f"{path} has {num_tasks:,} tasks of {dims:,} dimensions, but each must be from 1 to {_MAX_DIMS:,}. "
            "If its columns were not told apart, give --delimiter."
        )


def _skipped(parts: Sequence[str]) -> str:
    return f" Skipped: {'; '.join(parts)}." if parts else ""


def _npy_weights(path: Path) -> np.ndarray:
    tables.require_file(path, MAX_BYTES)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a .npy file of numbers: {error}") from error
    if array.ndim != 2 or array.dtype.kind not in "iuf":
        raise InputError(
            f"{path} must hold real numbers of shape [tasks, dims], but has {array.dtype} of {array.shape}."
        )
    for row, column in np.argwhere(~np.isfinite(array))[:1]:
        raise InputError(f"{path}, row {row + 1}, column {column + 1}: {array[row, column]} is not a finite number.")
    return np.array(array, float)


def _holds_names(sheet: Sheet, index: int) -> bool:
    column = sheet.column(index)
    if sheet.header and TASK_NAMES.fullmatch(sheet.header[index]):
        return not any(map(cells.has_fraction, column)) or any(map(cells.is_word, column))
    return not any(map(cells.is_number, column)) and any(map(cells.is_word, column))


def _label_columns(sheet: Sheet) -> list[int]:
    """Returns the columns of row numbers, and last that of names, which stands first after those or ends the table."""
    counters = [i for i in range(sheet.width) if not _holds_names(sheet, i) and sheet.counts_rows(i)]
    others = [index for index in range(sheet.width) if index not in counters]
    # In a single row, a word at the end is more likely a slip than a name.
    places = [others[0], others[-1]][: len(sheet.rows)] if len(others) > 1 else []
    return counters + [index for index in places if _holds_names(sheet, index)][:1]


def _read_weights(path: Path, source: TaskSource, noise_std: Sequence[float] | float) -> NamedTasks:
    names, skipped = None, []
    if path.suffix.lower() == ".npy":
        weights = _npy_weights(path)
    else:
        sheet = read_sheet(path, source)
        labels = [] if source.row_names is False else _label_columns(sheet)
        _check_size(path, len(sheet.rows), sheet.width - len(labels))
        weights = sheet.numbers([index for index in range(sheet.width) if index not in labels])
        names = sheet.column(labels[-1]) if labels else None
        skipped = [*sheet.skipped, *(f"names or row numbers (column {index + 1})" for index in labels)]
    _check_size(path, *weights.shape)
    summary = f"Read {len(weights)} tasks of {weights.shape[1]} weights from {path}.{_skipped(skipped)}"
    shown = tuple(" ".join(name.split()) or f"task {index}" for index, name in enumerate(names or [""] * len(weights)))
    return NamedTasks(linear_tasks(weights, noise_std=noise_std), shown, summary)


def _data_column(sheet: Sheet, given: str | None, flag: str, usual: re.Pattern, default: int) -> int:
    if given is not None:
        by_number = given.isdigit() and given not in (sheet.header or ())
        return tables.find_column(sheet.path, sheet.header, sheet.width, int(given) if by_number else given, flag)
    found = [index for index, name in enumerate(sheet.header or ()) if usual.fullmatch(name)]
    if len(found) > 1:
        raise InputError(
            f"{sheet.path} has both {sheet.column_name(found[0])} and {sheet.column_name(found[1])}. Give {flag}."
        )
    return found[0] if found else default


def _read_data(path: Path, source: TaskSource) -> NamedTasks:
    sheet = read_sheet(path, source)
    counters = [index for index in range(sheet.width) if sheet.counts_rows(index)]
    columns = [index for index in range(sheet.width) if index not in counters]
    if len(columns) < 3:
        raise InputError(f"{path} needs a task column, a feature and a target, but has {len(columns)} columns of data.")
    worded = [index for index in columns if not any(map(cells.is_number, sheet.column(index)))]
    task = _data_column(sheet, source.task_column, "--task_column", TASK_NAMES, (worded or columns)[0])
    others = [index for index in columns if index != task]
    target = _data_column(sheet, source.target_column, "--target_column", _TARGET_NAMES, others[-1])
    features = [index for index in others if index != target]
    if task == target:
        raise InputError("--task_column and --target_column name the same column.")
    members: dict[str, list[int]] = {}
    for index, row in enumerate(sheet.rows):
        if not row.cells[task]:
            raise InputError(f"{path}, row {row.number}, column {task + 1}: the task is missing.")
        members.setdefault(re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(row.cells[task].split())), []).append(index)
    values = sheet.numbers([*features, target])
    if len(members) > len(sheet.rows) / 2:
        raise InputError(f"{path}: {sheet.column_name(task)} hardly repeats, so it names no tasks. Give --task_column.")
    _check_size(path, len(members), len(features))
    tasks = fit_tasks(
        [values[rows, :-1] for rows in members.values()],
        [values[rows, -1] for rows in members.values()],
        task_names=list(members),
        feature_names=[sheet.column_name(index) for index in features],
    )
    summary = (
        f"Read {len(values):,} examples of {len(members)} tasks from {path}: the task is {sheet.column_name(task)}, "
        f"the target is {sheet.column_name(target)}, and there are {len(features)} features."
    )
    return NamedTasks(
        tasks,
        tuple(members),
        summary + _skipped([*sheet.skipped, *(f"row numbers (column {index + 1})" for index in counters)]),
    )


def read_tasks(source: TaskSource, noise_std: Sequence[float] | float | None = None) -> NamedTasks:
    if (source.weights is None) == (source.data is None):
        raise InputError("Give either --weights or --data.")
    if source.weights is not None:
        return _read_weights(Path(source.weights).expanduser(), source, 0.0 if noise_std is None else noise_std)
    if noise_std is not None:
        raise InputError("--data fits each task's noise, so it takes no --noise_std.")
    return _read_data(Path(str(source.data)).expanduser(), source)
