"""Measuring a page's parts side by side, and writing the page again as each is done."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.threads import side_by_side
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.page import Emphasis, Section, write_page
from iccl_jax._src.storage import files
from iccl_jax._src.storage.run_folder import RunFolder

_LOG = "progress.log"
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Job(Generic[_Result]):
    """One part of a page.

    Attributes:
        measure: May run in any thread.
        publish: Writes the part's files. It runs in the main thread, as Matplotlib needs.
        saved: The file among those from which `load` reads the result again.
        is_at_hand: Whether it takes no time. Such jobs go first, so that the page soon has figures.
    """

    name: str
    measure: Callable[[], _Result]
    publish: Callable[[_Result], Section]
    saved: Path
    load: Callable[[Path], _Result]
    is_at_hand: bool = False

    @staticmethod
    def of(
        exhibit: Exhibit, measure: Callable[[], xr.Dataset], folder: Path, is_at_hand: bool = False
    ) -> "Job[xr.Dataset]":
        publish = functools.partial(exhibit.publish, folder=folder)
        load = functools.partial(xr.load_dataset, engine="scipy")
        return Job(exhibit.name, measure, publish, folder / f"{exhibit.name}.nc", load, is_at_hand)

    def from_its_file(self) -> "Job[_Result]":
        return dataclasses.replace(
            self, measure=functools.partial(self.load, self.saved), is_at_hand=True
        )


@dataclasses.dataclass(frozen=True)
class Page:
    title: str
    introduction: Sequence[str]
    settings: Mapping[str, Any]
    emphasis: Emphasis | None = None
    has_claims: bool = False

    def write(self, folder: Path, sections: Sequence[Section], missing: Sequence[str]) -> None:
        warning = (
            "This page is not complete: the run is still going, or was stopped. It lacks "
            f"{', '.join(missing)}."
        )
        introduction = [warning, *self.introduction] if missing else self.introduction
        write_page(folder, self.title, introduction, sections, self.settings, self.emphasis)


def _to_do(folder: RunFolder, jobs: Sequence[Job], chosen: Collection[str]) -> list[Job]:
    """The chosen parts, and those that the folder has from earlier runs.

    No part is measured twice.
    """
    finished = folder.finished_parts()
    at_hand = {job.name for job in jobs if job.name in finished and job.saved.exists()}
    if at_hand:
        note(f"{folder.path} already has {', '.join(sorted(at_hand))}.")
    return [
        job.from_its_file() if job.name in at_hand else job
        for job in jobs
        if job.name in {*at_hand, *chosen}
    ]


def write_as_ready(
    folder: RunFolder, page: Page, jobs: Sequence[Job], chosen: Collection[str], *, in_threads: bool
) -> None:
    """Does the chosen jobs in a claimed folder.

    After each it writes the page, its claims and a line of the log.
    """
    start = time.monotonic()
    by_name = {job.name: job for job in _to_do(folder, jobs, chosen)}
    done: dict[str, Section] = {}
    lines: list[str] = []

    def report(event: str) -> None:
        sections = [done[name] for name in by_name if name in done]
        folder.mark_finished(done)
        if page.has_claims:
            claims = [dataclasses.asdict(claim) for section in sections for claim in section.claims]
            files.write_json(folder.path / "claims.json", claims)
        page.write(folder.path, sections, [name for name in by_name if name not in done])
        lines.append(f"[{time.monotonic() - start:4.0f} s] {len(done)} of {len(by_name)}: {event}")
        files.write_text(folder.path / _LOG, "\n".join([*lines, ""]))
        note(lines[-1])

    report(f"{folder.path / 'index.html'} grows as the parts are done")
    work = {
        job.name: job.measure
        for job in sorted(by_name.values(), key=lambda job: not job.is_at_hand)
    }
    one_by_one = ((name, measure()) for name, measure in work.items())
    with contextlib.closing(side_by_side(work) if in_threads else one_by_one) as results:
        for name, result in results:
            done[name] = by_name[name].publish(result)
            report(name)
