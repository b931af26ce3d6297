"""What every command's help promises."""

import shlex
import subprocess
import sys

import pytest

from iccl_jax._src.commands.flags import with_flags
from iccl_jax._src.commands.main import COMMANDS, command_parser


def test_a_setting_in_a_message_becomes_the_commands_flag():
    message = "Lower `steps`, or give `precision=float32`. See `iccl evaluate` and `num_tasks`."
    expected = "Lower --steps, or give --precision=float32. See `iccl evaluate` and `num_tasks`."
    assert with_flags(message, command_parser("train")) == expected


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
from iccl_jax._src.commands.main import main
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
