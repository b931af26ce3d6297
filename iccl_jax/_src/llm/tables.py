"""The tables of a language-model run."""

import collections
import itertools
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.llm import accuracy
from iccl_jax._src.llm.grading import OUTCOMES
from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.llm.protocol import AFTER_BLOCK, MAIN_CONDITIONS
from iccl_jax._src.report.tables import Table

_SAMPLE_ERRORS = 2
_MOST_CLASSES = 30


def with_interval(value: float, low: float, high: float, *, is_change: bool) -> str:
    if low == high == 0:
        return "0 (same prompt)"
    sign = "+" if is_change else ""
    return f"{value:{sign}.3f} [{low:{sign}.2f}, {high:{sign}.2f}]"


def shown(row: Any) -> str:
    """Returns a row of the summary as a cell."""
    return with_interval(row.value, row.low, row.high, is_change=row.quantity != "accuracy")


def _number(value: float, form: str = ".2f") -> str:
    return "n/a" if np.isnan(value) else f"{value:{form}}"


def _is_listed_elsewhere(summary: pd.DataFrame) -> pd.Series:
    return summary.condition.str.startswith(("ordered ", "confirmation ", AFTER_BLOCK))


def accuracy_tables(summary: pd.DataFrame) -> list[Table]:
    """For each scoring and task, a row for each M and main condition."""
    header = [
        "M",
        "Asked",
        "Accuracy",
        "Change from alone",
        "Majority baseline",
        "Balanced accuracy",
        "Prompt's tokens",
    ]
    tables = []
    for (scoring, task), part in summary.groupby(["scoring", "task"], sort=False):
        found = {(row.examples, row.condition): row for row in part.itertuples()}
        rows = []
        for examples, name in itertools.product(part.examples.unique(), MAIN_CONDITIONS):
            row = found[examples, name]
            change = found.get((examples, f"{name} minus alone"))
            beside = (
                _number(row.majority),
                _number(row.balanced),
                _number(row.prompt_tokens, ",.0f"),
            )
            rows.append(
                [
                    str(examples),
                    name.replace("_", " "),
                    shown(row),
                    shown(change) if change else "",
                    *beside,
                ]
            )
        tables.append(
            Table(f"{task}, by {scoring}, on {part.queries.iloc[0]:,} queries", header, rows)
        )
    return tables


def ranking_tables(dataset: xr.Dataset) -> list[Table]:
    """For each task that was scored by likelihood, its accuracy under both rankings."""
    header = ["M", "Ranked among", "Alone", "Final", "Change from alone"]
    names = {"all": "all labels in the prompt", "own": "its own labels"}
    tables = []
    for task in dataset.task.values:
        own = of_task(dataset, task)
        if "likelihood" not in own.scoring or dataset.sizes["task"] == 1:
            continue
        rows = []
        for examples in own.examples.values:
            conditions = accuracy.by_condition(own, examples, "likelihood")
            for ranking, name in names.items():
                alone, final = (
                    accuracy.ranked_among(conditions[one], ranking) for one in ("alone", "final")
                )
                change = with_interval(*accuracy.difference(final, alone)(), is_change=True)
                rows.append(
                    [
                        str(examples),
                        name,
                        *(f"{one['score'].mean():.3f}" for one in (alone, final)),
                        change,
                    ]
                )
        tables.append(Table(f"{task}, under both rankings", header, rows))
    return tables


def matrix_table(dataset: xr.Dataset, summary: pd.DataFrame) -> Table | None:
    """Every task after every block, by the scoring of its verdict."""
    measured = summary[summary.condition.str.startswith(AFTER_BLOCK)]
    if measured.empty:
        return None
    tasks = dataset.task.values
    examples = measured.examples.iloc[0]
    rows = []
    for place, task in enumerate(tasks, 1):
        part = summary[(summary.task == task) & (summary.examples == examples)]
        found = {
            row.condition: row.value
            for row in part[part.scoring == part.scoring.iloc[0]].itertuples()
        }
        found |= {
            f"{AFTER_BLOCK}{len(tasks)}": found["final"],
            f"{AFTER_BLOCK}{place}": found["in_sequence"],
        }
        after = [
            ("({:.2f})" if seen < place else "{:.2f}").format(found[f"{AFTER_BLOCK}{seen}"])
            for seen in range(1, len(tasks) + 1)
        ]
        rows.append([task, f"{found['alone']:.2f}", *after])
    return Table(
        f"Accuracy at M = {examples}",
        ["Asked task", "Alone", *(f"After {task}" for task in tasks)],
        rows,
    )


