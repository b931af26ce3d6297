"""The folder of a grid of runs: a folder such as `layers=2,width=64` for each cell, with its seeds
inside.
"""

import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

Value: TypeAlias = int | float | str | None

_NONE = "none"
_CELL = re.compile(r"[a-z_]+=[^,=]+(,[a-z_]+=[^,=]+)*")


def value_text(value: Value) -> str:
    if value is None:
        return _NONE
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def read_value(text: str) -> Value:
    """The inverse of `value_text`."""
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.IGNORECASE):
        return float(text)
    return None if text.lower() == _NONE else text


def cell_name(values: Mapping[str, Value]) -> str:
    """A value may be a path, whose slashes must not make further folders."""
    return ",".join(
        f"{name}={urllib.parse.quote(value_text(value), safe='+')}"
        for name, value in values.items()
    )


def cell_values(name: str) -> dict[str, Value]:
    pairs = (part.split("=") for part in name.split(","))
    return {setting: read_value(urllib.parse.unquote(text)) for setting, text in pairs}


def cell_folders(parent: Path) -> list[Path]:
    return sorted(
        path for path in parent.glob("*=*") if path.is_dir() and _CELL.fullmatch(path.name)
    )


def rising(value: Value) -> tuple[int, float | str]:
    """Sorts numbers first. No limit, as in `pool_size=none`, follows them."""
    if value is None:
        return 1, 0
    return (2, value) if isinstance(value, str) else (0, value)
