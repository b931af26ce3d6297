"""From a table to labelled examples, with an account of every row that is changed or dropped."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.data import columns
from iccl_jax._src.llm.data.choices import Choices, find_choices, lettered
from iccl_jax._src.llm.data.labels import common_spellings, label_key, single_spaced, word_for
from iccl_jax._src.llm.data.sources import Source, labels_beside, read_source
from iccl_jax._src.tables.cells import Nested
from iccl_jax._src.tables.reader import CellTable

# What published test splits hold in place of the labels that they keep secret.
_WITHHELD = "-1"
# `text` stands for all the columns of that key, and `text#1` for the second of them.
_TEXT_PART = re.compile(r"text#(\d+)")
_UNUSED_TURNS = (
    "lost all but the last exchange of their chat ({system} in an example shows the system's turn)"
)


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

    @property
    def answers(self) -> tuple[str, ...]:
        return (self.label, *self.other_answers)


@dataclasses.dataclass(frozen=True)
class FileExamples:
    """One file's examples. `changed` and `dropped` count rows by the reason."""

    origin: str
    examples: tuple[Example, ...]
    changed: collections.Counter[str]
    dropped: collections.Counter[str]


@dataclasses.dataclass(frozen=True)
class FileColumns:
    """The cells that a task takes from one file.

    Attributes:
        inputs: Each field's columns.
        answers: Each row's right answers, as they are written.
        listed: The word for each label's key, if the task or the data set lists them.
        unused_turns: How many chats have more turns than the task takes.
    """

    source: Source
    table: CellTable
    inputs: Mapping[str, list[list[Any]]]
    answers: list[list[str]]
    listed: Mapping[str, str]
    choices: Choices
    unused_turns: int


def _column_names(field: str, source: Source) -> Sequence[str | int]:
    return source.text if field == "text" else [field]


def _inputs(table: CellTable, source: Source, fields: Sequence[str]) -> dict[str, list[list[Any]]]:
    """A field with spaces or signs that names no column is only text in braces."""
    inputs = {}
    for name in fields:
        if re.fullmatch(r"[\w.]+", name) or columns.exists(table, name):
            inputs[name] = [
                columns.column_values(table, column, "text")
                for column in _column_names(name, source)
            ]
        else:
            note(
                f"warning: {{{name}}} names no column of {table.path}, so the prompt shows it as "
                "it stands."
            )
    return inputs


def _answers(
    table: CellTable, source: Source, inputs: Mapping[str, list[list[Any]]]
) -> list[list[str]]:
    if source.labels_file:
        return list(map(columns.answers_in, labels_beside(source, source.labels_file, table)))
    if len(table.columns) == 1 and not isinstance(table.columns[0][0], Nested):
        raise InputError(
            f'{table.path} reads as one column. Set delimiter = "comma", "semicolon" or '
            '"tab", as it has, or name the file of its labels as labels_file.'
        )
    values = columns.column_values(table, source.label, "label")
    if len(values) > 1 and any(values == column for own in inputs.values() for column in own):
        raise InputError(
            f"In {table.path} the label is also among the inputs, which gives the answer away."
        )
    answers = list(map(columns.answers_in, values))
    # Only a whole column tells decimal commas from a cell that lists the labels 1 and 0.
    if all(re.fullmatch(r"-?\d+,0", answer.strip()) for own in answers for answer in own):
        return [[answer.replace(",", ".") for answer in own] for own in answers]
    return answers


def _choices(
    source: Source,
    inputs: Mapping[str, list[list[Any]]],
    answers: Sequence[list[str]],
    listed: Mapping[str, str],
) -> Choices:
    lists = {
        str(name): column
        for field, own in inputs.items()
        for name, column in zip(_column_names(field, source), own, strict=True)
        if any(isinstance(cell, list) for cell in column)
    }
    keys = {
        row: word_for(own[0], listed) or single_spaced(own[0])
        for row, own in enumerate(answers)
        if own and label_key(own[0]) not in source.skip_labels
    }
    names = source.text if "text" in inputs else ()
    choices = find_choices(
        source.name, names, inputs.get("text", []), lists, keys, set(listed.values())
    )
    if choices.answers and any(len(own) > 1 for own in answers):
        raise InputError(
            f"{source.name} lists several right options by number. Give their letters, as in "
            f'labels = {{ 0 = "A" }}.'
        )
    return choices


def read_columns(source: Source, fields: Sequence[str]) -> FileColumns:
    """Reads the columns that fill a template's `fields`, and the answers."""
    used = [column for name in fields for column in _column_names(name, source)]
    if not source.labels_file:
        used.append(source.label)
    table, class_names = read_source(
        source, [int(one) if str(one).isdigit() else one for one in used]
    )
    inputs = _inputs(table, source, fields)
    answers = _answers(table, source, inputs)
    if {label_key(answer) for own in answers for answer in own} <= {_WITHHELD}:
        raise InputError(
            f"{table.path}: this split has no labels, as is usual for a published test split. "
            "Take the validation split, or leave the key test out, so that queries are held out "
            "of train."
        )
    listed = source.labels or class_names
    choices = _choices(source, inputs, answers, listed)
    return FileColumns(
        source, table, inputs, answers, listed, choices, columns.unused_turns(table, used)
    )


