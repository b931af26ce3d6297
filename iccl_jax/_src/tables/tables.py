"""Users' delimited files as rows of strings. Every cell stays text: a parser's guesses would turn `NA` into a gap."""

import dataclasses
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import clevercsv

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note

MAX_BYTES = 64 * 2**20
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " "}
_WORKBOOKS = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers")
# The line with which Excel is told a file's separator.
_SEPARATOR_HINT = re.compile(r"\Asep=.$", re.MULTILINE)


class Row(NamedTuple):
    """`number` counts from 1, as a spreadsheet does."""

    number: int
    cells: list[str]


@dataclasses.dataclass(frozen=True)
class Parsed:
    """The rows that hold anything, and the delimiter between their cells, which is empty for a single column."""

    rows: list[Row]
    delimiter: str


def require_file(path: Path, limit: int = MAX_BYTES) -> None:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in _WORKBOOKS:
        raise InputError(f"{path} is a workbook. Save its sheet as CSV.")
    if path.stat().st_size > limit:
        raise InputError(
            f"{path} has {path.stat().st_size / 2**20:,.0f} MB, but the limit is {limit >> 20:,} MB. Keep fewer rows."
        )


def decode(path: Path, encoding: str | None = None, *, option: str = "--encoding") -> str:
    """Returns a file's text, with `\\n` for every line ending. `option` is how the user can name an encoding."""
    require_file(path)
    encodings = [encoding] if encoding else ["utf_8", "utf_16", "cp1252"]
    try:
        # A table of numbers looks like noise to the default threshold.
        matches = charset_normalizer.from_path(path, cp_isolation=encodings, threshold=10)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    # Valid UTF-8 is no accident, though a short file may score better as Windows-1252.
    if (best := min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)) is None:
        raise InputError(
            f"{path} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Save it as UTF-8, or give {option}."
        )
    if encoding is None and best.could_be_from_charset == ["cp1252"]:
        note(f"Reading {path} as Windows-1252. If its letters come out wrong, save it as UTF-8, or give {option}.")
    return re.sub(r"\r\n?", "\n", str(best).removeprefix("\ufeff").replace("\0", ""))


def parse(path: Path, text: str, delimiters: Sequence[str], quotes: bool | None = None) -> Parsed:
    """Splits the text of `path` at one of `delimiters`. `quotes` says whether cells are quoted, if that is known."""
    text = _SEPARATOR_HINT.sub("", text)
    if not text.strip():
        raise InputError(f"{path} holds no rows.")
    dialect = clevercsv.Detector().detect(re.sub(r"\n+", "\n", text).strip("\n"), delimiters=list(delimiters))
    if dialect is None:
        raise InputError(f"Cannot tell what separates the cells of {path}. Save it as CSV, or name its delimiter.")
    # Tables quote with " or not at all, and double it to escape it. Apostrophes and backslashes are text.
    dialect.quotechar, dialect.escapechar = '"' if (dialect.quotechar == '"' if quotes is None else quotes) else "", ""
    try:
        records = list(clevercsv.reader(io.StringIO(text), dialect))
    except clevercsv.Error as error:
        raise InputError(f"Cannot parse {path}: {error}. Look for a quote that is never closed.") from error
    rows = [Row(number, [cell.strip() for cell in cells]) for number, cells in enumerate(records, 1)]
    rows = [row for row in rows if any(row.cells)]
    if not rows:
        raise InputError(f"{path} holds no rows.")
    return Parsed(rows, dialect.delimiter or "")


def find_column(path: Path, header: Sequence[str] | None, width: int, column: str | int, option: str) -> int:
    """Returns the 0-based number of a column that was given by that or by its name."""
    if isinstance(column, int):
        if not 0 <= column < width:
            raise InputError(f"{option} is column {column}, but {path} has the columns 0 to {width - 1}.")
        return column
    names = list(header or ())
    matches = [i for i, name in enumerate(names) if name == column] or [
        i for i, name in enumerate(names) if name.casefold() == column.strip().casefold()
    ]
    if len(matches) != 1:
        found = f"its columns are {', '.join(map(repr, names)):.300}" if names else "it has no header"
        count = f"{len(matches)} columns" if matches else "no column"
        raise InputError(f"{path} has {count} named {column!r}; {found}. Set {option} to a name or a 0-based number.")
    return matches[0]
