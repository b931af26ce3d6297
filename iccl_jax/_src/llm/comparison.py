"""Several models on the same prompts, each against the first."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Verdict
from iccl_jax._src.llm import accuracy, last_run, page, tables
from iccl_jax._src.llm.figure import draw_curves, panel_title
from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.llm.protocol import MAIN_CONDITIONS
from iccl_jax._src.llm.result import LLMResult
from iccl_jax._src.llm.settings import DEFAULT_DRAWS, LLMSettings
from iccl_jax._src.report import style
from iccl_jax._src.report.page import Section, write_page
from iccl_jax._src.report.tables import Table

_MOST_PANELS = 6


def _paired_rows(first: xr.Dataset, other: xr.Dataset) -> Iterator[dict[str, Any]]:
    """Both are the outcomes of one task."""
    for scoring, examples in itertools.product(first.scoring.values, first.examples.values):
        ours = accuracy.by_condition(other, examples, scoring)
        theirs = accuracy.by_condition(first, examples, scoring)
        gaps = {name: ours[name]["score"] - theirs[name]["score"] for name in MAIN_CONDITIONS}
        gaps["final minus alone"] = gaps["final"] - gaps["alone"]
        for name, gap in gaps.items():
            bounds = (-1, 1) if name in MAIN_CONDITIONS else (-2, 2)
            both_ways = [
                functools.partial(
                    statistics.grouped_interval, signed, ours["alone"]["draw"], bounds
                )
                for signed in (gap, -gap)
            ]
            yield {
                "scoring": scoring,
                "task": first.task.item(),
                "examples": examples,
                "queries": len(gap),
                "quantity": "model_difference",
                "condition": name,
                **both_ways[0]()._asdict(),
                "is_clear": Verdict.HOLDS in map(statistics.verdict, both_ways),
            }


def _differences(datasets: Mapping[str, xr.Dataset]) -> pd.DataFrame:
    """Returns each later model's accuracies minus the first one's, paired by query."""
    (_, first), *others = datasets.items()
    return pd.DataFrame(
        {"model": name} | row
        for name, other in others
        for task in first.task.values
        for row in _paired_rows(of_task(first, task), of_task(other, task))
    )


def _difference_tables(summary: pd.DataFrame) -> list[Table]:
    first = summary.model.iloc[0]
    found = []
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
        found.append(
            Table(
                f"{model} minus {first}, by {scoring} (* three standard errors from 0)",
                header,
                rows,
            )
        )
    return found


def joined(settings: LLMSettings, results: Mapping[str, LLMResult]) -> LLMResult:
    """Returns the results of several models as one."""
    datasets = {model: result.outcomes for model, result in results.items()}
    summaries = [result.summary.assign(model=model) for model, result in results.items()]
    models = pd.Index(list(datasets), name="model")
    next_settings = None
    if larger := [result.next_settings for result in results.values() if result.next_settings]:
        queries = max((one.queries for one in larger if one.queries), default=None)
        draws = max(one.draws or DEFAULT_DRAWS for one in larger)
        next_settings = dataclasses.replace(settings, queries=queries, draws=draws)
    return LLMResult(
        summary=pd.concat([*summaries, _differences(datasets)], ignore_index=True),
        outcomes=xr.concat(
            list(datasets.values()), models, join="outer", combine_attrs="drop_conflicts"
        ),
        verdicts=tuple(one for result in results.values() for one in result.verdicts),
        headlines=tuple(
            f"{model}: {line}" for model, result in results.items() for line in result.headlines
        ),
        changes=pd.concat(
            [result.changes.assign(model=model) for model, result in results.items()]
        ),
        next_settings=next_settings,
    )


def main_tables(result: LLMResult) -> list[Table]:
    return [*_difference_tables(result.summary), *last_run.change_tables(result.changes)]


def _save_figure(summary: pd.DataFrame, stem: Path) -> None:
    final = summary[(summary.quantity == "accuracy") & (summary.condition == "final")]
    drawn = list(final.groupby("task", sort=False))[:_MOST_PANELS]
    grid = sorted(final.examples.unique())
    with style.panels(1, len(drawn)) as (figure, axes):
        for panel, (task, own) in zip(axes[0], drawn, strict=True):
            by_model = enumerate(
                own[own.scoring == own.scoring.iloc[0]].groupby("model", sort=False)
            )
            draw_curves(
                panel,
                grid,
                [(style.look(f"{model} ", index), part) for index, (model, part) in by_model],
            )
            panel.set(ylabel="accuracy after all tasks", title=panel_title(task, len(drawn)))
        style.shared_legend(figure)
    style.save_figure(figure, stem)


def write(
    folder: Path, result: LLMResult, pages: Mapping[str, str], settings: Mapping[str, Any]
) -> None:
    """`pages` has each model's own page, by the name under which it answered."""
    _save_figure(result.summary, folder / "comparison")
    caption = f"All models get the same queries and demonstrations. {page.INTERVALS}"
    notes = [f"The whole page of {model} is {path}." for model, path in pages.items()]
    section = Section(
        "comparison", "Model against model", caption, notes, _difference_tables(result.summary)
    )
    sections = [section, *page.last_run_section(result.changes)]
    write_page(folder, "Models on a sequence of tasks", result.headlines, sections, settings)
