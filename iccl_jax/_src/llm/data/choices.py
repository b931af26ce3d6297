"""Multiple choice: which inputs are the options, and the letter of the right one."""

import dataclasses
import re
import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.labels import label_key, single_spaced

_OPTION_WORD = re.compile(
    r"(choice|option|opt?|answer|ans|ending|sol|solution|alternative|candidate)s?", re.IGNORECASE
)
_NUMBERED_NAME = re.compile(r"(?P<stem>.*?)[\s_.-]*\(?(?P<mark>[0-9a-z])\)?", re.IGNORECASE)
_LETTERS = string.ascii_uppercase[:10]
# With this many rows an option, the last letter is all but sure to be some row's answer.
_ROWS_AN_OPTION = 10
# Where a larger share of the answers fits no option, they are something else, such as ratings.
_MOST_STRAYS = 0.25


@dataclasses.dataclass(frozen=True)
class Choices:
    """How a file's options are lettered. The default is for a file that has none.

    Attributes:
        letters: The alphabet, in the labels' own case.
        places: Which of the `text` columns hold one option each. Empty if one cell lists them all.
        answers: The letter for each row whose answer is written otherwise, such as by a number.
    """

    letters: str = ""
    places: range = range(0)
    answers: Mapping[int, str] = dataclasses.field(default_factory=dict)


def letters_among(labels: Collection[str]) -> str:
    """Returns the alphabet of the labels, if they are options' letters, and else nothing."""
    for alphabet in (string.ascii_uppercase, string.ascii_lowercase):
        letters = set(labels) & set(alphabet[: len(_LETTERS)])
        are_others_numbers = all(label.isdecimal() for label in set(labels) - letters)
        if set(alphabet[:2]) <= letters or (letters and are_others_numbers):
            return alphabet
    return ""


def lettered(options: Sequence[str], letters: str) -> list[str]:
    """Puts the letters before the options, unless they have their own."""
    pairs = list(zip(letters, options, strict=False))
    have_own = all(
        re.match(rf"\(?{letter}[.):]", option, re.IGNORECASE) for letter, option in pairs
    )
    if have_own or len(options) > len(letters):
        return list(options)
    return [f"{letter}. {option}" for letter, option in pairs if option]


def _numbered_columns(names: Sequence[str | int]) -> tuple[range, str]:
    """Returns the places of the last run of names such as `choice0`, `choice1`, and their stem."""
    matches = [_NUMBERED_NAME.fullmatch(name) if isinstance(name, str) else None for name in names]
    parts = [
        (match["stem"].rpartition(".")[2], match["mark"].lower()) if match else None
        for match in matches
    ]
    found = range(0), ""
    for start, first in enumerate(parts):
        if first is None or first[1] not in "01a":
            continue
        stem, mark = first
        stop = start + 1
        while stop < len(parts) and parts[stop] == (stem, chr(ord(mark) + stop - start)):
            stop += 1
        if stop - start > 1 and start >= found[0].stop and (stem or mark == "a"):
            found = range(start, stop), stem
    return found


def _unnamed_columns(where: str, columns: int, keys: Sequence[str], *, are_listed: bool) -> range:
    """Without a header, the last columns are the options: as many as the labels have letters."""
    marks = {key.upper() for key in keys if len(key) == 1}
    count = max(int(mark) if mark.isdecimal() else _LETTERS.find(mark) + 1 for mark in marks)
    if columns > count + 1 and not are_listed and len(keys) < _ROWS_AN_OPTION * count:
        raise InputError(
            f"{where} has too few rows to tell which columns are the options. List every letter, "
            'as in labels = ["A", "B", "C", "D"].'
        )
    return range(columns - count, columns) if columns > count > 1 else range(0)


def _places_by_number(
    where: str, keys: Mapping[int, str], options: Sequence[Sequence[str]]
) -> dict[int, int]:
    """Returns the right option of each row that numbers it. Empty if they count no options."""
    numbers = {row: int(label_key(key)) for row, key in keys.items() if label_key(key).isdecimal()}
    letters = {row for row, key in keys.items() if len(key) == 1 and key.upper() in _LETTERS}
    from_0, from_1 = (
        {
            row: number - first
            for row, number in numbers.items()
            if 0 <= number - first < len(options[row])
        }
        for first in (0, 1)
    )
    places = max(from_1, from_0, key=len)
    strays = [key for row, key in keys.items() if row not in places and row not in letters]
    if not places or len(strays) > _MOST_STRAYS * len(keys):
        return {}
    if strays:
        raise InputError(
            f"{where}: the answer {strays[0]!r:.60} is the key of no option. To leave such rows "
            f'out, set skip_labels = ["{strays[0]:.60}"]. If the answers are no keys, list them '
            "as labels."
        )
    if len(from_0) == len(from_1) and not letters:
        raise InputError(
            f"{where}: do its answers count the options from 0 or from 1? Say so, as in "
            'labels = { 1 = "A", 2 = "B", 3 = "C" }.'
        )
    return places


def _places_by_text(keys: Mapping[int, str], options: Sequence[Sequence[str]]) -> dict[int, int]:
    if not all(key in options[row] for row, key in keys.items()):
        return {}
    return {row: options[row].index(key) for row, key in keys.items()}


def find_choices(
    where: str,
    names: Sequence[str | int],
    columns: Sequence[Sequence[Any]],
    lists: Mapping[str, Sequence[Any]],
    keys: Mapping[int, str],
    listed: Collection[str],
) -> Choices:
    """Finds the options, so that each is shown with a letter and the label is the same letter.

    Args:
        where: The file, for messages.
        names: The task's `text` columns, whose cells are `columns`.
        lists: Each input whose cells are lists, by its name.
        keys: The answer of each row that has one, after the task's own `labels`.
        listed: Those labels, if the task gives any.
    """
    letters = letters_among(listed or set(keys.values()))
    if listed and not letters:
        return Choices()
    places, name = _numbered_columns(names)
    if (
        name
        and not _OPTION_WORD.fullmatch(name)
        and (lists or len(listed or set(keys.values())) > len(places))
    ):
        places = range(0)  # Such as `passage1` and `passage2`, which are too few to be the options.
    if not places and lists:
        name = list(lists)[-1].partition(".")[0]
        rows = [cell if isinstance(cell, list) else [] for cell in list(lists.values())[-1]]
    else:
        if letters and len(names) > 1 and all(str(column).isdecimal() for column in names):
            places = _unnamed_columns(
                where, len(names), [*listed] or [*keys.values()], are_listed=bool(listed)
            )
        rows = [list(row) for row in zip(*(columns[place] for place in places), strict=True)]
    are_named_options = not name or _OPTION_WORD.fullmatch(name)
    if not rows or not (letters or are_named_options):
        return Choices()

    options = [[single_spaced(str(option or "")) for option in row] for row in rows]
    by_text = _places_by_text(keys, options) if places and not letters else {}
    right = by_text or _places_by_number(where, keys, options)
    if not letters and (
        len(right) < len(keys) or max(map(len, options)) > len(string.ascii_uppercase)
    ):
        return Choices()
    letters = letters or string.ascii_uppercase
    answers = {row: letters[place] for row, place in right.items()}
    other_case = {
        row: key.swapcase()
        for row, key in keys.items()
        if len(key) == 1 and key.swapcase() in letters
    }
    return Choices(letters, places, answers | other_case)
