"""The figure that says whether a forgotten task is lost, or only unused."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import Cell, Table, mean_cell, table_of

_SOURCES = {
    "token": "the last token",
    "context": "attention's context",
    "state": "the recurrent state",
}


def _draw_reading(panel: Axes, dataset: xr.Dataset, source: str) -> None:
    for name, look in style.looks(dataset.learner.values).items():
        own = dataset.sel(learner=name, source=source)
        style.draw(panel, own.layer, own.r2_at_the_end, ci95(own, "r2_at_the_end"), look)
        if own.r2_at_once.notnull().any():
            panel.plot(own.layer, own.r2_at_once, ":", color=look.color, linewidth=1)
    if dataset.r2_at_the_end.sel(source=source).isnull().all():
        panel.text(
            0.5, 0.5, "No model has one", ha="center", color=style.GREY, transform=panel.transAxes
        )
    panel.set(
        title=f"Read from {_SOURCES[source]}",
        xlabel="layer",
        ylim=(-0.05, 1.05),
        xticks=dataset.layer,
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    *readings, answers = axes[0]
    for panel, source in zip(readings, _SOURCES, strict=True):
        _draw_reading(panel, dataset, source)
    readings[0].set(ylabel="R² of the first task's weights")
    readings[0].plot(
        [],
        [],
        ":",
        color=style.GREY,
        label="Right after its own examples; solid: after the later tasks",
    )
    for name, look in style.looks(dataset.learner.values).items():
        own = dataset.sel(learner=name)
        if own.reweighted.notnull().any():
            style.draw(answers, own.factor, own.reweighted, ci95(own, "reweighted"), look)
            answers.axhline(float(own.own_error), color=look.color, linestyle=":", linewidth=1)
    answers.set(
        title="Answered, after reweighting",
        xlabel="factor on its examples",
        ylabel="the first task's MSE",
    )
    answers.set(xlim=(0.5, 2 * float(dataset.factor.max())), ylim=(0, None))
    style.log_scale(answers, "x")


def _best_layer(name: str, source: str) -> Cell:
    def cell(row: xr.Dataset) -> str:
        own = row.sel(source=source)
        return (
            ""
            if own[name].isnull().all()
            else mean_cell(name, 2, layer=own[name].idxmax("layer"))(own)
        )

    return cell


def _tables(dataset: xr.Dataset) -> list[Table]:
    read = {
        f"{words.capitalize()}, {when}": _best_layer(name, source)
        for source, words in _SOURCES.items()
        for name, when in (("r2_at_once", "at once"), ("r2_at_the_end", "at the end"))
        if (source, name) != ("context", "r2_at_once")
    }
    answered = {
        "After its own examples": mean_cell("own_error", 2),
        "At the end": mean_cell("final_error", 2),
        "At the end, fully reweighted": mean_cell("reweighted", 2, factor=dataset.factor[-1]),
    }
    rows = {"Model": "learner"}
    return [
        table_of("R² of the first task's weights, in the best layer", dataset, rows, read),
        table_of("The first task's MSE", dataset, rows, answered),
    ]


LOST_OR_UNUSED = Exhibit(
    name="lost_or_unused",
    title="Is a forgotten task lost, or only unused?",
    caption="Linear probes read the first task's weights on held-out prompts. The context is all "
    "examples' activations, in the layers that attention looks up. On the right, attention to the "
    "later tasks' examples is divided by a factor in every layer, with no training. A task that "
    "no linear probe reads may still be there in another form.",
    draw=_draw,
    panels=lambda _: (1, 4),
    tables=_tables,
)
