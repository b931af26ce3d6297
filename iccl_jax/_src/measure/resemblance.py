"""Which classical learner a model's predictions resemble (Akyürek et al. 2023)."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.learners import baselines, recurrent
from iccl_jax._src.learners.interface import Learner, as_pytrees, learner_jit, predict_probes
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.measure.datasets import ratio, summarized
from iccl_jax._src.measure.groups import Seeds, members_of
from iccl_jax._src.measure.monte_carlo import Chunk, replicated_means
from iccl_jax._src.tasks.cues import CuedTasks
from iccl_jax._src.tasks.losses import SquaredLoss
from iccl_jax._src.tasks.prompts import Layout, Prompts, past_queries_of, sequence_layout
from iccl_jax._src.tasks.tasks import Tasks, count_live_dims, pretraining_covariance, require_tasks

# A learner fits if it accounts for all but this share of the model's mean squared prediction.
FIT_THRESHOLD = 0.1
NONE_FITS = "none"
_PROBES = 4


@dataclasses.dataclass(frozen=True)
class Tunable:
    """A learner at each value of its parameter."""

    parameter: str
    learners: Mapping[float, Learner]


def classical_learners(tasks: Tasks) -> dict[str, Tunable]:
    """Returns each classical learner over a grid of its parameter, scaled to the tasks' inputs."""
    if isinstance(tasks, CuedTasks) or tasks.loss != SquaredLoss():
        raise InputError(
            "The classical learners are for regression without cues, so only such tasks can be "
            "compared."
        )
    live_dims = count_live_dims(tasks.covariance)
    covariance = pretraining_covariance(tasks)
    scale = float(np.trace(tasks.covariance)) / live_dims
    noise = max(float(tasks.noise_std.max()), 0.1)

    def layer(length: float, decay: float = 1) -> Learner:
        return linear_attention(*optimal_weights(covariance, train_length=length), decay=decay)

    decays = 1 - np.geomspace(0.5, 0.005, 9)
    rates = np.array([0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.3]) / scale
    grids: dict[str, tuple[str, Iterable[float], Callable[..., Learner]]] = {
        "attention": ("N", live_dims * 2.0 ** np.arange(-4, 5), layer),
        "decayed_attention": ("decay", decays, lambda decay: layer(2 * live_dims, decay)),
        "gradient_descent_2": ("rate", rates, lambda rate: baselines.gradient_descent(2, rate)),
        "gradient_descent_4": ("rate", rates, lambda rate: baselines.gradient_descent(4, rate)),
        "ridge": ("penalty", scale * 2.0 ** np.arange(-4, 7), baselines.ridge),
        "least_squares": ("none", [0.0], lambda _: baselines.least_squares()),
        "delta_rule": ("rate", [0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0, 1.2], recurrent.delta_rule),
        "recursive_least_squares": ("factor", decays, recurrent.recursive_least_squares),
        "change_point": (
            "change rate",
            np.geomspace(0.005, 0.32, 7),
            lambda rate: recurrent.change_point(rate, noise_std=noise),
        ),
    }
    # The exact filter costs points^2 d^2 a prompt, which only a small d can afford over a grid.
    return {
        name: Tunable(parameter, {float(value): make(value) for value in grid})
        for name, (parameter, grid, make) in grids.items()
        if name != "change_point" or tasks.dims <= 10
    }


@learner_jit
def _predictions(learner: Learner, prompts: Prompts) -> Array:
    return predict_probes(
        learner, prompts.xs, prompts.ys, prompts.layout.query_position, prompts.probe_sets
    )


