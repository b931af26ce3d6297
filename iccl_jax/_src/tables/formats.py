"""A file of any format as rows of strings.

Cells stay text: a parser's guesses would turn `NA` into a gap.
"""

import dataclasses
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.tables import cells, files
from iccl_jax._src.tables.options import DELIMITERS, Contents, TableFormat

# Sniffing takes seconds a megabyte, so it sees only about this many characters.
_SAMPLE = 2**16


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Rows are parsed only when asked for, so that an oversize table is refused early.

    `header` is for formats that name their columns. It and `comments`, by row number, fill as the
    rows are read.
    """

    rows: Iterable[list[str]]
    header: list[str] | None = None
    delimiter: str = ""
    comments: dict[int, str] = dataclasses.field(default_factory=dict)


def _strings(values: Iterable[Any], layout: TableFormat) -> list[str]:
    def string(value: Any) -> str:
        if isinstance(value, list | dict):
            return cells.Nested.of(value)
        if isinstance(value, float) and layout.decimal == "comma":
            return str(value).replace(
                ".", ","
            )  # Otherwise its point would be taken to separate thousands.
        return "" if value is None or value != value else str(value)

    return list(map(string, values))


def _lines(
    path: Path, text: str, layout: TableFormat, contents: Contents, comments: dict[int, str]
) -> Iterator[str]:
    """Yields lines with padded columns one space apart.

    Comments become empty, so that rows keep their numbers.
    """
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > 100 * contents.max_columns:  # Even to split such a line would take seconds.
            raise InputError(
                f"{path}, row {number}, is too long: the limit is {contents.max_columns:,} columns."
            )
        if not contents.has_texts and (" " in line or "#" in line):
            line = " ".join(filter(None, line.rstrip("\n").split(" "))) + "\n"
            if (
                line[0] == "#"
                and layout.comments is not False
                and not cells.is_gap(re.split(r"[,;\s]", line)[0])
            ):
                comments[number] = line.strip()
                line = "\n"
        yield line


def _is_one_quoted_column(sample: str) -> bool:
    """Whether all commas stand within quoted cells, and few rows hold another delimiter."""
    quoted_cell = r'^"(?:[^"]|"")*"$'
    bare, count = re.subn(quoted_cell, "cell", sample, flags=re.MULTILINE)
    lines = bare.strip("\n").split("\n")
    if len(sample) >= _SAMPLE:
        lines.pop()  # The sample may end within a row.
    divided = [line for line in lines if ";" in line or "\t" in line]
    return count > 0 and 2 * len(divided) < len(lines) and not any("," in line for line in lines)


def _without_markdown(text: str) -> str:
    """Empties a code fence's lines, and gives a Markdown table tabs between its cells."""
    text = re.sub(r"(?m)^ *(```|~~~)\w* *$", "", text)
    rule = re.compile(r"(?m)^ *\|? *:?-+:? *(\| *:?-+:? *)+\|? *$")
    if not rule.search(text, 0, _SAMPLE):
        return text
    return re.sub(r" *\| *", "\t", re.sub(r"(?m)^ *\| *| *\| *$", "", rule.sub("", text)))


def _tabs_are_padding(text: str) -> bool:
    """Whether tabs only line columns up: spaces separate numbers too, or rows differ only in their
    runs of tabs.
    """
    rows = [
        line.strip().split("\t") for line in text[:_SAMPLE].split("\n")[:-1] if "\t" in line.strip()
    ]

    def has_several_numbers(cell: str) -> bool:
        is_grouped = any(
            pattern.fullmatch(cell.strip()) for pattern in cells.WITH_THOUSANDS.values()
        )
        return (
            len(parts := cell.split()) > 1 and all(map(cells.is_number, parts)) and not is_grouped
        )

    if sum(any(map(has_several_numbers, row)) for row in rows) > len(rows) / 2:
        return True
    return len(set(map(len, rows))) > 1 and len({len(" ".join(row).split()) for row in rows}) == 1


