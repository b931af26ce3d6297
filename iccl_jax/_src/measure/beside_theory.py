"""Measured replicates, with the closed forms set beside them as one more learner."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from iccl_jax._src.base.devices import keeping_digits_of
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.predictors.one_layer import OneLayer
from iccl_jax._src.predictors.predictor import predict
from iccl_jax._src.tasks.distribution import TaskDistribution, with_dead_coordinates
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.prompts import Layout
from iccl_jax._src.tasks.tasks import Tasks


def replicates(
    learners: Mapping[str, Learner], tasks: Tasks, layout: Layout, counts: PromptCounts
) -> xr.Dataset:
    return evaluate(learners, tasks, layout, **counts, transfer=False).replicates


def solvable_like(
    distribution: TaskDistribution, num_tasks: int, *, weight_scale: float = 1.0
) -> Tasks | None:
    """Returns Gaussian tasks with the same first two moments, which have the same mean errors under
    the layer.
    """
    if not distribution.is_linear or distribution.pool_size is not None:
        return None
    dims = distribution.dims
    live = distribution.live_dims
    covariance = distribution.input_covariance()
    variance = (
        min(distribution.sparsity / live, 1)
        if distribution.family == "sparse"
        else distribution.task_std**2
    )

    def tasks(covariance: np.ndarray | None) -> Tasks:
        return prior_tasks(
            np.broadcast_to(
                np.array(distribution.task_mean, np.float32) * np.float32(weight_scale),
                (num_tasks, dims),
            ),
            weight_covariance=variance * weight_scale**2 * np.eye(dims),
            covariance=covariance,
            noise_std=distribution.noise_std,
        )

    return (
        tasks(covariance)
        if covariance is None or live == dims
        else with_dead_coordinates(tasks, covariance)
    )


def theory_like(measured: xr.Dataset, layer: OneLayer, tasks: Tasks, examples: int) -> xr.Dataset:
    """Returns the closed forms as a learner named `theory`, whose replicates are all equal."""
    shape = (measured.sizes["replicate"], 1, measured.sizes["position"])
    with keeping_digits_of(tasks.covariance):
        exact = {
            name: np.asarray(predict(layer, str(name), tasks, examples).total)
            for name in measured.data_vars
        }
    variables = {
        name: (measured[name].dims, np.broadcast_to(values, shape))
        for name, values in exact.items()
    }
    return xr.Dataset(variables, {"learner": ["theory"], "position": measured.position})
