"""Table 2 and section 5.5 of Li et al. (2026), on a real language model."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import xarray as xr

from iccl_jax._src.base.statistics import grouped_interval
from iccl_jax._src.llm import accuracy, figure, page, tables
from iccl_jax._src.llm.migrations import upgraded_outcomes
from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.report.tables import Table, with_range
from iccl_jax._src.studies.language_models import run_language_model
from iccl_jax._src.studies.study import Context, Study

_CONTROLLED = 5
# Table 2 of Li, Ding and Hu (2026): SST-2 alone and final, AG News alone and in sequence.
_PRINTED = {
    1: (0.934, 0.472, 0.736, 0.580),
    3: (0.938, 0.468, 0.702, 0.630),
    5: (0.948, 0.496, 0.716, 0.670),
    19: (0.922, 0.536, 0.668, 0.684),
}
_STATEMENTS = {
    "llm_negative_transfer": (
        "At M = 1, earlier sentiment examples lower a language model's accuracy on news."
    ),
    "llm_transfer_recovers": (
        "The transfer from sentiment to news is better at M = 19 than at M = 1."
    ),
    "llm_forgets": (
        "Later news examples lower a language model's accuracy on sentiment, averaged over M."
    ),
    "llm_forgets_to_chance": (
        "News examples lower sentiment accuracy to about chance; here, below 0.6 on average."
    ),
    "llm_examples_mitigate": "The loss of sentiment accuracy is smaller at M = 19 than at M = 1.",
}
_DEMONSTRATIONS = Statement(
    "llm_bad_demonstrations_serve",
    "For a language model, demonstrations help, and those with shuffled labels bring at least "
    "half of that gain.",
    "Lee (2025), after Min et al. (2022)",
)


_FULL = LLMSettings(
    examples=tuple(_PRINTED),
    queries=200,
    draws=10,
    dtype="bfloat16",
    scoring=("likelihood", "generation"),
    stop_at_line_break=True,
    controls=("all",),
    control_examples=(_CONTROLLED,),
)
_TINY = dataclasses.replace(_FULL, examples=(1, _CONTROLLED), queries=2, draws=2, max_new_tokens=2)


def _run(context: Context, design: LLMSettings = _FULL) -> xr.Dataset:
    chosen = context.settings
    dataset = run_language_model(
        context,
        "language_model",
        dataclasses.replace(design, model=chosen.language_model, tasks=chosen.text_tasks),
    )
    return noted(dataset, "The paper's model is Qwen2.5-1.5B-Instruct.")


def _verdicts(dataset: xr.Dataset) -> Iterator[Claim]:
    for scoring in dataset.scoring.values:
        correct = upgraded_outcomes(dataset).score.sel(scoring=scoring)
        name = f"{dataset.attrs['model'].rpartition('/')[2]}, by {scoring}"
        sentiment = correct.isel(task=0)
        news = correct.isel(task=1)
        transfer = news.sel(condition="in_sequence") - news.sel(condition="alone")
        loss = sentiment.sel(condition="alone") - sentiment.sel(condition="final")
        contrasts = (
            {"alone minus in sequence": -transfer.isel(examples=0)},
            {"transfer at 19 minus at 1": transfer.isel(examples=-1) - transfer.isel(examples=0)},
            {"alone minus final": loss.mean("examples")},
            {
                "0.6 minus the final accuracy": 0.6
                - sentiment.sel(condition="final").mean("examples")
            },
            {"loss at 1 minus at 19": loss.isel(examples=0) - loss.isel(examples=-1)},
        )
        good, bad, none = (
            correct.sel(examples=_CONTROLLED, condition=c).mean("task")
            for c in ("alone", "shuffled_labels", "no_demonstrations")
        )
        pairs = [
            (Statement(*item, "Section 5.5; Table 2"), own)
            for item, own in zip(_STATEMENTS.items(), contrasts, strict=True)
        ]
        for statement, own in (
            *pairs,
            (
                _DEMONSTRATIONS,
                {"good minus none": good - none, "bad minus halfway": bad - (good + none) / 2},
            ),
        ):
            intervals = {
                key: functools.partial(grouped_interval, gap, dataset.draw)
                for key, gap in own.items()
            }
            yield statement.judge_intervals(name, intervals)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    figure.draw_accuracies(dataset, accuracy.summary(dataset), axes)


def _tables(dataset: xr.Dataset) -> list[Table]:
    summary = accuracy.summary(dataset)
    rows = [[str(m), *(f"{v:.3f}" for v in row)] for m, row in _PRINTED.items()]
    header = ["M", "SST-2 alone", "SST-2 final", "AG News alone", "AG News in sequence"]
    printed = Table("As printed in Table 2, for Qwen2.5-1.5B-Instruct", header, rows)
    return [
        *tables.accuracy_tables(summary),
        printed,
        *tables.ranking_tables(dataset),
        *tables.control_tables(summary),
    ]


def _finding(dataset: xr.Dataset) -> str:
    first = upgraded_outcomes(dataset).isel(task=0).sel(examples=_CONTROLLED, scoring="generation")
    alone, final, bare = (
        with_range(grouped_interval(first.score.sel(condition=name), dataset.draw, (0, 1)))
        for name in ("alone", "final", "no_header")
    )
    return (
        f"On {dataset.attrs['model']} at M = {_CONTROLLED}, sentiment accuracy is {alone} alone "
        f"and {final} after news examples. Without the task's heading before the query it is "
        f"{bare}."
    )


STUDY = Study(
    name="language_model",
    title="A language model on SST-2 and AG News (Table 2)",
    caption="The paper's template, with 200 queries a task split over 10 draws, in bfloat16. "
    "Likelihood ranks all labels in the prompt, and generation stops at the first line break. "
    f"{page.INTERVALS}",
    run=_run,
    draw=_draw,
    panels=figure.panels,
    claims=lambda dataset: list(_verdicts(dataset)),
    tables=_tables,
    finding=_finding,
    as_table=accuracy.summary,
    flags=("language_model", "text_tasks", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
