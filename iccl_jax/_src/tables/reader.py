"""The one reader of users' tables, of numbers or of texts.

It finds the header and the rows among titles and notes.
"""

import dataclasses
import itertools
import operator
import statistics
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells
from iccl_jax._src.tables.formats import Sheet, read_grid
from iccl_jax._src.tables.options import Contents, Row, TableFormat

# The most rows or columns that may surround a table. Its shape is judged from this many rows too.
_SURROUNDINGS = 100
INCOMPLETE = "with a missing value"


@dataclasses.dataclass(frozen=True)
class CellTable:
    """Columns of equal length.

    Rows are numbered from 1, as in a spreadsheet, and `left_out` has those of the rest.
    """

    path: Path
    header: list[str] | None
    columns: list[tuple[str, ...]]
    row_numbers: list[int]
    delimiter: str
    comments: dict[int, str]
    left_out: dict[str, list[int]]

    def column_name(self, index: int) -> str:
        return self.header[index] if self.header and self.header[index] else f"column {index + 1}"

    def key(self, index: int) -> str | int:
        """Returns how a user can name the column in an option."""
        return self.header[index] if self.header and self.header[index].isidentifier() else index

    def left_out_rows(self) -> list[str]:
        def described(kind: str, rows: list[int]) -> str:
            counted = (
                f"{len(rows):,} {'row' if len(rows) == 1 else 'rows'} {kind}"
                if kind == INCOMPLETE
                else kind
            )
            return f"{counted} (row {', '.join(map(str, rows[:10]))}{', ...' if rows[10:] else ''})"

        return [described(kind, rows) for kind, rows in self.left_out.items() if rows]

    def find(self, column: str | int, option: str) -> int:
        """Returns the index of a column that `option` gave by its name or its 0-based number."""
        if isinstance(column, int):
            if not 0 <= column < len(self.columns):
                raise InputError(
                    f"{option} is column {column}, but {self.path} has only 0 to "
                    f"{len(self.columns) - 1}."
                )
            return column
        names = self.header or []
        wanted = cells.name(column)
        matches = [index for index, name in enumerate(names) if name == wanted]
        matches = matches or [
            index for index, name in enumerate(names) if name.casefold() == wanted.casefold()
        ]
        if len(matches) != 1:
            found = (
                f"its columns are {', '.join(map(repr, names)):.300}"
                if names
                else "it has no header"
            )
            count = f"{len(matches)} columns" if matches else "no column"
            raise InputError(
                f"{self.path} has {count} named {column!r}; {found}. Give {option} a name or a "
                "number."
            )
        return matches[0]


def missing_rows(
    table: CellTable, columns: Sequence[int], *, is_missing: Callable[[str], object]
) -> set[int]:
    """Returns the indices of the rows that lack a value in one of these columns."""
    found = set()
    for index in columns:
        gaps = set(filter(is_missing, set(table.columns[index])))
        found |= (
            {row for row, cell in enumerate(table.columns[index]) if cell in gaps}
            if gaps
            else set()
        )
    return found


def without_rows(table: CellTable, rows: Collection[int], kind: str) -> CellTable:
    """Leaves out the rows with these indices, and counts them under `kind`."""
    if not rows:
        return table
    kept = [row not in rows for row in range(len(table.row_numbers))]
    gone = [*table.left_out.get(kind, ()), *(table.row_numbers[row] for row in rows)]
    return dataclasses.replace(
        table,
        columns=[tuple(itertools.compress(column, kept)) for column in table.columns],
        row_numbers=list(itertools.compress(table.row_numbers, kept)),
        left_out=table.left_out | {kind: sorted(gone)},
    )


def _extent(row: Sequence[str]) -> int:
    """Returns the number of cells up to the last one that is filled."""
    return next((size for size in range(len(row), 0, -1) if row[size - 1]), 0)


def _unless_blank(cell: str) -> str:
    """A text keeps its indentation."""
    return "" if cell.isspace() else cell


def _filled_rows(path: Path, grid: Sheet, contents: Contents) -> tuple[list[int], list[Row]]:
    numbers = []
    rows = []
    strip = _unless_blank if contents.has_texts else str.strip
    for number, row in enumerate(grid.rows, 1):
        if len(row) > contents.max_columns + _SURROUNDINGS:
            raise InputError(
                f"{path} has {len(row):,} columns, but the limit is {contents.max_columns:,}. "
                "Keep fewer."
            )
        if any(stripped := tuple(map(strip, row))):
            numbers.append(number)
            rows.append(stripped)
            if len(rows) > contents.max_rows + _SURROUNDINGS:
                raise InputError(
                    f"{path} has too many rows: the limit is {contents.max_rows:,} tasks. Keep "
                    "fewer."
                )
    if not rows:
        raise InputError(f"{path} holds no rows.")
    return numbers, rows