def _delimited(path: Path, text: str, layout: TableFormat, contents: Contents) -> Sheet:
    import clevercsv

    if hint := re.match("sep=.$", text, re.MULTILINE):  # The line that tells Excel the delimiter.
        text = text[hint.end() :]
    if not contents.has_texts:
        text = _without_markdown(text)
        if layout.delimiter == "space" or (layout.delimiter is None and _tabs_are_padding(text)):
            text = text.replace("\t", " ")
    lines = _lines(path, text, layout, contents, {})
    sample = ""
    while len(sample) < _SAMPLE and (line := next(lines, "")):
        sample += line[: 2 * _SAMPLE] if line != "\n" else ""
    if contents.has_texts or '"' not in sample:
        # Only lines with quotes show how cells are quoted, and they may come late.
        quoted = (line for line in lines if '"' in line) if '"' in text else ()
        sample += "".join(itertools.islice(quoted, 500))[:_SAMPLE]
    if not sample.strip():
        raise InputError(f"{path} holds no rows.")
    delimiters = (
        ",;\t"
        if contents.has_texts
        else ";\t "
        if layout.decimal == "comma" and '"' not in text
        else ",;\t "
    )
    with_commas = [line for line in sample.split("\n") if "," in line]
    is_two_ways = with_commas and all(
        re.fullmatch(r"[+-]?\d+,\d+([eE][+-]?\d+)?", line) for line in with_commas
    )
    if is_two_ways and not (contents.has_texts or layout.delimiter or layout.decimal):
        raise InputError(
            f"{path} holds rows such as {with_commas[0]!r}: one column with decimal commas, or "
            "two of whole numbers? Give `decimal=comma` or `delimiter=comma`."
        )
    dialect: clevercsv.dialect.SimpleDialect | None
    if contents.has_texts and layout.delimiter in (None, "comma") and _is_one_quoted_column(sample):
        # The sniffer would rather cut such cells at their commas.
        dialect = clevercsv.dialect.SimpleDialect(",", '"', "")
    else:
        dialect = clevercsv.Detector().detect(
            sample.strip("\n"), DELIMITERS.get(layout.delimiter or "", delimiters)
        )
    if dialect is None:
        raise InputError(
            f"Cannot tell what separates the cells of {path}. Save it as CSV, or name its "
            "delimiter."
        )
    # Tables quote with " or not at all, and double it to escape it. Apostrophes and backslashes are
    # text.
    has_quotes = dialect.quotechar == '"' if contents.quotes is None else contents.quotes
    dialect.quotechar = '"' if has_quotes else ""
    dialect.escapechar = ""
    comments: dict[int, str] = {}

    def rows() -> Iterator[list[str]]:
        try:
            yield from clevercsv.reader(_lines(path, text, layout, contents, comments), dialect)
        except clevercsv.Error as error:
            raise InputError(
                f"Cannot parse {path}: {error}. Look for a quote that is never closed."
            ) from error

    return Sheet(rows(), None, dialect.delimiter or "", comments)


def _lists_of_rows(document: Any, prefix: str = "") -> Iterator[tuple[str, list]]:
    for key, value in document.items() if isinstance(document, dict) else ():
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            yield prefix + key, value
        yield from _lists_of_rows(value, f"{prefix}{key}.")


def _records(path: Path, document: dict, chosen: str | None) -> list:
    """Returns the list of rows inside an object. If there is only one, it need not be named."""
    found = dict(_lists_of_rows(document))
    if chosen in found or (chosen is None and len(found) == 1):
        return found[chosen or next(iter(found))]
    where = (
        f"Its lists of rows are at {', '.join(found):.200}" if found else "It holds no list of rows"
    )
    raise InputError(
        f"Cannot find the rows of {path}. {where}. "
        f'Name one, as in records = "{min(found, default="data")}".'
    )


