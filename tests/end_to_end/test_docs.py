import re
import shlex

import pytest
from support import ROOT

from iccl_jax._src.cli.main import command_parser

PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"(?<!<!-- needs a download -->\n)^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {})


def test_every_command_in_the_docs_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", " ")
    commands = re.findall(r"^(?:srun )?iccl ([^&\n]*)", text, re.MULTILINE)
    assert len(commands) > 10
    for name, *flags in (shlex.split(command, comments=True) for command in commands):
        command_parser(name).parse_args(flags)
