"""Task Haystack's results (Xu, Ye and Ren 2024): which tasks suffer, and in which places.

As in their code, likelihood scoring reads each option's first token. We depart from it as follows:

- The pass rate has only the tasks that alone beat their majority label, at 95%. Theirs has all.
- The prompt has every subfolder's task, in our own sample of orders.
- A query is the demonstration's template up to its label. Theirs is `inference_prompt`.
- Options that begin with the same token are scored whole, as all are on a server without a
  tokenizer. Theirs tie.
- The likeliest option counts even outside the 100 likeliest tokens. They count that as wrong.
- A tie is wrong. Theirs goes to the first option.
- A repeated test text is asked once, or never if its labels differ. They ask it each time.
- A row whose label is no option is left out, and a task with an option that a draw never shows is
  skipped. Both are reported. They keep both.
- A generated reply is graded by `grading.py`. They take its first line.
"""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.llm import accuracy, figure
from iccl_jax._src.llm.accuracy import QueryOutcomes
from iccl_jax._src.llm.data.haystack_folder import PROTOCOL
from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.llm.result import LLMResult
from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.measure.datasets import notes_of
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.page import Section
from iccl_jax._src.report.tables import Table

_CAPTION = (
    "Each task is asked after all tasks' blocks, under several orders. As in Task Haystack's "
    "protocol, a cell fails if a paired t-test over the draws finds it below the task alone, at p "
    "< 0.05, two-sided. M counts examples a class, and likelihood scoring reads each option's "
    "first token. A task is at chance if alone it is not shown to beat the majority label. Such a "
    "task has nothing to lose, so the pass rate leaves it out."
)


def _by_draw(outcomes: QueryOutcomes) -> np.ndarray:
    return np.bincount(outcomes["draw"], outcomes["score"]) / np.bincount(outcomes["draw"])


def _gain_over_chance(alone: QueryOutcomes) -> statistics.Interval:
    """All draws ask the same queries, which count once. The draws must show the gain too."""
    draws = alone["draw"].max() + 1
    majority = alone["majority_score"].mean()
    by_query = alone["score"].reshape(-1, draws).mean(axis=1)
    return min(
        (statistics.interval(scores - majority) for scores in (by_query, _by_draw(alone))),
        key=lambda i: i.low,
    )


def summary(dataset: xr.Dataset) -> pd.DataFrame:
    """Returns a row a cell. `value` is its change from alone, with a t interval over draws."""
    rows = []
    for place, task in enumerate(dataset.task.values):
        own = of_task(dataset, task)
        for examples in own.examples.values:
            conditions = accuracy.by_condition(own, examples)
            alone = conditions.pop("alone")
            about = {"task": task, "examples": examples, "alone": alone["score"].mean()}
            about |= {
                "majority": alone["majority_score"].mean(),
                "at_chance": _gain_over_chance(alone).low <= 0,
            }
            for condition, final in conditions.items():
                order = condition.split()[1]
                change = statistics.interval(_by_draw(final) - _by_draw(alone))
                where = {
                    "order": order,
                    "position": order.split(",").index(str(place)),
                    "final": final["score"].mean(),
                }
                rows.append(about | where | change._asdict() | {"passes": change.high >= -1e-9})
    return pd.DataFrame(rows)


def _pass_rate(examples: int, cells: pd.DataFrame) -> str:
    counted = cells[~cells.at_chance]
    at_chance = cells.task[cells.at_chance].unique()
    if counted.empty:
        return (
            f"At M = {examples} there is no pass rate: even alone, all {len(at_chance)} tasks are "
            "at chance."
        )
    rate = (
        f"At M = {examples} the pass rate is {counted.passes.mean():.0%}: {counted.passes.sum()} "
        f"of {len(counted)} cells, over {counted.task.nunique()} of {cells.task.nunique()} tasks "
        f"and {cells.order.nunique()} orders."
    )
    if not len(at_chance):
        return f"{rate} No task is at chance alone."
    return (
        f"{rate} It leaves out the {len(at_chance)} at chance even alone: {', '.join(at_chance)}."
    )


def headlines(dataset: xr.Dataset) -> list[str]:
    return [_pass_rate(examples, cells) for examples, cells in summary(dataset).groupby("examples")]


def _tables(dataset: xr.Dataset) -> list[Table]:
    header = [
        "Task",
        "Alone",
        "Majority baseline",
        "At chance alone",
        "After all tasks",
        "Orders passed",
    ]
    return [
        Table(
            f"Accuracy at M = {examples}",
            header,
            [
                [
                    str(task),
                    *(f"{own[name].mean():.2f}" for name in ("alone", "majority")),
                    "yes" if own.at_chance.any() else "no",
                    f"{own.final.mean():.2f}",
                    "not counted" if own.at_chance.any() else f"{own.passes.sum()} of {len(own)}",
                ]
                for task, own in part.groupby("task", sort=False)
            ],
        )
        for examples, part in summary(dataset).groupby("examples")
    ]


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    tasks = dataset.task.values
    for (left, right), (examples, part) in zip(
        axes, summary(dataset).groupby("examples"), strict=True
    ):
        at_chance = set(part.task[part.at_chance])
        names = [
            figure.wrapped(task, 34, 2 if len(tasks) < 9 else 1)
            + " (at chance)" * (task in at_chance)
            for task in tasks
        ]
        cells = part.assign(passes=part.passes.astype(float).where(~part.at_chance))
        grid = functools.partial(cells.pivot_table, index="task", columns="position")
        reach = max(part.value.abs().max(), 0.05)
        maps = (
            (left, "passes", "share of orders passed", "viridis", (0, 1)),
            (right, "value", "accuracy minus that alone", "RdBu", (-reach, reach)),
        )
        for panel, name, title, colours, (low, high) in maps:
            values = grid(name).reindex(index=tasks, columns=range(len(tasks)))
            image = panel.imshow(values, cmap=colours, vmin=low, vmax=high, aspect="auto")
            panel.figure.colorbar(image, ax=panel)
            panel.set_xticks(range(len(tasks)), map(str, range(1, len(tasks) + 1)))
            panel.set_yticks(
                range(len(tasks)),
                names if panel is left else [""] * len(tasks),
                fontsize=min(9, 130 / len(tasks)),
            )
            panel.set(
                xlabel="the task's position (grey: not counted, or in no order)",
                title=f"M = {examples}: {title}",
            )
            panel.set_facecolor(style.LIGHT_GREY)
            panel.grid(False)


EXHIBIT = Exhibit(
    name=PROTOCOL,
    title="Task Haystack",
    caption=_CAPTION,
    draw=_draw,
    panels=lambda dataset: (dataset.sizes["examples"], 2),
    tables=_tables,
    finding=lambda dataset: f"{dataset.attrs['model']} on Task Haystack: {headlines(dataset)[-1]}",
    as_table=summary,
)


def result_of(dataset: xr.Dataset, settings: LLMSettings, before: xr.Dataset | None) -> LLMResult:
    return LLMResult(summary(dataset), dataset, headlines=tuple(headlines(dataset)))


def main_tables(result: LLMResult) -> list[Table]:
    return _tables(result.outcomes)


def sections(result: LLMResult, folder: Path) -> list[Section]:
    dataset = result.outcomes
    style.save_figure(EXHIBIT.figure(dataset), folder / EXHIBIT.name)
    return [
        Section(EXHIBIT.name, "Which cells pass", _CAPTION, notes_of(dataset), _tables(dataset))
    ]
