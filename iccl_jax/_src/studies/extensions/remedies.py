"""Every learner on the same task sequences, ranked, with the limits beside them."""

import json

import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import LABEL_ERRORS
from iccl_jax._src.measure import ranking
from iccl_jax._src.measure.datasets import ci95, summarized
from iccl_jax._src.measure.ranking import DIMS, NOISE
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import (
    Cell,
    Table,
    mean_cell,
    table_of,
)
from iccl_jax._src.studies.study import Context, Study

_PRETRAINING = Statement(
    "sequence_pretraining_helps",
    "Pretraining on task sequences cuts the last task's error to under a fifth.",
    OUR_SOURCE,
)
_NEAR_BAYES = Statement(
    "sequence_pretraining_nears_bayes",
    "After pretraining on task sequences, the last task's error is within four times that of the "
    "Bayes learner without its hedge.",
    OUR_SOURCE,
)
_TRADE = Statement(
    "adapting_costs_remembering",
    "Against the layer without decay, a learner that adapts has a lower generalization error and "
    "a higher final error.",
    OUR_SOURCE,
)


def _run(context: Context) -> xr.Dataset:
    counts = ranking.more_prompts(context.settings)
    curves = summarized(
        ranking.over_grids(counts).rename({name: f"curve_{name}" for name in LABEL_ERRORS})
    )
    return ranking.ranked({}, counts).merge(curves, combine_attrs="override")


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    trade, ranks = axes[0]
    for name in dataset.family.values:
        curve = dataset.sel(family=name)
        trade.plot(
            curve.curve_generalization,
            curve.curve_final_error,
            ".-",
            color=style.look(str(name)).color,
            linewidth=0.9,
        )
    shown = dataset.drop_sel(learner="floor")
    for place, name in enumerate(shown.learner.values):
        cell = shown.sel(learner=name)
        look = style.look(str(name), place)
        marks = {"fmt": look.marker, "color": look.color, "markersize": 7}
        if name not in ranking.LIMITS:
            trade.errorbar(
                cell.generalization,
                cell.final_error,
                ci95(cell, "final_error"),
                ci95(cell, "generalization"),
                **marks,
                label=look.label,
            )
        ranks.errorbar(cell.generalization, -place, xerr=ci95(cell, "generalization"), **marks)
    trade.axhline(
        float(dataset.final_error.sel(learner="floor")),
        color=style.BLACK,
        linestyle="--",
        linewidth=1,
        label=style.look("floor").label,
    )
    trade.set(
        xlabel=plots.LABELS["generalization"],
        ylabel=plots.LABELS["final_error"],
        title="Adapting against remembering",
    )
    ranks.set_yticks(
        -np.arange(shown.sizes["learner"]),
        [style.look(str(name)).label for name in shown.learner.values],
    )
    ranks.set(xlabel=plots.LABELS["generalization"], title="Ranked")
    style.log_scale(ranks, "x")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    single, sequences, bayes = (
        dataset.last_task_replicates.sel(learner=name) for name in (*ranking.MODELS, "unhedged")
    )
    gaps = dataset[[f"{name}_replicates" for name in LABEL_ERRORS]].to_dataarray("metric")
    gaps = gaps.sel(learner=[*ranking.GRIDS, "change_point", "task_sequences"]) - gaps.sel(
        learner="attention", drop=True
    )
    return [
        _PRETRAINING.judge(
            "task_sequences",
            {"a fifth of the single-task model's, minus its own": single / 5 - sequences},
        ),
        _NEAR_BAYES.judge(
            "task_sequences",
            {"four times Bayes minus its own": 4 * bayes - sequences},
            ratio=round(float(sequences.mean() / bayes.mean()), 2),
        ),
        *_TRADE.judge_each(
            gaps,
            lambda gap: {
                "generalization gained": -gap.isel(metric=0),
                "final error added": gap.isel(metric=1),
            },
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    tuned = {name: f"{value:g}" for name, value in json.loads(dataset.attrs["tuned"]).items()}
    columns: dict[str, Cell] = {
        "Tuned to": lambda row: tuned.get(row.learner.item(), ""),
        "Generalization": mean_cell("generalization"),
        "Final error": mean_cell("final_error"),
        "First task's own query": mean_cell("first_task"),
        "Last task's own query": mean_cell("last_task"),
    }
    caption = f"MSE, with its 95% interval; predicting 0 costs {DIMS}"
    return [table_of(caption, dataset, {"Learner": "learner"}, columns)]


def _finding(dataset: xr.Dataset) -> str:
    single, sequences, bayes = (
        float(dataset.last_task.sel(learner=name)) for name in (*ranking.MODELS, "unhedged")
    )
    before, after, floor = (
        float(dataset.final_error.sel(learner=name)) for name in (*ranking.MODELS, "floor")
    )
    return (
        "Pretraining on task sequences takes a GPT-2's error on the last of three tasks from "
        f"{single:.2f} to {sequences:.2f}; a Bayes learner has {bayes:.2f}. Its final error goes "
        f"from {before:.1f} to {after:.1f}, and with no cue and no reminder no learner gets "
        f"below {floor:.1f}."
    )


STUDY = Study(
    name="remedies",
    title="What reduces interference, and how near the limit it gets",
    caption=f"Three independent tasks of 13 points at d = {DIMS}, with the noise {NOISE} and true "
    "labels. Thin lines follow a learner as its decay, rate or factor moves; the large marker is "
    "the value tuned for generalization on other prompts. The Bayes learner is optimal only for "
    "changes at random points, at the rate 1/13 that it assumes. It hedges against a change at "
    "the query, which these prompts never have and which the GPT-2s' Huber loss ignores, so it is "
    "also shown without that hedge. The oracle and the best token weights are told which task is "
    "asked, so the floor does not bind them.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 2),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
)
