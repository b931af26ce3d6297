"""The tables, the figure and the page of a language-model run, all from its outcomes."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Verdict
from iccl_jax._src.llm import accuracy, journal
from iccl_jax._src.llm.grading import OUTCOMES
from iccl_jax._src.llm.protocol import MAIN_CONDITIONS
from iccl_jax._src.report import style
from iccl_jax._src.report.page import Section, Table, write_page
from iccl_jax._src.report.results import write_csv, write_netcdf

INTERVALS = (
    "Brackets and bars are 95% intervals that count both the queries and the draws of demonstrations; differences are "
    "paired by query."
)
_CONDITIONS = (
    "A task is asked alone, in sequence (right after its own block) and final (after all blocks), with the same "
    "queries and demonstrations."
)
_CONTROLS = (
    "same_length fills the other tasks' blocks with more of the asked task, so `interference` is free of the prompt's "
    "length. no_header drops the heading before the final query. no_demonstrations and shuffled_labels (from M = 2) "
    "change the task alone. reminded_k puts k fresh examples before the final query, and unseen_k does so without the "
    "task's first block: only their gap is memory."
)
_DIAGNOSIS = (
    "Counts of queries. Likelihood scoring picks among the task's own labels, so it also counts where another task's "
    "label was likelier still. Cut off: the token limit came before any label. Constant: draws in which every query "
    "got the same label."
)
_SAMPLE_ERRORS = 2
_MAX_TASKS_DRAWN = 6


def _shown(row: Any) -> str:
    sign = "" if row.quantity == "accuracy" else "+"
    return f"{row.value:{sign}.3f} [{row.low:{sign}.2f}, {row.high:{sign}.2f}]"


def _is_order(summary: pd.DataFrame) -> pd.Series:
    return summary.condition.str.startswith(("ordered ", "confirmation "))


def accuracy_tables(summary: pd.DataFrame) -> list[Table]:
    """Table 2's layout for each scoring and task: a row for each M."""
    columns = {
        "Alone": "alone",
        "In sequence": "in_sequence",
        "Δ, transfer": "in_sequence minus alone",
        "Final": "final",
        "Δ, final minus alone": "final minus alone",
    }
    tables = []
    for (scoring, task), part in summary.groupby(["scoring", "task"], sort=False):
        cells = {(row.examples, row.condition): _shown(row) for row in part.itertuples()}
        rows = [[str(m), *(cells[m, name] for name in columns.values())] for m in part.examples.unique()]
        tables.append(Table(f"{task}: accuracy by {scoring}", ["M", *columns], rows))
    return tables


def control_tables(summary: pd.DataFrame) -> list[Table]:
    is_main = summary.condition.str.split(" minus ").map(lambda names: set(names) <= set(MAIN_CONDITIONS))
    tables = []
    for (scoring, examples), part in summary[~is_main & ~_is_order(summary)].groupby(
        ["scoring", "examples"], sort=False
    ):
        groups = part.groupby(["quantity", "condition"], sort=False)
        shown = {names: {row.task: _shown(row) for row in cells.itertuples()} for names, cells in groups}
        rows = [[*names, *(own.get(task, "n/a") for task in part.task.unique())] for names, own in shown.items()]
        tables.append(Table(f"M = {examples}, by {scoring}", ["Quantity", "Condition", *part.task.unique()], rows))
    return tables


def diagnosis_tables(dataset: xr.Dataset, summary: pd.DataFrame) -> list[Table]:
    columns = {
        "likelihood": {"Right": "correct", "Wrong label": "wrong_label", "Another task's would win": "other_task_wins"},
        "generation": dict(
            zip(("Right", "Wrong label", "Another task's", "Unparsed", "Cut off"), OUTCOMES, strict=True)
        ),
    }
    tables = []
    accuracies = summary[(summary.quantity == "accuracy") & ~_is_order(summary)]
    for (scoring, task), part in accuracies.groupby(["scoring", "task"], sort=False):
        unknowable = ("other_task", "other_task_wins") if dataset.shares_labels.sel(task=task) else ()
        rows = [
            [
                str(row["examples"]),
                row["condition"],
                *("cannot be told" if name in unknowable else f"{row[name]:.0f}" for name in columns[scoring].values()),
                f"{row['constant_draws']:.0f} of {int(dataset.draw.max()) + 1} draws" if row["constant_draws"] else "",
            ]
            for row in part.to_dict("records")
        ]
        tables.append(Table(f"{task}, by {scoring}", ["M", "Condition", *columns[scoring], "Constant"], rows))
    return tables


def panels(dataset: xr.Dataset) -> tuple[int, int]:
    return dataset.sizes["scoring"], min(dataset.sizes["task"], _MAX_TASKS_DRAWN)


def draw_accuracies(dataset: xr.Dataset, summary: pd.DataFrame, axes: Any) -> None:
    """Draws on `[scorings, tasks]` axes."""
    grid = dataset.examples.values.tolist()
    for row, scoring in zip(axes, dataset.scoring.values, strict=True):
        for panel, task in zip(row, dataset.task.values, strict=False):
            for index, condition in enumerate(MAIN_CONDITIONS):
                part = summary[(summary.scoring == scoring) & (summary.task == task) & (summary.condition == condition)]
                x = [grid.index(count) + 0.08 * (index - 1) for count in part.examples]
                bars = [part.value - part.low, part.high - part.value]
                style.draw(panel, x, part.value, bars, style.look(condition.replace("_", " "), index), joined=True)
            panel.set_xticks(range(len(grid)), map(str, grid))
            panel.set(xlabel="M, examples a task", ylabel="accuracy", ylim=(0, 1.02), title=f"{task:.40}, by {scoring}")


