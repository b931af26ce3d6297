"""Task Haystack's results (Xu, Ye and Ren 2024): which tasks suffer, in which places of which orders."""

import functools

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.llm import accuracy
from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import Table

CAPTION = (
    "Each task is asked after all tasks' blocks, under several orders. As in Task Haystack's protocol, a cell fails "
    "if a paired t-test over the draws finds it below the task alone, at p < 0.05, two-sided. M counts examples a "
    "class, and likelihood scoring reads each option's first token. A task is at chance if alone it is not shown to "
    "beat the majority label. Such a task has nothing to lose, so it passes easily."
)


def _by_draw(cell: accuracy.Cell) -> np.ndarray:
    return np.bincount(cell["draw"], cell["score"]) / np.bincount(cell["draw"])


def _gain_over_chance(alone: accuracy.Cell) -> statistics.Interval:
    """Every draw asks the same queries, so they count once, and the draws' own spread must allow the gain too."""
    draws, majority = alone["draw"].max() + 1, accuracy.baselines(alone)["majority"]
    by_query = alone["score"].reshape(-1, draws).mean(axis=1)
    return min((statistics.interval(scores - majority) for scores in (by_query, _by_draw(alone))), key=lambda i: i.low)


def summary(dataset: xr.Dataset) -> pd.DataFrame:
    """Returns a row for each cell. `value` is its accuracy minus the task's alone, with a t interval over draws."""
    rows = []
    for place, task in enumerate(dataset.task.values):
        own = of_task(dataset, task)
        for examples in own.examples.values:
            cells = accuracy.cells(own, own.scoring.values[0], examples)
            alone = cells.pop("alone")
            about = {"task": task, "examples": examples, "alone": alone["score"].mean()}
            about |= {"majority": accuracy.baselines(alone)["majority"], "at_chance": _gain_over_chance(alone).low <= 0}
            for condition, cell in cells.items():
                order, change = condition.split()[1], statistics.interval(_by_draw(cell) - _by_draw(alone))
                where = {"order": order, "position": order.split(",").index(str(place)), "final": cell["score"].mean()}
                rows.append(about | where | change._asdict() | {"passes": change.high >= -1e-9})
    return pd.DataFrame(rows)


def headlines(dataset: xr.Dataset) -> list[str]:
    lines = []
    for examples, part in summary(dataset).groupby("examples"):
        learned, at_chance = part[~part.at_chance], part.task[part.at_chance].unique()
        if learned.empty:
            chance = "But alone every task is at chance, so that rate says nothing about forgetting."
        elif len(at_chance):
            chance = f"At chance alone: {', '.join(at_chance)}. Without those it is {learned.passes.mean():.0%}."
        else:
            chance = "No task is at chance alone."
        lines.append(
            f"At M = {examples} the pass rate is {part.passes.mean():.0%}: {part.passes.sum()} of {len(part)} cells, "
            f"over {part.task.nunique()} tasks and {part.order.nunique()} orders. {chance}"
        )
    return lines


def _tables(dataset: xr.Dataset) -> list[Table]:
    header = ["Task", "Alone", "Majority baseline", "At chance alone", "After all tasks", "Orders passed"]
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
                    f"{own.passes.sum()} of {len(own)}",
                ]
                for task, own in part.groupby("task", sort=False)
            ],
        )
        for examples, part in summary(dataset).groupby("examples")
    ]


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    tasks = dataset.task.values
    for (left, right), (examples, part) in zip(axes, summary(dataset).groupby("examples"), strict=True):
        at_chance = set(part.task[part.at_chance])
        names = [f"{task:.30} (at chance)" if task in at_chance else f"{task:.30}" for task in tasks]
        grid = functools.partial(part.astype({"passes": float}).pivot_table, index="task", columns="position")
        maps = (
            (left, "passes", "share of orders passed", "cividis", (0, 1)),
            (
                right,
                "value",
                "accuracy minus that alone",
                "RdBu",
                np.array([-1, 1]) * max(part.value.abs().max(), 0.05),
            ),
        )
        for panel, name, title, colours, (low, high) in maps:
            values = grid(name).reindex(index=tasks, columns=range(len(tasks)))
            image = panel.imshow(values, cmap=colours, vmin=low, vmax=high, aspect="auto")
            panel.figure.colorbar(image, ax=panel)
            panel.set_xticks(range(len(tasks)), map(str, range(1, len(tasks) + 1)))
            panel.set_yticks(
                range(len(tasks)), names if panel is left else [""] * len(tasks), fontsize=min(9, 130 / len(tasks))
            )
            panel.set(xlabel="the task's position (grey: no order has it)", title=f"M = {examples}: {title}")
            panel.set_facecolor(style.LIGHT_GREY)
            panel.grid(False)


EXHIBIT = Exhibit(
    name="task_haystack",
    title="Task Haystack",
    caption=CAPTION,
    draw=_draw,
    panels=lambda dataset: (dataset.sizes["examples"], 2),
    tables=_tables,
    finding=lambda dataset: f"{dataset.attrs['model']} on Task Haystack: {headlines(dataset)[-1]}",
    as_table=summary,
)