def distances(
    models: Mapping[str, Learner],
    tasks: Tasks,
    layout: Layout,
    *,
    num_prompts: int,
    seed: int,
) -> xr.Dataset:
    """Does the work of `resemblance` for several models, which share the classical learners'
    predictions.
    """
    families = classical_learners(tasks)
    num_prompts = checks.whole_number("num_prompts", num_prompts, 32)
    candidates = [
        (name, *pair) for name, family in families.items() for pair in family.learners.items()
    ]
    family_names, values, learners = zip(*candidates, strict=True)

    pytrees = as_pytrees(models)

    def squared_differences(classical: list[Learner], prompts: Prompts) -> Chunk:
        """Each model's distance from each classical learner, and last from predicting 0."""
        own = {name: _predictions(model, prompts) for name, model in pytrees.items()}
        others = np.stack([_predictions(learner, prompts) for learner in classical], axis=1)
        others = np.concatenate([others, np.zeros_like(others[:, :1])], axis=1)
        return {
            name: np.mean((np.asarray(found)[:, None] - others) ** 2, axis=(2, 3))
            for name, found in own.items()
        }

    def measured_on(candidates: np.ndarray, seed: int) -> np.ndarray:
        measure = functools.partial(squared_differences, [learners[index] for index in candidates])
        return replicated_means(
            measure, tasks, layout, num_prompts=num_prompts, num_probes=_PROBES, seed=seed
        )

    tuning = measured_on(np.arange(len(learners)), derived_seed(seed, Stream.TUNING)).mean(axis=0)[
        :, None, :-1
    ]
    in_family = np.array(list(families))[:, None] == np.array(family_names)
    chosen = np.where(in_family & np.isfinite(tuning), tuning, np.inf).argmin(
        axis=-1
    )  # [models, families]
    needed = np.unique(chosen)
    measured = measured_on(needed, seed)
    dims = ("replicate", "model", "learner")
    difference = np.take_along_axis(measured, np.searchsorted(needed, chosen)[None], axis=2)
    coords = {"model": list(models), "learner": list(families)}
    replicates = xr.Dataset({"difference": (dims, difference)}, coords)
    power = xr.DataArray(measured[..., -1] + np.finfo(np.float32).tiny, dims=dims[:2])
    dataset = summarized(
        replicates.assign(share=ratio(replicates.difference, power).transpose(*dims))
    )
    dataset["tuned_value"] = dims[1:], np.array(values)[chosen]
    return dataset.assign_coords(
        parameter=("learner", [family.parameter for family in families.values()])
    )


def nearest(dataset: xr.Dataset) -> str:
    best = str(dataset.share.idxmin("learner").item())
    return best if dataset.share.sel(learner=best) <= FIT_THRESHOLD else NONE_FITS


def resemblance(
    learner: Learner | Seeds,
    tasks: Tasks,
    num_examples: Numeric,
    *,
    past_queries: str | None = None,
    num_prompts: int = 256,
    seed: int = 0,
) -> xr.Dataset:
    """Returns how far a learner's predictions lie from each classical learner's, at every task's
    own query.

    Each classical learner's parameter is tuned for nearness on other prompts. The arguments are
    those of `evaluate`. Standardise real rows first: a large mean is easy to predict, and would
    make every learner look near.

    Args:
        learner: Any learner.
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        past_queries: As in `sequence_layout`. By default each learner's own.
        num_prompts: The number of prompts.
        seed: Fixes the random draws.

    Returns:
        Over `learner`: `difference`, the mean squared difference; `share`, that over the mean
        squared prediction; their standard errors; and `tuned_value`. `.attrs["verdict"]` names the
        nearest, or is `none` past a share of 0.1.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.prior_tasks(np.zeros((2, 3)))
        >>> found = iccl.resemblance(iccl.least_squares(), tasks, 8, num_prompts=32)
        >>> bool(found.share.min() < 1e-3)
        True
    """
    seeds = members_of(learner)
    past_queries = past_queries_of(seeds[0], past_queries)
    layout = sequence_layout(len(require_tasks(tasks)), num_examples, past_queries=past_queries)
    names = [""] if len(seeds) == 1 else [f"seed {number}" for number in range(len(seeds))]
    found = distances(
        dict(zip(names, seeds, strict=True)), tasks, layout, num_prompts=num_prompts, seed=seed
    )
    if len(seeds) == 1:
        found = found.isel(model=0, drop=True)
    else:
        by_seed = found.drop_vars("model").rename(model="seed")
        replicates = xr.Dataset(
            {name: by_seed[f"{name}_replicates"] for name in ("difference", "share")}
        )
        found = summarized(replicates).assign(tuned_value=by_seed.tuned_value)
    return found.assign_attrs(verdict=nearest(found), past_queries=past_queries)
