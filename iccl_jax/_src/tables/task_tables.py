"""Regression tasks from a user's table of weights, or of examples."""

import contextlib
import dataclasses
import itertools
import operator
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.predictors.one_layer import OneLayer
from iccl_jax._src.tables import cells, columns, files
from iccl_jax._src.tables.numeric import (
    MAX_BYTES,
    MAX_DIMS,
    SUMMARY_NAME,
    numbers,
    read_numeric_table,
)
from iccl_jax._src.tables.options import TableFormat
from iccl_jax._src.tables.reader import INCOMPLETE, CellTable, missing_rows, without_rows
from iccl_jax._src.tasks.fit import fit_tasks, has_offset
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.tasks import Tasks


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSource(TableFormat):
    """A user's table of examples."""

    data: str | None = setting(
        None, help="A table of examples: a task column, features and a target."
    )
    task_column: str | int | None = setting(
        None, help="`data`: a name or 0-based number. Default: `task`, or the first."
    )
    target_column: str | int | None = setting(
        None, help="`data`: a name or 0-based number. Default: `y`, or the last."
    )
    columns: tuple[str | int, ...] | None = setting(
        None, help="The weights or features, by name or 0-based number."
    )
    ignore_columns: tuple[str | int, ...] | None = setting(
        None, help="Columns to leave out, by name or 0-based number."
    )
    intercept: bool | None = setting(
        None,
        help="`data`: allow each task an intercept, by centring its rows. Default: where a target "
        "has an offset.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSource(DataSource):
    """A user's tasks."""

    weights: str | None = setting(
        None, help="A table with a row of weights for each task, or a .npy file."
    )
    own_inputs: bool | None = setting(
        None,
        help="`data`: give each task its own inputs' mean and covariance. Default: true; but for "
        "predictors that need shared inputs, only where they plainly differ.",
    )


_Source = TypeVar("_Source", bound=TaskSource)


@dataclasses.dataclass(frozen=True)
class TaskRows:
    """Each task's examples.

    `summary` says what was read and done to it. `classes` names the labels, if any.
    """

    xs: Sequence[np.ndarray]
    ys: Sequence[np.ndarray]
    names: tuple[str, ...]
    features: tuple[str, ...]
    summary: str
    classes: tuple[str, ...] | None = None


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
            f"{path} has {dims:,} columns of weights or features, but must have from 1 to "
            f"{MAX_DIMS:,}, with one number in each cell. If its columns were not told apart, "
            "give `delimiter`."
        )


def _find(table: CellTable, given: str | int, flag: str) -> int:
    is_number = isinstance(given, int) or (given.isdecimal() and given not in (table.header or ()))
    return table.find(int(given) if is_number else given, flag)


def _filled_columns(table: CellTable) -> list[int]:
    return [
        index
        for index, column in enumerate(table.columns)
        if any(column) or (table.header and table.header[index])
    ]


def _choice(table: CellTable, source: DataSource) -> tuple[list[int], list[int]]:
    """Returns the columns that are not ignored, and those of them that `columns` lists."""
    ignored = {_find(table, given, "`ignore_columns`") for given in source.ignore_columns or ()}
    listed = dict.fromkeys(_find(table, given, "`columns`") for given in source.columns or ())
    if both := ignored & set(listed):
        raise InputError(
            f"{table.column_name(min(both))} is in both `columns` and `ignore_columns`. Keep it "
            "in one."
        )
    return [index for index in _filled_columns(table) if index not in ignored], list(listed)


def _names(table: CellTable, indices: Sequence[int]) -> str:
    if (
        not table.header
        and len(indices) > 3
        and list(indices) == list(range(indices[0], indices[-1] + 1))
    ):
        return f"columns {indices[0] + 1} to {indices[-1] + 1}"
    shown = ", ".join(map(table.column_name, indices[:40]))
    return shown + (f" and {len(indices) - 40:,} more" if len(indices) > 40 else "")


def _left_out(table: CellTable, used: Sequence[int | None]) -> str:
    parts = table.left_out_rows()
    for index in sorted(set(_filled_columns(table)).difference(used)):
        parts.append(
            table.column_name(index)
            + ("" if columns.has_numbers(table.columns[index]) else " (no numbers)")
        )
    return f" Left out: {'; '.join(parts):.1000}." if parts else ""


