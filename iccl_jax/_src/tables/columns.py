"""What each column of a table of numbers is for: data, names, ids, notes or the target.

Where the user names no columns:

- One without numbers names the tasks, or is left out. `True` and `False` are no numbers.
- So does one of distinct whole numbers under a header such as `id` or `store_id`, or first under a
  blank one; and so does the index that pandas writes in a table without a header.
- Other numbers under such a header are refused, as are four or more whole numbers that rise in
  equal steps, and cells such as `12%` or `1.5 kg`.
- Any other numbers are data.
"""

import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells
from iccl_jax._src.tables.numeric import counts_up
from iccl_jax._src.tables.reader import CellTable

_ID_HEADER = re.compile(
    r"(?i:(.*[\W_])?(id|idx|uid)|id[\W_].*|key|level_\d"
    r"|__index_level_\d+__|row[ _]?(no|num|number))|.*[a-z]I[dD]"
)
_WHOLE = re.compile(r"([+-]?\d+)([.,]0+)?")
# Such as 12%, $3, 1.5 kg and [1, 2]. To leave them out as words would lose data.
_DRESSED_NUMBER = re.compile(
    r"[-+]?[$€£¥\[(] ?[-+]?\.?\d.*|[-+]?[\d.,]+ ?[%$€£¥]|[-+]?\d*[.,]\d+ ?[^\d.,]+"
)
_MIN_RUN = 4
is_target_header = re.compile("y|target|label|response|outcome", re.I).fullmatch
is_class_header = re.compile("y|target|label|response|outcome|class|category", re.I).fullmatch
# The rows of each task.
Groups = Collection[Sequence[int]]


def has_numbers(column: Sequence[str]) -> bool:
    is_dressed = any(column) and all(
        _DRESSED_NUMBER.fullmatch(cell) for cell in column if not cells.is_gap(cell)
    )
    return any(map(cells.is_number, column)) or (is_dressed and any(map(cells.is_word, column)))


def rises_evenly(column: Sequence[str], groups: Groups = ()) -> bool:
    """Whether whole numbers rise in equal steps, down the table or in each group of rows.

    They may start again.
    """
    if not all(map(_WHOLE.fullmatch, column)):
        return False
    values = np.array([float(cell.replace(",", ".")) for cell in column])

    def longest_run(part: np.ndarray) -> int:
        """Returns 0 if the steps differ."""
        steps = np.diff(part)
        starts = np.flatnonzero(part == part[0])
        rises = steps[part[1:] != part[0]]
        return (
            int(np.diff([*starts, len(part)]).max())
            if np.all((rises > 0) & (rises == rises[:1]))
            else 0
        )

    runs = [longest_run(values[list(rows)]) for rows in groups]
    return longest_run(values) >= _MIN_RUN or (all(runs) and max(runs, default=0) >= _MIN_RUN)


def is_id(table: CellTable, index: int, row_names: bool | None, groups: Groups = ()) -> bool | None:
    """Whether a column with numbers in it names or counts the rows.

    None if it may, or may be data.
    """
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
        return (
            True if (name or index == 0) and (is_distinct or rises_evenly(column, groups)) else None
        )
    if name is None and index == 0 and len(column) > 1 and counts_up(column):
        # pandas numbers the rows, and writes every float with a point.
        if not any(cell.lstrip("-").isdigit() for other in table.columns[1:] for cell in other):
            return True
        return None if len(column) > 2 else False
    return None if rises_evenly(column, groups) else False


def data_columns(
    table: CellTable, candidates: Sequence[int], row_names: bool | None, groups: Groups = ()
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
            remedy = "Give `row_names=true` or `row_names=false`. Or give" if index == 0 else "Give"
            raise InputError(
                f"{table.path}: {table.column_name(index)} "
                f"({', '.join(table.columns[index][:4]):.60}) may hold ids, or data. {remedy} "
                f"`ignore_columns={table.key(index)}` to leave it out, or list the data in "
                "`columns`."
            )
        if not verdict:
            found.append(index)
    return found


def names_column(table: CellTable, candidates: Sequence[int], row_names: bool | None) -> int | None:
    """Returns the candidate that best names the rows: by its header, else by its words, else by its
    ids.
    """
    worded = [index for index in candidates if any(map(cells.is_word, table.columns[index]))]
    ids = [
        index
        for index in candidates
        if has_numbers(table.columns[index]) and is_id(table, index, row_names)
    ]
    titled = [index for index in worded + ids if cells.is_task_header(table.column_name(index))]
    return next(iter(titled + worded + ids), None)


def _at_most_one(table: CellTable, found: Sequence[int], setting: str) -> int | None:
    if len(found) > 1:
        first, second = map(table.column_name, found[:2])
        raise InputError(f"{table.path} has both {first} and {second}. Give {setting}.")
    return found[0] if found else None


def by_header(
    table: CellTable, candidates: Sequence[int], is_usual: Callable[[str], object], setting: str
) -> int | None:
    return _at_most_one(
        table, [index for index in candidates if is_usual(table.column_name(index))], setting
    )


def task_column(table: CellTable, candidates: Sequence[int], row_names: bool | None) -> int:
    """Returns the column headed `task`, else that of words which repeat, else the first of numbers
    that is no index.
    """
    if (found := by_header(table, candidates, cells.is_task_header, "`task_column`")) is not None:
        return found
    numeric = [index for index in candidates if has_numbers(table.columns[index])]
    worded = [
        index
        for index in candidates
        if index not in numeric and any(map(cells.is_word, table.columns[index]))
    ]
    repeating = [
        index for index in worded if len(set(table.columns[index])) <= len(table.row_numbers) / 2
    ]
    if (found := _at_most_one(table, repeating, "`task_column`")) is not None:
        return found
    for index in numeric:
        column = table.columns[index]
        is_plain_index = index == 0 and (row_names or (table.header and not table.header[0]))
        if is_id(table, index, row_names) and (is_plain_index or len(set(column)) == len(column)):
            continue
        # 0, 1, 2, 3, 0, 1, 2, 3 may be tasks that take turns, or an index that starts again for
        # each task.
        if not rises_evenly(column):
            return index
        break
    raise InputError(
        f"Cannot tell which column of {table.path} names the tasks. Give `task_column`."
    )


def last_as_target(
    table: CellTable, candidates: Sequence[int], features: Sequence[int], groups: Groups
) -> int:
    """Returns the last column that is no id.

    Before a column of notes, a target and a feature look alike.
    """
    for index in reversed(candidates):
        verdict = is_id(table, index, None, groups)
        if verdict is False and index not in features and has_numbers(table.columns[index]):
            return index
        if not verdict:
            break
    raise InputError(
        f"The last column of {table.path} may not be the target. Give `target_column`."
    )
