"""The evaluator: several learners on the same prompts, reduced chunk by chunk to means and standard
errors.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.metrics import ACCURACIES, IN_SEQUENCE, METRICS
from iccl_jax._src.base.statistics import (
    REPLICATES,
    Moments,
    Replicates,
    half_width,
    standard_error,
)
from iccl_jax._src.learners.interface import Learner, as_pytrees, learner_jit
from iccl_jax._src.measure import heavy_tails
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.measure.errors import errors_alone, prompt_errors
from iccl_jax._src.measure.groups import Seeds, runs_of
from iccl_jax._src.measure.layouts import layouts_for, with_layouts
from iccl_jax._src.measure.monte_carlo import over_learners
from iccl_jax._src.tasks.losses import LogisticLoss, Misclassification
from iccl_jax._src.tasks.prompts import Layout, Prompts
from iccl_jax._src.tasks.tasks import Tasks, require_tasks


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Measured errors, not divided by d.

    Each Dataset has the variables `generalization`, `final_error`, `forgetting`, `error_increase`,
    `error_alone` and `transfer`. In the first three each has its standard error beside it, as
    `generalization_se`, and half the width of its 95% interval, as `generalization_ci95`. Both
    cover the prompts, and the seeds of a group. For classes the errors are log-losses, and
    `accuracy` and `final_accuracy` come with them. The coordinate `past_queries` gives each
    learner's layout.

    Where least squares fits about d points, its mean error is infinite, or NaN where only its
    variance is.

    Attributes:
        by_task: Over (`learner`, `position`); positions count from 0.
        averaged: Over `learner`: the mean over the tasks.
        differences: Over (`learner`, `baseline`, `position`): learner minus baseline, paired by
            prompt.
        replicates: Over (`replicate`, `learner`, `position`): the means of 32 disjoint groups of
            prompts. The spread of any contrast over them gives its paired standard error, between
            evaluations of one seed too. They hold a group's mean, and so not the spread of its
            seeds.
    """

    by_task: xr.Dataset
    averaged: xr.Dataset
    differences: xr.Dataset
    replicates: xr.Dataset


@learner_jit
def _in_sequence(learner: Learner, prompts: Prompts) -> Array:
    errors = prompt_errors(learner, prompts, transfer=False)
    found = [getattr(errors, name) for name in IN_SEQUENCE]
    if isinstance(prompts.loss, LogisticLoss):
        final = (
            errors.final_prediction
            if prompts.probes.ndim == 4
            else errors.final_prediction[:, None]
        )
        wrong = Misclassification(prompts.loss.classes)
        found += [
            1 - wrong(logits, prompts.targets).mean(axis=-1)
            for logits in (errors.own_prediction, final)
        ]
    return jnp.stack(found, axis=1)


@formula_jit
def _with_transfer(in_sequence: Array, alone: Array) -> Array:
    """Adds the last two of `METRICS`.

    Apart from the others, they leave those one program for both cases.
    """
    generalization = in_sequence[:, IN_SEQUENCE.index("generalization")]
    return jnp.concatenate(
        [in_sequence, jnp.stack([alone, alone - generalization], axis=1)], axis=1
    )


def _measure(learner: Learner, prompts: Prompts, transfer: bool) -> Array:
    errors = _in_sequence(learner, prompts)
    return _with_transfer(errors, errors_alone(learner, prompts)) if transfer else errors


def _tails(learner: Learner, tasks: Tasks, layout: Layout, metrics: Sequence[str]) -> np.ndarray:
    """Returns `[metrics, T]`: what to add to the sampled errors, where their mean would mislead."""
    tails = heavy_tails.Tails(learner, tasks, layout)
    own = tails.at(layout.query_position)
    final = tails.at(layout.final_position)
    alone = tails.alone() if "error_alone" in metrics else 0
    has_moved = np.asarray(layout.query_position) != np.asarray(layout.final_position)
    with np.errstate(invalid="ignore"):
        by_metric = {
            "generalization": own,
            "final_error": final,
            "forgetting": np.where(has_moved, final + own, 0),
            "error_increase": np.where(has_moved, final - own, 0),
            "error_alone": alone,
            "transfer": alone - own,
        }
    return np.stack([np.broadcast_to(by_metric.get(name, 0), own.shape) for name in metrics])


class _SeedError(NamedTuple):
    """The part of an error that is due to the seeds, over (metric, learner, ...).

    It is 0 for a lone learner.
    """

    standard_error: np.ndarray
    half_width: np.ndarray

    @classmethod
    def of(cls, means_by_run: np.ndarray, members: Sequence[Sequence[int]]) -> Self:
        errors = [np.nan_to_num(standard_error(means_by_run[:, own], axis=1)) for own in members]
        widths = [half_width(error, len(own)) for error, own in zip(errors, members, strict=True)]
        return cls(np.stack(errors, axis=1), np.stack(widths, axis=1))

    def of_differences(self) -> Self:
        """Two learners' seeds count as independent."""
        are_two = ~np.eye(self.half_width.shape[1], dtype=bool)[None, :, :, None]
        return type(self)(*(np.hypot(part[:, :, None], part[:, None]) * are_two for part in self))


