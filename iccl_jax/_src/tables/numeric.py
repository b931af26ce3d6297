"""What is particular to a table of numbers: its header, its totals and its decimal mark."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells
from iccl_jax._src.tables.options import DECIMAL_MARKS, Contents, Row, TableFormat
from iccl_jax._src.tables.reader import CellTable, read_table, without_rows

MAX_BYTES = 32 * 2**20
MAX_DIMS = 4096
SUMMARY_NAME = re.compile(
    r"(grand |sub)?total(s|\b.*)|(sum|summe|gesamt|means?|average|avg|median"
    r"|std\W*(dev)?|st\W*dev|sd|variance"
    r"|standard (deviation|error))\W*",
    re.I,
)
# These also name tasks, so they count only beside one of the above.
_BESIDE_SUMMARY = re.compile(r"min(imum)?|max(imum)?|count|n|var|se|sem|range|\d+%", re.I)


def counts_up(values: Sequence[str]) -> bool:
    return any(
        all(value == str(number) for number, value in enumerate(values, start)) for start in (0, 1)
    )


def _is_header(first: Row, below: Sequence[Row]) -> bool | None:
    corner = first[0]
    first_column = [row[0] for row in below]
    if (
        corner
        and corner not in first_column
        and (cells.is_task_header(corner) or cells.is_index_header(corner))
    ):
        return True
    named = first[1:] if any(first[1:]) and not cells.is_number(corner) else first
    numbers = list(filter(cells.is_number, named))
    if any(cell and cells.is_gap(cell) for cell in named):
        return False
    if not numbers:
        # A word that starts like a number, such as 1.5x, is a slip in a row of data.
        return any(cells.is_word(cell) and not re.match(r"[+-]?[.,]?\d", cell) for cell in named)
    if not below or any(map(cells.has_fraction, numbers)):
        return False
    has_blank_corner = not corner or all(len(row) == len(first) + 1 for row in below)
    if has_blank_corner and (counts_up(first_column) or all(map(cells.is_word, first_column))):
        return True
    if not all(map(str.isdecimal, numbers)):
        return False
    # pandas names columns 0, 1, 2, and writes every float with a point.
    has_whole_numbers = any(
        cell.lstrip("-").isdigit() for row in below for cell in row[0 if corner else 1 :]
    )
    if numbers[0] == "0" and counts_up(numbers) and not has_whole_numbers:
        return True if corner in ("0", "") and len(numbers) > 1 else None
    # Lags and years stand in order, as whole numbers above fractions. Two small ones often do so by
    # chance.
    values = list(map(float, numbers))
    is_in_order = sorted(set(values)) in (values, values[::-1])
    is_telling = len(values) > 2 or (len(values) == 2 and max(values) > 6)
    stands_out = all(any(map(cells.has_fraction, row)) for row in below) or all(
        1900 < year < 2100 for year in values
    )
    return None if is_telling and is_in_order and (stands_out or counts_up(numbers)) else False


def _ends_in_sums(table: CellTable) -> bool:
    is_telling = False
    for column in table.columns:
        if not all(map(cells.is_number, column)):
            continue
        *values, total = (cells.number(cell.replace(",", "."), ".") for cell in column)
        # A spreadsheet sums before it rounds, so the digits that it saves can be a little off.
        decimals = max(map(len, re.findall(r"[.,](\d+)", " ".join(column))), default=0)
        slack = len(column) / 2 * 10.0**-decimals if decimals > 1 else 1e-12
        if not math.isclose(sum(values), total, rel_tol=1e-3, abs_tol=slack):
            return False
        # Zeros and ones add up by chance.
        is_telling |= total != 0 and sum(abs(value) not in (0, 1) for value in values) > 1
    return is_telling


def _without_totals(table: CellTable, totals_row: bool | None) -> CellTable:
    """Returns the table without its last rows of totals or statistics, and refuses where the user
    has not said.
    """

    def is_named(row: int, pattern: re.Pattern[str]) -> bool:
        outer_columns = table.columns[:2] + table.columns[-1:]
        return any(
            pattern.fullmatch(column[row]) and column[row] != column[row - 1]
            for column in outer_columns
        )

    upwards = range(len(table.row_numbers) - 1, 0, -1)
    ending = list(
        itertools.takewhile(
            lambda row: is_named(row, SUMMARY_NAME) or is_named(row, _BESIDE_SUMMARY), upwards
        )
    )
    has_summary = any(is_named(row, SUMMARY_NAME) for row in ending)
    stop = min(ending) if has_summary else len(table.row_numbers) - 1
    if totals_row is None and (has_summary or _ends_in_sums(table)):
        raise InputError(
            f"{table.path}, from row {table.row_numbers[stop]}, looks like totals or statistics "
            "of the rows above. Give `totals_row=true` to skip them, or `totals_row=false` to "
            "read them as data."
        )
    if not totals_row:
        return table
    if stop == 0:
        raise InputError(f"{table.path} has only one row, and `totals_row` skips it.")
    columns = [column[:stop] for column in table.columns]
    left_out = {"totals": table.row_numbers[stop:]}
    return dataclasses.replace(
        table,
        columns=columns,
        row_numbers=table.row_numbers[:stop],
        left_out=table.left_out | left_out,
    )


def _without_units(table: CellTable) -> CellTable:
    """Leaves out a row under the header that has words, such as kg, above columns of numbers, and
    no number.
    """
    if table.header is None or len(table.row_numbers) < 2:
        return table
    above_numbers = [column[0] for column in table.columns if cells.is_number(column[1])]
    # A word that starts like a number, such as 1.5x, is a slip in a row of data.
    has_number = any(re.match(r"[+\-\u2212]?[.,]?\d(?!/)", cell) for cell in above_numbers)
    return (
        without_rows(table, [0], "units")
        if any(map(cells.is_word, above_numbers)) and not has_number
        else table
    )


def read_numeric_table(path: Path, layout: TableFormat, max_rows: int = MAX_BYTES) -> CellTable:
    contents = Contents(
        is_value=lambda cell: bool(cell) and not cells.is_word(cell),
        is_header=_is_header,
        max_bytes=MAX_BYTES,
        max_parquet_bytes=MAX_BYTES,
        max_rows=max_rows,
        max_columns=MAX_DIMS,
    )
    table = read_table(path, layout, contents)
    for number, line in table.comments.items():
        name, *values = words = [word.strip() for word in line.split(table.delimiter or "\n")]
        is_row = len(words) == len(table.columns) > 1 and all(map(cells.is_number, values))
        if (
            is_row
            and layout.comments is None
            and cells.is_word(table.columns[0][0])
            and not name.startswith("# ")
        ):
            raise InputError(
                f"{path}, row {number}, may be a comment or the task {name!r}. Give "
                "`comments=true` or false."
            )
    # NumPy saves a header as a comment.
    above = table.comments.get(table.row_numbers[0] - 1, "").lstrip("# ")
    words = list(map(cells.name, above.split(table.delimiter or " ")))
    if (
        table.header is None
        and len(words) == len(table.columns)
        and any(map(cells.is_task_header, words))
    ):
        table = dataclasses.replace(table, header=words)
    return _without_totals(_without_units(table), layout.totals_row)


def _decimal_mark(table: CellTable, indices: Sequence[int]) -> str:
    """Returns the mark that the columns use, and refuses where it may separate thousands."""
    marks = ".," + cells.GROUPING
    # Points beside semicolons may well separate thousands; elsewhere they are decimal unless
    # another mark appears.
    doubtful = re.compile(f"[{marks if table.delimiter == ';' else marks[1:]}]")
    if not any(doubtful.search("".join(table.columns[index])) for index in indices):
        return "."
    numbers = [cell for index in indices for cell in table.columns[index] if cells.is_number(cell)]
    marked = list(filter(re.compile(f"[{marks}]").search, numbers))
    used = set("".join(marked)) & set(marks)
    for mark, other in (".,", ",."):
        if used == {mark} and not all(map(cells.WITH_THOUSANDS[other].fullmatch, marked)):
            return mark
    # A cell such as 1,234.5 or 1 234,5 shows which mark is which.
    possible = [
        mark
        for mark in ".,"
        if not any(math.isnan(cells.number(cell, mark)) for cell in set(marked))
    ]
    if len(possible) == 1 and any(len(set(cell) & set(marks)) > 1 for cell in marked):
        return possible[0]
    grouped = (
        cell for cell in marked if any(one.fullmatch(cell) for one in cells.WITH_THOUSANDS.values())
    )
    if not (cell := next(filter(doubtful.search, itertools.chain(grouped, marked)), None)):
        return "."
    row = next(
        table.row_numbers[table.columns[i].index(cell)] for i in indices if cell in table.columns[i]
    )
    raise InputError(
        f"{table.path}, row {row}: {cell!r} may hold a thousands separator or a decimal mark. "
        "Give `decimal=point` or `decimal=comma`; the other mark then separates thousands. If the "
        "cell is really two, give `delimiter`."
    )


def numbers(table: CellTable, indices: Sequence[int], layout: TableFormat) -> np.ndarray:
    """Returns those columns as `[rows, columns]`, and refuses a cell that is not a
    finite number.
    """
    mark = DECIMAL_MARKS[layout.decimal] if layout.decimal else _decimal_mark(table, indices)
    values = np.column_stack(
        [[cells.number(cell, mark) for cell in table.columns[index]] for index in indices]
    )
    if np.isfinite(values).all():
        return values
    row, position = np.argwhere(~np.isfinite(values))[0]
    index = indices[position]
    cell = table.columns[index][row]
    name = f" ({table.header[index]})" if table.header else ""
    found = f"{cell!r:.60} is not a finite number" if cell else "the value is missing"
    remedy = f"Mend the cell, or give `ignore_columns={table.key(index)}`."
    if row == 0:
        remedy += (
            " If that row names the columns, give `header`, and start any line above it with #."
        )
    if index == 0 and cell:
        remedy += " If that column holds names, give `row_names`."
    raise InputError(
        f"{table.path}, row {table.row_numbers[row]}, column {index + 1}{name}: {found}. {remedy}"
    )
