"""The results and the page of a run on a sequence of tasks, from its outcomes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
import xarray as xr

from iccl_jax._src.llm import accuracy, figure, journal, last_run, orders, tables
from iccl_jax._src.llm.protocol import MAIN_CONDITIONS
from iccl_jax._src.llm.result import LLMResult
from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.llm.verdicts import gate_sentence, larger_settings, verdicts
from iccl_jax._src.measure.datasets import notes_of
from iccl_jax._src.report import style
from iccl_jax._src.report.page import Section
from iccl_jax._src.report.tables import Table

INTERVALS = (
    "Brackets and bars are 95% intervals that count both the queries and the draws of "
    "demonstrations; differences are paired by query."
)
_CONDITIONS = (
    "M is each task's number of demonstrations. A task is asked alone, in sequence (right after "
    "its own block) and final (after all blocks), with the same queries and demonstrations. The "
    "majority baseline always gives the most common label, and the balanced accuracy weighs all "
    "classes alike. For a task that is judged by F1, read that for accuracy."
)
_STANDARD = (
    "Each sentence above gives the task's worst M. A verdict needs three standard errors, which "
    "is stricter than the 95% intervals shown."
)
_MATRIX = (
    "Each task is asked after each block of the prompt. In parentheses, its own block has not yet "
    "come."
)
_CONTROLS = (
    "same_length fills the other tasks' blocks with more of the asked task, so `interference` is "
    "free of the prompt's length. no_header drops the heading before the final query. "
    "no_demonstrations and shuffled_labels (from M = 2) change the task alone. reminded_k puts k "
    "fresh examples before the final query, and unseen_k does so without the task's first block: "
    "only their gap is memory."
)
_RANKINGS = (
    "A task that falls under both rankings is lost. One that falls only among all labels is still "
    "known, but the model has lost track of which task is asked. This run's accuracies and "
    "verdicts rank among {}."
)
_RANKING_NAMES = {"all": "all labels in the prompt", "own": "each task's own labels"}
_LAST_RUN = "The subfolder previous has that run's page and settings."
_DIAGNOSIS = (
    "Counts of queries. Unparsed: the reply names no label, or several and marks none as its "
    "answer. Cut off: the token limit came before an answer. In a constant draw, queries of "
    "several classes all got one label."
)


def _warnings(dataset: xr.Dataset, summary: pd.DataFrame) -> Iterator[str]:
    if int(dataset.draw.max()) == 0:
        yield "There is one draw of demonstrations, so the intervals count only the queries."
    for task in dataset.task.values[dataset.shares_labels.values > 0]:
        yield (
            f"{task} shares labels with another task, so which task an answer is meant for cannot "
            "be told."
        )
    main = summary[summary.condition.isin(MAIN_CONDITIONS)]
    # Among a few queries a draw, some draws are constant by chance.
    draws = main.queries.clip(upper=int(dataset.draw.max()) + 1)
    is_often = (2 * main.constant_draws >= draws) & (main.constant_draws > 0)
    for task, part in main[is_often].groupby("task", sort=False):
        counts = ", ".join(map(str, sorted(set(part.examples))))
        yield (
            f"{task} got a constant answer in half of the draws or more at M = {counts}; that "
            "scores only its share."
        )
    if cut_off := int(summary.cut_off.sum()):
        yield (
            f"{cut_off} replies were cut off before an answer, and count as not right. Raise "
            "`max_new_tokens`."
        )


def result_of(dataset: xr.Dataset, settings: LLMSettings, before: xr.Dataset | None) -> LLMResult:
    """`before` are the outcomes of the folder's last run, if it had one."""
    summary = accuracy.summary(dataset)
    found = verdicts(dataset, settings.max_drop)
    headlines = [one.sentence for one in found]
    best_order = None
    if settings.max_drop is not None:
        headlines.append(gate_sentence(found, settings.max_drop))
    if "best_order" in dataset.attrs:
        headlines.append(orders.conclusion(dataset))
        best_order = tuple(map(int, dataset.attrs["best_order"].split(",")))
    return LLMResult(
        summary=summary,
        outcomes=dataset,
        best_order=best_order,
        verdicts=tuple(found),
        headlines=tuple(headlines),
        changes=last_run.changes(dataset, before),
        next_settings=larger_settings(settings, dataset, found)
        if "text" in dataset.coords
        else None,
    )


def main_tables(result: LLMResult) -> list[Table]:
    return [*tables.accuracy_tables(result.summary), *last_run.change_tables(result.changes)]


def remarks(result: LLMResult) -> list[str]:
    return list(_warnings(result.outcomes, result.summary))


def plain_section(
    name: str, title: str, caption: str, found: Sequence[Table | None]
) -> list[Section]:
    """Returns a section without a figure, if there is a table for it."""
    present = [table for table in found if table is not None]
    return [Section(name, title, caption, tables=present, has_figure=False)] if present else []


def last_run_section(changes: pd.DataFrame) -> list[Section]:
    return plain_section(
        "changes", "Since the last run", _LAST_RUN, last_run.change_tables(changes)
    )


def data_section(accounts: Sequence[str]) -> Section:
    return Section(
        "data",
        "What was read",
        "Every row that was dropped or changed is counted.",
        accounts,
        has_figure=False,
    )


def sections(result: LLMResult, folder: Path) -> list[Section]:
    """Saves the figure, and returns the page's parts."""
    dataset = result.outcomes
    summary = result.summary
    with style.panels(*figure.panels(dataset)) as (drawing, axes):
        figure.draw_accuracies(dataset, summary, axes)
        style.shared_legend(drawing)
    style.save_figure(drawing, folder / "accuracy")
    caption = (
        f"{_STANDARD} {_CONDITIONS} {INTERVALS} There are {int(dataset.draw.max()) + 1} draws."
    )
    notes = [*notes_of(dataset), *remarks(result)]
    rankings = _RANKINGS.format(_RANKING_NAMES[dataset.attrs["rank_among"]])
    classes = [tables.class_table(dataset, one.task, one.examples) for one in result.verdicts]
    errors = [tables.sample_errors(journal.read(folder / journal.NAME))]
    return [
        Section(
            "accuracy", "Transfer and forgetting", caption, notes, tables.accuracy_tables(summary)
        ),
        *last_run_section(result.changes),
        *plain_section(
            "rankings",
            "Lost the task, or lost track of it?",
            rankings,
            tables.ranking_tables(dataset),
        ),
        *plain_section(
            "matrix",
            "Every task after every block",
            _MATRIX,
            [tables.matrix_table(dataset, summary)],
        ),
        *plain_section(
            "classes", "Each class's errors", "At the M of each task's verdict.", classes
        ),
        *plain_section("controls", "Controls", _CONTROLS, tables.control_tables(summary)),
        *([orders.section(dataset)] if "best_order" in dataset.attrs else []),
        *plain_section(
            "diagnosis",
            "Why answers are wrong",
            _DIAGNOSIS,
            tables.diagnosis_tables(dataset, summary),
        ),
        *plain_section("errors", "Sample errors", "predictions.jsonl has them all.", errors),
    ]
