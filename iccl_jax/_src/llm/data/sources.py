"""How a text task's rows become tables: from a file, a file of labels beside it, or the hub."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.data.labels import label_key, word_for
from iccl_jax._src.tables import cells, files
from iccl_jax._src.tables.formats import arrow_grid
from iccl_jax._src.tables.options import Contents, Row, TableFormat
from iccl_jax._src.tables.reader import CellTable, read_table, table_of

MAX_BYTES = 64 * 2**20
_MAX_ARROW_BYTES = 2**30
# The `delimiter` of a file in which each line is one text.
NO_DELIMITER = "none"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    """One split of a task, by the task file's keys. `labels` maps the file's values to words."""

    path: Path | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    records: str | None = None
    text: tuple[str | int, ...] = ("text",)
    label: str | int = "label"
    labels_file: Path | None = None
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    skip_labels: frozenset[str] = frozenset()
    header: bool | None = None
    quotes: bool | None = None
    encoding: str | None = None
    delimiter: str | None = None

    @property
    def name(self) -> str:
        return self.path.name if self.path else f"{self.dataset} ({self.split})"

    def is_label(self, cell: str) -> bool:
        return word_for(cell, self.labels) is not None or label_key(cell) in self.skip_labels


def _is_header(
    source: Source, columns: Sequence[str | int], row: Row, below: Sequence[Row]
) -> bool | None:
    names = [cells.name(cell).casefold() for cell in row]
    if wanted := {cells.name(column).casefold() for column in columns if isinstance(column, str)}:
        return wanted <= set(names) or not any(map(source.is_label, row))
    if names == list(map(str, range(len(row)))) or {"text", "sentence"} & set(names):
        return True
    if isinstance(source.label, str):
        return None
    label, *later = (
        label_key(one[source.label]) if 0 <= source.label < len(one) else ""
        for one in (row, *below)
    )
    if source.is_label(label) or label in later or not re.search(r"[^\W\d]", label):
        return False
    return (
        True
        if row[0] == "" or re.fullmatch(r"(?i)(labels?|class|category|target|y)\b.*", label)
        else None
    )


def _contents(source: Source, columns: Sequence[str | int], *, by_line: bool = False) -> Contents:
    return Contents(
        is_value=source.is_label,
        is_header=functools.partial(_is_header, source, columns),
        has_texts=True,
        quotes=source.quotes,
        records=source.records,
        by_line=by_line,
        max_bytes=MAX_BYTES,
        max_parquet_bytes=_MAX_ARROW_BYTES,
    )


def _is_plain_text(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in (
        ".txt",
        ".lst",
        ".text",
        ".labels",
        "",
    )


def _file_table(path: Path, source: Source, columns: Sequence[str | int]) -> CellTable:
    is_beside_labels = (
        source.labels_file is not None and source.delimiter is None and _is_plain_text(path)
    )
    by_line = source.delimiter == NO_DELIMITER or is_beside_labels
    layout = TableFormat(
        encoding=source.encoding,
        delimiter=None if by_line else source.delimiter,
        header=source.header,
    )
    table = read_table(path, layout, _contents(source, columns, by_line=by_line))
    if table.left_out.get("title or note") or table.left_out.get("empty"):
        note(f"Left out of {path}: {'; '.join(table.left_out_rows())}.")
    for column in table.columns if table.delimiter and source.quotes is None else ():
        for number, cell in zip(table.row_numbers, column, strict=True):
            # A swallowed row leaves a delimiter and a label at the end of a line within one cell.
            lines = [line for line in cell.split("\n")[:-1] if table.delimiter in line]
            if any(source.is_label(line.rpartition(table.delimiter)[2]) for line in lines):
                raise InputError(
                    f"{path}, row {number}: a stray quote may have joined rows. Set quotes = true "
                    "or false."
                )
    return table


def _hub_table(source: Source) -> tuple[CellTable, Mapping[str, str]]:
    datasets = optional_module("datasets", "llm")
    name = Path(str(source.dataset))
    try:
        rows = datasets.load_dataset(source.dataset, source.subset, split=source.split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise InputError(
            f"Cannot get the data set {source.dataset} from the hub: "
            f"{' '.join(str(error).split()):.400} Check its id, subset and split, or download it "
            "and give the file's path."
        ) from error
    files.require_size(name, rows.data.nbytes, _MAX_ARROW_BYTES)
    table = table_of(
        name,
        arrow_grid(rows.with_format("arrow")[:], TableFormat()),
        TableFormat(),
        _contents(source, ()),
    )
    classes = getattr(rows.features.get(source.label), "names", ())
    return table, {str(number): word for number, word in enumerate(classes)}


def read_source(
    source: Source, columns: Sequence[str | int]
) -> tuple[CellTable, Mapping[str, str]]:
    """Returns the table that should hold `columns`, and any words that it brings for labels."""
    return (_file_table(source.path, source, columns), {}) if source.path else _hub_table(source)


def labels_beside(source: Source, path: Path, texts: CellTable) -> list[str]:
    """Returns each row's label from a second file.

    Rows pair up by a column that both files have, such as an id, or else by their places.
    """
    table = _file_table(
        path, dataclasses.replace(source, delimiter=None, records=None), [source.label]
    )
    column = table.find(source.label, "label") if len(table.columns) > 1 else 0
    labels = table.columns[column]
    others = [name for index, name in enumerate(table.header or ()) if name and index != column]
    if shared := [name for name in others if name in (texts.header or ())]:
        ids, text_ids = (
            list(map(str.strip, one.columns[one.find(shared[0], "label")]))
            for one in (table, texts)
        )
        if len(set(ids)) == len(ids):
            by_id = dict(zip(ids, labels, strict=True))
            return [by_id.get(one, "") for one in text_ids]
    if source.header is None and label_key(labels[0]) in ("label", "labels"):
        raise InputError(f"{path} may begin with a header. Set header = true or false.")
    text_places, label_places = (
        [n - one.row_numbers[0] for n in one.row_numbers] for one in (texts, table)
    )
    if text_places[-1] != label_places[-1]:
        raise InputError(
            f"{texts.path} has {text_places[-1] + 1} rows, but {path} has {label_places[-1] + 1}. "
            "They must pair up, and have a header both or neither."
        )
    by_place = dict(zip(label_places, labels, strict=True))
    return [by_place.get(place, "") for place in text_places]
