"""Frozen settings: each is declared once, and its flag and its JSON form follow from that."""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from cattrs.preconf.json import make_converter

Settings = TypeVar("Settings")


def setting(default: Any = dataclasses.MISSING, *, help: str, is_flag: bool = True) -> Any:
    """Declares a dataclass field that is also a command-line flag, unless only Python can give its
    value.

    A stored run that lacks a setting is read with its default, unless `storage/migrations.py` gives
    another value.
    """
    return dataclasses.field(default=default, metadata={"help": help, "is_flag": is_flag})


def as_json(settings: Any) -> Any:
    return make_converter().unstructure(settings)


def from_json(settings_class: type[Settings], stored: Mapping[str, Any]) -> Settings:
    """The inverse of `as_json`. A setting that `stored` lacks has its default."""
    converter = make_converter()
    # A setting that takes a name or an object, such as a user's own family, is stored as a name.
    converter.register_structure_hook_func(_is_name_or_object, lambda name, _: name and str(name))
    converter.register_structure_hook_func(
        lambda annotation: annotation is object, lambda value, _: value
    )
    return converter.structure(stored, settings_class)


def _is_name_or_object(annotation: Any) -> bool:
    options = typing.get_args(annotation)
    return str in options and any(typing.get_origin(option) is Callable for option in options)
