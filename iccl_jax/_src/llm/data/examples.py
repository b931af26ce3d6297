"""Labelled texts from users' files and from the Hugging Face hub."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note
from iccl_jax._src.tables import cells
from iccl_jax._src.tables.options import Contents, Row, TableFormat
from iccl_jax._src.tables.reader import read_table

MAX_BYTES = 64 * 2**20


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
    text = unicodedata.normalize("NFC", str(value).strip().casefold())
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


def _is_header(source: Source, row: Row, below: Sequence[Row]) -> bool | None:
    if names := {cells.name(column).casefold() for column in (*source.text, source.label) if isinstance(column, str)}:
        has_names = names <= {cells.name(cell).casefold() for cell in row}
        return has_names or not any(label_key(cell) in source.labels for cell in row)
    if row == tuple(map(str, range(len(row)))) or {"text", "sentence"} & set(map(str.casefold, row)):
        return True
    label = label_key(row[int(source.label)]) if 0 <= int(source.label) < len(row) else ""
    if label in source.labels or not re.search(r"[^\W\d]", label):
        return False
    return True if row[0] == "" or re.fullmatch(r"(labels?|class|category|target|y)\b.*", label) else None


def _read_file(path: Path, source: Source) -> list[Example]:
    contents = Contents(
        is_value=lambda cell: label_key(cell) in source.labels,
        is_header=functools.partial(_is_header, source),
        has_texts=True,
        quotes=source.quotes,
        max_bytes=MAX_BYTES,
        max_parquet_bytes=2**30,
    )
    layout = TableFormat(encoding=source.encoding, delimiter=source.delimiter, header=source.header)
    table = read_table(path, layout, contents)
    if len(table.columns) == 1:
        raise InputError(f'{path} reads as one column. Set delimiter = "comma", "semicolon" or "tab", as it has.')
    text_columns, label_column = [table.find(name, "text") for name in source.text], table.find(source.label, "label")
    if label_column in text_columns:
        raise InputError(f"text and label are both column {label_column} of {path}, which gives the answer away.")
    if table.left_out.get("title or note") or table.left_out.get("empty"):
        note(f"Left out of {path}: {'; '.join(table.left_out_rows())}.")
    examples = []
    for number, *row in zip(table.row_numbers, *table.columns, strict=True):
        # A swallowed row leaves a delimiter and a label at the end of a line within one cell.
        lines = [line for cell in row for line in cell.split("\n")[:-1] if table.delimiter and table.delimiter in line]
        if source.quotes is None and any(contents.is_value(line.rpartition(table.delimiter)[2]) for line in lines):
            raise InputError(f"{path}, row {number}: a stray quote may have joined rows. Set quotes = true or false.")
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
