"""From a table to labelled examples, with an account of every row that is changed or dropped."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data import columns
from iccl_jax._src.llm.data.sources import Source, label_key, labels_beside, read_source
from iccl_jax._src.tables.cells import Nested
from iccl_jax._src.tables.reader import Table

# What published test splits hold in place of the labels that they keep secret.
_WITHHELD = "-1"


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


def are_letters(labels: Sequence[str]) -> bool:
    return bool(labels) and all(len(word) == 1 and "A" <= word <= "Z" for word in labels)


def _own_labels(answers: Sequence[list[str]]) -> dict[str, str]:
    """Maps each label to its most common spelling."""
    spellings = collections.Counter(" ".join(own[0].split()) for own in answers if own)
    rarest_first = sorted(spellings, key=lambda word: (spellings[word], word))
    return {
        label_key(word): label_key(word) if label_key(word).lstrip("-").isdigit() else word for word in rarest_first
    }


def _written(value: Any, name: str, *, verbatim: bool, has_letters: bool) -> str:
    if isinstance(value, dict):
        raise InputError(
            f"{name} holds the keys {', '.join(value):.200}. Name one, as in {name}.{min(value, default='')}"
        )
    if isinstance(value, list):
        items = [_written(item, name, verbatim=verbatim, has_letters=False) for item in value]
        return "\n".join(columns.lettered(items) if has_letters else items)
    text = "" if value is None else str(value).encode(errors="replace").decode()
    return text if verbatim else " ".join(text.split())


def _inputs(table: Table, source: Source, fields: Sequence[str]) -> dict[str, list[list[Any]]]:
    """Returns each field's columns. A field with spaces or signs that names no column is only text in braces."""
    inputs = {}
    for name in fields:
        if name == "text":
            inputs[name] = [columns.column_values(table, column, "text") for column in source.text]
        elif columns.exists(table, name) or name.replace(".", "").replace("_", "").isalnum():
            inputs[name] = [columns.column_values(table, name, "the example's field")]
    return inputs


def _answers(table: Table, source: Source, inputs: Mapping[str, list[list[Any]]]) -> list[list[str]]:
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


def _unknown_label(table: Table, number: int, label: str, known: Mapping[str, str]) -> InputError:
    row = "".join(column[table.row_numbers.index(number)] for column in table.columns)
    return InputError(
        f"{table.path}, row {number}: the label {label!r:.60} is not among {', '.join(known):.200}. To leave such "
        f'rows out, set skip_labels = ["{label.strip():.60}"]; to keep them, add it to `labels`.'
        + (" If its quotes were misread, set quotes = true or false." if '"' in row else "")
    )


def read_examples(source: Source, fields: Sequence[str], *, verbatim: bool = False, is_free: bool = False) -> Rows:
    """Returns the rows in their order. With `is_free`, labels are free text and keep their own spelling."""
    named = [column for name in fields for column in (source.text if name == "text" else [name])]
    named = [int(name) if str(name).isdigit() else name for name in named + [source.label] * (not source.labels_file)]
    table, class_names = read_source(source, named)
    inputs = _inputs(table, source, fields)
    answers = _answers(table, source, inputs)
    if {label_key(answer) for own in answers for answer in own} <= {_WITHHELD}:
        raise InputError(
            f"{table.path}: this split has no labels, as is usual for a published test split. Take the validation "
            "split, or leave `test` out, so that queries are held out of train."
        )
    words = source.labels or class_names or _own_labels(answers)
    has_letters = are_letters([word for key, word in words.items() if key not in source.skip_labels])
    examples, changed, dropped = [], collections.Counter[str](), collections.Counter[str]()
    for index, (number, own) in enumerate(zip(table.row_numbers, answers, strict=True)):
        raw = {name: [column[index] for column in parts] for name, parts in inputs.items()}
        values = {
            name: " ".join(filter(None, (_written(p, name, verbatim=verbatim, has_letters=has_letters) for p in parts)))
            for name, parts in raw.items()
        }
        text = " ".join(filter(None, values.values()))
        if not own or label_key(own[0]) in source.skip_labels or not text.strip():
            dropped["with no label" if not own else "with no text" if not text.strip() else "by skip_labels"] += 1
            continue
        if is_free and not source.labels:
            labels = [_written(answer, "label", verbatim=verbatim, has_letters=False).strip() for answer in own]
        elif unknown := [answer for answer in own if label_key(answer) not in words]:
            if source.labels or class_names:
                raise _unknown_label(table, number, unknown[0], words)
            labels = [words[label_key(own[0])], *own[1:]]
        else:
            labels = [words[label_key(answer)] for answer in own]
        if not verbatim and any(
            isinstance(p, str) and p.strip() != " ".join(p.split()) for ps in raw.values() for p in ps
        ):
            changed["put on one line with single spaces (verbatim = true keeps them)"] += 1
        examples.append(Example(text, labels[0], tuple(values.items()), tuple(labels[1:])))
    if not examples:
        raise InputError(f"{table.path} has no row left: {', '.join(f'{n} {why}' for why, n in dropped.items())}.")
    return Rows(source.name, tuple(examples), changed, dropped)
