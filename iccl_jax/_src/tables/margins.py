"""Telling a table's rows of numbers from what surrounds them: titles, a header, totals and notes."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells, tables
from iccl_jax._src.tables.tables import Row

TASK_NAMES = re.compile(r"task([ _]?(name|id|no\.?|number))?|name|group", re.I)
INDEX_NAMES = re.compile(r"|unnamed: \d+(\.\d+)?|index|id|row|no\.?|nr\.?|#|\.\.\.1", re.I)
_TOTAL = re.compile(r"(grand |sub)?total(s|\b.*)|(sum|summe|gesamt|mean|average|avg)\W*", re.I)


def counts_up(values: Sequence[str]) -> bool:
    return any(list(values) == [str(start + n) for n in range(len(values))] for start in (0, 1))


def is_header(path: Path, first: Row, rest: Sequence[Row]) -> bool:
    corner, *others = first.cells
    below = [row.cells[0] for row in rest]
    if corner and corner not in below and (TASK_NAMES.fullmatch(corner) or INDEX_NAMES.fullmatch(corner)):
        return True
    named = others if others and not cells.is_number(corner) else first.cells
    numbers = [cell for cell in named if cells.is_number(cell)]
    if any(cell and cells.is_no_value(cell) for cell in named):
        return False
    if not numbers:
        # A word that starts like a number, such as 1.5x, is a slip in a row of data.
        return any(cells.is_word(cell) and not re.match(r"[+-]?[.,]?\d", cell) for cell in named)
    if not rest or any(map(cells.has_fraction, numbers)):
        return False
    has_blank_corner = not corner or all(len(row.cells) == len(first.cells) + 1 for row in rest)
    if has_blank_corner and (counts_up(below) or all(map(cells.is_word, below))):
        return True
    if len(numbers) < 2 or not counts_up(numbers):
        return False
    # pandas names columns 0, 1, 2, and writes every float with a point.
    are_all_floats = not any(cell.lstrip("-").isdigit() for row in rest for cell in row.cells[not corner :])
    if corner in ("0", "") and numbers[0] == "0" and are_all_floats:
        return True
    if len(numbers) == 2:
        return False
    raise InputError(
        f"{path}, row {first.number}, counts up as column numbers do, but may be data. Give --header=true or "
        "--header=false."
    )


def _is_title(row: Row, width: int, delimiter: str) -> bool:
    words = sum(map(cells.is_word, row.cells))
    if delimiter == " " and words > 1 and len(row.cells) not in (width, width - 1):
        # Unless it ends like a row of data, whose name then holds a space.
        return width < 3 or not all(map(cells.is_number, row.cells[1 - width :]))
    # A header may leave one cell empty, above a column of names.
    return words == sum(map(bool, row.cells)) and (words < width - 1 or (words == 1 < width and bool(row.cells[0])))


def table_rows(parsed: tables.Parsed) -> tuple[list[Row], list[int]]:
    """Returns the table's rows without empty margins, and the numbers of the title and note rows round it."""
    last = max(max(index for index, cell in enumerate(row.cells) if cell) for row in parsed.rows)
    first = min(min(index for index, cell in enumerate(row.cells) if cell) for row in parsed.rows)
    rows = [Row(row.number, row.cells[first : last + 1]) for row in parsed.rows]
    widths = collections.Counter(
        len("\0".join(r.cells).rstrip("\0").split("\0")) for r in rows if any(map(cells.is_number, r.cells))
    )
    width = max(widths, key=lambda size: (widths[size], size), default=len(rows[0].cells))
    start = next((i for i, row in enumerate(rows) if not _is_title(row, width, parsed.delimiter)), 0)
    while (
        width == 1
        and start + 1 < len(rows)
        and cells.is_word(rows[start].cells[0])
        and rows[start + 1].number > rows[start].number + 1
    ):
        start += 1
    stop = len(rows)
    # A note must follow an empty row: right under the table it may be a row that lacks its values.
    for index in reversed(range(start + 1, len(rows))):
        if not _is_title(rows[index], width, parsed.delimiter):
            break
        stop = index if rows[index].number > rows[index - 1].number + 1 else stop
    return rows[start:stop], [row.number for row in (*rows[:start], *rows[stop:])]


def rectangular(path: Path, header: list[str] | None, rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
    def extent(values: Sequence[str]) -> int:
        return max((index + 1 for index, cell in enumerate(values) if cell), default=0)

    if (
        header
        and not TASK_NAMES.fullmatch(header[0])
        and all(extent(row.cells) == extent(header) + 1 for row in rows)
        and not any(map(cells.has_fraction, (r.cells[0] for r in rows)))
    ):
        header = ["", *header]  # R leaves its column of row names unnamed.
    width = extent(header) if header else max(extent(row.cells) for row in rows)
    for row in rows:
        if extent(row.cells) > width:
            raise InputError(
                f"{path}, row {row.number}, has {extent(row.cells)} cells, but the header has {width}. Look for an "
                "unquoted decimal comma or thousands separator, or give --delimiter."
            )
    return header and header[:width], [Row(row.number, (row.cells + [""] * width)[:width]) for row in rows]


def may_be_totals(rows: Sequence[Row]) -> bool:
    *body, last = (row.cells for row in rows)
    if not body:
        return False
    if any(_TOTAL.fullmatch(cell) and cell != above for cell, above in zip(last[:2], body[-1], strict=False)):
        return True
    columns = [column for column in zip(*body, last, strict=True) if all(map(cells.is_number, column))]
    values = np.array([[cells.number(cell.replace(",", "."), ".") for cell in column] for column in columns]).T
    if not columns or not np.isfinite(values).all():
        return False
    # Small tables of zeros and ones add up by chance, so some column must have two other values in it.
    is_telling = ((values[:-1] != 0) & (abs(values[:-1]) != 1)).sum(axis=0).max() > 1 and values[-1].any()
    # A spreadsheet sums before it rounds, so the digits that it saves can be a little off.
    decimals = max(
        (len(found) for column in columns for cell in column for found in re.findall(r"[.,](\d+)", cell)), default=0
    )
    slack = len(rows) / 2 * 10.0**-decimals if decimals > 1 else 0
    return bool(is_telling and np.allclose(values[:-1].sum(axis=0), values[-1], rtol=1e-3, atol=slack + 1e-12))
