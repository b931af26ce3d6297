"""Which columns of a table of numbers are data, and which are names, ids or notes."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells
from iccl_jax._src.tables.numeric import counts_up
from iccl_jax._src.tables.reader import Table

_ID_HEADER = re.compile(
    r"(?i:(.*[\W_])?(id|idx|uid)|id[\W_].*|key|level_\d|__index_level_\d+__|row[ _]?(no|num|number))|.*[a-z]I[dD]"
)
_WHOLE = re.compile(r"([+-]?\d+)([.,]0+)?")
# Such as 12%, $3, 1.5 kg and [1, 2]. To leave them out as words would lose data.
_DRESSED_NUMBER = re.compile(r"[-+]?[$€£¥\[(] ?[-+]?\.?\d.*|[-+]?[\d.,]+ ?[%$€£¥]|[-+]?\d*[.,]\d+ ?[^\d.,]+")
_MIN_RUN = 4


def has_numbers(column: Sequence[str]) -> bool:
    return (
        any(map(cells.is_number, column)) or all(map(_DRESSED_NUMBER.fullmatch, filter(None, column))) and any(column)
    )


def rises_evenly(column: Sequence[str], groups: Collection[Sequence[int]] = ()) -> bool:
    """Whether whole numbers rise in equal steps, down the table or in each group of rows. They may start again."""
    if not all(map(_WHOLE.fullmatch, column)):
        return False
    values = np.array([float(cell.replace(",", ".")) for cell in column])

    def longest_run(part: np.ndarray) -> int:
        """Returns 0 if the steps differ."""
        steps, starts = np.diff(part), np.flatnonzero(part == part[0])
        rises = steps[part[1:] != part[0]]
        return int(np.diff([*starts, len(part)]).max()) if np.all((rises > 0) & (rises == rises[:1])) else 0

    runs = [longest_run(values[list(rows)]) for rows in groups]
    return longest_run(values) >= _MIN_RUN or (all(runs) and max(runs, default=0) >= _MIN_RUN)


def is_id(table: Table, index: int, row_names: bool | None, groups: Collection[Sequence[int]] = ()) -> bool | None:
    """Whether a column with numbers in it names or counts the rows. None if it may, or may be data."""
    column = table.columns[index]
    if index == 0 and row_names is not None:
        return row_names
    if len(table.columns) == 1:
        return False
    name = table.header[index] if table.header else None
    if name is not None and cells.is_task_header(name):
        is_name = not any(map(cells.has_fraction, column)) or any(map(cells.is_word, column))
        return True if is_name and not groups else None
    if name is not None and (cells.is_index_header(name) or _ID_HEADER.fullmatch(name)):
        is_distinct = not any(map(cells.has_fraction, column)) and len(set(column)) == len(column)
        return True if (name or index == 0) and (is_distinct or rises_evenly(column, groups)) else None
    if name is None and index == 0 and len(column) > 1 and counts_up(column):
        # pandas numbers the rows, and writes every float with a point.
        if not any(cell.lstrip("-").isdigit() for other in table.columns[1:] for cell in other):
            return True
        return None if len(column) > 2 else False
    return None if rises_evenly(column, groups) else False


def data_columns(
    table: Table, candidates: Sequence[int], row_names: bool | None, groups: Collection[Sequence[int]] = ()
) -> list[int]:
    """Returns the candidates that hold data, and refuses one that may be an id."""
    found = []
    for index in candidates:
        # In a lone row, a word after the first cell is more likely a slip than a note.
        may_be_slip = index > 0 and len(table.row_numbers) == 1 and not table.header
        is_forced = index == 0 and row_names is False
        if not (has_numbers(table.columns[index]) or may_be_slip or is_forced):
            continue
        verdict = is_id(table, index, row_names, groups)
        if verdict is None:
            remedy = "Give --row_names=true or --row_names=false. Or give" if index == 0 else "Give"
            raise InputError(
                f"{table.path}: {table.column_name(index)} ({', '.join(table.columns[index][:4]):.60}) may hold ids, or "
                f"data. {remedy} --ignore_columns={index} to leave it out, or list the columns of data in --columns."
            )
        if not verdict:
            found.append(index)
    return found
