"""What the reader is told about a table: by the user, and by the code that wants it."""

import dataclasses
import sys
from collections.abc import Callable, Sequence

from iccl_jax._src.base import checks
from iccl_jax._src.base.settings import setting

Row = tuple[str, ...]
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " "}
DECIMAL_MARKS = {"point": ".", "comma": ","}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableFormat:
    """What settles an ambiguous table. A table that is not ambiguous needs none of it."""

    encoding: str | None = setting(
        None, help="The table's encoding, if not UTF-8, UTF-16 or Windows-1252."
    )
    delimiter: str | None = setting(None, help="comma, semicolon, tab or space.")
    decimal: str | None = setting(
        None, help="point or comma. The other mark then separates thousands."
    )
    header: bool | None = setting(
        None, help="true or false: whether the first row names the columns."
    )
    row_names: bool | None = setting(
        None, help="true or false: whether the first column holds names or row numbers."
    )
    totals_row: bool | None = setting(
        None, help="true skips the totals or means at the end; false reads them as data."
    )
    comments: bool | None = setting(None, help="true or false: whether # starts a comment line.")

    def __post_init__(self) -> None:
        for name, choices in (("delimiter", DELIMITERS), ("decimal", DECIMAL_MARKS)):
            if getattr(self, name) is not None:
                checks.one_of(f"`{name}`", getattr(self, name), choices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contents:
    """What a table should hold, and how much of it."""

    # Whether a cell shows that its row is data, as a number or a known label does.
    is_value: Callable[[str], bool]
    # Whether a row, given some rows below it, names the columns. None if it may or may not.
    is_header: Callable[[Row, Sequence[Row]], bool | None]
    # Among texts, spaces and # mean nothing, and options are keys of a task file instead of flags.
    has_texts: bool = False
    quotes: bool | None = None
    # In JSON, the dotted path to the list of rows.
    records: str | None = None
    # Whether each line of a text file is one cell, whatever it holds.
    by_line: bool = False
    max_bytes: int
    max_parquet_bytes: int
    max_rows: int = sys.maxsize
    max_columns: int = sys.maxsize
