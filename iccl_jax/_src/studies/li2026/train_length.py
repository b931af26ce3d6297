"""The effect of N, the length of the pretraining prompts (Li et al. 2026, section 4.1
and Table 1).
"""

import numpy as np
import xarray as xr

from iccl_jax._src.measure.beside_theory import replicates, theory_like
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.studies.study import MEASURING_FLAGS, Context, Study

_MULTIPLES_OF_DIMS = tuple(2.0**power for power in range(-3, 8))
_PANELS = {
    ("generalization", 0): "First task",
    ("generalization", -1): "Last task",
    ("forgetting", 0): "First task",
}
_BEST = Statement(
    "longer_pretraining_not_always_better",
    "Longer pretraining prompts are not always better: the first task's error is least at an "
    "intermediate N.",
    "Section 4.1; Table 1",
)
_FADES = Statement(
    "train_length_fades_from_forgetting",
    "As N grows, forgetting stops depending on it: the last doubling changes it less than the one "
    "from N = d.",
    "Table 1",
)


def _run(context: Context) -> xr.Dataset:
    setup = context.setup
    tasks = setup.tasks("independent")
    examples = setup.fixed_examples

    def at(length: float) -> xr.Dataset:
        layer = {"attention": setup.attention(length)}
        measured = replicates(layer, tasks, setup.layout(examples, "zero"), context.settings.counts)
        return xr.concat(
            [theory_like(measured, one_layer(train_length=length), tasks, examples), measured],
            "learner",
        )

    lengths = [multiple * setup.dims for multiple in _MULTIPLES_OF_DIMS]
    return setup.described(
        summarized(
            along("train_length", lengths, map(at, lengths))[["generalization", "forgetting"]]
        )
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, ((metric, position), name) in zip(axes[0], _PANELS.items(), strict=True):
        title = f"{name}, M = {dataset.attrs['fixed_examples']}"
        plots.learners_against(
            panel, dataset.isel(position=position), metric, "train_length", title
        )
        style.log_scale(panel, "x")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    first = dataset.isel(position=0)
    dims = dataset.attrs["dims"]

    def fading(values: xr.DataArray) -> claims.Contrasts:
        early, late = (
            claims.magnitude(values.sel(train_length=2 * length) - values.sel(train_length=length))
            for length in (dims, values.train_length.values[-2])
        )
        return {"early change minus late change": early - late}

    return [
        *_BEST.judge_each(
            -first.generalization_replicates,
            lambda e: claims.peaks(e, "train_length", "-error, N ="),
        ),
        *_FADES.judge_each(first.forgetting_replicates, fading),
    ]


STUDY = Study(
    name="train_length",
    title="The length of the pretraining prompts",
    caption="Unrelated tasks. A small N shrinks the layer's predictions, which trades variance "
    "for bias. GPT-2 is absent, as each N would need a model of its own.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, len(_PANELS)),
    claims=_claims,
    flags=(*(name for name in MEASURING_FLAGS if name != "train_length"), "fixed_examples"),
)
