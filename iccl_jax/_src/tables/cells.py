"""Cells as numbers, with decimal points or decimal commas."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from iccl_jax._src.base.errors import InputError

_GROUPING = "'\u2019 \u00a0\u202f"
_NUMBER = re.compile(rf"[+\-\u2212]?(\d[\d.,{_GROUPING}]*|[.,]\d+)([eE][+\-\u2212]?\d+)?")
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_NO_VALUE = re.compile(
    r"|-+|\?|[+-]?(nan|inf|infinity)|na|n/a|null|none|#(n/a|div/0!|value!|ref!|name\?|num!|null!)", re.I
)


def is_number(cell: str) -> bool:
    """Whether it is a number under some convention."""
    return bool(_NUMBER.fullmatch(cell))


def is_no_value(cell: str) -> bool:
    """Whether it stands where a number should be, as NA and #DIV/0! do."""
    return bool(_NO_VALUE.fullmatch(cell))


def is_word(cell: str) -> bool:
    return not (is_number(cell) or is_no_value(cell))


def has_fraction(cell: str) -> bool:
    return is_number(cell) and bool(re.search("[.,eE]", cell))


def _grouped(marks: str, decimal: str) -> re.Pattern[str]:
    return re.compile(rf"[+\-\u2212]?[1-9]\d{{0,2}}([{marks}]\d{{3}})+({re.escape(decimal)}\d*)?")


_WITH_THOUSANDS = {".": _grouped("," + _GROUPING, "."), ",": _grouped("." + _GROUPING, ",")}


def decimal_mark(path: Path, cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """Returns the mark that the numbered cells use, and refuses where one of them may separate thousands."""
    marked = [(row, cell) for row, cell in cells if is_number(cell) and re.search(f"[.,{_GROUPING}]", cell)]
    used = {mark for _, cell in marked for mark in ".," + _GROUPING if mark in cell}
    if used <= {"."} and delimiter != ";":
        return "."
    for mark, other in (".,", ",."):
        if used == {mark} and not all(_WITH_THOUSANDS[other].fullmatch(cell) for _, cell in marked):
            return mark
    if not marked:
        return "."
    row, cell = next((pair for pair in marked if not _PLAIN.fullmatch(pair[1])), marked[0])
    raise InputError(
        f"{path}, row {row}: {cell!r} may hold a thousands separator or a decimal mark. Give --decimal=point or "
        "--decimal=comma; the other mark then separates thousands. If the cell is really two, give --delimiter."
    )


def number(cell: str, mark: str) -> float:
    """Returns NaN for whatever is not a finite number."""
    if _WITH_THOUSANDS[mark].fullmatch(cell):
        cell = re.sub(f"[{',' if mark == '.' else '.'}{_GROUPING}]", "", cell)
    elif mark == "," and "." in cell:
        return math.nan
    cell = cell.replace(mark, ".").replace("\u2212", "-")
    return float(cell) if _PLAIN.fullmatch(cell) and math.isfinite(float(cell)) else math.nan