def _span(
    numbers: list[int], rows: list[Row], delimiter: str, contents: Contents
) -> tuple[int, int]:
    """Returns where the table starts, below any titles, and where it stops, above any notes."""
    top = rows[:_SURROUNDINGS]
    extents = [_extent(row) for row in top if any(map(contents.is_value, row))]
    width = max(statistics.multimode(extents) or map(_extent, top))

    def follows_gap(index: int) -> bool:
        return index < len(rows) and numbers[index] > numbers[index - 1] + 1

    def is_prose(index: int) -> bool:
        row = rows[index]
        words = [cell for cell in row if cell and not contents.is_value(cell)]
        if delimiter == " " and len(words) > 1 and len(row) not in (width, width - 1):
            # Spaces cut a sentence into cells. If it ends like a row of data, it is one whose name
            # holds a space.
            return width < 3 or not all(map(contents.is_value, row[1 - width :]))
        if width == 1:
            return row[0] in words and follows_gap(index + 1)
        if len(words) < sum(map(bool, row)):
            return False
        # A header may lack one cell, above a column of names.
        return _extent(row) < width - 1 or (len(words) == 1 and bool(row[0] or width > 2))

    start = next((index for index in range(len(top)) if not is_prose(index)), 0)
    # A title that holds the delimiter shows only by the header below it, which fits the table
    # better.
    fitting = next(
        (i for i, row in enumerate(top) if _extent(row) == width and all(row[1:width])), 0
    )
    if fitting > start and contents.is_header(top[fitting], top[fitting + 1 :]):
        start = fitting
    # A note must follow an empty row: right under the table it may be a row that lacks its values.
    last_rows = itertools.takewhile(is_prose, range(len(rows) - 1, start, -1))
    return start, min(filter(follows_gap, last_rows), default=len(rows))


def _with_row_names(header: Row, rows: list[Row], contents: Contents) -> Row:
    """R gives its column of row names no cell in the header. Adds that cell."""
    if not rows or _extent(rows[0]) <= _extent(header):
        return header
    if contents.has_texts:
        names = header
        has_row_names = all(row[0].strip().isdigit() for row in rows)
    else:
        names = header[: _extent(header)]
        has_row_names = not (
            cells.is_task_header(header[0]) or any(cells.has_fraction(row[0]) for row in rows)
        )
    return (
        ("", *names)
        if has_row_names and all(_extent(row) == len(names) + 1 for row in rows)
        else header
    )


def read_table(path: Path, layout: TableFormat, contents: Contents) -> CellTable:
    return table_of(path, read_grid(path, layout, contents), layout, contents)


def table_of(path: Path, grid: Sheet, layout: TableFormat, contents: Contents) -> CellTable:
    """`path` only names the rows' origin in messages."""
    numbers, rows = _filled_rows(path, grid, contents)
    header = tuple(grid.header or ())
    left_out = {"comment": list(grid.comments)}
    if not header:
        if not contents.has_texts and not any(row[0] for row in rows):
            indent = min(next(index for index, cell in enumerate(row) if cell) for row in rows)
            rows = [row[indent:] for row in rows]
        start, stop = _span(numbers, rows, grid.delimiter, contents)
        below = rows[start + 1 : min(stop, start + _SURROUNDINGS)]
        has_header = (
            contents.is_header(rows[start], below) if layout.header is None else layout.header
        )
        if has_header is None:
            remedy = (
                "Set header = true or false."
                if contents.has_texts
                else "Give `header=true` or `header=false`."
            )
            raise InputError(
                f"{path}, row {numbers[start]}, may name the columns, or may be data. {remedy}"
            )
        left_out["title or note"] = numbers[:start] + numbers[stop:]
        if has_header:
            left_out["header"] = [numbers[start]]
            header = _with_row_names(rows[start], rows[start + 1 : stop], contents)
            start = start + 1
        numbers = numbers[start:stop]
        rows = rows[start:stop]
    if not rows:
        raise InputError(
            f"{path} holds no rows of data. Check the options for its delimiter and header."
        )
    width = len(header or rows[0])
    for number, row in zip(numbers, rows, strict=True):
        if any(row[width:]):
            for_texts = "Put quotes round a text that holds the delimiter, and set quotes = true."
            for_numbers = (
                "Look for an unquoted decimal comma or thousands separator, or give `delimiter`."
            )
            remedy = for_texts if contents.has_texts else for_numbers
            raise InputError(
                f"{path}, row {number}, has {_extent(row)} cells, but the first row has {width}. "
                f"{remedy}"
            )
    rows = [row if len(row) >= width else row + ("",) * (width - len(row)) for row in rows]
    columns = [tuple(map(operator.itemgetter(index), rows)) for index in range(width)]
    if numbers[-1] - numbers[0] >= len(numbers):
        left_out["empty"] = sorted(set(range(numbers[0], numbers[-1])) - {*numbers, *grid.comments})
    return CellTable(
        path,
        list(map(cells.name, header)) or None,
        columns,
        numbers,
        grid.delimiter,
        grid.comments,
        left_out,
    )
