"""Measuring a page's parts side by side, and writing the page again as each is done."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.page import Section, write_page

LOG = "progress.log"
_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Job(Generic[_Result]):
    """One part of a page. `measure` may run in any thread; `publish` runs in the main one, as Matplotlib needs."""

    name: str
    measure: Callable[[], _Result]
    publish: Callable[[_Result], Section]

    @staticmethod
    def of(exhibit: Exhibit, measure: Callable[[], xr.Dataset], folder: Path) -> "Job[xr.Dataset]":
        return Job(exhibit.name, measure, lambda dataset: exhibit.publish(dataset, folder))


@dataclasses.dataclass(frozen=True)
class Page:
    title: str
    introduction: Sequence[str]
    settings: Mapping[str, Any]


def write_as_ready(folder: Path, page: Page, jobs: Sequence[Job]) -> list[Section]:
    sections = []
    for job in jobs:
        t = time.time()
        r = job.measure()
        t1 = time.time()
        sections.append(job.publish(r))
        note(f"{job.name} {t1 - t:.1f} {time.time() - t1:.1f}")
    write_page(folder, page.title, page.introduction, sections, page.settings)
    return sections