def _dataset(
    metrics: Sequence[str], coords: dict, moments: Moments, of_seeds: _SeedError
) -> xr.Dataset:
    """`moments` are over the prompts, of each learner's mean over its seeds."""
    of_prompts = moments.standard_error
    parts = {
        "": moments.mean,
        "_se": np.hypot(of_prompts, of_seeds.standard_error),
        "_ci95": np.hypot(half_width(of_prompts, moments.count), of_seeds.half_width),
    }
    variables = {
        name + end: (tuple(coords), values[index])
        for index, name in enumerate(metrics)
        for end, values in parts.items()
    }
    return xr.Dataset(variables, coords, {"num_prompts": moments.count})


def evaluate(
    learners: Mapping[str, Learner | Seeds],
    tasks: Tasks,
    num_examples: Numeric | Layout,
    *,
    past_queries: str | None = None,
    num_prompts: int = 1024,
    num_probes: int = 1,
    transfer: bool = True,
    seed: int = 0,
) -> Evaluation:
    """Measures every learner on the same prompts. Memory does not grow with their number.

    Args:
        learners: Names to causal functions `(xs, ys) -> predictions` that JAX can trace. A name may
            have a group of seeds: a list, or the result of `train_seeds`.
        tasks: Fixed tasks, or random ones that each prompt draws anew.
        num_examples: M, a whole number or one for each task; or a whole `Layout`, which settles
            `past_queries` too.
        past_queries: `dropped`, `labelled` or `zero`, as in `sequence_layout`. By default they are
            dropped, but `linear_attention` keeps the paper's zeros, which any other learner would
            read as labels.
        num_prompts: Standard errors count these, as they are independent.
        num_probes: Fresh queries for each prompt. Our learners answer them in one pass; others need
            one each.
        transfer: Whether to measure `error_alone` and `transfer`, which about doubles the work.
        seed: Fixes the prompts.

    Examples:
        >>> from iccl_jax import least_squares, linear_tasks
        >>> result = evaluate({"ols": least_squares()}, linear_tasks([[1.0], [1.0]]), 3)
        >>> bool(result.by_task.final_error.max() < 1e-10)
        True
    """
    runs, groups = runs_of(learners)
    pytrees = as_pytrees(runs)
    count = len(require_tasks(tasks))
    layouts = layouts_for(runs, count, num_examples, past_queries)
    num_prompts = checks.whole_number("num_prompts", num_prompts, least=2)
    num_probes = checks.whole_number("num_probes", num_probes, most=1024)
    accuracies = ACCURACIES if isinstance(tasks.loss, LogisticLoss) else ()
    metrics = (*IN_SEQUENCE, *accuracies, *(METRICS[len(IN_SEQUENCE) :] if transfer else ()))

    def measure(name: str, prompts: Prompts) -> Array:
        return _measure(pytrees[name], prompts, transfer)

    chunks = over_learners(
        measure, tasks, layouts, num_prompts=num_prompts, num_probes=num_probes, seed=seed
    )
    tails = np.stack(
        [_tails(runs[name], tasks, layout, metrics) for name, layout in layouts.items()]
    )
    members = [[list(runs).index(name) for name in own] for own in groups.values()]
    by_run = by_task = averaged = differences = Moments()
    replicates = Replicates(min(REPLICATES, num_prompts))
    for chunk in chunks:
        with np.errstate(invalid="ignore"):
            of_runs = (chunk + tails).swapaxes(1, 2)  # [prompts, metrics, runs, T]
            errors = np.stack([of_runs[:, :, own].mean(axis=2) for own in members], axis=2)
            by_run = by_run.add(of_runs)
            by_task = by_task.add(errors)
            averaged = averaged.add(errors.mean(axis=-1))
            differences = differences.add(errors[:, :, :, None] - errors[:, :, None])
            replicates = replicates.add(errors)
    coords = {"learner": list(learners), "baseline": list(learners), "position": np.arange(count)}

    def dataset(moments: Moments, of_seeds: _SeedError, *dims: str) -> xr.Dataset:
        found = _dataset(metrics, {dim: coords[dim] for dim in dims}, moments, of_seeds)
        found = with_layouts(found, layouts, groups)
        return noted(found, heavy_tails.EXPLANATION) if tails.any() else found

    of_seeds = _SeedError.of(by_run.mean, members)
    with np.errstate(invalid="ignore"):
        of_mean_seeds = _SeedError.of(by_run.mean.mean(axis=-1), members)
    dims = ("replicate", "learner", "position")
    variables = {name: (dims, replicates.means[:, index]) for index, name in enumerate(metrics)}
    return Evaluation(
        by_task=dataset(by_task, of_seeds, "learner", "position"),
        averaged=dataset(averaged, of_mean_seeds, "learner"),
        differences=dataset(
            differences, of_seeds.of_differences(), "learner", "baseline", "position"
        ),
        replicates=xr.Dataset(variables, {dim: coords[dim] for dim in dims[1:]}),
    )
