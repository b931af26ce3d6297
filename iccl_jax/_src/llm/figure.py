"""The figure of a language-model run: each task's accuracy against M, in three conditions."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.report import style

_LOOKS = {
    "alone": style.Look("alone", style.BLACK, "o"),
    "in_sequence": style.Look("in sequence: right after its own block", style.SKY, "s"),
    "final": style.Look("final: after all blocks", style.RED, "^"),
}
_MOST_PANELS = 24
_MOST_COLUMNS = 4
# About as many characters of a title as fit side by side across a figure.
_CHARACTERS_ACROSS = 104


def wrapped(name: str, width: int, lines: int = 3) -> str:
    """Breaks a task's name into lines. One too long for those keeps its beginning and its end."""
    parts = textwrap.wrap(str(name), width)
    if len(parts) > lines:
        half = (width - 1) // 2
        parts = [*parts[: lines - 1], f"{parts[lines - 1][:half]}\u2026{str(name)[-half:]}"]
    return "\n".join(parts)


def panel_title(name: str, columns: int) -> str:
    return wrapped(name, _CHARACTERS_ACROSS // columns - 3)


def _drawn(dataset: xr.Dataset) -> list[tuple[str, str]]:
    scorings = {task: of_task(dataset, task).scoring for task in dataset.task.values}
    pairs = [
        (scoring, task)
        for scoring in dataset.scoring.values
        for task, own in scorings.items()
        if scoring in own
    ]
    return pairs[:_MOST_PANELS]


def panels(dataset: xr.Dataset) -> tuple[int, int]:
    columns = dataset.sizes["task"] if dataset.sizes["task"] <= 6 else _MOST_COLUMNS
    return math.ceil(len(_drawn(dataset)) / columns), columns


def draw_curves(
    panel: Axes, grid: list[int], curves: Sequence[tuple[style.Look, pd.DataFrame]]
) -> None:
    """Draws rows of the summary against M, each curve a little beside the last."""
    for index, (look, part) in enumerate(curves):
        x = [grid.index(count) + 0.08 * (index - (len(curves) - 1) / 2) for count in part.examples]
        style.draw(panel, x, part.value, [part.value - part.low, part.high - part.value], look)
    panel.set_xticks(range(len(grid)), map(str, grid))
    panel.set(xlabel="M, examples a task", xlim=(-0.5, len(grid) - 0.5), ylim=(-0.03, 1.03))


def draw_accuracies(dataset: xr.Dataset, summary: pd.DataFrame, axes: Any) -> None:
    grid = dataset.examples.values.tolist()
    drawn = _drawn(dataset)
    for panel, (scoring, task) in zip(np.ravel(axes), drawn, strict=False):
        own = summary[(summary.scoring == scoring) & (summary.task == task)]
        draw_curves(
            panel,
            grid,
            [(look, own[own.condition == condition]) for condition, look in _LOOKS.items()],
        )
        if own.majority.notna().any():
            panel.axhline(
                own.majority.iloc[0], color=style.GREY, linestyle=":", label="majority baseline"
            )
        panel.set(ylabel=f"accuracy, by {scoring}", title=panel_title(task, panels(dataset)[1]))
    for panel in np.ravel(axes)[len(drawn) :]:
        panel.set_axis_off()
