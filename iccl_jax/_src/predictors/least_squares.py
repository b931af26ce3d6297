"""The exact errors of one minimum-norm least-squares fit to all labelled points before a query.

With n_s points of task s, n in all, P = (1/2) sum_sr n_s n_r |w_s - w_r|^2 and the noise's sum V = sum_s n_s s2_s:

    bias     = |sum_s n_s w_s / max(n, d) - w_t|^2
    variance = P ((d+1) n^2 - (d+5) n + 2(d+1)) / (n^2 (n+2)(n-1)(n-d-1)) + V d / (n (n-d-1))        for n > d + 1
    variance = (d-n) sum_s n_s |w_s|^2 / d^2 + (P (2d-1-n) / d^2 + V) / (d-n-1)                      for n < d - 1

In between, the variance is infinite unless P = V = 0. Banayeeanzade et al. (2025) have the case n < d - 1.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.predictors.predictor import PlacementCost
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.prompts import PAST_QUERIES
from iccl_jax._src.tasks.tasks import LinearTasks, Tasks, require_tasks
from iccl_jax._src.theory.results import Risk
from iccl_jax._src.theory.token_weights import Blocks, checked_counts

# Tasks that differ by less than this many roundings count as identical.
_ROUNDINGS = 16


class _Geometry(NamedTuple):
    """Everything in the norm of the covariance. `random` is the covariance of the weights' random parts."""

    weights: Float[Array, "T d"]
    random: Float[Array, "T T"]
    norms: Float[Array, " T"]
    distances: Float[Array, "T T"]
    noise: Float[Array, " T"]
    is_isotropic: Array
    dims: int


def _geometry(tasks: Tasks) -> _Geometry:
    if not isinstance(require_tasks(tasks), LinearTasks):
        raise InputError("pooled_least_squares has a formula only for linear tasks. Measure others with evaluate.")
    covariance, raw = tasks.covariance, tasks._linear_part()
    factor, random = jnp.linalg.cholesky(covariance), jnp.zeros((len(tasks), len(tasks)), raw.dtype)
    if isinstance(tasks, PriorTasks):
        random = tasks.task_covariance * jnp.sum(covariance * tasks.weight_covariance)
    weights, spread = matmul(raw, factor), jnp.diag(random)
    distances = jnp.sum((weights[:, None] - weights[None]) ** 2, axis=-1) + (
        spread[:, None] + spread[None] - 2 * random
    )
    scale = jnp.trace(covariance) / tasks.dims
    departure = jnp.abs(covariance - scale * jnp.eye(tasks.dims, dtype=raw.dtype)).max()
    is_isotropic = departure <= _ROUNDINGS * jnp.finfo(raw.dtype).eps * scale
    norms = jnp.sum(weights**2, axis=1) + spread
    return _Geometry(weights, random, norms, distances, tasks.noise_std**2, is_isotropic, tasks.dims)


