"""Whether the tiny and the standard GPT-2 agree (Li et al. 2026, section 5)."""

import dataclasses

import numpy as np
import xarray as xr

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.measure.beside_theory import replicates
from iccl_jax._src.measure.datasets import along, noted, summarized
from iccl_jax._src.report import claims, plots
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.studies.study import MEASURING_FLAGS, Context, Study

_AGREE = Statement(
    "model_sizes_agree",
    "The tiny and the standard GPT-2 agree; here, to within 10% in all.",
    "Section 5",
)
_UNDECIDED = (
    "No standard model was given, and training one takes a GPU. To decide the claim, run: iccl "
    "train --out=runs/standard --size=standard --dims={dims} --points={points} --steps=50000 && "
    "iccl reproduce --only=model_size --model={model} --standard_model=runs/standard"
)


def _run(context: Context) -> xr.Dataset:
    setup = context.setup
    tasks = setup.tasks("independent")
    settings = context.settings
    measured = along(
        "examples",
        setup.examples,
        (context.measurements.on(tasks, count) for count in setup.examples),
    )
    measured = measured[["generalization"]].sel(learner=["gpt2"])
    if settings.standard_model is None:
        command = _UNDECIDED.format(
            dims=setup.dims, points=setup.stored.model.trained_points, model=settings.model
        )
        return noted(setup.described(summarized(measured)), command)
    standard = load_model(settings.standard_model, allow_longer=settings.allow_longer)
    if standard.dims != setup.dims:
        raise InputError(
            f"`standard_model` has d={standard.dims}, but `model` has d={setup.dims}. They must "
            "agree."
        )
    lengths = dataclasses.replace(setup.lengths, models=[setup.stored.model, standard])
    counts = lengths.fitting(setup.examples)
    layouts = (lengths.layout(count, largest=counts[-1]) for count in counts)
    larger = along(
        "examples",
        counts,
        (replicates({"gpt2_standard": standard}, tasks, one, settings.counts) for one in layouts),
    )
    both = xr.concat([measured.sel(examples=counts), larger[["generalization"]]], "learner")
    sizes = " and ".join(model.description for model in lengths.models)
    return noted(
        setup.described(summarized(both)),
        f"The models are {sizes}.",
        *lengths.notes(setup.examples),
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    plots.by_position(axes[0], dataset, "generalization", "examples")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    if dataset.sizes["learner"] == 1:
        return [_AGREE.undecided("gpt2", "No standard model was given.")]
    errors = dataset.generalization_replicates
    contrasts, miss = claims.within(
        errors.sel(learner="gpt2"), errors.sel(learner="gpt2_standard"), 0.1
    )
    return [_AGREE.judge("gpt2", contrasts, **miss)]


STUDY = Study(
    name="model_size",
    title="The tiny GPT-2 against the standard one",
    caption="Unrelated tasks in the paper's layout, on the same prompts for both models.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (1, dataset.sizes["position"]),
    claims=_claims,
    flags=(*MEASURING_FLAGS, "examples", "standard_model"),
)
