"""How well models learn one task of their own family, beside that family's classical estimators."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.evaluation.schedules import forgetting_curve
from iccl_jax._src.learners import baselines
from iccl_jax._src.learners.gpt2 import GPT2
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.report import plots
from iccl_jax._src.report.page import Table, with_error
from iccl_jax._src.report.settings import Sampling
from iccl_jax._src.report.style import look
from iccl_jax._src.tasks.distribution import TaskDistribution

_MULTIPLES_OF_DIMS = (0.25, 0.5, 0.75, 1.25, 1.5, 2, 3, 5)


def family_baselines(distribution: TaskDistribution) -> dict[str, Learner]:
    noise = distribution.noise_std or 0.0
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


def single_task_errors(models: Mapping[str, GPT2], distribution: TaskDistribution, sampling: Sampling) -> xr.DataArray:
    """Returns replicates of the error, for the models and their baselines on the same prompts."""
    longest = min(model.usable_points for model in models.values()) - 1
    counts = np.ceil(np.multiply(_MULTIPLES_OF_DIMS, distribution.dims or 0)).astype(int)
    counts = np.unique(np.minimum(counts, longest))
    curve = forgetting_curve(
        {**models, **family_baselines(distribution)},
        distribution.tasks(),
        np.zeros_like(counts),
        np.diff(counts, prepend=0),
        **sampling.counts,
    )
    errors = curve.error_replicates.isel(task=0, drop=True).rename("error")
    return errors.rename(block="examples").assign_coords(examples=counts)


def draw_curves(axes: Any, dataset: xr.Dataset, title: str) -> None:
    plots.learners_against(axes, dataset, "error", "examples", title, joined=True)
    axes.set(xlabel="examples", ylabel="MSE", ylim=(0, 1.2 * float(dataset.error.isel(learner=0).max())))


def curve_table(dataset: xr.Dataset, caption: str) -> Table:
    dataset = dataset.dropna("learner", how="all", subset=["error"]).dropna("examples", how="all", subset=["error"])
    rows = [
        [look(str(name)).label, *map(with_error, dataset.error.sel(learner=name), dataset.error_se.sel(learner=name))]
        for name in dataset.learner.values
    ]
    return Table(caption, ["Examples", *map(str, dataset.examples.values)], rows)
