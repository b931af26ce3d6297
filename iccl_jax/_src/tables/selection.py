"""The columns that the user chose, and the words that say which were used."""

from collections.abc import Sequence
from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import columns
from iccl_jax._src.tables.numeric import (
    MAX_DIMS,
)
from iccl_jax._src.tables.reader import CellTable
from iccl_jax._src.tables.sources import DataSource


def check_size(path: Path, num_tasks: int, dims: int, max_tasks: int) -> None:
    if not 0 < num_tasks <= max_tasks:
        raise InputError(f"{path} has {num_tasks:,} tasks, but must have from 1 to {max_tasks:,}.")
    if not 0 < dims <= MAX_DIMS:
        raise InputError(
            f"{path} has {dims:,} columns of weights or features, but must have from 1 to "
            f"{MAX_DIMS:,}, with one number in each cell. If its columns were not told apart, "
            "give `delimiter`."
        )


def find_column(table: CellTable, given: str | int, flag: str) -> int:
    is_number = isinstance(given, int) or (given.isdecimal() and given not in (table.header or ()))
    return table.find(int(given) if is_number else given, flag)


def _filled_columns(table: CellTable) -> list[int]:
    return [
        index
        for index, column in enumerate(table.columns)
        if any(column) or (table.header and table.header[index])
    ]


def chosen_columns(table: CellTable, source: DataSource) -> tuple[list[int], list[int]]:
    """Returns the columns that are not ignored, and those of them that `columns` lists."""
    ignored = {
        find_column(table, given, "`ignore_columns`") for given in source.ignore_columns or ()
    }
    listed = dict.fromkeys(find_column(table, given, "`columns`") for given in source.columns or ())
    if both := ignored & set(listed):
        raise InputError(
            f"{table.column_name(min(both))} is in both `columns` and `ignore_columns`. Keep it "
            "in one."
        )
    return [index for index in _filled_columns(table) if index not in ignored], list(listed)


def in_words(table: CellTable, indices: Sequence[int]) -> str:
    if (
        not table.header
        and len(indices) > 3
        and list(indices) == list(range(indices[0], indices[-1] + 1))
    ):
        return f"columns {indices[0] + 1} to {indices[-1] + 1}"
    shown = ", ".join(map(table.column_name, indices[:40]))
    return shown + (f" and {len(indices) - 40:,} more" if len(indices) > 40 else "")


def left_out_in_words(table: CellTable, used: Sequence[int | None]) -> str:
    parts = table.left_out_rows()
    for index in sorted(set(_filled_columns(table)).difference(used)):
        parts.append(
            table.column_name(index)
            + ("" if columns.has_numbers(table.columns[index]) else " (no numbers)")
        )
    return f" Left out: {'; '.join(parts):.1000}." if parts else ""
