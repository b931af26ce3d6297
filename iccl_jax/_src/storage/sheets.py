"""A table of numbers as people save it: finding its header, its rows and its columns among what surrounds them."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.storage import cells, tables
from iccl_jax._src.storage.tables import Row

MAX_BYTES = 32 * 2**20
_MARKS = {"point": ".", "comma": ","}
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|mean|average|avg)\W*", re.I)
_INDEX_NAMES = re.compile(r"|unnamed: 0|index|id|row|no\.?|nr\.?|#|\.\.\.1", re.I)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableFormat:
    """What settles an ambiguous table. A table that is not ambiguous needs none of it."""

    encoding: str | None = setting(None, help="The table's encoding, if not UTF-8, UTF-16 or Windows-1252.")
    delimiter: str | None = setting(None, help="comma, semicolon, tab or space.")
    decimal: str | None = setting(None, help="point or comma. The other mark then separates thousands.")
    header: bool | None = setting(None, help="true or false: whether the first row names the columns.")
    row_names: bool | None = setting(None, help="true or false: whether the first column holds names or row numbers.")
    totals_row: bool | None = setting(None, help="true skips the last row as totals; false reads it as data.")
    comments: bool | None = setting(None, help="true or false: whether # starts a comment line.")

    def __post_init__(self) -> None:
        for name, choices in (("delimiter", tables.DELIMITERS), ("decimal", _MARKS)):
            if getattr(self, name) is not None:
                checks.one_of(f"--{name}", getattr(self, name), choices)


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Rows of equal width. `skipped` says in words what was left out of the file."""

    path: Path
    format: TableFormat
    delimiter: str
    header: list[str] | None
    rows: list[Row]
    skipped: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]

    def column_name(self, index: int) -> str:
        return self.header[index] if self.header and self.header[index] else f"column {index + 1}"

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        everything = ((row.number, row.cells[index]) for row in self.rows for index in columns)
        mark = _MARKS.get(self.format.decimal or "") or cells.decimal_mark(self.path, everything, self.delimiter)
        values = np.array([[cells.number(row.cells[index], mark) for index in columns] for row in self.rows])
        for row_index, position in np.argwhere(np.isnan(values))[:1]:
            row, index = self.rows[row_index], columns[position]
            where = f"row {row.number}, column {index + 1}" + (f" ({self.header[index]})" if self.header else "")
            found = f"{row.cells[index]!r:.60} is not a finite number" if row.cells[index] else "the value is missing"
            hints = {
                " If that row names the columns, give --header.": row_index == 0 and not self.header,
                " If that column holds names, give --row_names.": index == 0 and bool(row.cells[0]),
            }
            raise InputError(f"{self.path}, {where}: {found}.{''.join(hint for hint in hints if hints[hint])}")
        return values

    def starts_with_row_numbers(self) -> bool:
        """Whether the first column only counts the rows."""
        if self.format.row_names is not None or self.width == 1:
            return bool(self.format.row_names)
        if self.header and _INDEX_NAMES.fullmatch(self.header[0]):
            return True
        if len(self.rows) < 2 or not _counts(self.column(0)):
            return False
        are_others_fractions = all(not cell.lstrip("-").isdigit() for row in self.rows for cell in row.cells[1:])
        if are_others_fractions and not self.header:
            return True
        if len(self.rows) == 2:
            return False
        raise InputError(
            f"The first column of {self.path} counts up as row numbers do, but may be data. "
            "Give --row_names=true or --row_names=false."
        )


def _counts(values: Sequence[str], starts: Sequence[int] = (0, 1)) -> bool:
    return any(list(values) == [str(start + n) for n in range(len(values))] for start in starts)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _without_comments(text: str, layout: TableFormat) -> tuple[str, dict[int, str]]:
    """Blanks comment lines, so that rows keep their numbers, and makes padded columns one space apart."""
    lines, comments = [re.sub(" +", " ", line).strip(" ") for line in text.split("\n")], {}
    for index, line in enumerate(lines):
        if (
            layout.comments is not False
            and line.startswith("#")
            and not cells.is_no_value(re.split("[,;\t ]", line)[0])
        ):
            comments[index + 1], lines[index] = line, ""
    return "\n".join(lines), comments


def _parse(path: Path, text: str, layout: TableFormat) -> tables.Parsed:
    delimiters = (
        tables.DELIMITERS[layout.delimiter] if layout.delimiter else ";\t " if layout.decimal == "comma" else ",;\t "
    )
    lines = [line for line in text.split("\n") if line]
    numeric = [line for line in lines if cells.is_number(line)]
    may_be_one_column = numeric and all(
        "," not in line or re.fullmatch(r"[+-]?\d+,\d+([eE][+-]?\d+)?", line) for line in lines
    )
    if (
        may_be_one_column
        and (found := next((line for line in numeric if "," in line), None))
        and not (layout.delimiter or layout.decimal)
    ):
        raise InputError(
            f"{path} holds rows such as {found!r}: one column with decimal commas, or two of whole numbers? "
            "Give --decimal=comma or --delimiter=comma."
        )
    if layout.decimal == "comma" and '"' in text and not layout.delimiter:
        delimiters += ","
    return tables.parse(path, text, delimiters)


