"""Attention and a fixed state, on tasks that return unannounced."""

import functools

import xarray as xr

from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.measure.savings import savings_replicates
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.savings import SAVINGS, TESTED_EXAMPLES
from iccl_jax._src.report.tables import mean_cell
from iccl_jax._src.studies import returning
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints

_RECALLS = Statement(
    "network_has_savings",
    "With no cue, a network does better on a task that returns than on a new one.",
    OUR_SOURCE,
)
_ATTENTION = Statement(
    "attention_recalls_better",
    "Attention has a lower error on a returning task than a fixed state.",
    OUR_SOURCE,
)


def _run(context: Context, design: returning.StreamDesign = returning.FULL) -> xr.Dataset:
    models = returning.models_of(context, design)
    counts = PromptCounts(num_prompts=design.num_prompts, num_probes=4, seed=context.settings.seed)

    def of_seed(seed: int) -> xr.Dataset:
        learners = {name: seeds[seed] for name, seeds in models.items()}
        everyone = {**learners, "recall_filter": returning.the_filter()}
        return savings_replicates(
            everyone, returning.tasks_of(4), design.examples, design.examples - 1, counts
        )

    found = along("seed", range(design.seeds), map(of_seed, range(design.seeds)))
    return made_with(summarized(found).assign_attrs(found.attrs), design, fingerprints(models))


def _tested(dataset: xr.Dataset) -> xr.Dataset:
    return dataset.isel(age=-1).sel(examples=TESTED_EXAMPLES)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    errors = _tested(dataset).error_replicates.drop_sel(learner="recall_filter")
    back = errors.sel(history="returning")
    gains = errors.sel(history="new") - back
    lead = back.sel(learner="gated_deltanet") - back.sel(learner="llama")
    return [
        *_RECALLS.judge_each(gains, lambda gain: {"new minus returning": gain}),
        _ATTENTION.judge("llama", {"gated DeltaNet's error minus its own": lead}),
    ]


def _finding(dataset: xr.Dataset) -> str:
    def errors(learner: str) -> str:
        cells = (
            mean_cell("error", 2, learner=learner, history=history)
            for history in ("returning", "new")
        )
        return " against ".join(cell(_tested(dataset)) for cell in cells)

    return (
        f"After {TESTED_EXAMPLES} examples, the error on a returning task against a new one is "
        f"{errors('llama')} under attention, {errors('gated_deltanet')} under gated DeltaNet, and "
        f"{errors('recall_filter')} for the recall filter."
    )


STUDY = Study(
    name="recall_by_network",
    title="Does attention recall better than a fixed state?",
    caption=f"{SAVINGS.caption} {returning.DESCRIPTION} Longer training may change the verdicts.",
    run=_run,
    draw=SAVINGS.draw,
    panels=SAVINGS.panels,
    claims=_claims,
    tables=SAVINGS.tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=returning.TINY),
)
