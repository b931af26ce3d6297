"""Measuring a page's parts side by side, and writing the page again as each is done."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.threads import side_by_side
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.page import Emphasis, Section, write_page
from iccl_jax._src.storage import files

_LOG = "progress.log"
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Job(Generic[_Result]):
    """One part of a page. `measure` may run in any thread; `publish` runs in the main one, as Matplotlib needs.

    Jobs whose results are at hand go first, so that the page soon has figures.
    """

    name: str
    measure: Callable[[], _Result]
    publish: Callable[[_Result], Section]
    is_at_hand: bool = False

    @staticmethod
    def of(
        exhibit: Exhibit, measure: Callable[[], xr.Dataset], folder: Path, is_at_hand: bool = False
    ) -> "Job[xr.Dataset]":
        return Job(exhibit.name, measure, lambda dataset: exhibit.publish(dataset, folder), is_at_hand)


@dataclasses.dataclass(frozen=True)
class Page:
    title: str
    introduction: Sequence[str]
    settings: Mapping[str, Any]
    emphasis: Emphasis | None = None

    def write(self, folder: Path, sections: Sequence[Section], missing: Sequence[str]) -> None:
        warning = f"This page is not complete: the run is still going, or was stopped. It lacks {', '.join(missing)}."
        introduction = [warning, *self.introduction] if missing else self.introduction
        write_page(folder, self.title, introduction, sections, self.settings, self.emphasis)


def write_as_ready(
    folder: Path,
    page: Page,
    jobs: Sequence[Job],
    *,
    in_threads: bool,
    record: Callable[[Sequence[Section]], None] = lambda _: None,
) -> None:
    """Does the jobs. After each it writes the page and a line of the log, and gives `record` the sections so far."""
    start, by_name = time.monotonic(), {job.name: job for job in jobs}
    done: dict[str, Section] = {}
    lines: list[str] = []

    def report(event: str) -> None:
        sections = [done[name] for name in by_name if name in done]
        record(sections)
        page.write(folder, sections, [name for name in by_name if name not in done])
        lines.append(f"[{time.monotonic() - start:4.0f} s] {len(done)} of {len(jobs)}: {event}")
        files.write_text(folder / _LOG, "\n".join([*lines, ""]))
        note(lines[-1])

    report(f"{folder / 'index.html'} grows as the parts are done")
    work = {job.name: job.measure for job in sorted(jobs, key=lambda job: not job.is_at_hand)}
    one_by_one = ((name, measure()) for name, measure in work.items())
    with contextlib.closing(side_by_side(work) if in_threads else one_by_one) as results:
        for name, result in results:
            done[name] = by_name[name].publish(result)
            report(name)
