"""Do reminders bring a task back to a language model faster than they teach it anew?"""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.base.statistics import Interval, grouped_interval
from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table, table_of, with_range
from iccl_jax._src.studies.language_models import run_language_model
from iccl_jax._src.studies.study import Context, Study

_REMINDERS = (1, 2)
_HISTORIES = {"reminded": "The task returns", "unseen": "The task is new"}
_FULL = LLMSettings(
    examples=(8,),
    queries=300,
    draws=30,
    reminders=_REMINDERS,
    scoring=("likelihood",),
    dtype="bfloat16",
)
_TINY = dataclasses.replace(_FULL, examples=(1,), queries=2, draws=2)
_FASTER = Statement(
    "llm_reminders_bring_back_a_task",
    "One or two reminders bring a task back to a language model faster than they teach it anew.",
    OUR_SOURCE,
)


def _run(context: Context, design: LLMSettings = _FULL) -> xr.Dataset:
    chosen = context.settings
    settings = dataclasses.replace(design, model=chosen.language_model, tasks=chosen.text_tasks)
    outcomes = run_language_model(context, "language_model_recall", settings)
    first = outcomes.score.isel(task=0, examples=0, scoring=0, drop=True)
    scores = [
        [first.sel(condition=f"{history}_{count}") for count in _REMINDERS]
        for history in _HISTORIES
    ]
    coords = {"history": list(_HISTORIES), "reminders": list(_REMINDERS), "draw": outcomes.draw}
    return xr.Dataset(
        {"score": (("history", "reminders", "query"), scores)}, coords, outcomes.attrs
    )


def _gains(dataset: xr.Dataset) -> xr.DataArray:
    return dataset.score.sel(history="reminded") - dataset.score.sel(history="unseen")


def _accuracy(dataset: xr.Dataset, history: str) -> Interval:
    return grouped_interval(dataset.score.sel(history=history), dataset.draw, (0, 1))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    panel = axes[0, 0]
    for (history, label), color in zip(_HISTORIES.items(), style.PALETTE, strict=False):
        value, low, high = np.transpose(
            [_accuracy(dataset.sel(reminders=count), history) for count in _REMINDERS]
        )
        style.draw(
            panel, _REMINDERS, value, [value - low, high - value], style.Look(label, color, "o")
        )
    panel.set(
        xlabel="reminders", ylabel="accuracy on the first task", xticks=_REMINDERS, xlim=(0.5, 2.5)
    )


def _claims(dataset: xr.Dataset) -> list[Claim]:
    gain = functools.partial(grouped_interval, _gains(dataset).mean("reminders"), dataset.draw)
    return [
        _FASTER.judge_intervals(
            dataset.attrs["model"].rpartition("/")[2], {"returning minus new": gain}
        )
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = {
        "Returning": lambda row: with_range(_accuracy(row, "reminded")),
        "New": lambda row: with_range(_accuracy(row, "unseen")),
        "Gain": lambda row: with_range(grouped_interval(_gains(row), row.draw)),
    }
    return [
        table_of(
            "Accuracy on the first task, with 95% intervals",
            dataset,
            {"Reminders": "reminders"},
            columns,
        )
    ]


def _finding(dataset: xr.Dataset) -> str:
    one = dataset.isel(reminders=0)
    return (
        f"After one reminder, {dataset.attrs['model']} has the accuracy "
        f"{with_range(_accuracy(one, 'reminded'))} on a task that returns, and "
        f"{with_range(_accuracy(one, 'unseen'))} on the same task when it is new."
    )


STUDY = Study(
    name="language_model_recall",
    title="Does a language model know a task that returns?",
    caption=f"{_FULL.examples[0]} examples of the first task, as many of the second, and then "
    "reminders of the first under its heading. In the paired prompt the first block is missing. "
    "The model may know both tasks from pretraining, so a gain need not be a memory of the "
    "examples' content.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 1),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("language_model", "text_tasks", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
