"""Labelled texts from users' files and from the Hugging Face hub."""

import dataclasses
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.tables import cells, tables
from iccl_jax._src.tables.tables import Row

_MAX_PARQUET_BYTES = 2**30
_MAX_TITLE_ROWS = 20


class Example(NamedTuple):
    text: str
    label: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """Where a task's rows are: a file, or a split of a hub data set. `labels` maps its values to words."""

    path: Path | None
    dataset: str | None
    subset: str | None
    split: str
    text: tuple[str | int, ...]
    label: str | int
    labels: Mapping[str, str]
    header: bool | None
    quotes: bool | None
    encoding: str | None
    delimiter: str | None


def label_key(value: Any) -> str:
    """Returns one spelling for `0`, `0.0` and `"0"`, and for `TRUE` and `true`."""
    text = str(value).strip().casefold()
    number = cells.number(text, "," if "," in text else ".")
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else text


def _hub_files(dataset: str, subset: str | None, split: str) -> list[Path]:
    hub = optional_module("huggingface_hub", "llm")
    try:
        patterns = (
            [f"{subset}/{split}-*.parquet"]
            if subset
            else [f"{top}/{split}-*.parquet" for top in ("data", "plain_text")]
        )
        patterns += [] if subset else [f"{split}.{extension}" for extension in ("csv", "tsv", "jsonl", "parquet")]
        folder = Path(hub.snapshot_download(dataset, repo_type="dataset", allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot get the data set {dataset} from the hub: {str(error).strip().splitlines()[0]} "
            "Check its id, or download it and give the file's path."
        ) from error
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    if not paths:
        raise InputError(
            f"The data set {dataset} has no file {patterns[0]}. Check split and subset, or give a file's path."
        )
    return paths


def _parquet(path: Path) -> tuple[list[str], list[Row]]:
    tables.require_file(path, _MAX_PARQUET_BYTES)
    try:
        table = optional_module("pyarrow.parquet", "llm").read_table(path)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error
    records = zip(*(column.to_pylist() for column in table.columns), strict=True)
    return table.column_names, [_row(number, record) for number, record in enumerate(records, 1)]


def _row(number: int, values: Sequence[Any]) -> Row:
    return Row(number, ["" if value is None or value != value else str(value).strip() for value in values])


def _json_lines(path: Path, text: str) -> tuple[list[str], list[Row]]:
    records = {}
    for number, line in enumerate(io.StringIO(text), 1):
        if line.strip():
            try:
                records[number] = json.loads(line)
            except ValueError as error:
                raise InputError(f"{path}, row {number}, is not JSON: {error}. Put one object on each line.") from error
            if not isinstance(records[number], dict):
                raise InputError(f"{path}, row {number}, is not a JSON object. Put one object on each line.")
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    return names, [_row(number, [record.get(name) for name in names]) for number, record in records.items()]


def _has_header(path: Path, source: Source, first: Row) -> bool:
    if source.header is not None:
        return source.header
    if any(isinstance(column, str) for column in (*source.text, source.label)):
        return True
    label = label_key(first.cells[tables.find_column(path, None, len(first.cells), source.label, "label")])
    settle = "Set header = true or header = false."
    if first.cells == [str(number) for number in range(len(first.cells))]:
        return True
    if any(cell.casefold() in ("text", "sentence") for cell in first.cells):
        return True
    if label in source.labels or not re.search("[^\\W\\d]", label):
        return False
    if re.fullmatch(r"(labels?|class|category|target|y)\b.*", label) or first.cells[0] == "":
        return True
    raise InputError(f"{path}, row {first.number}: {label!r} may be a column's name or an unknown label. {settle}")


def _delimited(path: Path, text: str, source: Source) -> tuple[list[str] | None, list[Row]]:
    delimiters = tables.DELIMITERS[source.delimiter] if source.delimiter else ",;\t"
    parsed = tables.parse(path, text, delimiters, source.quotes)
    rows, delimiter = parsed.rows, parsed.delimiter
    # A title fills one cell, where a text and its label need two.
    start = next((i for i, row in enumerate(rows[:_MAX_TITLE_ROWS]) if sum(map(bool, row.cells)) > 1), None)
    if start is None:
        raise InputError(f'{path} reads as one column. Set delimiter = "comma", "semicolon" or "tab", as it has.')
    has_header = _has_header(path, source, rows[start])
    header, body = (rows[start].cells, rows[start + 1 :]) if has_header else (None, rows)
    width = len(rows[start].cells)
    if (
        header
        and body
        and all(len(row.cells) == width + 1 and row.cells[-1] and row.cells[0].isdigit() for row in body)
    ):
        return ["", *header], body  # R leaves its column of row names unnamed.
    for row in body:
        # A swallowed row leaves a delimiter and a label at the end of a line within one cell.
        ends = (line.rpartition(delimiter) for cell in row.cells for line in cell.split("\n")[:-1])
        if source.quotes is None and any(found and label_key(last) in source.labels for _, found, last in ends):
            raise InputError(
                f"{path}, row {row.number}: a stray quote may have joined rows. Set quotes = true or false."
            )
        if any(row.cells[width:]):
            raise InputError(
                f"{path}, row {row.number}, has {len(row.cells)} cells, but row {rows[start].number} has {width}. "
                "Put quotes round a text that holds the delimiter, and set quotes = true."
            )
    return header, [Row(row.number, row.cells + [""] * (width - len(row.cells))) for row in body]


def _read_file(path: Path, source: Source) -> list[Example]:
    header: list[str] | None
    if path.suffix.lower() in (".parquet", ".pq"):
        header, rows = _parquet(path)
    else:
        text = tables.decode(path, source.encoding, option="`encoding` in the task")
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
        header, rows = _json_lines(path, text) if is_json else _delimited(path, text, source)
    if not rows:
        raise InputError(f"{path} holds no rows.")
    width = len(rows[0].cells)
    text_columns = [tables.find_column(path, header, width, column, "text") for column in source.text]
    label_column = tables.find_column(path, header, width, source.label, "label")
    if label_column in text_columns:
        raise InputError(f"text and label are both column {label_column} of {path}, which gives the answer away.")
    examples = []
    for number, row in rows:
        text, label = " ".join(" ".join(row[column] for column in text_columns).split()), row[label_column]
        if label_key(label) not in source.labels:
            raise InputError(
                f"{path}, row {number}: the label {label!r:.60} is not among {', '.join(source.labels):.200}. "
                "Add it to `labels`, or remove the row."
                + (" If its quotes were misread, set quotes = true or false." if '"' in "".join(row) else "")
            )
        if not text:
            raise InputError(f"{path}, row {number}, has no text. Remove the row.")
        examples.append(Example(text.encode(errors="replace").decode(), source.labels[label_key(label)]))
    return examples


def read_examples(source: Source) -> tuple[Example, ...]:
    """Returns the rows in their order, each text on one line."""
    paths = [source.path] if source.path else _hub_files(str(source.dataset), source.subset, source.split)
    return tuple(example for path in paths for example in _read_file(path, source))