def _named(dataset: xr.Dataset, order: str) -> str:
    return " → ".join(str(dataset.task.values[int(task)]) for task in order.split(","))


def _confirmation(dataset: xr.Dataset) -> str:
    first, names = dataset.isel(scoring=0), (dataset.attrs["best_order"], dataset.attrs["rival_order"])
    best, rival = (accuracy.order_scores(first, "confirmation", name) for name in names)
    interval_at = functools.partial(statistics.grouped_interval, best - rival, dataset.draw)
    gain = interval_at()
    words = {Verdict.HOLDS: "confirmed", Verdict.INCONCLUSIVE: "not confirmed", Verdict.FAILS: "reversed"}
    verdict = f"{words[statistics.verdict(interval_at)]}, by the standard of three standard errors"
    return (
        f"The best order was {_named(dataset, names[0])}. On fresh queries and demonstrations it gains "
        f"{gain.value:+.3f} [{gain.low:+.2f}, {gain.high:+.2f}] over {_named(dataset, names[1])}: its lead is "
        f"{verdict}. Its prompts are "
        "best_prompt_<task>.txt, with {text} in the query's place."
    )


def _order_section(dataset: xr.Dataset) -> Section:
    orders = [name.split()[1] for name in dataset.condition.values if name.startswith("ordered ")]
    scores = {o: accuracy.order_scores(dataset.isel(scoring=0), "ordered", o) for o in orders}
    found = sorted(((statistics.grouped_interval(v, dataset.draw, (0, 1)), o) for o, v in scores.items()), reverse=True)
    rows = [[_named(dataset, order), f"{mean:.3f} [{low:.2f}, {high:.2f}]"] for (mean, low, high), order in found]
    table = Table(f"By {dataset.scoring.values[0]}, averaged over the tasks and M", ["Order", "Final accuracy"], rows)
    return Section("orders", "Orders", _confirmation(dataset), tables=[table], has_figure=False)


def _warnings(dataset: xr.Dataset, summary: pd.DataFrame) -> Iterator[str]:
    if int(dataset.draw.max()) == 0:
        yield "There is one draw of demonstrations, so the intervals count only the queries."
    for task in dataset.task.values[dataset.shares_labels.values > 0]:
        yield f"{task} shares labels with another task, so which task an answer is meant for cannot be told."
    main = summary[summary.condition.isin(MAIN_CONDITIONS)]
    for task, part in main[main.constant_draws > 0].groupby("task", sort=False):
        counts = ", ".join(map(str, sorted(set(part.examples))))
        yield f"{task} got a constant answer in some draws at M = {counts}; that accuracy is only the label's share."
    if cut_off := int(summary.cut_off.sum()):
        yield f"{cut_off} answers were cut off before any label, and count as not right. Raise --max_new_tokens."


def headlines(dataset: xr.Dataset, summary: pd.DataFrame) -> list[str]:
    """Returns the main results as lines of text."""
    tables = [
        f"{t.caption}\n{pd.DataFrame(t.rows, columns=t.header).to_string(index=False)}\n"
        for t in accuracy_tables(summary)
    ]
    return [*tables, *_warnings(dataset, summary), *([_confirmation(dataset)] if "best_order" in dataset.attrs else [])]


def _sample_errors(folder: Path) -> Table:
    counts: dict[Any, Iterator[int]] = collections.defaultdict(itertools.count)
    rows = [
        [
            r["task"],
            f"{r['condition']}, M = {r['examples']}, {r['scoring']}",
            r["text"][:300],
            r["label"],
            r.get("output", r["predicted"]),
            r["outcome"].replace("_", " "),
        ]
        for r in journal.read(folder)
        if r["outcome"] != "correct"
        and next(counts[r["task"], r["condition"], r["scoring"], r["outcome"]]) < _SAMPLE_ERRORS
    ]
    return Table(
        "The first errors of each kind", ["Task", "Condition", "Text", "Label", "Answer", "Why"], sorted(rows), True
    )


def publish(dataset: xr.Dataset, folder: Path, settings: Mapping[str, Any]) -> pd.DataFrame:
    """Writes everything but the predictions, and returns the summary."""
    summary = accuracy.summary(dataset)
    write_csv(folder / "summary.csv", summary)
    write_netcdf(folder / "outcomes.nc", dataset)
    with style.panels(*panels(dataset)) as (figure, axes):
        draw_accuracies(dataset, summary, axes)
        style.shared_legend(figure)
    style.save_figure(figure, folder / "accuracy")
    warnings, controls = list(_warnings(dataset, summary)), control_tables(summary)
    sections = [
        Section(
            "accuracy", "Transfer and forgetting", f"{_CONDITIONS} {INTERVALS}", warnings, accuracy_tables(summary)
        ),
        *([Section("controls", "Controls", _CONTROLS, tables=controls, has_figure=False)] if controls else []),
        *([_order_section(dataset)] if "best_order" in dataset.attrs else []),
        Section(
            "diagnosis",
            "Why answers are wrong",
            _DIAGNOSIS,
            tables=diagnosis_tables(dataset, summary),
            has_figure=False,
        ),
        Section(
            "errors",
            "Sample errors",
            "predictions.jsonl has them all.",
            tables=[_sample_errors(folder)],
            has_figure=False,
        ),
    ]
    size = f"Each task has {dataset.sizes['query']} queries, split over {int(dataset.draw.max()) + 1} draws."
    write_page(
        folder,
        f"{dataset.attrs['model']} on a sequence of tasks",
        [f"{size} {dataset.attrs['note']}"],
        sections,
        settings,
    )
    return summary
