"""Errors under shifts, in one figure and one table."""

import math

import numpy as np
import xarray as xr

from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import (
    Table,
    columns_along,
    mean_cell,
    number_cell,
    table_of,
)
from iccl_jax._src.tasks.shifts import TITLES

_COLUMNS = 5


def _panels(dataset: xr.Dataset) -> tuple[int, int]:
    return math.ceil(dataset.sizes["shift"] / _COLUMNS), min(dataset.sizes["shift"], _COLUMNS)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, name in zip(axes.ravel(), dataset["shift"].values, strict=False):
        own = dataset.sel(shift=name)
        plots.learners_against(panel, own, "error", "examples", TITLES[name])
        top = 1.6 * float(own.error.sel(learner="predict_zero").mean())
        panel.set(
            xlabel="examples",
            ylabel="MSE" if panel in axes[:, 0] else "",
            ylim=(0, top if top > 0 else None),
        )
        panel.title.set_fontsize(9)
        style.mark_clipped(panel)
    for panel in axes.ravel()[dataset.sizes["shift"] :]:
        panel.set_axis_off()


def _tables(dataset: xr.Dataset) -> list[Table]:
    """Each shift is shown at the most examples that it has a query for."""
    has_query = dataset.error.sel(learner="predict_zero", drop=True).notnull()
    most = dataset.examples.where(has_query).max("examples").dropna("shift").astype(int)
    shown = dataset.sel(shift=most["shift"]).sel(examples=most)
    shown = shown.assign_coords(shift=[TITLES[name] for name in shown["shift"].values])
    columns = {"Examples": number_cell("examples", "d")} | columns_along(
        shown, "learner", mean_cell("error")
    )
    return [table_of("MSE, with its 95% interval", shown, {"Shift": "shift"}, columns)]


SHIFTS = Exhibit(
    name="shifts",
    title="Prompts unlike those of training",
    caption="One task under the shifts of Garg et al. (2022). The one-layer theory is drawn "
    "wherever it applies: for linear tasks whose query is drawn like the examples. An orthogonal "
    "query exists only below d examples. With noise, least squares has no finite mean, or none "
    "that can be sampled, within three examples of the inputs' rank.",
    draw=_draw,
    panels=_panels,
    tables=_tables,
)