def _written(value: Any, name: str, *, verbatim: bool, letters: str = "") -> str:
    if isinstance(value, dict):
        raise InputError(
            f"{name} holds the keys {', '.join(value):.200}. Give the dotted path to one of them."
        )
    if isinstance(value, list):
        return "\n".join(
            lettered([_written(item, name, verbatim=verbatim) for item in value], letters)
        )
    text = "" if value is None else str(value).encode(errors="replace").decode()
    return text if verbatim else single_spaced(text)


def _cells(found: FileColumns, fields: Sequence[str], row: int) -> dict[str, list[Any]]:
    """Returns one row's cells for each field that has columns."""
    cells = {}
    for name in fields:
        if part := _TEXT_PART.fullmatch(name):
            cells[name] = [found.inputs["text"][int(part[1])][row]]
        elif name in found.inputs:
            cells[name] = [column[row] for column in found.inputs[name]]
    return cells


def _field_text(name: str, cells: Sequence[Any], choices: Choices, *, verbatim: bool) -> str:
    texts = [_written(cell, name, verbatim=verbatim, letters=choices.letters) for cell in cells]
    places = choices.places if name == "text" else ()
    question = " ".join(text for place, text in enumerate(texts) if text and place not in places)
    options = lettered([texts[place] for place in places], choices.letters)
    return "\n".join(filter(None, [question, *options]))


def _unknown_label(table: CellTable, row: int, label: str, known: Mapping[str, str]) -> InputError:
    line = "".join(column[row] for column in table.columns)
    return InputError(
        f"{table.path}, row {table.row_numbers[row]}: the label {label!r:.60} is not among "
        f"{', '.join(known):.200}. To leave such rows out, set skip_labels = "
        f'["{label.strip():.60}"]; to keep them, add it to the key labels.'
        + (" If its quotes were misread, set quotes = true or false." if '"' in line else "")
    )


def _labels(found: FileColumns, row: int, words: Mapping[str, str]) -> Iterator[str]:
    if row in found.choices.answers:
        yield found.choices.answers[row]
        return
    for answer in found.answers[row]:
        word = word_for(answer, words)
        if word is None:
            raise _unknown_label(found.table, row, answer, words)
        yield word


def _changes_of_text(cells: Sequence[Any], *, verbatim: bool, letters: str) -> Iterator[str]:
    if not verbatim and any(
        isinstance(cell, str) and cell.strip() != single_spaced(cell) for cell in cells
    ):
        yield "put on one line with single spaces (verbatim = true keeps them)"
    if not letters and any(isinstance(cell, list) for cell in cells):
        yield (
            'show a list without letters (for options, set labels = { 0 = "A", 1 = "B" } and so on)'
        )


def _changes_of_label(found: FileColumns, row: int, label: str) -> Iterator[str]:
    written = single_spaced(found.answers[row][0])
    if row in found.choices.answers:
        yield "had their answer turned into its option's letter"
    elif written != label and label_key(written).casefold() == label_key(label).casefold():
        yield f"had the label {written!r:.40} spelled {label!r:.40}"


def _reason_to_drop(found: FileColumns, row: int, text: str) -> str | None:
    if not found.answers[row]:
        return "with no label"
    if not text.strip():
        return "with no text"
    return (
        "by skip_labels" if label_key(found.answers[row][0]) in found.source.skip_labels else None
    )


def examples_of(
    found: FileColumns, fields: Sequence[str], *, verbatim: bool, is_free: bool = False
) -> FileExamples:
    """Returns the rows in their order. With `is_free`, answers keep their own spelling."""
    words = found.listed or common_spellings(answer for own in found.answers for answer in own)
    keeps_answers = is_free and not (found.listed or found.choices.letters)
    examples = []
    dropped = collections.Counter[str]()
    changed = collections.Counter({_UNUSED_TURNS: found.unused_turns})
    for row, answers in enumerate(found.answers):
        cells = _cells(found, fields, row)
        values = {
            name: _field_text(name, own, found.choices, verbatim=verbatim)
            for name, own in cells.items()
        }
        text = " ".join(filter(None, values.values()))
        if reason := _reason_to_drop(found, row, text):
            dropped[reason] += 1
            continue
        shown = [cell for own in cells.values() for cell in own]
        if keeps_answers:
            labels = [_written(answer, "label", verbatim=verbatim).strip() for answer in answers]
            shown += answers
        else:
            labels = list(_labels(found, row, words))
            changed.update(_changes_of_label(found, row, labels[0]))
        changed.update(_changes_of_text(shown, verbatim=verbatim, letters=found.choices.letters))
        examples.append(Example(text, labels[0], tuple(values.items()), tuple(labels[1:])))
    if not examples:
        reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items())
        raise InputError(f"{found.table.path} has no row left: {reasons}.")
    return FileExamples(found.source.name, tuple(examples), changed, dropped)
