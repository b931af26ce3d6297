"""Makes the manual's outputs, figures, quotes, notebook and reference anew.

Name some pages to refresh only those.
"""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

import examples
import nbclient
import nbformat
import picture
import quotes
import reference

from iccl_jax._src.report.style import save_figure
from iccl_jax._src.studies.catalog import STUDIES
from iccl_jax._src.studies.settings import ReportSettings
from iccl_jax._src.studies.study import Context

DOCS = Path(__file__).resolve().parents[1]
# A figure is a study's if it has that study's name, unless its comment says which file an example
# wrote.
_FIGURE = re.compile(r"\]\(figures/(?P<name>\w+)\.png\)(?:<!-- (?P<source>\S+) -->)?")


def executed_notebook(path: Path) -> nbformat.NotebookNode:
    return nbclient.execute(nbformat.read(path, as_version=4), record_timing=False)


def _save_figure(name: str, source: str | None) -> None:
    stem = DOCS / "figures" / name
    if source:
        shutil.copyfile(source, stem.with_suffix(".png"))
    elif name == "prompt":
        save_figure(picture.prompt_picture(), stem, ["png"])
    else:
        dataset = STUDIES[name].dataset(Context.of(ReportSettings(), Path.cwd()))
        save_figure(STUDIES[name].figure(dataset), stem, ["png"])


def _refreshed(page: Path) -> str:
    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for printed in reversed(list(examples.run(page))):
            text = text[: printed.span[0]] + printed.found + text[printed.span[1] :]
        for figure in _FIGURE.finditer(text):
            _save_figure(figure["name"], figure["source"])
    return quotes.with_fresh_quotes(text)


def refresh(path: Path) -> None:
    if path.suffix == ".ipynb":
        nbformat.write(executed_notebook(path), path)
    else:
        path.write_text(reference.page() if path.name == "api.md" else _refreshed(path), "utf-8")


if __name__ == "__main__":
    for path in [DOCS / name for name in sys.argv[1:]] or sorted(
        [*DOCS.glob("*.md"), *DOCS.glob("*.ipynb")]
    ):
        print(path.name, file=sys.stderr)
        refresh(path)
