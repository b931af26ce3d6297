"""Regression tasks from a user's table of weights, or of examples."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.predictors.one_layer import OneLayer
from iccl_jax._src.tables import columns
from iccl_jax._src.tables.numeric import (
    read_numeric_table,
)
from iccl_jax._src.tables.reader import CellTable
from iccl_jax._src.tables.rows import TaskRows, read_rows
from iccl_jax._src.tables.sources import TaskSource
from iccl_jax._src.tables.weights import read_npy, read_weights
from iccl_jax._src.tasks.fit import fit_tasks, has_offset
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.tasks import Tasks

_Source = TypeVar("_Source", bound=TaskSource)


@dataclasses.dataclass(frozen=True)
class NamedTasks:
    """`summary` says what was read and what was left out."""

    tasks: Tasks
    names: tuple[str, ...]
    summary: str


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
    read = read_npy if path.suffix.lower() == ".npy" else read_weights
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
