"""A column by its name, its number or a dotted path, and its cells as a person would write them."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells
from iccl_jax._src.tables.reader import CellTable

# How chat fine-tuning files name their list of turns, a turn's speaker and its words, and the two speakers.
_TURNS, _SPEAKER, _WORDS = ("messages", "conversations", "conversation"), ("role", "from"), ("content", "value")
_ROLES = {"user": "user", "human": "user", "assistant": "assistant", "gpt": "assistant", "system": "system"}
_CHAT_COLUMNS = {"text": "user", "label": "assistant"} | {role: role for role in _ROLES.values()}


def _has(table: CellTable, name: str) -> bool:
    return cells.name(name).casefold() in map(str.casefold, table.header or ())


def _values(table: CellTable, column: str | int, option: str) -> list[Any]:
    found = table.columns[table.find(column, option)]
    return [cell.value if isinstance(cell, cells.Nested) else cell for cell in found]


def _inside(value: Any, key: str) -> Any:
    if isinstance(value, list):
        if key.isdigit():
            return value[int(key)] if int(key) < len(value) else None
        # A key that follows a list of objects is looked up in each of them.
        return [found for item in value if (found := _inside(item, key)) is not None] or None
    return value.get(key) if isinstance(value, dict) else None


def _turn(turns: Any, role: str) -> Any:
    """Returns what `role` said last, up to the assistant's last turn."""
    said: dict[str | None, Any] = {}
    answered = said
    for turn in turns if isinstance(turns, list) else ():
        speaker, words = (next(filter(None, (_inside(turn, key) for key in keys)), "") for keys in (_SPEAKER, _WORDS))
        said = said | {_ROLES.get(str(speaker)): "".join(_inside(words, "text") or ()) or words}
        answered = said if _ROLES.get(str(speaker)) == "assistant" else answered
    return (answered or said).get(role)


def exists(table: CellTable, column: str) -> bool:
    return _has(table, column) or _has(table, column.partition(".")[0])


def column_values(table: CellTable, column: str | int, option: str) -> list[Any]:
    """Returns strings, or for nested data whatever it holds. `option` is the key that named the column."""
    if isinstance(column, int) or _has(table, column):
        return _values(table, column, option)
    if column.isdigit():
        return _values(table, int(column), option)
    if column in _CHAT_COLUMNS and (turns := next((name for name in _TURNS if _has(table, name)), None)):
        return [_turn(value, _CHAT_COLUMNS[column]) for value in _values(table, turns, option)]
    first, *path = column.split(".")
    values = outer = _values(table, first if _has(table, first) else column, option)
    for key in path:
        values = [_inside(value, key) for value in values]
    if all(value is None for value in values):
        raise InputError(f"No row of {table.path} has {column}; {first} holds {outer[0]!s:.200}.")
    return values


def unused_turns(table: CellTable, used: Collection[str | int]) -> int:
    """Counts a chat file's rows that hold more turns than the columns `used` take from them."""
    turns = next((name for name in _TURNS if _has(table, name)), None)
    roles = {_CHAT_COLUMNS[str(name)] for name in used if name in _CHAT_COLUMNS and not _has(table, str(name))}
    return sum(len(value) > len(roles) for value in _values(table, turns, "text")) if turns and roles else 0


def lettered(options: Sequence[str], letters: str) -> list[str]:
    """Puts the letters before the options, unless they have their own."""
    if all(re.match(r"\(?[A-Za-z][.):]", option) for option in options) or len(options) > len(letters):
        return list(options)
    return [f"{letter}. {option}" for letter, option in zip(letters, options, strict=False)]


def answers_in(value: Any) -> list[str]:
    """A label cell holds one right answer, a list of them, or an object that gives each possible one a score."""
    if isinstance(value, dict) and all(isinstance(score, int | float | None) for score in value.values()):
        best = max(filter(None, value.values()), default=0)
        value = [key for key, score in value.items() if score == best > 0]
    answers = value if isinstance(value, list) else [value]
    for nested in (answer for answer in answers if isinstance(answer, dict)):
        raise InputError(f"The label holds the keys {', '.join(nested):.200}. Give `label` the dotted path to one.")
    return [str(answer) for answer in answers if answer is not None and str(answer).strip()]
