"""Forgetting over the overlap of two tasks' inputs, and the angle between their weights."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import xarray as xr

from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.measure.beside_theory import theory_like
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.ranking import DIMS, EXAMPLES, MODELS, NOISE, TRAIN_LENGTH, more_prompts
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import mean_cell
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.tasks.geometry import input_subspaces, overlapping_units
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.tasks import Tasks

_RANK = 2


@dataclasses.dataclass(frozen=True)
class _Design:
    overlaps: tuple[float, ...]
    degrees: tuple[int, ...]
    models: tuple[str, ...] = tuple(MODELS)


_FULL = _Design((0.0, 0.25, 0.5, 0.75, 0.9, 1.0), (0, 45, 90, 135, 180))
_TINY = _Design((0.5,), (90,), ("single_task",))
_OVERLAP = Statement(
    "overlap_raises_forgetting",
    "Among opposite tasks, the first is forgotten more the more their inputs overlap.",
    OUR_SOURCE,
)
_ANGLE = Statement(
    "angle_matters_with_overlap",
    "The angle between the weights matters more where the inputs coincide than where they are "
    "apart.",
    OUR_SOURCE,
)


def _tasks(overlap: float, degrees: float) -> Tasks:
    """Each task's weights lie in its own subspace, where they have the norm sqrt(d) and the second
    is turned.
    """
    turns = np.radians([0, degrees])
    own = DIMS**0.5 * np.stack([np.cos(turns), np.sin(turns)], axis=1)
    units = overlapping_units(jnp.float32(overlap), 2)
    weights = np.pad(
        [np.kron(unit, vector) for unit, vector in zip(units, own, strict=True)],
        ((0, 0), (0, DIMS - 2 * _RANK)),
    )
    return linear_tasks(
        weights,
        covariance=input_subspaces(num_tasks=2, dims=DIMS, overlap=overlap, rank=_RANK),
        noise_std=NOISE,
    )


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    models = {name: load_model(MODELS[name]) for name in design.models}
    layer = one_layer(
        train_length=TRAIN_LENGTH, train_covariance=np.eye(DIMS), past_queries="labelled"
    )

    def at(overlap: float, degrees: float) -> xr.Dataset:
        tasks = _tasks(overlap, degrees)
        counts = more_prompts(context.settings)
        measured = evaluate(
            models, tasks, EXAMPLES, past_queries="labelled", transfer=False, **counts
        ).replicates
        return xr.concat([theory_like(measured, layer, tasks, EXAMPLES), measured], "learner").isel(
            position=0, drop=True
        )

    rows = (
        along("degrees", design.degrees, (at(overlap, angle) for angle in design.degrees))
        for overlap in design.overlaps
    )
    dataset = summarized(along("overlap", design.overlaps, rows)[["forgetting", "error_increase"]])
    return made_with(
        dataset, design, {MODELS[name]: digest(model.params) for name, model in models.items()}
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, name in zip(axes[0], dataset.learner.values, strict=True):
        image = plots.heat_map(
            panel,
            dataset.forgetting.sel(learner=name),
            style.look(name).label,
            top=float(dataset.forgetting.max()),
        )
        panel.set(
            xlabel="angle between the weights (degrees)",
            ylabel="overlap of the inputs" if panel is axes[0, 0] else "",
        )
    panel.figure.colorbar(
        image, ax=list(axes[0]), label="the first task's forgetting", fraction=0.03, pad=0.01
    )


def _claims(dataset: xr.Dataset) -> list[Claim]:
    forgetting = dataset.forgetting_replicates
    by_angle = forgetting.isel(degrees=-1) - forgetting.isel(degrees=0)
    return [
        *_OVERLAP.judge_each(
            forgetting.isel(degrees=-1, overlap=slice(None, None, -1)),
            lambda own: claims.falls(own, "overlap", "overlap"),
        ),
        *_ANGLE.judge_each(
            by_angle,
            lambda own: {
                "the angle's effect at overlap 1, minus at 0": own.isel(overlap=-1)
                - own.isel(overlap=0)
            },
        ),
    ]


def _finding(dataset: xr.Dataset) -> str:
    opposite = dataset.sel(learner="single_task").isel(degrees=-1)
    apart = mean_cell("forgetting", 3)(opposite.isel(overlap=0))
    shared = mean_cell("forgetting", 1)(opposite.isel(overlap=-1))
    return (
        "Inputs that differ are a cue of their own. After an opposite task, a trained GPT-2's "
        f"forgetting is {shared} where the two share their inputs, and {apart} where "
        "their inputs are orthogonal."
    )


STUDY = Study(
    name="input_overlap",
    title="Forgetting over the overlap of inputs and the angle of weights",
    caption=f"Two tasks of {EXAMPLES + 1} points at d = {DIMS}, with true labels. Each draws its "
    "inputs from a plane of its own, and has its weights in that plane. The overlap is the cosine "
    "of the angles between the planes. Neither model was trained on such inputs.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (1, dataset.sizes["learner"]),
    claims=_claims,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
