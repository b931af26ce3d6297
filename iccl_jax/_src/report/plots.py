"""Panels that several studies share."""

from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from iccl_jax._src.base.metrics import AXIS_LABELS
from iccl_jax._src.report import style
from iccl_jax._src.report.page import Table, with_error

LABELS = {
    "examples": "M, examples a task",
    "degrees": "angle (degrees)",
    "position": "task's place in the prompt",
    "train_length": "N, examples in pretraining",
    **AXIS_LABELS,
}


def mark_training_end(axes: Axes, dataset: xr.Dataset) -> None:
    limit = dataset.attrs.get("most_trained_examples", float("inf"))
    if dataset.examples.max() > limit:
        axes.axvline(limit + 0.5, color=style.GREY, linestyle="--", linewidth=1, label="End of the trained length")


def learners_against(axes: Axes, dataset: xr.Dataset, metric: str, dim: str, title: str = "", **options: Any) -> None:
    """Draws one metric of every learner. Places in the prompt are shown from 1, as the paper counts them."""
    x = dataset[dim] + 1 if dim == "position" else dataset[dim]
    for index, name in enumerate(dataset.learner.values):
        curve, look = dataset.sel(learner=name), style.look(str(name), index)
        style.draw(axes, x, curve[metric], curve[f"{metric}_se"], look, **options)
        if (spread := curve.get(f"{metric}_seed_std")) is not None:
            axes.fill_between(
                x, curve[metric] - spread, curve[metric] + spread, color=look.color, alpha=0.2, linewidth=0
            )
    axes.set(xlabel=LABELS.get(dim, dim), ylabel=LABELS.get(metric, metric), title=title)
    if dim in ("examples", "position"):
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if dim == "examples":
        mark_training_end(axes, dataset)


def by_position(row: Any, dataset: xr.Dataset, metric: str, dim: str, title: str = "Task {}") -> None:
    """Draws a panel for each task, on one scale."""
    for position, axes in zip(dataset.position.values, row, strict=True):
        learners_against(axes, dataset.sel(position=position), metric, dim, title.format(position + 1))
        if axes is not row[0]:
            axes.sharey(row[0])
            axes.set(ylabel="")
    row[0].autoscale(axis="y")


def single_task_curves(axes: Axes, dataset: xr.Dataset, title: str) -> None:
    learners_against(axes, dataset, "error", "examples", title, joined=True)
    axes.set(xlabel="examples", ylabel="MSE", ylim=(0, 1.2 * float(dataset.error.isel(learner=0).max())))


def single_task_table(dataset: xr.Dataset, caption: str) -> Table:
    dataset = dataset.dropna("learner", how="all", subset=["error"]).dropna("examples", how="all", subset=["error"])
    rows = [
        [
            style.look(str(name)).label,
            *map(with_error, dataset.error.sel(learner=name), dataset.error_se.sel(learner=name)),
        ]
        for name in dataset.learner.values
    ]
    return Table(caption, ["Examples", *map(str, dataset.examples.values)], rows)
