"""Tasks' weights from a table or a NumPy file, with a row for each task."""

from pathlib import Path

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells, columns, files
from iccl_jax._src.tables.numeric import (
    MAX_BYTES,
    SUMMARY_NAME,
    numbers,
    read_numeric_table,
)
from iccl_jax._src.tables.selection import check_size, chosen_columns, in_words, left_out_in_words
from iccl_jax._src.tables.sources import TaskSource


def read_npy(path: Path, source: TaskSource, max_tasks: int) -> tuple[np.ndarray, list[str], str]:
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
    check_size(path, len(array), array.shape[1], max_tasks)
    for row, column in np.argwhere(~np.isfinite(array))[:1]:
        raise InputError(
            f"{path}, row {row + 1}, column {column + 1}: {array[row, column]} is not a finite "
            "number."
        )
    return np.array(array, float), [""] * len(array), "."


def read_weights(
    path: Path, source: TaskSource, max_tasks: int
) -> tuple[np.ndarray, list[str], str]:
    """Returns the weights, the tasks' names, and the end of the summary."""
    table = read_numeric_table(path, source, max_rows=max_tasks)
    kept, listed = chosen_columns(table, source)
    used = listed or columns.data_columns(table, kept, source.row_names)
    check_size(path, len(table.row_numbers), len(used), max_tasks)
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
    details = f": {in_words(table, used)}." + (
        "" if naming is None else f" Names: {table.column_name(naming)}."
    )
    return numbers(table, used, source), names, details + left_out_in_words(table, [*used, naming])
