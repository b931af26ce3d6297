"""The evaluator: several learners on the same prompts, reduced chunk by chunk to means and standard errors."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.progress import progress
from iccl_jax._src.base.statistics import Moments
from iccl_jax._src.evaluation.errors import METRICS, prompt_errors
from iccl_jax._src.learners.interface import Learner, as_pytree
from iccl_jax._src.tasks.prompts import Layout, Prompts, prompts_from_keys, sequence_layout
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

REPLICATES = 32


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Measured errors, not divided by d.

    Each Dataset has the variables `generalization`, `final_error`, `forgetting`, `error_increase`, `error_alone` and
    `transfer`. In the first three each has its standard error beside it, as `generalization_se` and so on.

    Attributes:
        by_task: Over (`learner`, `position`); positions count from 0.
        averaged: Over `learner`: the mean over the tasks.
        differences: Over (`learner`, `baseline`, `position`): learner minus baseline, paired by prompt.
        replicates: Over (`replicate`, `learner`, `position`): the means of 32 disjoint groups of prompts. The spread
            of any contrast over them gives its paired standard error, between evaluations of one seed too.
    """

    by_task: xr.Dataset
    averaged: xr.Dataset
    differences: xr.Dataset
    replicates: xr.Dataset


@functools.partial(jax.jit, static_argnames="num_probes")
def _sample(key: PRNGKeyArray, indices: Array, tasks: Tasks, layout: Layout, num_probes: int) -> Prompts:
    return prompts_from_keys(jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, indices), tasks, layout, num_probes)


@functools.partial(jax.jit, static_argnames="transfer")
def _measure(learner: Learner, prompts: Prompts, transfer: bool) -> Array:
    errors = prompt_errors(learner, prompts, transfer=transfer)
    return jnp.stack([getattr(errors, name) for name in METRICS if getattr(errors, name) is not None], axis=1)


def chunk_size(layout: Layout, num_probes: int) -> int:
    """Returns how many prompts to measure at once: on a CPU, as many as stay in its caches."""
    points_at_once = 2**11 if jax.default_backend() == "cpu" else 2**16
    return 1 << (max(1, points_at_once // (layout.points + num_probes)).bit_length() - 1)


def _prompt_chunks(
    key: PRNGKeyArray, tasks: Tasks, layout: Layout, num_prompts: int, num_probes: int
) -> Iterator[tuple[np.ndarray, Prompts]]:
    """Yields prompts with their numbers. A prompt depends on its number alone, and the last chunk may hold extras."""
    size = min(num_prompts, chunk_size(layout, num_probes))
    for first in progress(range(0, num_prompts, size), "measuring"):
        indices = np.arange(first, first + size, dtype=np.uint32)
        yield indices[: num_prompts - first], _sample(key, indices, tasks, layout, num_probes)


def replicated_means(
    measure: Callable[[Prompts], np.ndarray],
    tasks: Tasks,
    layout: Layout,
    *,
    num_prompts: int,
    num_probes: int,
    seed: int,
) -> np.ndarray:
    """Returns the means of `measure` over up to 32 disjoint groups of the prompts that `evaluate` uses."""
    groups, sums = min(REPLICATES, num_prompts), np.zeros(0)
    for indices, prompts in _prompt_chunks(seeded_key(seed, Stream.EVALUATION), tasks, layout, num_prompts, num_probes):
        values = measure(prompts)[: len(indices)]
        sums = sums if len(sums) else np.zeros((groups, *values.shape[1:]))
        np.add.at(sums, indices % groups, values)
    return (sums.T / (num_prompts // groups + (np.arange(groups) < num_prompts % groups))).T


def _dataset(metrics: Sequence[str], dims: Sequence[str], coords: dict, moments: Moments) -> xr.Dataset:
    parts = {"": moments.mean, "_se": moments.standard_error}
    variables = {
        name + end: (dims, values[index]) for index, name in enumerate(metrics) for end, values in parts.items()
    }
    return xr.Dataset(variables, {dim: coords[dim] for dim in dims}, {"num_prompts": moments.count})


def evaluate(
    learners: Mapping[str, Learner],
    tasks: Tasks,
    num_examples: Numeric | Layout,
    *,
    past_queries: str = "zero",
    num_prompts: int = 1024,
    num_probes: int = 1,
    transfer: bool = True,
    seed: int = 0,
) -> Evaluation:
    """Measures every learner on the same prompts. Memory does not grow with their number.

    Args:
        learners: Names to causal functions `(xs, ys) -> predictions` that JAX can trace.
        tasks: Fixed tasks, or random ones that each prompt draws anew.
        num_examples: M, a whole number or one for each task; or a whole `Layout`, which settles `past_queries` too.
        past_queries: `zero` as in the paper, `labelled` or `dropped`. GPT-2 and the baselines read a 0 as a label.
        num_prompts: Standard errors count these, as they are independent.
        num_probes: Fresh queries for each prompt. Our learners answer them in one pass; others need one each.
        transfer: Whether to measure `error_alone` and `transfer`, which about doubles the work.
        seed: Fixes the prompts.

    Examples:
        >>> from iccl_jax import least_squares, linear_tasks
        >>> result = evaluate({"ols": least_squares()}, linear_tasks([[1.0], [1.0]]), 3, past_queries="labelled")
        >>> bool(result.by_task.final_error.max() < 1e-10)
        True
    """
    if not isinstance(learners, Mapping) or not learners:
        raise InputError("learners must map at least one name to a learner, as in {'mine': learner}.")
    count = len(require_tasks(tasks))
    layout = (
        num_examples
        if isinstance(num_examples, Layout)
        else sequence_layout(count, num_examples, past_queries=past_queries)
    )
    num_prompts = checks.whole_number("num_prompts", num_prompts, least=2)
    num_probes = checks.whole_number("num_probes", num_probes, most=1024)
    pytrees, metrics = [as_pytree(learner) for learner in learners.values()], METRICS if transfer else METRICS[:4]
    by_task = averaged = differences = Moments()

    def measure(prompts: Prompts) -> np.ndarray:
        nonlocal by_task, averaged, differences
        errors = np.stack([_measure(learner, prompts, transfer) for learner in pytrees], axis=2, dtype=float)
        errors = errors[: num_prompts - by_task.count]
        by_task, averaged = by_task.add(errors), averaged.add(errors.mean(axis=-1))
        differences = differences.add(errors[:, :, :, None] - errors[:, :, None])
        return errors

    means = replicated_means(measure, tasks, layout, num_prompts=num_prompts, num_probes=num_probes, seed=seed)
    coords = {"learner": list(learners), "baseline": list(learners), "position": np.arange(count)}
    replicates = {name: (("replicate", "learner", "position"), means[:, index]) for index, name in enumerate(metrics)}
    return Evaluation(
        by_task=_dataset(metrics, ("learner", "position"), coords, by_task),
        averaged=_dataset(metrics, ("learner",), coords, averaged),
        differences=_dataset(metrics, ("learner", "baseline", "position"), coords, differences),
        replicates=xr.Dataset(replicates, {dim: coords[dim] for dim in ("learner", "position")}),
    )