def control_tables(summary: pd.DataFrame) -> list[Table]:
    is_main = summary.condition.str.split(" minus ").map(
        lambda names: set(names) <= set(MAIN_CONDITIONS)
    )
    controls = summary[~is_main & ~_is_listed_elsewhere(summary)]
    tables = []
    for (scoring, examples), part in controls.groupby(["scoring", "examples"], sort=False):
        groups = part.groupby(["quantity", "condition"], sort=False)
        found = {
            names: {row.task: shown(row) for row in cells.itertuples()} for names, cells in groups
        }
        rows = [
            [*names, *(own.get(task, "n/a") for task in part.task.unique())]
            for names, own in found.items()
        ]
        tables.append(
            Table(
                f"M = {examples}, by {scoring}",
                ["Quantity", "Condition", *part.task.unique()],
                rows,
            )
        )
    return tables


def class_table(dataset: xr.Dataset, task: str, examples: int) -> Table | None:
    """The classes with the most errors at the end of the prompt, and what they are taken for."""
    names = [*json.loads(dataset.attrs.get("labels", "[]")), "no label"]
    conditions = accuracy.by_condition(of_task(dataset, task), examples)
    alone = conditions["alone"]
    final = conditions["final"]
    rows = []
    for label in (int(label) for label in np.unique(alone["label"]) if label >= 0):
        asked = alone["label"] == label
        mistakes = collections.Counter(
            final["predicted"][asked & (final["score"] < 1)].astype(int).tolist()
        )
        usual = ", ".join(f"{names[code]} ({count})" for code, count in mistakes.most_common(3))
        rows.append(
            [names[label], asked.sum(), (alone["score"][asked] < 1).sum(), mistakes.total(), usual]
        )
    worst = sorted(rows, key=operator.itemgetter(3), reverse=True)[:_MOST_CLASSES]
    header = ["Class", "Queries", "Wrong alone", "Wrong after all tasks", "Then taken for"]
    return (
        Table(f"{task}, at M = {examples}", header, [list(map(str, row)) for row in worst])
        if rows
        else None
    )


def diagnosis_tables(dataset: xr.Dataset, summary: pd.DataFrame) -> list[Table]:
    columns = {
        "likelihood": {
            "Right": "correct",
            "Wrong": "wrong_label",
            "Another task's likelier": "other_task_wins",
        },
        "generation": dict(
            zip(("Right", "Wrong", "Another task's", "Unparsed", "Cut off"), OUTCOMES, strict=True)
        ),
    }
    tables = []
    accuracies = summary[(summary.quantity == "accuracy") & ~_is_listed_elsewhere(summary)]
    for (scoring, task), part in accuracies.groupby(["scoring", "task"], sort=False):
        own = dataset.sel(task=task)
        is_unknowable = scoring == "generation" and (own.shares_labels or own.metric != "label")
        unknowable = ("other_task",) if is_unknowable else ()
        rows = [
            [
                str(row["examples"]),
                row["condition"],
                *(
                    "cannot be told" if name in unknowable else f"{row[name]:.0f}"
                    for name in columns[scoring].values()
                ),
                f"{row['constant_draws']:.0f}" if row["constant_draws"] else "",
            ]
            for row in part.to_dict("records")
        ]
        tables.append(
            Table(
                f"{task}, by {scoring}",
                ["M", "Condition", *columns[scoring], "Constant draws"],
                rows,
            )
        )
    return tables


def sample_errors(records: Iterable[dict[str, Any]]) -> Table:
    counts: dict[Any, Iterator[int]] = collections.defaultdict(itertools.count)
    rows = [
        [
            record["task"],
            f"{record['condition']}, M = {record['examples']}, {record['scoring']}",
            record["text"][:300],
            record["label"],
            record.get("output", record["predicted"]),
            record["outcome"].replace("_", " "),
        ]
        for record in records
        if record["outcome"] != "correct"
        and not record["condition"].startswith(AFTER_BLOCK)
        and next(counts[record["task"], record["condition"], record["scoring"], record["outcome"]])
        < _SAMPLE_ERRORS
    ]
    header = ["Task", "Condition", "Text", "Label", "Answer", "Why"]
    return Table("The first errors of each kind", header, sorted(rows), True)


def as_text(table: Table) -> str:
    return (
        f"{table.caption}\n"
        f"{pd.DataFrame(table.rows, columns=table.header).to_string(index=False)}\n"
    )