def _read_npy(path: Path, source: TaskSource, max_tasks: int) -> tuple[np.ndarray, list[str], str]:
    if source.columns or source.ignore_columns:
        raise InputError(
            f"`columns` and `ignore_columns` need a table. Save {path} as CSV, or with fewer "
            "columns."
        )
    files.require_file(path, MAX_BYTES)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a .npy file of numbers: {error}") from error
    if array.ndim != 2 or array.dtype.kind not in "iuf":
        raise InputError(
            f"{path} must hold real numbers as [tasks, dims], but has {array.dtype} of "
            f"{array.shape}."
        )
    _check_size(path, len(array), array.shape[1], max_tasks)
    for row, column in np.argwhere(~np.isfinite(array))[:1]:
        raise InputError(
            f"{path}, row {row + 1}, column {column + 1}: {array[row, column]} is not a finite "
            "number."
        )
    return np.array(array, float), [""] * len(array), "."


def _read_weights(
    path: Path, source: TaskSource, max_tasks: int
) -> tuple[np.ndarray, list[str], str]:
    """Returns the weights, the tasks' names, and the end of the summary."""
    table = read_numeric_table(path, source, max_rows=max_tasks)
    kept, listed = _choice(table, source)
    used = listed or columns.data_columns(table, kept, source.row_names)
    _check_size(path, len(table.row_numbers), len(used), max_tasks)
    naming = columns.names_column(table, sorted(set(kept) - set(used)), source.row_names)
    names = (
        [""] * len(table.row_numbers)
        if naming is None
        else list(map(cells.name, table.columns[naming]))
    )
    for number, name in zip(table.row_numbers, names, strict=True):
        if source.totals_row is None and SUMMARY_NAME.fullmatch(name):
            raise InputError(
                f"{path}, row {number}: {name!r} may sum up other rows. Remove it, or give "
                "`totals_row=false`."
            )
    details = f": {_names(table, used)}." + (
        "" if naming is None else f" Names: {table.column_name(naming)}."
    )
    return numbers(table, used, source), names, details + _left_out(table, [*used, naming])


def _names_in(column: Sequence[str]) -> list[str]:
    """A spreadsheet may have saved the name 1 as 1.0."""
    names = {cell: re.sub(r"^(-?\d+)[.,]0+$", r"\1", cells.name(cell)) for cell in set(column)}
    return [names[cell] for cell in column]


def _rows_by_task(table: CellTable, task: int, max_tasks: int) -> dict[str, list[int]]:
    column = table.columns[task]
    if len(set(column)) > len(column) / 2:
        raise InputError(
            f"{table.path}: {table.column_name(task)} hardly repeats, so it names no tasks. Give "
            "`task_column`."
        )
    names = _names_in(column)
    _check_size(table.path, len(set(names)), 1, max_tasks)
    groups: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        groups.setdefault(name, []).append(row)
    seen: dict[str, str] = {}
    for name in groups:
        if (
            twin := seen.setdefault(
                re.sub(r"[ _]|\.$", "", unicodedata.normalize("NFKC", name).casefold()), name
            )
        ) != name:
            raise InputError(
                f"{table.path}: are {twin!r} and {name!r} one task or two? Spell them alike, or "
                "rename one."
            )
    return groups


def _same_tasks(table: CellTable, task: int, before: dict[str, list[int]]) -> dict[str, list[int]]:
    """Groups the rows again, after the incomplete ones were left out."""
    groups: dict[str, list[int]] = {name: [] for name in before}
    for row, name in enumerate(_names_in(table.columns[task])):
        groups[name].append(row)
    for name in [name for name, rows in groups.items() if not rows][:1]:
        raise InputError(
            f"{table.path}: every row of task {name} lacks a value. Leave that column out with "
            "`ignore_columns`."
        )
    return groups


def _is_no_class(cell: str) -> bool:
    return bool(cells.is_missing(cell)) and cell.casefold() != "none"


