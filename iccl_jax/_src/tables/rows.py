"""Each task's examples, from a table with a row for each example."""

import dataclasses
import operator
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells, columns
from iccl_jax._src.tables.numeric import (
    numbers,
    read_numeric_table,
)
from iccl_jax._src.tables.reader import INCOMPLETE, CellTable, missing_rows, without_rows
from iccl_jax._src.tables.selection import (
    check_size,
    chosen_columns,
    find_column,
    in_words,
    left_out_in_words,
)
from iccl_jax._src.tables.sources import DataSource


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
    check_size(table.path, len(set(names)), 1, max_tasks)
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
    kept, listed = chosen_columns(table, source)
    if len(kept) < 3:
        raise InputError(
            f"{path} needs a task column, a feature and a target, but has {len(kept)} columns of "
            "data."
        )
    if source.target_column is not None:
        named_target: int | None = find_column(table, source.target_column, "`target_column`")
    else:
        named_target = None
    if has_classes and named_target is None:
        by_header = columns.by_header(table, kept, columns.is_class_header, "`target_column`")
        named_target = kept[-1] if by_header is None else by_header
    if source.task_column is None:
        candidates = [index for index in kept if not (has_classes and index == named_target)]
        task = columns.task_column(table, candidates, source.row_names)
    else:
        task = find_column(table, source.task_column, "`task_column`")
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
    check_size(path, len(groups), len(features), max_tasks)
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
        f"{len(features)} features: {in_words(table, features)}."
    )
    summary += f" The classes are {', '.join(classes):.500}." if classes else ""
    xs, ys = ([values[rows, part] for rows in groups.values()] for part in (np.s_[:-1], -1))
    feature_names = tuple(map(table.column_name, features))
    return TaskRows(
        xs,
        ys,
        tuple(groups),
        feature_names,
        summary + left_out_in_words(table, [task, target, *features]),
        classes,
    )
