"""Runs the examples of one page of the manual, in order, in the current folder.

A block whose first line is `# Save as NAME` is written to that file. Other Python blocks share one
namespace. Shell blocks run here only in the tutorials. A `text` block right after an example holds
what it prints.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

TUTORIALS = ("theorist.md", "experimenter.md", "prompt_engineer.md", "own_experiment.md")
_BLOCK = re.compile(
    r"^```(?P<language>python|sh|toml)\n(?P<code>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?",
    re.DOTALL | re.MULTILINE,
)


class Printed(NamedTuple):
    """What an example printed, beside what the page shows for it, and where."""

    found: str
    shown: str
    span: tuple[int, int]


def blocks(page: Path, language: str) -> list[str]:
    return [
        block["code"]
        for block in _BLOCK.finditer(page.read_text("utf-8"))
        if block["language"] == language
    ]


def shell_lines(page: Path) -> list[str]:
    """Returns the lines of the page's shell blocks, with continued ones joined."""
    return "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()


def _in_python(code: str, namespace: dict[str, Any], name: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(code, name, "exec"), namespace)
    return output.getvalue()


def _in_shell(code: str) -> str:
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", code],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return done.stdout.replace(f"{Path.cwd()}{os.sep}", "")


def run(page: Path) -> Iterator[Printed]:
    namespace: dict[str, Any] = {}
    for block in _BLOCK.finditer(page.read_text("utf-8")):
        if saved := re.match(r"# Save as (\S+)", block["code"]):
            Path(saved[1]).write_text(block["code"], "utf-8")
            continue
        if block["language"] == "python":
            found = _in_python(block["code"], namespace, page.name)
        elif block["language"] == "sh" and page.name in TUTORIALS:
            found = _in_shell(block["code"])
        else:
            continue
        if block["output"] is not None:
            yield Printed(found, block["output"], block.span("output"))
