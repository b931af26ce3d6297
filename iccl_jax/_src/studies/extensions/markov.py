"""Markov chains in context, alone and one after another."""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import along, ci95, summarized
from iccl_jax._src.measure.groups import seeds_of
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table, mean_cell, table_of
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import group_fingerprints, seeds_for
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax.examples import markov
from iccl_jax.examples.markov import BLOCK

_MODELS = ("one_chain", "changing_chains")
_TOLERANCE = 0.02
# Single points are noisy, so a block's end is the mean over its last few.
_LAST_POINTS = 4
_NEAR_BAYES = Statement(
    "markov_nears_bayes",
    f"On one Markov chain a model comes within {_TOLERANCE} nats of the Bayes learner, over all "
    "points and at the last.",
    f"{OUR_SOURCE}, after Edelman et al. (2024)",
)
_FORGETS = Statement(
    "markov_forgets", "After another chain, the first is predicted worse than before.", OUR_SOURCE
)
_TRADE = Statement(
    "markov_adapting_costs_remembering",
    "Training on changing chains lowers the error on the second chain, and raises the final error "
    "on the first.",
    OUR_SOURCE,
)


@dataclasses.dataclass(frozen=True)
class _Design:
    training: TrainSettings
    seeds: int
    num_prompts: int


_FULL = _Design(markov.TRAINING, 5, 8192)
_TINY = _Design(
    dataclasses.replace(markov.TRAINING, layers=1, width=8, steps=1, batch_size=2), 1, 32
)


def _summaries(errors: xr.DataArray, bayes: xr.DataArray) -> xr.Dataset:
    alone = (errors - bayes).sel(prompts="one chain", drop=True)
    two = errors.sel(prompts="two chains", drop=True)

    def before(end: int) -> xr.DataArray:
        return two.isel(position=slice(end - _LAST_POINTS, end)).mean("position")

    return xr.Dataset(
        {
            "mean_excess": alone.mean("position"),
            "last_excess": alone.isel(position=slice(-_LAST_POINTS, None)).mean("position"),
            "first_chain": before(BLOCK),
            "second_chain": before(2 * BLOCK),
            "first_again": two.isel(position=2 * BLOCK, drop=True),
        }
    )


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    seeds = seeds_for(context, design.seeds)
    found, models = markov.run(
        context.folder / "runs" / "markov", design.training, seeds, design.num_prompts
    )
    bayes = found.error_replicates.sel(learner="chain_bayes", drop=True)
    by_seed = [seeds_of(found, "error", name) for name in _MODELS]
    by_seed.append(bayes.expand_dims(seed=design.seeds))
    summaries = summarized(
        along("learner", found.learner.values, (_summaries(own, bayes) for own in by_seed))
    )
    dataset = found[["error", "error_se", "error_ci95"]].merge(summaries).drop_attrs()
    return made_with(dataset, design, group_fingerprints(models))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    titles = ("One chain", "A chain, another, and one point of the first")
    for panel, prompts, title in zip(axes[0], dataset.prompts.values, titles, strict=True):
        for name, look in style.looks(dataset.learner.values).items():
            own = dataset.sel(prompts=prompts, learner=name)
            style.draw_band(panel, own.position, own.error, ci95(own, "error"), look)
        panel.set(xlabel="examples before the point", ylabel="log-loss", title=title)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    def of(name: str, learner: str) -> xr.DataArray:
        return dataset[f"{name}_replicates"].sel(learner=learner)

    near = {
        f"{_TOLERANCE} minus the {name} excess": _TOLERANCE - of(f"{name}_excess", "one_chain")
        for name in ("mean", "last")
    }
    trade = {
        "gain on the second": of("second_chain", "one_chain")
        - of("second_chain", "changing_chains"),
        "loss on the first": of("first_again", "changing_chains") - of("first_again", "one_chain"),
    }
    return [
        _NEAR_BAYES.judge("one_chain", near),
        *(
            _FORGETS.judge(name, {"rise": of("first_again", name) - of("first_chain", name)})
            for name in _MODELS
        ),
        _TRADE.judge("changing_chains", trade),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = {
        "Above Bayes on one chain": mean_cell("mean_excess", 4),
        "First chain": mean_cell("first_chain"),
        "Second chain": mean_cell("second_chain"),
        "First chain again": mean_cell("first_again"),
    }
    return [
        table_of(
            "Log-loss, with 95% intervals over seeds and prompts",
            dataset,
            {"Learner": "learner"},
            columns,
        )
    ]


def _finding(dataset: xr.Dataset) -> str:
    one, changing = (dataset.sel(learner=name) for name in _MODELS)
    return (
        f"On one Markov chain a small Llama is {mean_cell('mean_excess', 4)(one)} nats above the "
        "Bayes learner. After a second chain its log-loss on the first goes from "
        f"{mean_cell('first_chain', 2)(one)} to {mean_cell('first_again', 2)(one)}. Trained on "
        f"changing chains, it goes to {mean_cell('first_again', 2)(changing)}. Guessing costs "
        f"{np.log(markov.STATES):.2f}."
    )


STUDY = Study(
    name="markov",
    title="Markov chains, alone and one after another",
    caption=f"Chains of three states with Dirichlet(1) rows, in blocks of {BLOCK} points. "
    f"Two-layer Llamas of width 32 are trained for {_FULL.training.steps:,} steps in five seeds: "
    "on one chain a prompt, or on chains that change at random. The Bayes learner assumes one "
    f"chain. A chain's own error is the mean over its last {_LAST_POINTS} points.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 2),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
