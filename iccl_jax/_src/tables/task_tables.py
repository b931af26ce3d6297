"""Regression tasks from a user's table of weights, or of examples."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.tables import cells, files
from iccl_jax._src.tables.columns import data_columns, has_numbers, is_id, rises_evenly
from iccl_jax._src.tables.numeric import MAX_BYTES, MAX_DIMS, numbers, read_numeric_table
from iccl_jax._src.tables.options import TableFormat
from iccl_jax._src.tables.reader import Table
from iccl_jax._src.tasks.fit import DataWarning, fit_tasks
from iccl_jax._src.tasks.tasks import Tasks, linear_tasks

_is_target_header = re.compile("y|target|label|response|outcome", re.I).fullmatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSource(TableFormat):
    """A user's tasks."""

    weights: str | None = setting(None, help="A table with a row of weights for each task, or a .npy file.")
    data: str | None = setting(None, help="A table of examples: a task column, features and a target.")
    task_column: str | None = setting(None, help="--data: a name or 0-based number. Default: `task`, or the first.")
    target_column: str | None = setting(None, help="--data: a name or 0-based number. Default: `y`, or the last.")
    columns: tuple[str, ...] | None = setting(None, help="The weights or features, by name or 0-based number.")
    ignore_columns: tuple[str, ...] | None = setting(None, help="Columns to leave out, by name or 0-based number.")
    intercept: bool = setting(False, help="--data: fit each task with an intercept, by centring its rows.")


@dataclasses.dataclass(frozen=True)
class NamedTasks:
    """`summary` says what was read and what was left out."""

    tasks: Tasks
    names: tuple[str, ...]
    summary: str


def _check_size(path: Path, num_tasks: int, dims: int, max_tasks: int) -> None:
    if not 0 < num_tasks <= max_tasks:
        raise InputError(f"{path} has {num_tasks:,} tasks, but must have from 1 to {max_tasks:,}.")
    if not 0 < dims <= MAX_DIMS:
        raise InputError(
            f"{path} has {dims:,} columns of weights or features, but must have from 1 to {MAX_DIMS:,}, with one number "
            "in each cell. If its columns were not told apart, give --delimiter."
        )


def _find(table: Table, given: str | int, flag: str) -> int:
    name = str(given)
    return table.find(int(name) if name.isdecimal() and name not in (table.header or ()) else name, flag)


def _choice(table: Table, source: TaskSource) -> tuple[list[int], list[int]]:
    """Returns the columns that are not ignored, and those of them that --columns lists."""
    ignored = {_find(table, given, "--ignore_columns") for given in source.ignore_columns or ()}
    listed = dict.fromkeys(_find(table, given, "--columns") for given in source.columns or ())
    if both := ignored & set(listed):
        raise InputError(f"{table.column_name(min(both))} is in both --columns and --ignore_columns. Keep it in one.")
    filled = [i for i, column in enumerate(table.columns) if any(column) or (table.header and table.header[i])]
    return [index for index in filled if index not in ignored], list(listed)


def _names(table: Table, indices: Sequence[int]) -> str:
    shown = ", ".join(map(table.column_name, indices[:40]))
    return shown + (f" and {len(indices) - 40:,} more" if len(indices) > 40 else "")


def _left_out(table: Table, used: Sequence[int]) -> str:
    parts = [f"{kind} (row {', '.join(map(str, rows)):.60})" for kind, rows in table.left_out.items() if rows]
    for index in sorted(set(_choice(table, TaskSource())[0]) - set(used)):
        parts.append(table.column_name(index) + ("" if has_numbers(table.columns[index]) else " (no numbers)"))
    return f" Left out: {'; '.join(parts):.1000}." if parts else ""


def _read_npy(path: Path, source: TaskSource, max_tasks: int) -> tuple[np.ndarray, list[str], str]:
    if source.columns or source.ignore_columns:
        raise InputError(f"--columns and --ignore_columns need a table. Save {path} as CSV, or with fewer columns.")
    files.read_bytes(path, MAX_BYTES)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a .npy file of numbers: {error}") from error
    if array.ndim != 2 or array.dtype.kind not in "iuf":
        raise InputError(f"{path} must hold real numbers as [tasks, dims], but has {array.dtype} of {array.shape}.")
    _check_size(path, len(array), array.shape[1], max_tasks)
    for row, column in np.argwhere(~np.isfinite(array))[:1]:
        raise InputError(f"{path}, row {row + 1}, column {column + 1}: {array[row, column]} is not a finite number.")
    return np.array(array, float), [""] * len(array), "."


def _read_weights(path: Path, source: TaskSource, max_tasks: int) -> tuple[np.ndarray, list[str], str]:
    """Returns the weights, the tasks' names, and the end of the summary."""
    table = read_numeric_table(path, source, max_rows=max_tasks)
    kept, listed = _choice(table, source)
    used = listed or data_columns(table, kept, source.row_names)
    _check_size(path, len(table.row_numbers), len(used), max_tasks)
    rest = sorted(set(kept) - set(used))
    worded = [index for index in rest if any(map(cells.is_word, table.columns[index]))]
    ids = [index for index in rest if has_numbers(table.columns[index]) and is_id(table, index, source.row_names)]
    titled = [index for index in worded + ids if cells.is_task_header(table.column_name(index))]
    naming = (titled + worded + ids)[:1]
    names = list(map(cells.name, table.columns[naming[0]])) if naming else [""] * len(table.row_numbers)
    details = f": {_names(table, used)}." + (f" Names: {_names(table, naming)}." if naming else "")
    return numbers(table, used, source), names, details + _left_out(table, used + naming)