def _classes(table: CellTable, target: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns each row's class as a number, and the classes' names in rising order."""
    labels = _names_in(table.columns[target])
    is_whole = all(re.fullmatch(r"-?\d+", label) for label in set(labels))
    names = sorted(set(labels), key=int if is_whole else str)
    if len(names) > len(labels) / 2:
        raise InputError(
            f"{table.path}: {table.column_name(target)} hardly repeats, so it holds no classes."
        )
    if len({name.casefold() for name in names}) < len(names):
        raise InputError(
            f"{table.path}: some classes differ only in their case ({', '.join(names):.200}). "
            "Spell them alike."
        )
    index = {name: number for number, name in enumerate(names)}
    return np.array([index[label] for label in labels], float), tuple(names)


def read_rows(source: DataSource, *, max_tasks: int, has_classes: bool = False) -> TaskRows:
    """Reads `source.data`. With `has_classes` the target holds labels, which may be words."""
    path = Path(source.data or "").expanduser()
    table = read_numeric_table(path, source)
    kept, listed = _choice(table, source)
    if len(kept) < 3:
        raise InputError(
            f"{path} needs a task column, a feature and a target, but has {len(kept)} columns of "
            "data."
        )
    if source.target_column is not None:
        named_target: int | None = _find(table, source.target_column, "`target_column`")
    else:
        named_target = None
    if has_classes and named_target is None:
        by_header = columns.by_header(table, kept, columns.is_class_header, "`target_column`")
        named_target = kept[-1] if by_header is None else by_header
    if source.task_column is None:
        candidates = [index for index in kept if not (has_classes and index == named_target)]
        task = columns.task_column(table, candidates, source.row_names)
    else:
        task = _find(table, source.task_column, "`task_column`")
    unnamed = missing_rows(table, [task], is_missing=operator.not_)
    if len(unnamed) == len(table.row_numbers):
        raise InputError(
            f"{path}: {table.column_name(task)} is empty in every row, so it names no tasks. "
            "Fill it in, or give `task_column`."
        )
    table = without_rows(table, unnamed, INCOMPLETE)
    groups = _rows_by_task(table, task, max_tasks)
    others = [index for index in kept if index != task]
    if named_target is not None:
        target = named_target
    elif (
        found := columns.by_header(table, others, columns.is_target_header, "`target_column`")
    ) is not None:
        target = found
    else:
        target = columns.last_as_target(table, others, listed, groups.values())
    if task == target:
        raise InputError("`task_column` and `target_column` name the same column.")
    candidates = [index for index in others if index != target]
    features = listed or columns.data_columns(table, candidates, source.row_names, groups.values())
    features = [index for index in features if index not in (task, target)]
    _check_size(path, len(groups), len(features), max_tasks)
    # A class may well be called None.
    incomplete = missing_rows(table, features, is_missing=cells.is_missing)
    incomplete |= missing_rows(
        table, [target], is_missing=_is_no_class if has_classes else cells.is_missing
    )
    if incomplete:
        table = without_rows(table, incomplete, INCOMPLETE)
        groups = _same_tasks(table, task, groups)
    if has_classes:
        labels, classes = _classes(table, target)
        values = np.column_stack([numbers(table, features, source), labels])
    else:
        values = numbers(table, [*features, target], source)
        classes = None
    summary = (
        f"Read {len(values):,} examples of {len(groups)} tasks from {path}: the task is "
        f"{table.column_name(task)}, the target is {table.column_name(target)}, and there are "
        f"{len(features)} features: {_names(table, features)}."
    )
    summary += f" The classes are {', '.join(classes):.500}." if classes else ""
    xs, ys = ([values[rows, part] for rows in groups.values()] for part in (np.s_[:-1], -1))
    feature_names = tuple(map(table.column_name, features))
    return TaskRows(
        xs,
        ys,
        tuple(groups),
        feature_names,
        summary + _left_out(table, [task, target, *features]),
        classes,
    )


def with_intercept(rows: TaskRows, intercept: bool | None) -> tuple[bool, str]:
    """Returns whether to centre each task's rows, and what to say if that was not asked for."""
    if intercept is not None or rows.classes:
        return bool(intercept), ""
    offset = [
        name
        for name, xs, ys in zip(rows.names, rows.xs, rows.ys, strict=True)
        if has_offset(xs, ys)
    ]
    remark = (
        f" The targets of {', '.join(offset):.200} have an offset, so each task's rows are centred."
    )
    return (True, remark) if offset else (False, "")


def fitted(rows: TaskRows, source: TaskSource) -> NamedTasks:
    intercept, remark = with_intercept(rows, source.intercept)
    tasks = fit_tasks(
        rows.xs,
        rows.ys,
        task_names=rows.names,
        feature_names=rows.features,
        intercept=intercept,
        own_inputs=source.own_inputs,
    )
    inputs = (
        " Each task has its own inputs."
        if tasks.has_own_probes
        else " The tasks' inputs are pooled."
    )
    return NamedTasks(tasks, rows.names, rows.summary + remark + inputs)


def for_predictor(source: _Source, predictor: object) -> _Source:
    """The one-layer theory is exact for each task's own inputs, so for it they are the default."""
    takes_own_inputs = predictor in (None, "one_layer") or isinstance(predictor, OneLayer)
    is_open = source.data is not None and source.own_inputs is None
    return dataclasses.replace(source, own_inputs=True) if is_open and takes_own_inputs else source


def read_tasks(
    source: TaskSource, noise_std: Sequence[float] | float | None = None, *, max_tasks: int = 4096
) -> NamedTasks:
    """Reads `source.weights` or `source.data`.

    More than `max_tasks` tasks are refused before any is converted.
    """
    if (source.weights is None) == (source.data is None):
        raise InputError("Give either `weights` or `data`.")
    path = Path(source.weights or source.data or "").expanduser()
    if source.data is not None:
        if noise_std is not None:
            raise InputError("`data` fits each task's noise, so it takes no `noise_std`.")
        return fitted(read_rows(source, max_tasks=max_tasks), source)
    for flag in ("intercept", "own_inputs"):
        if getattr(source, flag):
            raise InputError(f"`{flag}` needs `data`: `weights` are not fitted.")
    read = _read_npy if path.suffix.lower() == ".npy" else _read_weights
    weights, names, details = read(path, source, max_tasks)
    return NamedTasks(
        linear_tasks(weights, noise_std=0.0 if noise_std is None else noise_std),
        tuple(name or f"task {index}" for index, name in enumerate(names)),
        f"Read {len(weights)} tasks of {weights.shape[1]} weights from {path}{details}",
    )


def _possible_columns(table: CellTable, source: TaskSource) -> Iterator[TaskSource]:
    """Yields `source` with all columns of numbers as data, and with each choice of its possible ids
    left out.
    """
    numeric = [index for index, column in enumerate(table.columns) if columns.has_numbers(column)]
    doubtful = [
        index for index in numeric if columns.is_id(table, index, source.row_names) is not False
    ][:4]
    has_named_target = source.target_column is not None or any(
        map(columns.is_target_header, table.header or ())
    )
    for size in range(len(doubtful) + 1):
        for left_out in itertools.combinations(doubtful, size):
            if kept := tuple(index for index in numeric if index not in left_out):
                target = source.target_column if has_named_target else kept[-1]
                yield dataclasses.replace(source, columns=kept, target_column=target)


def readings_with_ids(source: TaskSource, noise_std: float | None) -> Iterator[NamedTasks]:
    """Yields the usual reading of a table, and then those in which ids, a header of numbers or
    totals count as data.
    """
    path = Path(source.weights or source.data or "").expanduser()
    source = dataclasses.replace(
        source, intercept=bool(source.intercept), own_inputs=bool(source.own_inputs)
    )
    with contextlib.suppress(InputError):
        yield read_tasks(source, noise_std)
    for header, totals_row in dict.fromkeys(
        itertools.product((source.header, False), (source.totals_row, False))
    ):
        layout = dataclasses.replace(source, header=header, totals_row=totals_row)
        with contextlib.suppress(InputError):
            for candidate in _possible_columns(read_numeric_table(path, layout), layout):
                with contextlib.suppress(InputError):
                    yield read_tasks(candidate, noise_std)
