"""The exact errors of one minimum-norm least-squares fit to all labelled points before a query.

With n_s points of task s, n in all, P = (1/2) sum_sr n_s n_r |w_s - w_r|^2 and the noise's sum V =
sum_s n_s s2_s:

    bias     = |sum_s n_s w_s / max(n, d) - w_t|^2 variance = P ((d+1) n^2 - (d+5) n + 2(d+1)) /
    (n^2 (n+2)(n-1)(n-d-1)) + V d / (n (n-d-1))        for n > d + 1 variance = (d-n) sum_s n_s
    |w_s|^2 / d^2 + (P (2d-1-n) / d^2 + V) / (d-n-1)                      for n < d - 1

In between, the variance is infinite unless P = V = 0. Banayeeanzade et al. (2025) have the case n <
d - 1.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import cholesky_and_inverse, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.predictors.predictor import Predictor, Scope
from iccl_jax._src.predictors.reordering import OrderErrors, PlacementCost
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.prompts import PAST_QUERIES
from iccl_jax._src.tasks.rounding import require_digits
from iccl_jax._src.tasks.tasks import LinearTasks, Tasks, require_solvable
from iccl_jax._src.theory.results import Risk
from iccl_jax._src.theory.token_weights import Blocks

# Tasks that differ by less than this many roundings count as identical.
_ROUNDINGS = 16


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Geometry:
    """Everything in the norm of the covariance.

    `random` is the covariance of the weights' random parts.
    """

    weights: Float[Array, "T coordinates"]
    random: Float[Array, "T T"]
    norms: Float[Array, " T"]
    distances: Float[Array, "T T"]
    noise: Float[Array, " T"]
    is_isotropic: Array
    dims: int = dataclasses.field(metadata={"static": True})


def _geometry(tasks: Tasks) -> _Geometry:
    covariance = tasks.covariance
    raw = tasks.linear_part()
    factor = cholesky_and_inverse(covariance)[0]
    random = jnp.zeros((len(tasks), len(tasks)), raw.dtype)
    if isinstance(tasks, PriorTasks):
        random = tasks.task_covariance * jnp.sum(covariance * tasks.weight_covariance)
    # A concrete singular covariance was refused before. Rounding can leave a traced one with a
    # factor.
    pivots = jnp.diag(factor) ** 2 / jnp.diag(covariance)
    factor = checks.nan_unless(pivots.min() > 4 * jnp.finfo(raw.dtype).eps, factor)
    weights = matmul(raw, factor)
    spread = jnp.diag(random)
    distances = jnp.sum((weights[:, None] - weights[None]) ** 2, axis=-1) + (
        spread[:, None] + spread[None] - 2 * random
    )
    scale = jnp.trace(covariance) / tasks.dims
    departure = jnp.abs(covariance - scale * jnp.eye(tasks.dims, dtype=raw.dtype)).max()
    is_isotropic = departure <= _ROUNDINGS * jnp.finfo(raw.dtype).eps * scale
    norms = jnp.sum(weights**2, axis=1) + spread
    return _Geometry(
        weights, random, norms, distances, tasks.noise_std**2, is_isotropic, tasks.dims
    )


class _Outcome(NamedTuple):
    """`points` precede each query, and the risk is NaN unless that number `is_known` to have a
    formula.
    """

    risk: Risk
    points: Array
    is_known: Array


def _outcome(
    geometry: _Geometry,
    counts: Float[Array, "queries T"],
    zeros: Array,
    point: Array,
    targets: Float[Array, "queries T"],
) -> _Outcome:
    """`zeros` are past queries labelled 0: points of a noiseless task with w = 0. One point has the
    length `point`.
    """
    d = geometry.dims
    length = counts.sum(axis=1) + zeros
    # Rounding must not move a whole number of points across d - 1 or d + 1.
    n = length / point
    n += jax.lax.stop_gradient(
        jnp.where(abs(jnp.round(n) - n) < 4 * jnp.finfo(n.dtype).eps * n, jnp.round(n) - n, 0)
    )
    # Counts over max(n, d) keep the gradient right at n = 0, and everything finite as n grows.
    size = jnp.where(n > d, length, d * point)
    shares = counts / size[:, None]
    signal = matmul(shares, geometry.norms)
    noise = matmul(shares, geometry.noise)
    spread = (
        jnp.sum(matmul(shares, geometry.distances) * shares, axis=1) / 2 + zeros / size * signal
    )
    gaps = shares - targets
    bias = jnp.sum(matmul(gaps, geometry.weights) ** 2, axis=1) + jnp.sum(
        matmul(gaps, geometry.random) * gaps, axis=1
    )

    # Each branch gets a harmless n where it is not taken, or its gradient would spoil the others'.
    is_under = n < d - 1
    is_over = n > d + 1
    few = jnp.where(is_under, n, d - 2)
    many = jnp.where(is_over, n, d + 2)
    under = (spread * (2 * d - 1 - few) + noise * d) / (d - few - 1)
    cubic = (d + 1 - (d + 5) / many + 2 * (d + 1) / many / many) / (1 + 2 / many) / (1 - 1 / many)
    over = (spread * cubic + noise * d) / (many - d - 1)
    # In one dimension the pole of the spread's term cancels, and only noise makes the error
    # infinite.
    is_tame = (d == 1) & (n >= 1)
    rounding = (_ROUNDINGS * jnp.finfo(n.dtype).eps) ** 2 * signal
    is_infinite = noise + jnp.where(is_tame, 0, spread) > rounding
    between = jnp.where(is_infinite, jnp.inf, jnp.where(is_tame, 2 * spread / (n + 2), 0))
    unseen_dimensions = jnp.where(n > d, 0, d - n)
    variance = unseen_dimensions / d * signal + jnp.where(
        is_under, under, jnp.where(is_over, over, between)
    )

    is_known = geometry.is_isotropic | (n == 0) | (n >= d)
    irreducible = matmul(targets, geometry.noise)
    variance = checks.nan_unless(is_known, variance)
    bias = checks.nan_unless(is_known, bias)
    return _Outcome(Risk(irreducible, variance, bias, irreducible + variance + bias), n, is_known)


def _after(geometry: _Geometry, blocks: Blocks, earlier: Array, own: Array) -> _Outcome:
    counts = earlier * blocks.labelled[None] + own * blocks.counts[None]
    return _outcome(geometry, counts, earlier.sum(axis=1) * blocks.zero_query, blocks.point, own)


def _cost_after(geometry: _Geometry, blocks: Blocks, earlier: Array, own: Array) -> Array:
    return _after(geometry, blocks, earlier, own).risk.total


def _geometry_after(tasks: Tasks, lengths: Array, blocks: Blocks) -> _Geometry:
    """Below d points the formula holds only at multiples of the identity, so it has no derivative
    by a covariance.
    """
    points = lengths / blocks.point
    is_short = jnp.any((points > 0) & (points < tasks.dims - 1e-3))
    return _geometry(
        dataclasses.replace(tasks, covariance=checks.without_derivative(tasks.covariance, is_short))
    )


@formula_jit
def _at_own_queries(tasks: Tasks, blocks: Blocks) -> _Outcome:
    own = jnp.eye(len(tasks), dtype=blocks.counts.dtype)
    return _after(
        _geometry_after(tasks, jnp.cumsum(blocks.lengths) - blocks.query, blocks),
        blocks,
        jnp.tril(jnp.ones_like(own), -1),
        own,
    )


@formula_jit
def _at_final_query(tasks: Tasks, blocks: Blocks) -> _Outcome:
    return _after_all(_geometry_after(tasks, blocks.lengths.sum(), blocks), blocks)


def _after_all(geometry: _Geometry, blocks: Blocks) -> _Outcome:
    own = jnp.eye(len(blocks.counts), dtype=blocks.counts.dtype)
    zeros = jnp.full(len(own), len(own) * blocks.zero_query)
    return _outcome(
        geometry, jnp.broadcast_to(blocks.labelled, own.shape), zeros, blocks.point, own
    )


def _generalization_in_order(
    geometry: _Geometry, blocks: Blocks, order: Array, counts: Array
) -> Array:
    own = jax.nn.one_hot(order, len(order), dtype=blocks.point.dtype)
    return _cost_after(geometry, blocks.with_counts(counts), jnp.cumsum(own, axis=0) - own, own)


def _final_error_in_order(
    geometry: _Geometry, blocks: Blocks, order: Array, counts: Array
) -> Array:
    return _after_all(geometry, blocks.with_counts(counts)).risk.total[order]


@formula_jit
def _compressed_geometry(tasks: Tasks) -> _Geometry:
    geometry = _geometry(tasks)
    return dataclasses.replace(geometry, weights=jnp.linalg.qr(geometry.weights.T, mode="r").T)


def _known_risk(outcome: _Outcome, dims: int) -> Risk:
    if not checks.is_traced(outcome.is_known) and not np.all(np.asarray(outcome.is_known)):
        points = np.asarray(outcome.points)[~np.asarray(outcome.is_known)][0]
        raise InputError(
            f"A query has {points:g} points before it, fewer than the {dims} dimensions. There "
            "least squares has a formula only if the covariance is a multiple of the identity. "
            f"Give every task at least {dims} examples."
        )
    return outcome.risk


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class PooledLeastSquares(Predictor):
    """Predicts the errors of `least_squares()`. Make it with `pooled_least_squares`."""

    past_queries: str = dataclasses.field(metadata={"static": True})

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns the error at each task's own query."""
        blocks = self._blocks(tasks, num_examples)
        return _known_risk(_at_own_queries(tasks, blocks), tasks.dims)

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns the error on each task at a query after all tasks. No order changes it."""
        blocks = self._blocks(tasks, num_examples)
        return _known_risk(_at_final_query(tasks, blocks), tasks.dims)

    @property
    def description(self) -> str:
        return "least squares on all earlier points"

    @property
    def ignores_earlier_order(self) -> bool:
        return True

    @property
    def scope(self) -> Scope:
        return Scope(
            infinity_cause="follows about d points, where least squares has no finite mean"
        )

    def in_any_order(self, metric: str, tasks: Tasks) -> OrderErrors:
        blocks = self._blocks(tasks, np.zeros(len(tasks)))
        errors = _final_error_in_order if metric == "final_error" else _generalization_in_order
        return jax.tree_util.Partial(errors, _compressed_geometry(tasks), blocks)

    def placement_cost(
        self, metric: str, tasks: Tasks, counts: Real[np.ndarray, " T"]
    ) -> PlacementCost:
        blocks = self._blocks(tasks, counts)
        return jax.tree_util.Partial(_cost_after, _compressed_geometry(tasks), blocks)

    def _blocks(self, tasks: Tasks, num_examples: Numeric) -> Blocks:
        if not isinstance(require_solvable(tasks), LinearTasks):
            raise InputError(
                "pooled_least_squares has a formula only for linear tasks. Measure others with "
                "evaluate."
            )
        require_digits(tasks)
        return Blocks.checked(num_examples, len(tasks), tasks.covariance.dtype, self.past_queries)


def pooled_least_squares(*, past_queries: str = "dropped") -> PooledLeastSquares:
    """Returns the predictor of least squares on all earlier points, which a GPT-2 trained on single
    tasks resembles.

    The error is infinite where d - 1 to d + 1 points precede a query, unless they come from one
    noiseless task. With fewer points than dimensions the covariance must be a multiple of the
    identity, and the gradient by it is NaN.

    Args:
        past_queries: They are `dropped`; stay `labelled`; or stay with the label `zero`, as in the
            paper.

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> pooled_least_squares().generalization(linear_tasks(jnp.ones((1, 4))), 1).total.tolist()
        [3.0]
    """
    return PooledLeastSquares(checks.one_of("past_queries", past_queries, PAST_QUERIES))