def _json(path: Path, text: str, layout: TableFormat, contents: Contents) -> Sheet:
    remedy = 'Give a list of rows, or one row on each line, as pandas does with orient="records".'
    names: list[str] = []

    def parsed(source: str, where: str) -> Any:
        try:
            return json.loads(source) if source.strip() else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where} is not JSON: {error}. {remedy}") from error

    def rows(records: Iterable[Any]) -> Iterator[list[str]]:
        known: set[str] = set()
        for number, record in enumerate(records, 1):
            if isinstance(record, dict):
                names.extend(key for key in record if key not in known)
                known.update(record)
                yield _strings(map(record.get, names), layout)
            elif isinstance(record, list) and not names:
                yield _strings(record, layout)
            else:
                raise InputError(f"{path}, row {number}, is not a JSON object. {remedy}")

    # In JSON Lines the first line is a whole object, or a list with another below it.
    is_one_line = contents.has_texts and "\n" not in text.strip()
    if not is_one_line and re.match(r"\s*(\{.*\}[ \t]*$|\[.*\]\s*^\[)", text, re.MULTILINE):
        lines = enumerate(io.StringIO(text), 1)
        return Sheet(rows(parsed(line, f"{path}, row {number},") for number, line in lines), names)
    if isinstance(document := parsed(text, str(path)), dict) and contents.has_texts:
        is_by_column = len(document) > 1 and all(
            isinstance(value, list | dict) for value in document.values()
        )
        if {"columns", "data"} <= document.keys() or (
            is_by_column and not any(_lists_of_rows(document))
        ):
            raise InputError(f"{path} is laid out by columns. {remedy}")
        is_one_row = contents.records is None and is_one_line and not any(_lists_of_rows(document))
        document = [document] if is_one_row else _records(path, document, contents.records)
    if not isinstance(document, list):
        raise InputError(f"{path} holds no list of rows. {remedy}")
    return Sheet(rows(document), names)


def _parquet(path: Path, layout: TableFormat, limit: int) -> Sheet:
    import pyarrow.parquet

    content = files.read_bytes(path, limit)
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        # A repeated value packs into almost nothing, so count what the cells would take as text, at
        # the least.
        files.require_size(path, 2 * file.metadata.num_rows * file.metadata.num_columns, limit)
        table = file.read()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error
    return arrow_grid(table, layout)


def arrow_grid(table: Any, layout: TableFormat) -> Sheet:
    batches = ([column.to_pylist() for column in batch.columns] for batch in table.to_batches(256))
    return Sheet(
        (_strings(row, layout) for batch in batches for row in zip(*batch, strict=True)),
        table.column_names,
    )


def _workbook(path: Path, layout: TableFormat, limit: int) -> Sheet:
    import python_calamine as calamine

    content = files.read_bytes(path, limit)
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        files.require_size(path, sum(part.file_size for part in archive.infolist()), limit)
        # One cell far from the rest would make the library lay out all those in between.
        for part in archive.infolist():
            if corner := re.search(
                rb'<dimension ref="\w+:([A-Z]+)(\d+)"', archive.open(part).read(4096)
            ):
                width = sum(
                    (letter - ord("A") + 1) * 26**place
                    for place, letter in enumerate(corner[1][::-1])
                )
                if width * int(corner[2]) > limit:
                    raise InputError(
                        f"{path} reaches to cell {b''.join(corner.groups()).decode()}. Delete "
                        "stray cells."
                    )
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        names = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible
        ]
        sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    except (zipfile.BadZipFile, zlib.error, calamine.CalamineError) as error:
        raise InputError(
            f"Cannot read {path} as a workbook: {error}. Save its sheet as CSV."
        ) from error
    if len(sheets) > 1:
        note(
            f"Reading only the first sheet of {path}, {sheets[0].name!r}. To read another, move "
            "it to the front."
        )
    rows = sheets[0].to_python(skip_empty_area=False) if sheets else []
    # A workbook keeps every number as a float, but shows 3 and not 3.0.
    shown = (
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in rows
    )
    return Sheet(_strings(row, layout) for row in shown)


def read_grid(path: Path, layout: TableFormat, contents: Contents) -> Sheet:
    """The ending of the file's name tells its format."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".npy", ".npz", ".xls", ".xlsb", ".ods", ".numbers", ".zip"):
        raise InputError(
            f"{path} must be a table saved as CSV, .xlsx, JSON, JSON Lines or Parquet, not as "
            f"{suffix}."
        )
    if suffix in (".parquet", ".pq"):
        return _parquet(path, layout, contents.max_parquet_bytes)
    if suffix in (".xlsx", ".xlsm"):
        return _workbook(path, layout, contents.max_bytes)
    option = "`encoding` in the task" if contents.has_texts else "`encoding`"
    text = files.read_text(path, contents.max_bytes, layout.encoding, option)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return _json(path, text, layout, contents)
    if contents.by_line:
        lines = text.split("\n")
        header, lines = (lines[0], ["", *lines[1:]]) if layout.header else ("text", lines)
        return Sheet(([line] for line in lines), [header])
    return _delimited(path, text, layout, contents)
