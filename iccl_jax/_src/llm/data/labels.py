"""Which spellings are one label, and which columns of answers are no set of classes."""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from iccl_jax._src.base.errors import InputError

# A whole number as a column of floats holds it. Three zeros may be a German thousand.
_WHOLE_NUMBER = re.compile(r"\+?(-?(?:0|[1-9]\d*))(?:\.(?:0|00|0{4,}))?(?:[eE]\+00)?")
_AMOUNT = re.compile(r"[^\w\s]{0,2}\d[\d.,/ ]*%?")
_LIST_SEPARATOR = re.compile(r"\s*[,;|]\s*|(?<=\d) (?=\d)")
_MOST_LABELS = 1000
# Past these, a task file must say that its answers are classes.
_MOST_NUMBERS = 10
_MOST_RARE_LABELS = 20


def single_spaced(text: str) -> str:
    return " ".join(text.split())


def label_key(value: Any) -> str:
    """Returns one spelling for those of one meaning: `1` and `1.0`, `TRUE` and `true`.

    All others stay apart: `5` and `5,000`, `7` and `007`, `mW` and `MW`, `US` and `us`.
    """
    text = unicodedata.normalize("NFC", single_spaced(str(value)))
    if number := _WHOLE_NUMBER.fullmatch(text.replace("\u2212", "-")):
        return number[1]
    is_word = len(text) > 2 or text.lower() == "no"
    has_usual_case = text in (text.upper(), text.capitalize(), text.title())
    return text.lower() if is_word and has_usual_case else text


def word_for(value: str, words: Mapping[str, str]) -> str | None:
    """Looks a value up among labels by their keys. Its case counts only where theirs does."""
    key = label_key(value)
    if key in words:
        return words[key]
    alike = [word for other, word in words.items() if other.casefold() == key.casefold()]
    return alike[0] if len(alike) == 1 else None


def common_spellings(answers: Iterable[str]) -> dict[str, str]:
    """Maps each label's key to its most common spelling. Of `1` and `1.0` that is always `1`."""
    counts = collections.Counter(single_spaced(answer) for answer in answers)
    spellings = {}
    for word in sorted(counts, key=lambda word: (counts[word], word)):
        is_float = re.search("[.eE]", word) and _WHOLE_NUMBER.fullmatch(word)
        spellings[label_key(word)] = label_key(word) if is_float else word
    return spellings


def are_free_text(labels: Sequence[str]) -> bool:
    """Whether nearly every row has an answer of its own."""
    return len(set(labels)) > max(5, 0.8 * len(labels))


def _listing_cell(labels: Collection[str]) -> str | None:
    """Returns a label that lists others, such as `0,2` beside `0` and `2,3`."""
    parts = {label: _LIST_SEPARATOR.split(label.strip("[]")) for label in labels}
    occurrences = collections.Counter(part for own in parts.values() for part in set(own))
    for label, own in parts.items():
        is_thousands = re.fullmatch(r"\d{1,3}(,\d{3})+", label)
        if len(own) > 1 and not is_thousands and all(occurrences[part] > 1 for part in own):
            return label
    return None


def _are_amounts(labels: Collection[str]) -> bool:
    """Classes may be numbered too, but then from 0 or 1 and without gaps."""
    numbers = {label for label in labels if _AMOUNT.fullmatch(label)}
    numberings = [{str(first + index) for index in range(len(numbers))} for first in (0, 1)]
    return len(numbers) > max(_MOST_NUMBERS, len(labels) / 2) and numbers not in numberings


def require_classes(where: str, labels: Sequence[str]) -> None:
    """Refuses a column whose values would make classes that the user did not mean."""
    counts = collections.Counter(labels)
    if_classes = 'If they are classes after all, set metric = "label".'
    if cell := _listing_cell(counts):
        raise InputError(
            f"{where}: the label {cell!r:.60} lists several labels, and would be a class of its "
            f'own. To match the whole list, set metric = "exact". {if_classes}'
        )
    if _are_amounts(counts):
        raise InputError(
            f"{where}: its answers are {len(counts):,} different numbers, which are no classes. "
            f'To match them exactly, set metric = "exact". {if_classes}'
        )
    rare = sum(count == 1 for count in counts.values())
    if rare > max(_MOST_RARE_LABELS, len(counts) / 2):
        raise InputError(
            f"{where}: {rare:,} of its {len(counts):,} answers occur only once, so they are no "
            f'classes. For free text, set metric = "exact" or "f1". {if_classes}'
        )


def require_few_enough(where: str, labels: Collection[str]) -> None:
    if len(labels) > _MOST_LABELS:
        raise InputError(
            f'{where} has over {_MOST_LABELS:,} labels. For free text, set metric = "exact" or '
            '"f1".'
        )
