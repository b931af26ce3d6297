"""The manual's examples run, and what it shows of the product is true."""

import re
import shlex

import examples
import pytest
import quotes
import reference
from refresh import executed_notebook
from support import ROOT

import iccl_jax as iccl
from iccl_jax._src.commands.main import command_parser

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "BUILD.md", *sorted(DOCS.glob("*.md"))]
SHORT = [
    page
    for page in PAGES
    if examples.blocks(page, "python") and page.name not in examples.TUTORIALS
]
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")


@pytest.mark.parametrize("page", SHORT, ids=lambda page: page.name)
def test_the_short_examples_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for printed in examples.run(page):
        found, shown = (
            list(map(float, NUMBER.findall(text))) for text in (printed.found, printed.shown)
        )
        assert found == pytest.approx(shown, rel=0.02, abs=0.011)


@pytest.mark.long
@pytest.mark.parametrize("name", examples.TUTORIALS)
@pytest.mark.optimized
def test_a_tutorial_runs_and_makes_its_figures(name, tmp_path, monkeypatch, request):
    if name == "prompt_engineer.md":
        request.getfixturevalue("smol_model")
    monkeypatch.chdir(tmp_path)
    # Training and a language model's ties round otherwise on another processor, so the numbers are
    # not compared.
    assert all(printed.found.strip() for printed in list(examples.run(DOCS / name)))
    sources = re.findall(r"\.png\)<!-- (\S+) -->", (DOCS / name).read_text("utf-8"))
    assert sources
    assert all((tmp_path / source).is_file() for source in sources)


@pytest.mark.long
@pytest.mark.optimized
def test_the_notebook_runs():
    outputs = [
        one
        for cell in executed_notebook(DOCS / "theory.ipynb").cells
        for one in cell.get("outputs", ())
    ]
    assert sum("image/png" in one.get("data", {}) for one in outputs) >= 3


def test_the_quoted_figures_are_the_recorded_ones():
    for page in PAGES:
        assert page.read_text("utf-8") == quotes.with_fresh_quotes(page.read_text("utf-8")), (
            "Run `make manual`."
        )


def test_the_reference_has_every_public_name_as_it_is_now():
    assert sorted(" ".join(reference.JOBS.values()).split()) == sorted(iccl.__all__)
    assert (DOCS / "api.md").read_text("utf-8") == reference.page(), (
        "Run `python docs/tools/refresh.py api.md`."
    )


def test_every_command_in_the_docs_parses(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join(line for page in PAGES for line in examples.shell_lines(page))
    commands = re.findall(r"^(?:srun )?iccl ([^&|>\n]*)", text, re.MULTILINE)
    assert len(commands) > 10
    for name, *flags in (shlex.split(command, comments=True) for command in commands):
        command_parser(name).parse_args(flags)
