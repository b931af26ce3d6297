"""A part of a page: a Dataset alone gives its figure, tables and claims."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from iccl_jax._src.measure.datasets import notes_of
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import Claim
from iccl_jax._src.report.latex import latex_table
from iccl_jax._src.report.page import Section
from iccl_jax._src.report.results import long_table, save_dataset
from iccl_jax._src.report.tables import Table
from iccl_jax._src.storage import files


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exhibit:
    """One figure or table of a page.

    Attributes:
        draw: Draws the Dataset on a `[rows, columns]` array of axes.
        panels: That array's shape.
        finding: What it shows, in a sentence or two made from its numbers.
        as_table: Gives the rows of its CSV file.
    """

    name: str
    title: str
    caption: str
    draw: Callable[[xr.Dataset, np.ndarray], None]
    panels: Callable[[xr.Dataset], tuple[int, int]]
    claims: Callable[[xr.Dataset], Sequence[Claim]] = lambda _: ()
    tables: Callable[[xr.Dataset], Sequence[Table]] = lambda _: ()
    finding: Callable[[xr.Dataset], str] = lambda _: ""
    as_table: Callable[[xr.Dataset], pd.DataFrame] = long_table

    def figure(self, dataset: xr.Dataset) -> Figure:
        rows, columns = self.panels(dataset)
        with style.panels(rows, columns, height=3.2 if rows == 1 else 2.7) as (figure, axes):
            self.draw(dataset, axes)
            style.shared_legend(figure)
        return figure

    def publish(self, dataset: xr.Dataset, folder: Path) -> Section:
        """Writes its files, and returns its part of the page."""
        saved = save_dataset(
            dataset.assign_attrs(study=self.name), folder / self.name, self.as_table
        )
        style.save_figure(self.figure(saved), folder / self.name)
        if tables := self.tables(saved):
            files.write_text(folder / f"{self.name}.tex", "\n".join(map(latex_table, tables)))
        return Section(
            self.name,
            self.title,
            self.caption,
            notes_of(saved),
            tables,
            self.claims(saved),
            finding=self.finding(saved),
        )