def _risk(
    geometry: _Geometry, counts: Float[Array, "queries T"], zeros: Array, targets: Float[Array, "queries T"]
) -> Risk:
    """`zeros` counts the past queries labelled 0, which are points of a noiseless task with w = 0."""
    d, n = geometry.dims, counts.sum(axis=1) + zeros
    # Counts over max(n, d) keep the gradient right at n = 0, and everything finite as n grows.
    size = jnp.where(n > d, n, d)
    shares = counts / size[:, None]
    signal, noise = matmul(shares, geometry.norms), matmul(shares, geometry.noise)
    spread = jnp.sum(matmul(shares, geometry.distances) * shares, axis=1) / 2 + zeros / size * signal
    gaps = shares - targets
    bias = jnp.sum(matmul(gaps, geometry.weights) ** 2, axis=1) + jnp.sum(matmul(gaps, geometry.random) * gaps, axis=1)

    is_under, is_over = n < d - 1, n > d + 1
    few, many = jnp.where(is_under, n, d - 2), jnp.where(is_over, n, d + 2)
    under = (spread * (2 * d - 1 - few) + noise * d) / (d - few - 1)
    cubic = (d + 1 - (d + 5) / many + 2 * (d + 1) / many / many) / (1 + 2 / many) / (1 - 1 / many)
    over = (spread * cubic + noise * d) / (many - d - 1)
    # In one dimension the pole of the spread's term cancels, and only noise makes the error infinite.
    is_tame = (d == 1) & (n >= 1)
    rounding = (_ROUNDINGS * jnp.finfo(n.dtype).eps) ** 2 * signal
    between = jnp.where(
        noise + jnp.where(is_tame, 0, spread) > rounding, jnp.inf, jnp.where(is_tame, 2 * spread / (n + 2), 0)
    )
    variance = (size - n) / d * signal + jnp.where(is_under, under, jnp.where(is_over, over, between))

    is_known = geometry.is_isotropic | (n == 0) | (n >= d)
    if not checks.is_traced(is_known) and not is_known.all():
        raise InputError(
            f"A query has {float(n[~is_known][0]):g} points before it, fewer than the {d} dimensions. There least "
            f"squares has a formula only if the covariance is a multiple of the identity. Give every task at least {d} "
            "examples."
        )
    irreducible, variance, bias = (
        matmul(targets, geometry.noise),
        *(checks.nan_unless(is_known, x) for x in (variance, bias)),
    )
    return Risk(irreducible, variance, bias, irreducible + variance + bias)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class PooledLeastSquares:
    """Predicts the errors of `least_squares()`. Make it with `pooled_least_squares`."""

    past_queries: str = dataclasses.field(metadata={"static": True})

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns the error at each task's own query."""
        geometry, blocks = _geometry(tasks), self._blocks(tasks, num_examples)
        own = jnp.eye(len(tasks), dtype=blocks.counts.dtype)
        return self._after(geometry, blocks, jnp.tril(jnp.ones_like(own), -1), own)

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns the error on each task at a query after all tasks. No order changes it."""
        geometry, blocks = _geometry(tasks), self._blocks(tasks, num_examples)
        own = jnp.eye(len(tasks), dtype=blocks.counts.dtype)
        zeros = jnp.full(len(tasks), len(tasks) * (self.past_queries == "zero"), own.dtype)
        return _risk(geometry, jnp.broadcast_to(blocks.labelled, own.shape), zeros, own)

    def _blocks(self, tasks: Tasks, num_examples: Numeric) -> Blocks:
        return Blocks(
            checked_counts(num_examples, len(tasks), tasks.covariance.dtype), jnp.zeros(()), self.past_queries
        )

    def _after(self, geometry: _Geometry, blocks: Blocks, earlier: Array, own: Array) -> Risk:
        zeros = earlier.sum(axis=1) * int(self.past_queries == "zero")
        return _risk(geometry, earlier * blocks.labelled[None] + own * blocks.counts[None], zeros, own)

    def _placement_cost(self, tasks: Tasks, num_examples: Numeric, objective: str) -> PlacementCost:
        geometry, blocks = _geometry(tasks), self._blocks(tasks, num_examples)
        geometry = geometry._replace(weights=jnp.linalg.qr(geometry.weights.T, mode="r").T)
        return lambda earlier, own: self._after(geometry, blocks, earlier, own).total


def pooled_least_squares(*, past_queries: str = "labelled") -> PooledLeastSquares:
    """Returns the predictor of least squares on all earlier points, which a GPT-2 trained on single tasks resembles.

    The error is infinite where d - 1 to d + 1 points precede a query, unless they come from one noiseless task. With
    fewer points than dimensions the covariance must be a multiple of the identity, and the gradient by it holds only
    along that multiple.

    Args:
        past_queries: They stay `labelled`; stay with the label `zero`, as in the paper; or are `dropped`.

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> pooled_least_squares().generalization(linear_tasks(jnp.ones((1, 4))), 1).total.tolist()
        [3.0]
    """
    return PooledLeastSquares(checks.one_of("past_queries", past_queries, PAST_QUERIES))
