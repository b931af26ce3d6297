"""What one cell holds: a number with a decimal point or comma, a gap, or a name."""

import math
import re
import unicodedata

GROUPING = "'\u2019 \u00a0\u202f"
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")

# Under any convention for its marks.
is_number = re.compile(
    rf"[+\-\u2212]?(\d[\d.,{GROUPING}]*|[.,]\d+)([eE][+\-\u2212]?\d+)?"
).fullmatch
is_gap = re.compile(
    r"|-+|\?|[+-]?(nan|inf|infinity)|na|n/a|null|none|#(n/a|div/0!|value!|ref!|name\?|num!|null!)",
    re.I,
).fullmatch
# A gap that is no infinity and no error of a formula, both of which the user should see.
is_missing = re.compile(r"|-+|\?|[+-]?nan|na|n/a|null|none|#n/a", re.I).fullmatch
is_task_header = re.compile(r"task([ _]?(name|id|no\.?|number))?|name|group", re.I).fullmatch
is_index_header = re.compile(
    r"|unnamed: \d+(\.\d+)?|index|id|row|no\.?|nr\.?|#|\.\.\.1", re.I
).fullmatch
# For each decimal mark, the numbers whose thousands are separated by another mark.
WITH_THOUSANDS = {
    mark: re.compile(rf"[+\-\u2212]?[1-9]\d{{0,2}}([{other}{GROUPING}]\d{{3}})+([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


def is_word(cell: str) -> bool:
    return not (is_number(cell) or is_gap(cell))


def has_fraction(cell: str) -> bool:
    return bool(is_number(cell) and re.search("[.,eE]", cell))


def number(cell: str, mark: str) -> float:
    """Returns NaN for whatever is not a number with that decimal mark."""
    if mark == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    if WITH_THOUSANDS[mark].fullmatch(cell):
        cell = re.sub(f"[{',' if mark == '.' else '.'}{GROUPING}]", "", cell)
    elif mark == "," and "." in cell:
        return math.nan
    cell = cell.replace(mark, ".").replace("\u2212", "-")
    return float(cell) if _PLAIN.fullmatch(cell) else math.nan


def name(cell: str) -> str:
    """Returns one spelling for names that look alike: composed accents, single spaces and nothing
    invisible.
    """
    return " ".join(
        unicodedata.normalize("NFC", re.sub("[\u00ad\u200b\u2060\ufeff]", "", cell)).split()
    )


class Nested(str):
    """A cell of JSON or Parquet that holds a list or an object, which stays at hand as `value`."""

    value: list | dict

    @classmethod
    def of(cls, value: list | dict) -> "Nested":
        cell = cls(value)
        cell.value = value
        return cell
