"""Panels that several studies share."""

from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from iccl_jax._src.report import style

LABELS = {
    "examples": "M, examples a task",
    "degrees": "angle (degrees)",
    "position": "task's place in the prompt",
    "train_length": "N, examples in pretraining",
    "generalization": "generalization (MSE)",
    "final_error": "final error (MSE)",
    "forgetting": "forgetting (mean squared change)",
    "error_increase": "error increase (MSE)",
    "transfer": "transfer (MSE)",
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
