"""How well models learn one task of their own family, beside that family's classical estimators."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from iccl_jax._src.learners import baselines, classifiers
from iccl_jax._src.learners.cue_adapters import under_one_cue
from iccl_jax._src.learners.interface import Learner, Model
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.measure.schedules import forgetting_curve
from iccl_jax._src.tasks.distribution import TaskDistribution

_MULTIPLES_OF_DIMS = (0.25, 0.5, 0.75, 1.25, 1.5, 2, 3, 5)


def class_baselines(classes: int) -> dict[str, Learner]:
    return {
        "logistic_regression": classifiers.logistic_regression(classes),
        "nearest_mean": classifiers.nearest_mean(classes),
        "neighbor_votes": classifiers.neighbor_votes(classes),
    }


def family_baselines(distribution: TaskDistribution) -> dict[str, Learner]:
    noise = distribution.noise_std
    if distribution.classes:
        return class_baselines(distribution.classes)
    if distribution.family == "relu":
        return {
            "nearest_neighbors": baselines.nearest_neighbors(),
            "relu_kernel": baselines.relu_kernel_regression(noise),
        }
    if distribution.family == "tree":
        return {"nearest_neighbors": baselines.nearest_neighbors()}
    if noise and distribution.family != "sparse":
        fitted = {"ridge": baselines.ridge((noise / (distribution.task_std or 1)) ** 2)}
    else:
        fitted = {} if noise else {"least_squares": baselines.least_squares()}
    if distribution.family == "sparse":
        return fitted | {"lasso": baselines.lasso(max(0.01, 0.2 * noise))}
    return fitted | {"averaging": baselines.averaging()}


def single_task_errors(
    models: Mapping[str, Model], distribution: TaskDistribution, prompts: PromptCounts
) -> xr.DataArray:
    """Returns replicates of the error, for the models and their baselines on the same prompts."""
    longest = min(model.usable_points for model in models.values()) - 1
    counts = np.ceil(np.multiply(_MULTIPLES_OF_DIMS, distribution.live_dims)).astype(int)
    counts = np.unique(np.minimum(counts, longest))
    learners = {name: under_one_cue(model) for name, model in models.items()} | family_baselines(
        distribution
    )
    curve = forgetting_curve(
        learners if distribution.classes else learners | {"predict_zero": baselines.predict_zero()},
        distribution.tasks(),
        np.zeros_like(counts),
        np.diff(counts, prepend=0),
        **prompts,
    )
    errors = (
        curve.error_replicates.isel(task=0, drop=True).rename("error").drop_vars("past_queries")
    )
    return errors.rename(block="examples").assign_coords(examples=counts)
