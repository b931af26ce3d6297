"""Panels that several studies share."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from iccl_jax._src.base.metrics import AXIS_LABELS
from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.report import style
from iccl_jax._src.report.tables import (
    Table,
    columns_along,
    mean_cell,
    table_of,
)

LABELS = {
    "examples": "M, examples a task",
    "degrees": "angle (degrees)",
    "position": "task's place in the prompt",
    "train_length": "N, examples in pretraining",
    "accuracy": "accuracy after its own block",
    "final_accuracy": "accuracy at the end",
    **AXIS_LABELS,
}


def axis_label(dataset: xr.Dataset, metric: str) -> str:
    return LABELS[metric].replace("MSE", dataset.attrs.get("loss", "MSE"))


def mark_training_end(axes: Axes, dataset: xr.Dataset) -> None:
    limit = dataset.attrs.get("most_trained_examples", float("inf"))
    if dataset.examples.max() > limit:
        axes.axvline(
            limit + 0.5,
            color=style.GREY,
            linestyle="--",
            linewidth=1,
            label="End of the trained length",
        )


def learners_against(
    axes: Axes, dataset: xr.Dataset, metric: str, dim: str, title: str = "", **options: Any
) -> None:
    """Draws one metric of every learner.

    Places in the prompt are shown from 1, as the paper counts them.
    """
    x = dataset[dim] + 1 if dim == "position" else dataset[dim]
    for name, look in style.looks(dataset.learner.values).items():
        curve = dataset.sel(learner=name)
        style.draw(axes, x, curve[metric], ci95(curve, metric), look, **options)
    axes.set(xlabel=LABELS.get(dim, dim), ylabel=LABELS.get(metric, metric), title=title)
    if dim in ("examples", "position"):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if dim == "examples":
        mark_training_end(axes, dataset)


def by_position(
    row: Any, dataset: xr.Dataset, metric: str, dim: str, title: str = "Task {}"
) -> None:
    """Draws a panel for each task, on one scale."""
    for position, axes in zip(dataset.position.values, row, strict=True):
        learners_against(
            axes, dataset.sel(position=position), metric, dim, title.format(position + 1)
        )
        if axes is not row[0]:
            axes.sharey(row[0])
            axes.set(ylabel="")
    row[0].autoscale(axis="y")


def single_task_curves(axes: Axes, dataset: xr.Dataset, title: str) -> None:
    learners_against(axes, dataset, "error", "examples", title)
    reference = [0, *np.flatnonzero(dataset.learner.values == "predict_zero")]
    top = 1.3 * float(dataset.error.isel(learner=reference).max())
    axes.set(
        xlabel="examples",
        ylabel=dataset.attrs.get("loss", "MSE"),
        ylim=(0, top if 0 < top < np.inf else None),
    )
    style.mark_clipped(axes)


def single_task_table(dataset: xr.Dataset, caption: str) -> Table:
    for dim in ("learner", "examples"):
        dataset = dataset.dropna(dim, how="all", subset=["error"])
    columns = columns_along(dataset, "examples", mean_cell("error"), "{} examples")
    return table_of(caption, dataset, {"Learner": "learner"}, columns)


def heat_map(axes: Axes, values: xr.DataArray, title: str, *, top: float) -> Any:
    """Draws a matrix from 0 to `top`, with its numbers where they fit.

    Its coordinates label the rows and columns.
    """
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=top, aspect="auto")
    rows, columns = (values[dim].values for dim in values.dims)
    axes.set_yticks(range(len(rows)), [f"{name:.20}" for name in map(str, rows)])
    is_long = sum(min(len(str(name)), 20) for name in columns) > 20
    axes.set_xticks(
        range(len(columns)),
        [f"{name:.20}" for name in map(str, columns)],
        rotation=30 if is_long else 0,
        ha="right" if is_long else "center",
    )
    axes.set(title=title)
    axes.grid(False)
    for (row, column), value in np.ndenumerate(values.values) if len(columns) <= 8 else ():
        text = (
            f"{value:.2f}"
            if 0.095 <= abs(value) < 10
            else f"{value:.3f}"
            if abs(value) < 10
            else f"{value:.3g}"
        )
        axes.text(
            column,
            row,
            text,
            ha="center",
            va="center",
            fontsize=8,
            color="white" if value > 0.6 * top else "black",
        )
    return image
