"""Several models on the same prompts, each against the first."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Verdict
from iccl_jax._src.llm import accuracy, tables
from iccl_jax._src.llm.figure import draw_curves
from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.llm.page import INTERVALS
from iccl_jax._src.llm.protocol import MAIN_CONDITIONS
from iccl_jax._src.report import style
from iccl_jax._src.report.page import Section, write_page
from iccl_jax._src.report.tables import Table


def _paired_rows(first: xr.Dataset, other: xr.Dataset, task: str) -> list[dict[str, Any]]:
    rows, pair = [], [of_task(dataset, task) for dataset in (other, first)]
    for scoring, examples in itertools.product(pair[0].scoring.values, pair[0].examples.values):
        ours, theirs = (accuracy.cells(own, scoring, examples) for own in pair)
        gaps = {name: ours[name]["score"] - theirs[name]["score"] for name in MAIN_CONDITIONS}
        # Halved, a difference of differences keeps to the bounds that the interval assumes.
        gaps["final minus alone"] = (gaps["final"] - gaps["alone"]) / 2
        for name, gap in gaps.items():
            interval_at = functools.partial(statistics.grouped_interval, gap, ours["alone"]["draw"])
            found = statistics.Interval(*np.array(interval_at()) * (1 if name in MAIN_CONDITIONS else 2))
            opposite = functools.partial(statistics.grouped_interval, -gap, ours["alone"]["draw"])
            is_clear = Verdict.HOLDS in map(statistics.verdict, (interval_at, opposite))
            where = {"scoring": scoring, "task": task, "examples": examples, "queries": len(gap)}
            rows.append(
                where | {"quantity": "model_difference", "condition": name, **found._asdict(), "is_clear": is_clear}
            )
    return rows


def differences(datasets: Mapping[str, xr.Dataset]) -> pd.DataFrame:
    """Returns each later model's accuracies minus the first one's, paired by query."""
    (_, first), *others = datasets.items()
    return pd.DataFrame(
        {"model": name} | row
        for name, other in others
        for task in first.task.values
        for row in _paired_rows(first, other, task)
    )


def difference_tables(summary: pd.DataFrame) -> list[Table]:
    found, first = [], summary.model.iloc[0]
    for (model, scoring), part in summary[summary.quantity == "model_difference"].groupby(
        ["model", "scoring"], sort=False
    ):
        rows = [
            [
                str(task),
                str(examples),
                *(tables.shown(row) + (" *" if row.is_clear else "") for row in own.itertuples()),
            ]
            for (task, examples), own in part.groupby(["task", "examples"], sort=False)
        ]
        header = ["Task", "M", "Alone", "In sequence", "Final", "Final minus alone"]
        found.append(Table(f"{model} minus {first}, by {scoring} (* three standard errors from 0)", header, rows))
    return found


def write(
    folder: Path, summary: pd.DataFrame, headlines: Sequence[str], pages: Mapping[str, str], settings: Mapping[str, Any]
) -> None:
    final = summary[(summary.quantity == "accuracy") & (summary.condition == "final")]
    drawn, grid = list(final.groupby("task", sort=False))[:6], sorted(final.examples.unique())
    with style.panels(1, len(drawn)) as (figure, axes):
        for panel, (task, own) in zip(axes[0], drawn, strict=True):
            by_model = enumerate(own[own.scoring == own.scoring.iloc[0]].groupby("model", sort=False))
            draw_curves(panel, grid, [(style.look(f"{model} ", index), part) for index, (model, part) in by_model])
            panel.set(ylabel="accuracy after all tasks", title=f"{task:.40}")
        style.shared_legend(figure)
    style.save_figure(figure, folder / "comparison")
    caption = f"All models get the same queries and demonstrations. {INTERVALS}"
    notes = [f"The whole page of {model} is {page}." for model, page in pages.items()]
    section = Section("comparison", "Model against model", caption, notes, difference_tables(summary))
    write_page(folder, "Models on a sequence of tasks", headlines, [section], settings)
