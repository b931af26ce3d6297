"""Released names and flags keep working. To pin additions, run this file as a script."""

import dataclasses
import inspect
import shlex
import subprocess
import sys

import pytest
from support import ROOT

import iccl_jax as iccl
from iccl_jax._src.cli.main import COMMANDS, command_parser

PINNED = ROOT / "tests" / "interface.txt"


def described(name, thing):
    yield name
    if inspect.ismodule(thing) or inspect.isclass(thing):
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        fields += list(getattr(thing, "__annotations__", ())) if inspect.isabstract(thing) else []
        owners = [base for base in getattr(thing, "__mro__", [thing]) if base is thing or base is iccl.TrainedModel]
        members = {name: member for base in owners for name, member in vars(base).items()}
        own = [n for n, member in members.items() if inspect.isfunction(member) or isinstance(member, property)]
        for member in sorted(n for n in getattr(thing, "__all__", {*fields, *own}) if not n.startswith("_")):
            if member in fields:
                yield f"{name}.{member}" + (f"={getattr(thing, member)!r}" if hasattr(thing, member) else "")
            else:
                yield from described(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing):
        for index, p in enumerate(inspect.signature(thing).parameters.values()):
            place = "*" if p.kind == p.KEYWORD_ONLY else index
            yield f"{name}({place}: {p.name}{'' if p.default is p.empty else f'={p.default!r}'})"


def interface():
    flags = (
        f"iccl {name} {flag}"
        for name in COMMANDS
        for action in command_parser(name)._actions
        for flag in action.option_strings
    )
    return [*described("iccl", iccl), *flags]


def test_the_interface_is_the_pinned_one():
    assert set(interface()) == set(PINNED.read_text().splitlines())


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_parses(name):
    parser = command_parser(name)
    program, command, *flags = shlex.split(parser.format_help().partition("example:")[2])
    assert (program, command) == ("iccl", name)
    parser.parse_args(flags)


@pytest.mark.slow
def test_the_closed_forms_and_the_help_load_nothing_heavy():
    script = """
import sys
from iccl_jax._src.cli.main import main
import iccl_jax as iccl
try:
    main(["--help"])
except SystemExit:
    assert "jax" not in sys.modules
iccl.generalization, iccl.linear_tasks, iccl.pooled_least_squares, iccl.two_parameter.flow
iccl.best_order, iccl.sample_errors
assert not {"flax", "orbax", "matplotlib", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
