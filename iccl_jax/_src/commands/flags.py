"""Flags from settings dataclasses, and back."""

import argparse
import dataclasses
import decimal
import functools
import math
import re
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

from absl import flags as absl_flags
from absl.flags import argparse_flags

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import Settings

_MAX_LIST_LENGTH = 1_000_000


class Parser(argparse_flags.ArgumentParser):
    """Reads `--flagfile`, and reports a bad flag as every other mistake is reported."""

    def __init__(self, **options: Any) -> None:
        super().__init__(
            inherited_absl_flags=absl_flags.FlagValues(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            return super().parse_known_args(args, namespace)
        except (absl_flags.Error, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read the --flagfile: {error}") from error

    def format_help(self) -> str:
        for action in self._actions:
            action.help = action.help and with_flags(action.help, self)
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def _scalar(kind: type, text: str) -> Any:
    try:
        value = kind(text)
    except ValueError:
        value = math.nan
    if value != value:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a {'whole number' if kind is int else 'number'}"
        )
    if value == "":
        raise argparse.ArgumentTypeError("the value is empty")
    return value


def _range(kind: type, text: str) -> list[Any]:
    # Decimals, so that 0:1:0.1 holds 0.3 and ends on 1.
    start, stop, step, *extra = [
        decimal.Decimal(str(_scalar(kind, part))) for part in text.split(":")
    ] + [1]
    if (
        len(extra) > 1
        or not all(map(math.isfinite, (start, stop, step)))
        or step <= 0
        or stop < start
    ):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rising range such as 1:20 or 0:90:15")
    if (stop - start) / step > _MAX_LIST_LENGTH:
        raise argparse.ArgumentTypeError(f"{text!r} has over {_MAX_LIST_LENGTH:,} values")
    return [kind(start + index * step) for index in range(int((stop - start) / step) + 1)]


def parse_list(kind: type, text: str) -> tuple[Any, ...]:
    """Reads `1,3,5`, `1:20` (both ends included), `0:90:15`, or a mixture of them."""
    parts: list[str] = []
    for part in map(str.strip, text.split(",")):
        # The name of a grid's cell holds commas, as in runs/layers=2,width=64.
        if (
            parts
            and re.search(r"(^|[/\\,])[a-z_]+=[^/\\]+$", parts[-1])
            and re.match(r"[a-z_]+=", part)
        ):
            parts[-1] += f",{part}"
        else:
            parts.append(part)
    return tuple(
        v
        for part in parts
        for v in (_range(kind, part) if ":" in part and kind is not str else [_scalar(kind, part)])
    )


def _boolean(text: str) -> bool:
    try:
        return absl_flags.BooleanParser().parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false") from error


def _first_option(annotation: Any) -> Any:
    """A flag is read as the first type of a union. The others are for callers in Python."""
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation)[0] if is_union else annotation


def _reader(annotation: Any) -> Callable[[str], Any]:
    annotation = _first_option(annotation)
    if typing.get_origin(annotation) is tuple:
        return functools.partial(parse_list, _first_option(typing.get_args(annotation)[0]))
    return functools.partial(_scalar, annotation)


def _named_list(kind: type, text: str) -> tuple[str, tuple[Any, ...]]:
    name, has_values, values = text.partition("=")
    if not has_values:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=A,B")
    return name.strip(), parse_list(kind, values)


class _Gather(argparse.Action):
    """Gathers the pairs of a repeated flag in a dict."""

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        name, listed = values
        gathered = getattr(namespace, self.dest, None) or {}
        if name in gathered:
            raise argparse.ArgumentError(
                self, f"{name} is given twice; list its values once, as in {name}=A,B"
            )
        setattr(namespace, self.dest, gathered | {name: listed})


def named_lists(kind: type) -> dict[str, Any]:
    """Returns the options of `add_argument` for a flag that is repeated as NAME=A,B."""
    return {"type": functools.partial(_named_list, kind), "action": _Gather}


def _options(annotation: Any) -> dict[str, Any]:
    if typing.get_origin(_first_option(annotation)) is Mapping:
        return named_lists(float)
    if annotation in (bool, bool | None):
        return {"type": _boolean, "nargs": "?", "const": True}
    return {"type": _reader(annotation)}


def add_flags(
    parser: argparse._ActionsContainer, settings_class: type, only: Collection[str] | None = None
) -> None:
    """Adds a flag for each field. A flag that is not given keeps the dataclass's default."""
    for field in dataclasses.fields(settings_class):
        if not field.metadata["is_flag"] or (only is not None and field.name not in only):
            continue
        required = field.default is dataclasses.MISSING
        text = field.metadata["help"].replace("%", "%%")
        if not required and field.default not in (None, ()) and field.type is not bool:
            shown = (
                ",".join(map(str, field.default))
                if isinstance(field.default, tuple)
                else field.default
            )
            text += f" Default: {shown}."
        options = _options(field.type)
        parser.add_argument(
            f"--{field.name}",
            default=argparse.SUPPRESS,
            required=required,
            help=text,
            metavar="",
            **options,
        )


def add_flag_groups(
    parser: argparse.ArgumentParser, settings_class: type, groups: Mapping[str, type]
) -> None:
    """Adds the class's own flags first, and then those that it inherits, under a title for each
    base class.
    """
    titled = {
        title: {field.name for field in dataclasses.fields(base)} for title, base in groups.items()
    }
    remaining = {field.name for field in dataclasses.fields(settings_class)}
    add_flags(parser, settings_class, remaining.difference(*titled.values()))
    for title, names in titled.items():
        add_flags(parser.add_argument_group(title), settings_class, names & remaining)
        remaining -= names


def add_out(parser: argparse.ArgumentParser, default: str) -> None:
    text = f"The folder to write. Default: {default}."
    parser.add_argument(
        "--out", type=functools.partial(_scalar, str), default=default, metavar="", help=text
    )


def add_switch(parser: argparse.ArgumentParser, name: str, text: str) -> None:
    parser.add_argument(
        f"--{name}", type=_boolean, nargs="?", const=True, default=False, metavar="", help=text
    )


def from_flags(settings_class: type[Settings], flags: argparse.Namespace) -> Settings:
    names = {field.name for field in dataclasses.fields(typing.cast(Any, settings_class))}
    return settings_class(**{name: value for name, value in vars(flags).items() if name in names})


def with_flags(message: str, parser: argparse.ArgumentParser) -> str:
    """Turns each setting that a message names in backticks into its flag, if the
    command has one.
    """
    flags = {flag for action in parser._actions for flag in action.option_strings}

    def as_flag(match: re.Match[str]) -> str:
        return f"--{match[1]}{match[2] or ''}" if f"--{match[1]}" in flags else match[0]

    return re.sub(r"`(\w+)(=[^`]*)?`", as_flag, message)


def run_with_flags(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int | None:
    """Parses the arguments, and calls the `run` that the parser has as a default."""
    flags = parser.parse_args(arguments)
    # For a command whose results name settings too.
    flags.with_flags = functools.partial(with_flags, parser=parser)
    try:
        return flags.run(flags)
    except InputError as error:
        raise InputError(with_flags(str(error), parser)) from error
