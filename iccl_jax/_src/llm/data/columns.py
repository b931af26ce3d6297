"""A column by its name, its number or a dotted path, and its cells as a person would write them."""

from collections.abc import Collection
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables import cells
from iccl_jax._src.tables.reader import CellTable

# How chat fine-tuning files name their turns, a turn's speaker and words, and the speakers.
_TURNS = ("messages", "conversations", "conversation")
_SPEAKER = ("role", "from")
_WORDS = ("content", "value")
_ROLES = {
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "system": "system",
}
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


def _under_any(turn: Any, keys: Collection[str]) -> Any:
    return next(filter(None, (_inside(turn, key) for key in keys)), "")


def _turn(turns: Any, role: str) -> Any:
    """Returns what `role` said last, up to the assistant's last turn."""
    said: dict[str | None, Any] = {}
    answered = said
    for turn in turns if isinstance(turns, list) else ():
        speaker = _ROLES.get(str(_under_any(turn, _SPEAKER)))
        words = _under_any(turn, _WORDS)
        said = said | {speaker: "".join(_inside(words, "text") or ()) or words}
        if speaker == "assistant":
            answered = said
    return (answered or said).get(role)


def exists(table: CellTable, column: str) -> bool:
    return _has(table, column) or _has(table, column.partition(".")[0])


def column_values(table: CellTable, column: str | int, option: str) -> list[Any]:
    """Returns strings, or whatever nested data hold. `option` is the key that named the column."""
    if isinstance(column, int) or _has(table, column):
        return _values(table, column, option)
    if column.isdigit():
        return _values(table, int(column), option)
    if column in _CHAT_COLUMNS and (
        turns := next((name for name in _TURNS if _has(table, name)), None)
    ):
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
    roles = {
        _CHAT_COLUMNS[str(name)]
        for name in used
        if name in _CHAT_COLUMNS and not _has(table, str(name))
    }
    return (
        sum(len(value) > len(roles) for value in _values(table, turns, "text"))
        if turns and roles
        else 0
    )


def answers_in(value: Any) -> list[str]:
    """A cell holds one right answer, a list of them, or a score for each possible one."""
    if isinstance(value, dict) and all(
        isinstance(score, int | float | None) for score in value.values()
    ):
        best = max(filter(None, value.values()), default=0)
        value = [key for key, score in value.items() if score == best > 0]
    answers = value if isinstance(value, list) else [value]
    for nested in (answer for answer in answers if isinstance(answer, dict)):
        raise InputError(
            f"The label holds the keys {', '.join(nested):.200}. Give the key label the dotted "
            "path to one."
        )
    return [str(answer) for answer in answers if answer is not None and str(answer).strip()]
