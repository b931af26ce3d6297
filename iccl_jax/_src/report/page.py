"""One self-contained HTML page."""

import base64
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from iccl_jax._src.report import style
from iccl_jax._src.report.claim_table import by_paper
from iccl_jax._src.report.claims import Claim
from iccl_jax._src.report.tables import Table
from iccl_jax._src.storage import files

_FINDINGS = 5


@dataclasses.dataclass(frozen=True)
class Section:
    """A part of the page. Its figure is `<name>.png` in the page's folder, if that exists."""

    name: str
    title: str
    caption: str
    notes: Sequence[str] = ()
    tables: Sequence[Table] = ()
    claims: Sequence[Claim] = ()
    has_figure: bool = True
    finding: str = ""
    code: str = ""


@dataclasses.dataclass(frozen=True)
class Emphasis:
    """For the report: the sections whose findings should lead, and for some claims' ids why they
    can fail.
    """

    leading: Sequence[str] = ()
    explanations: Mapping[str, str] = dataclasses.field(default_factory=dict)


def _leading(sections: Sequence[Section], emphasis: Emphasis) -> list[Section]:
    places = {name: place for place, name in enumerate(emphasis.leading)}
    found = sorted(
        (one for one in sections if one.finding), key=lambda one: places.get(one.name, len(places))
    )
    return found[:_FINDINGS] if places else []


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__package__ or "", "templates")
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    ).get_template("page.html")


def write_page(
    folder: Path,
    title: str,
    introduction: Sequence[str],
    sections: Sequence[Section],
    settings: Mapping[str, Any],
    emphasis: Emphasis | None = None,
) -> Path:
    emphasis = emphasis or Emphasis()
    page = _template().render(
        title=title,
        introduction=introduction,
        sections=sections,
        settings=settings,
        leading=_leading(sections, emphasis),
        papers=by_paper(
            ((one.name, claim) for one in sections for claim in one.claims), emphasis.explanations
        ),
        label=lambda learner: style.look(learner).label,
        image=lambda name: base64.b64encode((folder / f"{name}.png").read_bytes()).decode(),
    )
    files.write_text(folder / "index.html", page)
    return folder / "index.html"
