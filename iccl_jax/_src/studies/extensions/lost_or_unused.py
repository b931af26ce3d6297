"""After later tasks, is the first one gone from a network, or only unused?"""

import functools

import xarray as xr

from iccl_jax._src.measure.datasets import along, ratio, summarized
from iccl_jax._src.measure.lost_or_unused import lost_or_unused
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.lost_or_unused import LOST_OR_UNUSED
from iccl_jax._src.report.tables import mean_cell
from iccl_jax._src.studies import returning
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints

_TASKS = 3
_MORE_PROMPTS_FOR_PROBES = 8
_SOURCE = "Section 5.3; Remark 4.5"
_KEPT = Statement(
    "forgotten_task_is_in_the_context",
    "The first task can still be read from attention's context, though the model no longer "
    "answers it.",
    _SOURCE,
)
_BACK = Statement(
    "reweighting_brings_it_back",
    "Reweighting the attention alone brings the first task back.",
    _SOURCE,
)
_LOST = Statement(
    "fixed_state_loses_it",
    "A state of fixed size loses the first task for good: no layer's state gives it an R² above "
    "0.1.",
    OUR_SOURCE,
)
_FADES = Statement(
    "fixed_state_fades", "Later tasks lower what a fixed state holds of the first.", OUR_SOURCE
)


def _run(context: Context, design: returning.StreamDesign = returning.FULL) -> xr.Dataset:
    models = returning.models_of(context, design)
    measure = functools.partial(
        lost_or_unused,
        tasks=returning.tasks_of(_TASKS),
        examples=design.examples,
        counts=PromptCounts(
            num_prompts=design.num_prompts, num_probes=4, seed=context.settings.seed
        ),
        probe_prompts=_MORE_PROMPTS_FOR_PROBES * design.num_prompts,
    )
    found = (along("seed", range(design.seeds), map(measure, seeds)) for seeds in models.values())
    return made_with(summarized(along("learner", models, found)), design, fingerprints(models))


def _claims(dataset: xr.Dataset) -> list[Claim]:
    attention = dataset.sel(learner="llama")
    state = dataset.sel(learner="gated_deltanet", source="state")
    context = attention.r2_at_the_end_replicates.sel(source="context").dropna("layer")
    forgetting = attention.final_error_replicates - attention.own_error_replicates
    regained = attention.final_error_replicates - attention.reweighted_replicates.isel(factor=-1)
    kept = {
        "R² in the deepest layer that is looked up, minus 0.5": context.isel(layer=-1) - 0.5,
        "its final error, minus that of guessing 0": attention.final_error_replicates
        - returning.DIMS,
    }
    at_the_end = state.r2_at_the_end_replicates
    lost = {
        f"0.1 minus R² in layer {layer}": 0.1 - at_the_end.sel(layer=layer)
        for layer in state.layer.values
    }
    faded = (state.r2_at_once_replicates - at_the_end).mean("layer")
    return [
        _KEPT.judge("llama", kept),
        _BACK.judge(
            "llama",
            {"the share of the forgetting undone, minus 0.8": ratio(regained, forgetting) - 0.8},
        ),
        _LOST.judge("gated_deltanet", lost),
        _FADES.judge("gated_deltanet", {"the fall in R², over all layers": faded}),
    ]


def _finding(dataset: xr.Dataset) -> str:
    def read(learner: str, source: str, name: str = "r2_at_the_end") -> str:
        own = dataset.sel(learner=learner, source=source)
        return mean_cell(name, 2, layer=own[name].idxmax("layer"))(own)

    attention = dataset.sel(learner="llama").isel(factor=-1)
    return (
        "After two later tasks, attention answers the first with the error "
        f"{mean_cell('final_error', 2)(attention)}. Its context still gives that task's weights "
        f"with R² {read('llama', 'context')} in the best layer, and reweighting brings the error "
        f"to {mean_cell('reweighted', 2)(attention)}. In a fixed state the best layer's R² goes "
        f"from {read('gated_deltanet', 'state', 'r2_at_once')} to "
        f"{read('gated_deltanet', 'state')}."
    )


STUDY = Study(
    name="lost_or_unused",
    title=LOST_OR_UNUSED.title,
    caption=f"{LOST_OR_UNUSED.caption} There are {_TASKS} tasks of {returning.FULL.examples} "
    f"points. {returning.DESCRIPTION} So both had a reason to keep old tasks.",
    run=_run,
    draw=LOST_OR_UNUSED.draw,
    panels=LOST_OR_UNUSED.panels,
    claims=_claims,
    tables=LOST_OR_UNUSED.tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=returning.TINY),
)
