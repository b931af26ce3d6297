"""Frozen settings: each is declared once, and its flag and its JSON form follow from that."""

import dataclasses
from typing import Any

from cattrs.preconf.json import make_converter


def setting(default: Any = dataclasses.MISSING, *, help: str) -> Any:
    """Declares a dataclass field that is also a command-line flag."""
    return dataclasses.field(default=default, metadata={"help": help})


def as_json(settings: Any) -> Any:
    return make_converter().unstructure(settings)
