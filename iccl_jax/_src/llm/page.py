"""The page of a language-model run, from its outcomes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from iccl_jax._src.llm import figure, journal, orders, tables
from iccl_jax._src.llm.protocol import MAIN_CONDITIONS
from iccl_jax._src.llm.verdicts import TaskVerdict
from iccl_jax._src.measure.datasets import notes_of
from iccl_jax._src.report import style
from iccl_jax._src.report.page import Section, write_page
from iccl_jax._src.report.tables import Table

INTERVALS = (
    "Brackets and bars are 95% intervals that count both the queries and the draws of demonstrations; differences are "
    "paired by query."
)
_CONDITIONS = (
    "M is each task's number of demonstrations. A task is asked alone, in sequence (right after its own block) and "
    "final (after all blocks), with the same queries and demonstrations. The majority baseline always gives the most "
    "common label, and the balanced accuracy weighs all classes alike. For a task that is judged by F1, read that for "
    "accuracy."
)
_STANDARD = (
    "Each sentence above gives the task's worst M. A verdict needs three standard errors, which is stricter than the "
    "95% intervals shown."
)
_MATRIX = "Each task is asked after each block of the prompt. In parentheses, its own block has not yet come."
_CONTROLS = (
    "same_length fills the other tasks' blocks with more of the asked task, so `interference` is free of the prompt's "
    "length. no_header drops the heading before the final query. no_demonstrations and shuffled_labels (from M = 2) "
    "change the task alone. reminded_k puts k fresh examples before the final query, and unseen_k does so without the "
    "task's first block: only their gap is memory."
)
_DIAGNOSIS = (
    "Counts of queries. Likelihood scoring picks among the task's own labels, so it also counts where another task's "
    "label was likelier still. Cut off: the token limit came before any answer. In a constant draw every query got the "
    "same label."
)


def warnings(dataset: xr.Dataset, summary: pd.DataFrame) -> Iterator[str]:
    if int(dataset.draw.max()) == 0:
        yield "There is one draw of demonstrations, so the intervals count only the queries."
    for task in dataset.task.values[dataset.shares_labels.values > 0]:
        yield f"{task} shares labels with another task, so which task an answer is meant for cannot be told."
    main = summary[summary.condition.isin(MAIN_CONDITIONS)]
    # Among a few queries a draw, some draws are constant by chance.
    is_often = 2 * main.constant_draws >= main.queries.clip(upper=int(dataset.draw.max()) + 1)
    for task, part in main[is_often & (main.constant_draws > 0)].groupby("task", sort=False):
        counts = ", ".join(map(str, sorted(set(part.examples))))
        yield f"{task} got a constant answer in half of the draws or more at M = {counts}; that scores only its share."
    if cut_off := int(summary.cut_off.sum()):
        yield f"{cut_off} answers were cut off before any label, and count as not right. Raise --max_new_tokens."


def _plain_section(name: str, title: str, caption: str, found: Sequence[Table | None]) -> list[Section]:
    present = [table for table in found if table is not None]
    return [Section(name, title, caption, tables=present, has_figure=False)] if present else []


def data_section(accounts: Sequence[str]) -> Section:
    return Section(
        "data", "What was read", "Every row that was dropped or changed is counted.", accounts, has_figure=False
    )


def write(
    folder: Path,
    dataset: xr.Dataset,
    summary: pd.DataFrame,
    verdicts: Sequence[TaskVerdict],
    *,
    headlines: Sequence[str],
    accounts: Sequence[str],
    settings: Mapping[str, Any],
) -> None:
    with style.panels(*figure.panels(dataset)) as (drawing, axes):
        figure.draw_accuracies(dataset, summary, axes)
        style.shared_legend(drawing)
    style.save_figure(drawing, folder / "accuracy")
    caption = f"{_STANDARD} {_CONDITIONS} {INTERVALS} There are {int(dataset.draw.max()) + 1} draws."
    notes = [*notes_of(dataset), *warnings(dataset, summary)]
    classes = [tables.class_table(dataset, one.task, one.examples) for one in verdicts]
    errors = [tables.sample_errors(journal.read(folder))]
    sections = [
        Section("accuracy", "Transfer and forgetting", caption, notes, tables.accuracy_tables(summary)),
        *_plain_section("matrix", "Every task after every block", _MATRIX, [tables.matrix_table(dataset, summary)]),
        *_plain_section("classes", "Each class's errors", "At the M of each task's verdict.", classes),
        *_plain_section("controls", "Controls", _CONTROLS, tables.control_tables(summary)),
        *([orders.section(dataset)] if "best_order" in dataset.attrs else []),
        *_plain_section("diagnosis", "Why answers are wrong", _DIAGNOSIS, tables.diagnosis_tables(dataset, summary)),
        *_plain_section("errors", "Sample errors", "predictions.jsonl has them all.", errors),
        data_section([*accounts, *filter(None, [dataset.attrs["note"]])]),
    ]
    write_page(folder, f"{dataset.attrs['model']} on a sequence of tasks", headlines, sections, settings)
