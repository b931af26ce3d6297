"""From a table to labelled examples, with an account of every row that is changed or dropped."""

import collections
import dataclasses
import re
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.data import columns
from iccl_jax._src.llm.data.sources import Source, label_key, labels_beside, read_source
from iccl_jax._src.tables.cells import Nested
from iccl_jax._src.tables.reader import CellTable

# What published test splits hold in place of the labels that they keep secret.
_WITHHELD = "-1"
_UNUSED_TURNS = "lost all but the last exchange of their chat ({system} in an example shows the system's turn)"


class Example(NamedTuple):
    """One row.

    Attributes:
        text: All its inputs, one after the other, which identifies it.
        label: The answer that a prompt shows.
        fields: The value of each field of its task's template.
        other_answers: Further right answers.
    """

    text: str
    label: str
    fields: tuple[tuple[str, str], ...] = ()
    other_answers: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Rows:
    """One file's examples. `changed` and `dropped` count rows by the reason."""

    origin: str
    examples: tuple[Example, ...]
    changed: collections.Counter[str]
    dropped: collections.Counter[str]


def letters_among(labels: Collection[str]) -> str:
    """Returns the alphabet of the labels, if they are options' letters, and else nothing."""
    return next((own for own in (string.ascii_uppercase, string.ascii_lowercase) if {*own[:2]} <= {*labels}), "")


def _own_labels(answers: Sequence[list[str]]) -> dict[str, str]:
    """Maps each label to its most common spelling. A column of floats holds 1.0 for the class 1."""
    spellings = collections.Counter(
        re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(one.split())) for own in answers for one in own
    )
    return {label_key(word): word for word in sorted(spellings, key=lambda word: (spellings[word], word))}


def _written(value: Any, name: str, *, verbatim: bool, letters: str = "") -> str:
    if isinstance(value, dict):
        raise InputError(f"{name} holds the keys {', '.join(value):.200}. Give the dotted path to one of them.")
    if isinstance(value, list):
        return "\n".join(columns.lettered([_written(item, name, verbatim=verbatim) for item in value], letters))
    text = "" if value is None else str(value).encode(errors="replace").decode()
    return text if verbatim else " ".join(text.split())


def _columns_of(field: str, source: Source) -> Sequence[str | int]:
    """`text` stands for all the columns of that key, and `text#1` for the second of them."""
    if field.startswith("text#") and field[5:].isdigit():
        return source.text[int(field[5:]) :][:1]
    return source.text if field == "text" else [field]


def _inputs(table: CellTable, source: Source, fields: Sequence[str]) -> dict[str, list[list[Any]]]:
    """Returns each field's columns. A field with spaces or signs that names no column is only text in braces."""
    inputs = {}
    for name in fields:
        if re.fullmatch(r"[\w.#]+", name) or columns.exists(table, name):
            inputs[name] = [columns.column_values(table, column, "text") for column in _columns_of(name, source)]
        else:
            note(f"warning: {{{name}}} names no column of {table.path}, so the prompt shows it as it stands.")
    return inputs


def _answers(table: CellTable, source: Source, inputs: Mapping[str, list[list[Any]]]) -> list[list[str]]:
    if source.labels_file:
        return list(map(columns.answers_in, labels_beside(source, source.labels_file, table)))
    if len(table.columns) == 1 and not isinstance(table.columns[0][0], Nested):
        raise InputError(
            f'{table.path} reads as one column. Set delimiter = "comma", "semicolon" or "tab", as it has, or name '
            "the file of its labels as labels_file."
        )
    values = columns.column_values(table, source.label, "label")
    if len(values) > 1 and any(values == column for own in inputs.values() for column in own):
        raise InputError(f"In {table.path} the label is also among the inputs, which gives the answer away.")
    return list(map(columns.answers_in, values))


def _unknown_label(table: CellTable, number: int, label: str, known: Mapping[str, str]) -> InputError:
    row = "".join(column[table.row_numbers.index(number)] for column in table.columns)
    return InputError(
        f"{table.path}, row {number}: the label {label!r:.60} is not among {', '.join(known):.200}. To leave such "
        f'rows out, set skip_labels = ["{label.strip():.60}"]; to keep them, add it to `labels`.'
        + (" If its quotes were misread, set quotes = true or false." if '"' in row else "")
    )


def _changes(parts: Sequence[Any], *, verbatim: bool, letters: str) -> Iterator[str]:
    if not verbatim and any(isinstance(part, str) and part.strip() != " ".join(part.split()) for part in parts):
        yield "put on one line with single spaces (verbatim = true keeps them)"
    if not letters and any(isinstance(part, list) for part in parts):
        yield 'show a list without letters (for options, set labels = { 0 = "A", 1 = "B" } and so on)'


def read_examples(source: Source, fields: Sequence[str], *, verbatim: bool = False, is_free: bool = False) -> Rows:
    """Returns the rows in their order. With `is_free`, labels are free text and keep their own spelling."""
    used = [column for name in fields for column in _columns_of(name, source)]
    if not source.labels_file:
        used.append(source.label)
    table, class_names = read_source(source, [int(one) if str(one).isdigit() else one for one in used])
    inputs = _inputs(table, source, fields)
    answers = _answers(table, source, inputs)
    if {label_key(answer) for own in answers for answer in own} <= {_WITHHELD}:
        raise InputError(
            f"{table.path}: this split has no labels, as is usual for a published test split. Take the validation "
            "split, or leave `test` out, so that queries are held out of train."
        )
    words = source.labels or class_names or _own_labels(answers)
    letters, keeps_answers = letters_among(words.values()), is_free and not (source.labels or class_names)
    examples, dropped = [], collections.Counter[str]()
    changed = collections.Counter({_UNUSED_TURNS: columns.unused_turns(table, used)})
    for index, (number, own) in enumerate(zip(table.row_numbers, answers, strict=True)):
        raw = {name: [column[index] for column in parts] for name, parts in inputs.items()}
        values = {
            name: " ".join(filter(None, (_written(part, name, verbatim=verbatim, letters=letters) for part in parts)))
            for name, parts in raw.items()
        }
        text = " ".join(filter(None, values.values()))
        if not own or label_key(own[0]) in source.skip_labels or not text.strip():
            dropped["with no label" if not own else "with no text" if not text.strip() else "by skip_labels"] += 1
            continue
        for unknown in (answer for answer in own if label_key(answer) not in words):
            raise _unknown_label(table, number, unknown, words)
        first, *others = (
            _written(a, "label", verbatim=verbatim).strip() if keeps_answers else words[label_key(a)] for a in own
        )
        shown = [part for parts in raw.values() for part in parts] + own * keeps_answers
        changed.update(_changes(shown, verbatim=verbatim, letters=letters))
        examples.append(Example(text, first, tuple(values.items()), tuple(others)))
    if not examples:
        raise InputError(f"{table.path} has no row left: {', '.join(f'{n} {why}' for why, n in dropped.items())}.")
    return Rows(source.name, tuple(examples), changed, dropped)