def _is_header(path: Path, first: Row, rest: Sequence[Row]) -> bool:
    named = first.cells[1:] if len(first.cells) > 1 and not cells.is_number(first.cells[0]) else first.cells
    numbers = [cell for cell in named if cells.is_number(cell)]
    if not numbers:
        # A word that starts like a number, such as 1.5x, is a slip in a row of data.
        return any(cells.is_word(cell) and not re.match(r"[+-]?[.,]?\d", cell) for cell in named)
    if not rest or not _counts(numbers):
        return False
    has_index = first.cells[0] == "" and all(row.cells[0] for row in rest)
    values = [cell for row in rest for cell in row.cells[has_index:] if cells.is_number(cell)]
    is_alone_in_counting = len(numbers) > 1 and all(map(cells.has_fraction, values[-len(numbers) :]))
    # pandas names columns 0, 1, 2, and writes every float with a point.
    if numbers[0] == "0" and (has_index or is_alone_in_counting):
        return True
    if len(numbers) < 3 and not has_index:
        return False
    raise InputError(
        f"{path}, row {first.number}, counts up as column numbers do, but may be data. Give --header=true or "
        "--header=false."
    )


def _is_title(row: Row, width: int, delimiter: str) -> bool:
    words = sum(map(cells.is_word, row.cells))
    if delimiter == " " and words > 1 and len(row.cells) not in (width, width - 1):
        return True
    # A header may leave one cell empty, above a column of names.
    return words == _filled(row) and (words < width - 1 or (words == 1 < width and bool(row.cells[0])))


def _table_rows(parsed: tables.Parsed) -> tuple[list[Row], list[int]]:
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


def _rectangular(path: Path, header: list[str] | None, rows: list[Row]) -> tuple[list[str] | None, list[Row]]:
    def extent(values: Sequence[str]) -> int:
        return max((index + 1 for index, cell in enumerate(values) if cell), default=0)

    if (
        header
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


def _may_be_totals(sheet: Sheet) -> bool:
    *body, last = sheet.rows
    if not body:
        return False
    if any(_TOTAL.fullmatch(cell) for cell in last.cells[:2]) and last.cells[:2] != [
        *body[-1].cells[:1],
        *last.cells[1:2],
    ]:
        return True
    columns = [index for index in range(sheet.width) if all(map(cells.is_number, sheet.column(index)))]
    values = np.array([[cells.number(row.cells[i].replace(",", "."), ".") for i in columns] for row in sheet.rows])
    # Small tables of zeros and ones add up by chance, so some column must have two other values in it.
    is_telling = ((values[:-1] != 0) & (abs(values[:-1]) != 1)).sum(axis=0).max(initial=0) > 1 and values[-1].any()
    return bool(
        is_telling
        and np.isfinite(values).all()
        and np.allclose(values[:-1].sum(axis=0), values[-1], rtol=1e-3, atol=1e-3 * abs(values).mean())
    )


def read_sheet(path: Path, layout: TableFormat) -> Sheet:
    tables.require_file(path, MAX_BYTES)
    text, comments = _without_comments(tables.decode(path, layout.encoding), layout)
    parsed = _parse(path, text, layout)
    rows, titles = _table_rows(parsed)
    has_header = _is_header(path, rows[0], rows[1:]) if layout.header is None else layout.header
    if len(rows) <= has_header + bool(layout.totals_row):
        raise InputError(f"{path} holds no rows of numbers. Check --delimiter and --header.")
    header, body = _rectangular(
        path, rows[0].cells if has_header else None, rows[has_header : -1 if layout.totals_row else None]
    )
    for number, line in comments.items() if layout.comments is None and cells.is_word(body[0].cells[0]) else ():
        name, *values = [cell.strip() for cell in line.split(parsed.delimiter or "\0")]
        if (
            len(values) == len(body[0].cells) - 1 > 0
            and all(map(cells.is_number, values))
            and not name.startswith("# ")
        ):
            raise InputError(
                f"{path}, row {number}, may be a comment or the task {name!r}. Give --comments=true or false."
            )
    left_out = {
        "comment": list(comments),
        "title or note": titles,
        "header": [rows[0].number] * has_header,
        "totals": [rows[-1].number] * bool(layout.totals_row),
    }
    skipped = tuple(f"{kind} (row {', '.join(map(str, numbers)):.60})" for kind, numbers in left_out.items() if numbers)
    sheet = Sheet(path, layout, parsed.delimiter, header, body, skipped)
    if layout.totals_row is None and _may_be_totals(sheet):
        raise InputError(
            f"{path}, row {body[-1].number}, looks like totals of the rows above it. Give --totals_row=true to skip "
            "it, or --totals_row=false to read it as data."
        )
    return sheet
