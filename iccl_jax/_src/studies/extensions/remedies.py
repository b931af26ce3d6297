"""Every learner on the same task sequences, ranked, with the limits beside them."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.evaluation import ranking as setting
from iccl_jax._src.evaluation.evaluate import replicated_means
from iccl_jax._src.evaluation.ranking import DIMS, EXAMPLES, METRICS, NOISE, TASKS, TRAIN_LENGTH
from iccl_jax._src.evaluation.schedules import oracle_errors
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.recurrent import unhedged
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.page import Table, variable_with_error
from iccl_jax._src.report.results import summarized
from iccl_jax._src.report.study import Study
from iccl_jax._src.studies.li2026.setup import Bench
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.theory.limits import best_token_weights, final_error_floor

_LIMITS = ("oracle", "best_weights", "floor")
_PRETRAINING = Statement(
    "sequence_pretraining_helps",
    "Pretraining on task sequences cuts the last task's error to under a fifth.",
    OUR_SOURCE,
)
_NEAR_BAYES = Statement(
    "sequence_pretraining_nears_bayes",
    "That error is within four times that of the Bayes learner without its hedge.",
    OUR_SOURCE,
)
_TRADE = Statement(
    "adapting_costs_remembering",
    "Against the layer without decay, it has a lower generalization error and a higher final error.",
    OUR_SOURCE,
)


@jax.jit
def _exact_limits() -> dict[str, Any]:
    tasks, best = setting.independent_tasks(), functools.partial(best_token_weights, train_length=TRAIN_LENGTH)
    # At task t's query the earlier tasks also have their own queries' labels.
    own = [best(tasks, EXAMPLES + (np.arange(TASKS) < t)).risk.total[t] for t in range(TASKS)]
    final = best(tasks, EXAMPLES + 1, query="final").risk.total
    return {"best_weights": [own, final], "floor": [[np.nan] * TASKS, [final_error_floor(tasks)] * TASKS]}


def _ranked(own: Mapping[str, Learner], counts: dict[str, Any]) -> xr.Dataset:
    field, layout = setting.contenders(counts), sequence_layout(TASKS, EXAMPLES, past_queries="labelled")
    if taken := set(own) & {*field.learners, "unhedged", *_LIMITS}:
        raise InputError(f"learners uses the name {taken.pop()!r}, which the table has already. Choose another.")
    measured = setting.measure({**field.learners, "unhedged": unhedged(field.learners["change_point"]), **own}, counts)
    oracle = replicated_means(
        lambda prompts: np.stack(oracle_errors(prompts, penalty=NOISE**2), axis=1),
        setting.independent_tasks(),
        layout,
        **counts,
    )
    limits = np.stack(
        [oracle, *(np.broadcast_to(np.array(values), oracle.shape) for values in _exact_limits().values())], axis=1
    )
    bounds = xr.Dataset(
        {name: (measured[name].dims, limits[:, :, index]) for index, name in enumerate(METRICS)},
        {"learner": list(_LIMITS), "position": measured.position},
    )
    both = xr.concat([measured, bounds], "learner")
    means = both.mean("position").assign(
        last_task=both.generalization.isel(position=-1, drop=True),
        first_task=both.generalization.isel(position=0, drop=True),
    )
    return summarized(means).sortby("generalization").assign_attrs(tuned=json.dumps(field.tuned))


def rank_learners(
    learners: Mapping[str, Learner] | None = None, *, num_prompts: int = 1024, seed: int = 0
) -> pd.DataFrame:
    """Returns the report's ranking with your own learners in it, best generalization first.

    The prompts hold three independent tasks of 13 points at d = 5, with the noise 0.1 and true labels. The columns are
    `generalization` and `final_error`, averaged over the tasks; the first and the last task's generalization; and their
    standard errors. The rows `oracle`, `best_weights` and `floor` are limits.
    """
    dataset = _ranked(learners or {}, {"num_prompts": num_prompts, "num_probes": 8, "seed": seed})
    return dataset.drop_dims("replicate").to_dataframe()


def _run(bench: Bench) -> xr.Dataset:
    counts = bench.settings.counts | {"num_prompts": 4 * bench.settings.num_prompts}
    curves = summarized(setting.over_grids(counts).rename({name: f"curve_{name}" for name in METRICS}))
    return _ranked({}, counts).merge(curves, combine_attrs="override")


def _draw(dataset: xr.Dataset, axes: Any) -> None:
    trade, ranking = axes[0]
    for name in dataset.family.values:
        curve = dataset.sel(family=name)
        trade.plot(
            curve.curve_generalization, curve.curve_final_error, ".-", color=style.look(str(name)).color, linewidth=0.9
        )
    shown = dataset.drop_sel(learner="floor")
    for place, name in enumerate(shown.learner.values):
        cell, look = shown.sel(learner=name), style.look(str(name), place)
        marks = {"fmt": look.marker, "color": look.color, "markersize": 7}
        if name not in _LIMITS:
            trade.errorbar(
                cell.generalization,
                cell.final_error,
                cell.final_error_se,
                cell.generalization_se,
                **marks,
                label=look.label,
            )
        ranking.errorbar(cell.generalization, -place, xerr=cell.generalization_se, **marks)
    trade.axhline(
        float(dataset.final_error.sel(learner="floor")),
        color=style.BLACK,
        linestyle="--",
        linewidth=1,
        label=style.look("floor").label,
    )
    trade.set(
        xlabel=plots.LABELS["generalization"], ylabel=plots.LABELS["final_error"], title="Adapting against remembering"
    )
    ranking.set_yticks(
        -np.arange(shown.sizes["learner"]), [style.look(str(name)).label for name in shown.learner.values]
    )
    ranking.set(xlabel=plots.LABELS["generalization"], title="Ranked")
    style.log_scale(ranking, "x")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    single, sequences, bayes = (
        dataset.last_task_replicates.sel(learner=name) for name in (*setting.MODELS, "unhedged")
    )
    gaps = dataset[[f"{name}_replicates" for name in METRICS]].to_dataarray("metric")
    gaps = gaps.sel(learner=[*setting.GRIDS, "change_point", "task_sequences"]) - gaps.sel(
        learner="attention", drop=True
    )
    return [
        _PRETRAINING.judge(
            "task_sequences", {"a fifth of the single-task model's, minus its own": single / 5 - sequences}
        ),
        _NEAR_BAYES.judge(
            "task_sequences",
            {"four times Bayes minus its own": 4 * bayes - sequences},
            ratio=round(float(sequences.mean() / bayes.mean()), 2),
        ),
        *_TRADE.judge_each(
            gaps, lambda gap: {"generalization gained": -gap.isel(metric=0), "final error added": gap.isel(metric=1)}
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    tuned, ranks = (
        json.loads(dataset.attrs["tuned"]),
        dataset.drop_sel(learner=list(_LIMITS))[METRICS].to_dataframe()[METRICS].rank(),
    )
    rows = [
        [
            style.look(str(name)).label + (f" ({tuned[name]:g})" if name in tuned else ""),
            *(
                variable_with_error(dataset, column, learner=name)
                + (f" (#{ranks.loc[name, column]:.0f})" if column in METRICS and name not in _LIMITS else "")
                for column in (*METRICS, "first_task", "last_task")
            ),
        ]
        for name in dataset.learner.values
    ]
    header = [
        "Learner (tuned value)",
        "Generalization (rank)",
        "Final error (rank)",
        "First task's own query",
        "Last task's own query",
    ]
    return [Table(f"MSE ± standard error; predicting 0 costs {DIMS}", header, rows)]


def _finding(dataset: xr.Dataset) -> str:
    single, sequences, bayes = (float(dataset.last_task.sel(learner=name)) for name in (*setting.MODELS, "unhedged"))
    before, after, floor = (float(dataset.final_error.sel(learner=name)) for name in (*setting.MODELS, "floor"))
    return (
        f"Pretraining on task sequences takes a GPT-2's error on the last of three tasks from {single:.2f} to "
        f"{sequences:.2f}; a Bayes learner has {bayes:.2f}. Its final error goes from {before:.1f} to {after:.1f}, "
        f"and without a cue to the asked task no learner gets below {floor:.1f}."
    )


STUDY = Study(
    name="remedies",
    title="What reduces interference, and how near the limit it gets",
    caption=f"Three independent tasks of 13 points at d = {DIMS}, with the noise {NOISE} and true labels. Thin lines "
    "follow a learner as its decay, rate or factor moves; the large marker is the value tuned for generalization on "
    "other prompts. The Bayes learner is optimal only for changes at random points, at the rate 1/13 that it assumes. "
    "It hedges against a change at the query, which these prompts never have and which the GPT-2s' Huber loss ignores, "
    "so it is also shown without that hedge. The oracle and the best token weights are told which task is asked, so "
    "the floor does not bind them.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 2),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
)
