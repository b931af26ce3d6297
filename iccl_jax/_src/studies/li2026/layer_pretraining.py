"""Theorem A.2 of Li et al. (2026), and the chain from it to Theorems 4.3 and 4.4."""

import dataclasses
from typing import Any

import jax
import numpy as np
import xarray as xr

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.devices import float64_on_host
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.measure.beside_theory import replicates, theory_like
from iccl_jax._src.measure.datasets import summarized
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.studies.study import Context, Study
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.training.layer import gradient_flow, initial_weights, train_layer

_DIMS = 4
_LENGTH = 20
_TASKS = 5
_EXAMPLES = 10
_SCALE = 0.3
_COVARIANCE = 0.4 ** np.abs(np.subtract.outer(np.arange(_DIMS), np.arange(_DIMS)))
_PANELS = ("generalization", "forgetting")
_FLOW = Statement(
    "flow_reaches_optimum", "Gradient flow reaches W* and V*; here, to within 1e-6.", "Theorem A.2"
)
_TRAINED = Statement(
    "training_finds_gamma",
    "Training on sampled prompts brings the two blocks' product within 2% of Gamma^-1.",
    "Theorem A.2",
)
_CHAIN = Statement(
    "trained_layer_follows_theory",
    "A layer trained on sampled prompts has the predicted generalization and forgetting; here, to "
    "within 10% in all.",
    "Theorems 4.3 and 4.4",
)


def _run(context: Context) -> xr.Dataset:
    generator = np.random.default_rng(context.settings.seed)
    times = np.linspace(0, 100, 101)
    theta = np.eye(_DIMS) + 0.3 * generator.normal(size=(_DIMS, _DIMS))

    @formula_jit
    def solve() -> Any:
        # Copies, because JAX remembers each NumPy array's dtype across `enable_x64`.
        start = initial_weights(theta.copy(), scale=_SCALE)
        covariance = _COVARIANCE.copy()
        limit = optimal_weights(covariance, train_length=_LENGTH)
        return gradient_flow(times, *start, covariance, train_length=_LENGTH), limit

    with float64_on_host():
        path, limit = jax.device_get(solve())
    trained = train_layer(
        seeded_key(context.settings.seed, Stream.TRAINING),
        *initial_weights(theta, scale=_SCALE),
        _COVARIANCE,
        train_length=_LENGTH,
    )
    found, inverse = (np.asarray(w)[-1, -1] * np.asarray(v)[:-1, :-1] for w, v in (trained, limit))
    tasks = linear_tasks(
        generator.normal(size=(_TASKS, _DIMS)).astype(np.float32), covariance=_COVARIANCE
    )
    sampling = dataclasses.replace(context.settings, num_prompts=8 * context.settings.num_prompts)
    measured = replicates(
        {"full_layer": linear_attention(*trained)},
        tasks,
        sequence_layout(_TASKS, _EXAMPLES, past_queries="zero"),
        sampling.counts,
    )
    both = xr.concat(
        [theory_like(measured, one_layer(train_length=_LENGTH), tasks, _EXAMPLES), measured],
        "learner",
    )
    distances = {
        f"{name}_distance": ("time", np.abs(own - end).max(axis=(1, 2)))
        for name, own, end in zip("wv", path, limit, strict=True)
    }
    gap = np.linalg.norm(found - inverse) / np.linalg.norm(inverse)
    return (
        summarized(both[list(_PANELS)])
        .assign(distances)
        .assign(product_gap=gap)
        .assign_coords(time=times)
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for name, color, line in (("w", style.RED, "-"), ("v", style.SKY, "--")):
        axes[0, 0].plot(
            dataset.time,
            dataset[f"{name}_distance"],
            line,
            color=color,
            label=f"{name.upper()} from {name.upper()}*",
        )
    axes[0, 0].set(
        xlabel="time of the flow",
        ylabel="largest entry of the difference",
        title="Exact gradient flow",
    )
    style.log_scale(axes[0, 0])
    for panel, metric in zip(axes[0, 1:], _PANELS, strict=True):
        plots.learners_against(panel, dataset, metric, "position", "The layer that Optax trained")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    left = max(float(dataset[f"{name}_distance"][-1]) for name in "wv")
    errors = dataset[[f"{metric}_replicates" for metric in _PANELS]].to_dataarray("metric")
    contrasts, miss = claims.within(
        errors.sel(learner="theory"), errors.sel(learner="full_layer"), 0.1
    )
    return [
        _FLOW.judge(
            "theory",
            {"1 minus the distance in millionths": 1 - 1e6 * left},
            distance=float(f"{left:.2g}"),
        ),
        _TRAINED.judge(
            "full_layer", {"0.02 minus the relative gap": 0.02 - float(dataset.product_gap)}
        ),
        _CHAIN.judge("full_layer", contrasts, **miss),
    ]


STUDY = Study(
    name="layer_pretraining",
    title="From pretraining to forgetting (Theorem A.2)",
    caption=f"One linear attention layer at d = {_DIMS} and N = {_LENGTH}, with correlated "
    "inputs, started as the corrected Assumption A.1 says. It is trained without a mask, and then "
    f"measured with one, on {_TASKS} tasks of {_EXAMPLES} examples.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 3),
    claims=_claims,
    flags=("num_prompts", "num_probes", "seed"),
)
