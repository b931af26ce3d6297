"""A table of numbers as people save it: its cells, and which flags settle what is ambiguous."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.tables import cells, margins, tables
from iccl_jax._src.tables.tables import Row

MAX_BYTES = 32 * 2**20
_MARKS = {"point": ".", "comma": ","}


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

    def counts_rows(self, index: int) -> bool:
        """Whether a column only numbers the rows."""
        column = self.column(index)
        if index == 0 and self.format.row_names is not None:
            return self.format.row_names
        if self.width == 1 or len(set(column)) < len(column) or any(map(cells.has_fraction, column)):
            return False
        if self.header and margins.INDEX_NAMES.fullmatch(self.header[index]) and (index == 0 or self.header[index]):
            return True
        if index > 0 or len(column) < 2 or not margins.counts_up(column):
            return False
        if not self.header and not any(cell.lstrip("-").isdigit() for row in self.rows for cell in row.cells[1:]):
            return True
        if len(column) == 2:
            return False
        raise InputError(
            f"The first column of {self.path} counts up as row numbers do, but may be data. "
            "Give --row_names=true or --row_names=false."
        )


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


def read_sheet(path: Path, layout: TableFormat) -> Sheet:
    tables.require_file(path, MAX_BYTES)
    text, comments = _without_comments(tables.decode(path, layout.encoding), layout)
    parsed = _parse(path, text, layout)
    rows, titles = margins.table_rows(parsed)
    has_header = margins.is_header(path, rows[0], rows[1:]) if layout.header is None else layout.header
    if len(rows) <= has_header + bool(layout.totals_row):
        raise InputError(f"{path} holds no rows of numbers. Check --delimiter and --header.")
    header, body = margins.rectangular(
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
    # NumPy saves a header as a comment.
    words = [word.strip() for word in comments.get(body[0].number - 1, "").lstrip("# ").split(parsed.delimiter or " ")]
    if header is None and len(words) == len(body[0].cells) and any(map(margins.TASK_NAMES.fullmatch, words)):
        header = words
    left_out = {
        "comment": list(comments),
        "title or note": titles,
        "header": [rows[0].number] * has_header,
        "empty": sorted(set(range(body[0].number, body[-1].number)) - {row.number for row in body} - set(comments)),
        "totals": [rows[-1].number] * bool(layout.totals_row),
    }
    skipped = tuple(f"{kind} (row {', '.join(map(str, numbers)):.60})" for kind, numbers in left_out.items() if numbers)
    sheet = Sheet(path, layout, parsed.delimiter, header, body, skipped)
    if layout.totals_row is None and margins.may_be_totals(body):
        raise InputError(
            f"{path}, row {body[-1].number}, looks like totals of the rows above it. Give --totals_row=true to skip "
            "it, or --totals_row=false to read it as data."
        )
    return sheet
