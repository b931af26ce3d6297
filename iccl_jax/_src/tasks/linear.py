"""Linear tasks with Gaussian inputs, which may differ from task to task."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum, map_factorising, matmul, semidefinite_root
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.tasks import (
    GAUSSIAN_STAND_IN,
    LinearTasks,
    Tasks,
    only_live,
    require_finite_rows,
    shared_fields,
    task_matrix,
)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class OwnInputTasks(Tasks):
    """Task s draws `x ~ N(means[s], covariances[s])`.

    `covariance` is the mean of the tasks' second moments.
    """

    weights: Float[Array, "T d"]
    covariances: Float[Array, "T d d"]
    means: Float[Array, "T d"]
    is_shared: bool = dataclasses.field(default=False, metadata={"static": True})
    is_fitted: bool = dataclasses.field(default=False, metadata={"static": True})

    unordered_fields = ("covariance", "is_shared", "is_fitted")

    @property
    def has_own_probes(self) -> bool:
        return True

    @property
    def inputs_differ(self) -> bool:
        return not self.is_shared

    @property
    def own_moments(self) -> Float[Array, "T d d"]:
        return self.covariances + self.means[:, :, None] * self.means[:, None, :]

    @property
    def caveat(self) -> str | None:
        return GAUSSIAN_STAND_IN if self.is_fitted else None

    def draw(
        self,
        input_keys: Sequence[PRNGKeyArray],
        task_key: PRNGKeyArray,
        groups: Sequence[Array],
        live_dims: Array | int | None = None,
    ) -> tuple[Array, Array]:
        task = jnp.concatenate(list(groups))
        dtype = self.weights.dtype
        normals = [
            jax.random.normal(key, (len(own), self.dims), dtype)
            for key, own in zip(input_keys, groups, strict=True)
        ]
        as_each_task = einsum(
            "tij,pj->tpi",
            map_factorising(semidefinite_root, self.covariances),
            jnp.concatenate(normals),
        )
        xs = only_live(self.means[task] + as_each_task[task, jnp.arange(len(task))], live_dims)
        return xs, jnp.sum(xs * self.weights[task], axis=-1)[None]

    def linear_part(self) -> Float[Array, "T d"]:
        return self.weights

    def product_spread(self, metric: Float[Array, "d d"]) -> Float[Array, " T"]:
        """Cov(x y) = (w'Lw) C + (w'Cw) m m' + c c' + (w . m) (c m' + m c'), with c = C w and L = C
        + m m'.
        """

        def paired(first: Array, second: Array) -> Array:
            return jnp.sum(matmul(first, metric) * second, axis=-1)

        # Written in C, not in L, whose terms would cancel where the mean is far larger than the
        # spread.
        pulls = einsum("tij,tj->ti", self.covariances, self.weights)
        offsets = jnp.sum(self.weights * self.means, -1)
        varying = jnp.sum(pulls * self.weights, axis=-1)
        return (
            (varying + offsets**2) * einsum("tij,ij->t", self.covariances, metric)
            + varying * paired(self.means, self.means)
            + paired(pulls, pulls)
            + 2 * offsets * paired(pulls, self.means)
        )


def _checked_covariances(
    value: Numeric | None, num_tasks: int, dims: int, dtype: np.dtype
) -> Array:
    """Returns `[1, d, d]` or `[T, d, d]`."""
    raw = checks.real_array("covariance", np.eye(dims) if value is None else value)
    if raw.shape not in ((dims, dims), (num_tasks, dims, dims)):
        raise InputError(
            f"covariance must be a {dims} by {dims} matrix, or one for each of {num_tasks} tasks, "
            f"but has shape {raw.shape}."
        )
    if raw.ndim == 2:
        return checks.symmetric_matrix("covariance", raw, dims, dtype, definite=False)[None]
    if checks.is_traced(raw):
        return jax.lax.map(
            lambda own: checks.symmetric_matrix("covariance", own, dims, dtype, definite=False), raw
        )
    names = (f"The covariance of task {task}" for task in range(num_tasks))
    with jax.ensure_compile_time_eval():
        each = [
            checks.symmetric_matrix(*pair, dims, dtype, definite=False)
            for pair in zip(names, raw, strict=True)
        ]
    return checks.on_device(np.stack(each))


def _checked_means(value: Numeric | None, num_tasks: int, dims: int, dtype: np.dtype) -> Array:
    raw = checks.real_array("input_mean", np.zeros(dims) if value is None else value)
    if raw.shape not in ((dims,), (num_tasks, dims)):
        raise InputError(
            f"input_mean must have shape {(dims,)} or {(num_tasks, dims)}, but has {raw.shape}."
        )
    require_finite_rows("input_mean", raw)
    return checks.checked("input_mean", raw.reshape(-1, dims), dtype=dtype)


def _is_same_for_all(value: Numeric | None, rank: int) -> bool:
    array = checks.real_array("inputs", 0 if value is None else value)
    return array.ndim <= rank or (not checks.is_traced(array) and bool((array == array[:1]).all()))


def linear_tasks(
    weights: Numeric,
    *,
    covariance: Numeric | None = None,
    noise_std: Numeric = 0.0,
    input_mean: Numeric | None = None,
) -> Tasks:
    """Returns the tasks `y = w_t . x + noise`, with `x ~ N(input_mean, covariance)`.

    Where the tasks' inputs differ, each is asked about inputs of its own, and `one_layer` needs
    `train_covariance`.

    Args:
        weights: `[T, d]`, a row for each task. Results take its dtype.
        covariance: `[d, d]`, or `[T, d, d]` for one a task. It may be singular. The identity by
            default.
        noise_std: The standard deviation of the label noise, a scalar or one value a task.
        input_mean: `[d]`, or `[T, d]` for one a task. 0 by default.

    Examples:
        >>> tasks = linear_tasks([[1, 0], [0, 1], [1, 1]])
        >>> len(tasks), len(tasks[[2, 0]])
        (3, 2)
    """
    matrix = task_matrix("weights", weights)
    (num_tasks, dims) = matrix.shape
    dtype = matrix.dtype
    shared = shared_fields(None, noise_std, matrix.shape, dtype)
    raw = None if covariance is None else checks.real_array("covariance", covariance)
    if input_mean is None and raw is None:
        return LinearTasks(weights=matrix, **shared)
    if input_mean is None and raw is not None and raw.shape == (dims, dims):
        one = checks.symmetric_matrix("covariance", raw, dims, dtype, definite=False)
        if checks.is_traced(raw) or checks.is_definite(raw.astype(dtype)):
            return LinearTasks(weights=matrix, covariance=one, noise_std=shared["noise_std"])
    covariances = _checked_covariances(raw, num_tasks, dims, dtype)
    means = _checked_means(input_mean, num_tasks, dims, dtype)
    xp = checks.array_module(covariances, means)
    covariances = xp.broadcast_to(xp.asarray(covariances), (num_tasks, dims, dims))
    means = xp.broadcast_to(xp.asarray(means), (num_tasks, dims))
    pooled = xp.mean(covariances + means[:, :, None] * means[:, None, :], axis=0)
    return OwnInputTasks(
        checks.on_device(pooled),
        shared["noise_std"],
        matrix,
        checks.on_device(covariances),
        checks.on_device(means),
        is_shared=_is_same_for_all(raw, 2) and _is_same_for_all(input_mean, 1),
    )