def _only(table: Table, found: Sequence[int], flag: str) -> int | None:
    if len(found) > 1:
        raise InputError(
            f"{table.path} has both {_names(table, found[:1])} and {_names(table, found[1:2])}. Give {flag}."
        )
    return found[0] if found else None


def _named_column(table: Table, kept: list[int], given: str | None, flag: str, is_usual: Callable) -> int | None:
    if given is not None:
        return _find(table, given, flag)
    return _only(table, [index for index in kept if is_usual(table.column_name(index))], flag)


def _unnamed_task_column(table: Table, kept: list[int], row_names: bool | None) -> int:
    """Returns the column of words that repeat, or else the first one of numbers that is no index."""
    worded = [i for i in kept if not has_numbers(table.columns[i]) and any(map(cells.is_word, table.columns[i]))]
    repeating = [index for index in worded if len(set(table.columns[index])) <= len(table.row_numbers) / 2]
    if (found := _only(table, repeating, "--task_column")) is not None:
        return found
    for index in (index for index in kept if has_numbers(table.columns[index])):
        column = table.columns[index]
        is_plain_index = index == 0 and (row_names or (table.header and not table.header[0]))
        if is_id(table, index, row_names) and (is_plain_index or len(set(column)) == len(column)):
            continue
        if rises_evenly(column):
            break
        return index
    raise InputError(f"Cannot tell which column of {table.path} names the tasks. Give --task_column.")


def _rows_by_task(table: Table, task: int) -> dict[str, list[int]]:
    column = table.columns[task]
    if len(spellings := set(column)) > len(column) / 2:
        raise InputError(
            f"{table.path}: {table.column_name(task)} hardly repeats, so it names no tasks. Give --task_column."
        )
    names = {cell: re.sub(r"^(\d+)[.,]0+$", r"\1", cells.name(cell)) for cell in spellings}
    groups: dict[str, list[int]] = {}
    for row, cell in enumerate(column):
        groups.setdefault(names[cell], []).append(row)
    if "" in groups:
        raise InputError(
            f"{table.path}, row {table.row_numbers[groups[''][0]]}, column {task + 1}: the task is missing."
        )
    seen: dict[str, str] = {}
    for name in groups:
        if (twin := seen.setdefault(re.sub("[ _]", "", name.casefold()), name)) != name:
            message = f"{table.path}: {twin!r} and {name!r} are read as two tasks. If they are one, spell them alike."
            warnings.warn(message, DataWarning, stacklevel=2)
    return groups


def _read_data(path: Path, source: TaskSource, max_tasks: int) -> NamedTasks:
    table = read_numeric_table(path, source)
    kept, listed = _choice(table, source)
    if len(kept) < 3:
        raise InputError(f"{path} needs a task column, a feature and a target, but has {len(kept)} columns of data.")
    task = _named_column(table, kept, source.task_column, "--task_column", cells.is_task_header)
    task = _unnamed_task_column(table, kept, source.row_names) if task is None else task
    groups = _rows_by_task(table, task)
    target = _named_column(table, kept, source.target_column, "--target_column", _is_target_header)
    if task == target:
        raise InputError("--task_column and --target_column name the same column.")
    others = [index for index in kept if index not in (task, target)]
    if target is None:
        verdicts = ((index, is_id(table, index, source.row_names, groups.values())) for index in reversed(others))
        target, verdict = next((pair for pair in verdicts if not pair[1]), (task, None))
        if verdict is None or target in listed or not has_numbers(table.columns[target]):
            raise InputError(
                f"{path}: the last column, {table.column_name(target)}, may not be the target. Give --target_column."
            )
    features = listed or data_columns(table, others, source.row_names, groups.values())
    features = [index for index in features if index not in (task, target)]
    _check_size(path, len(groups), len(features), max_tasks)
    values = numbers(table, [*features, target], source)
    tasks = fit_tasks(
        [values[rows, :-1] for rows in groups.values()],
        [values[rows, -1] for rows in groups.values()],
        task_names=list(groups),
        feature_names=list(map(table.column_name, features)),
        intercept=source.intercept,
    )
    summary = (
        f"Read {len(values):,} examples of {len(groups)} tasks from {path}: the task is {table.column_name(task)}, the "
        f"target is {table.column_name(target)}, and there are {len(features)} features: {_names(table, features)}."
    )
    return NamedTasks(tasks, tuple(groups), summary + _left_out(table, [task, target, *features]))


def read_tasks(
    source: TaskSource, noise_std: Sequence[float] | float | None = None, *, max_tasks: int = 4096
) -> NamedTasks:
    """Reads `source.weights` or `source.data`, and refuses more than `max_tasks` tasks before it reads their numbers."""
    if (source.weights is None) == (source.data is None):
        raise InputError("Give either --weights or --data.")
    path = Path(source.weights or source.data or "").expanduser()
    if source.data is not None:
        if noise_std is not None:
            raise InputError("--data fits each task's noise, so it takes no --noise_std.")
        return _read_data(path, source, max_tasks)
    if source.intercept:
        raise InputError("--intercept needs --data: --weights are not fitted.")
    weights, names, details = (_read_npy if path.suffix.lower() == ".npy" else _read_weights)(path, source, max_tasks)
    return NamedTasks(
        linear_tasks(weights, noise_std=0.0 if noise_std is None else noise_std),
        tuple(name or f"task {index}" for index, name in enumerate(names)),
        f"Read {len(weights)} tasks of {weights.shape[1]} weights from {path}{details}",
    )
