"""The exact moments of the gated delta rule's state, for Gaussian inputs of mean 0 and linear
tasks.

    w <- g w + rate (y - g w . x) k          k = x, or x / |x|^2 if normalised

With P = k x', u = g E[w] - w_s and U = g^2 Cov(w) + u u', one example of task s gives

    E[w]   <- w_s + (I - rate E[P]) u Cov(w) <- g^2 (Cov(w) - rate (E[P] Cov(w) + Cov(w) E[P])) +
    rate^2 (E[P U P'] - E[P] u u' E[P] + noise_s^2 E[k k'])

`any_covariances` takes these steps one by one. Where the inputs' covariance is a multiple of the
identity only the trace of Cov(w) matters, and `isotropic` takes any number of steps at once.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base.linalg import cholesky_and_inverse, einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.theory.results import SequenceErrors

# Counts are read bit by bit. An infinite one stands for this power of two.
COUNT_BITS = 40
MOST_SINGLE_STEPS = 2**20
_LOG_NODES = np.arange(-20, 40.25, 0.5)
_LOG_STEP = 0.5


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A checked delta rule, and what becomes of past queries.

    `leak` is 1 - decay, which keeps its digits.
    """

    rate: Float[Array, ""]
    leak: Float[Array, ""]
    normalized: bool = dataclasses.field(metadata={"static": True})
    past_queries: str = dataclasses.field(metadata={"static": True})

    @property
    def query_steps(self) -> int:
        return int(self.past_queries != "dropped")

    @property
    def query_label(self) -> int:
        """A query with the label 0 is an example of the task with no weights and no noise."""
        return int(self.past_queries == "labelled")


class _Factor(NamedTuple):
    """A number with its distance from 1, so that neither a power near 1 nor one near 0 loses its
    digits.
    """

    value: Array
    excess: Array

    def times(self, other: "_Factor") -> "_Factor":
        excess = self.excess + other.excess + self.excess * other.excess
        return _Factor(jnp.where(abs(excess) < 0.5, 1 + excess, self.value * other.value), excess)


def _powers_and_sums(
    excesses: Float[Array, " 4"], count: Array
) -> tuple[_Factor, Float[Array, " 4"]]:
    """For x = 1 + excess, and q the first such x: returns x^n, and the sum of q^(n-1-k) x^k over k
    < n.
    """
    base = _Factor(1 + excesses, excesses)

    def append_bit(
        found: tuple[_Factor, Array], place: Array
    ) -> tuple[tuple[_Factor, Array], None]:
        powers = found[0].times(found[0])
        sums = found[1] * (found[0].value[0] + found[0].value)
        one_more = powers.times(base), sums * base.value[0] + powers.value
        is_set = jnp.floor(count / place) % 2 == 1
        return jax.tree.map(
            lambda more, same: jnp.where(is_set, more, same), one_more, (powers, sums)
        ), None

    zeros = jnp.zeros_like(excesses)
    places = 2.0 ** np.arange(COUNT_BITS, -1, -1)
    return jax.lax.scan(
        append_bit, (_Factor(zeros + 1, zeros), zeros), jnp.asarray(places, excesses.dtype)
    )[0]


def isotropic(
    rule: Rule,
    inner: Callable[[Array, Array], Array],
    scale: Array,
    dims: int,
    noise: Array,
    counts: Array,
) -> SequenceErrors:
    """For the covariance `scale` I. A vector is a mixture of the T tasks' weights, and `inner`
    multiplies two.
    """
    g = 1 - rule.leak
    rate = rule.rate
    # E[P] = gain I, E[P' P] - E[P]^2 = spread I, and the trace of E[k k'].
    if rule.normalized:
        gain = rate / dims
        spread = rate**2 * (dims - 1) / dims**2
        key_power = rate**2 / (scale * max(dims - 2, 1))
    else:
        gain = rate * scale
        spread = (rate * scale) ** 2 * (dims + 1)
        key_power = rate**2 * scale * dims
    # Each step multiplies the mean's distance from where it settles by 1 - pull, and the variance
    # by 1 + growth.
    pull = rule.leak + g * gain
    growth = pull * (pull - 2) + g**2 * spread
    excesses = jnp.stack([growth, jnp.zeros_like(pull), -pull, pull * (pull - 2)])

    def advance(
        mean: Array, variance: Array, weights: Array, noise: Array, count: Array
    ) -> tuple[Array, ...]:
        powers, sums = _powers_and_sums(excesses, count)
        settled = gain / pull * weights
        lasting = -rule.leak / pull * weights
        fading = g * (mean - settled)
        misses = (
            inner(lasting, lasting) * sums[1]
            + 2 * inner(lasting, fading) * sums[2]
            + inner(fading, fading) * sums[3]
        )
        noisy = noise * key_power * sums[1]
        mean = powers.value[2] * mean - powers.excess[2] * settled
        return mean, powers.value[0] * variance + spread * misses + noisy, powers.value[2]

    def block(
        state: tuple[Array, Array], task: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        weights, noise, count = task
        mean, variance, kept = advance(*state, weights, noise, count)
        label = rule.query_label
        *after, kept_by_query = advance(
            mean, variance, label * weights, label * noise, 0 * count + rule.query_steps
        )
        return (after[0], after[1]), (mean, variance, kept, kept_by_query)

    each = jnp.eye(len(counts), dtype=counts.dtype)
    (mean, variance), (means, variances, kept, kept_by_query) = jax.lax.scan(
        block, (0 * counts, 0 * counts[0]), (each, noise, counts)
    )
    is_later = np.tri(len(counts), k=-1, dtype=bool).T
    surviving = kept_by_query * jnp.prod(
        jnp.where(is_later, (kept * kept_by_query)[None], 1), axis=1
    )
    square = jax.vmap(lambda vector: inner(vector, vector))
    return SequenceErrors(
        generalization=noise + scale * (variances + square(means - each)),
        forgetting=scale
        * (variance + (1 - 2 * surviving) * variances + square(mean[None] - means)),
        final_error=noise + scale * (variance + square(mean[None] - each)),
    )


class _KeyMoments(NamedTuple):
    """E[P] = sum_r weights_r B_r, and E[P U P'] = sum_r weights_r (2 B_r U B_r + tr(B_r U) B_r)."""

    matrices: Float[Array, "nodes d d"]
    weights: Float[Array, " nodes"]
    key_moment: Float[Array, "d d"]


def _key_moments(covariance: Float[Array, "d d"], normalized: bool) -> _KeyMoments:
    if not normalized:
        return _KeyMoments(covariance[None], jnp.ones(1, covariance.dtype), covariance)
    # 1 / |x|^2 is the integral of exp(-r |x|^2), under which x is Gaussian again. This is the
    # trapezoid rule in log r.
    size = jnp.trace(covariance)
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)

    def at(log_r: Array) -> tuple[Array, Array]:
        scaled = jnp.exp(log_r) * covariance / size
        factor, inverse = cholesky_and_inverse(identity + 2 * scaled)
        return matmul(inverse.T, matmul(inverse, scaled)), -jnp.sum(jnp.log(jnp.diag(factor)))

    log_nodes = jnp.asarray(_LOG_NODES, covariance.dtype)
    matrices, log_weights = jax.lax.map(jax.checkpoint(at), log_nodes)
    key_moment = einsum("r,rij->ij", _LOG_STEP * jnp.exp(log_weights + log_nodes), matrices) / size
    return _KeyMoments(matrices, _LOG_STEP * jnp.exp(log_weights), key_moment)


def _repeated(step: Callable[[Any], Any], state: Any, count: Array, most: int | None) -> Any:
    """Applies `step` `count` times. `most` bounds that, if a bound is known."""
    if most is None:
        # JAX's own loop of unknown length has no reverse-mode gradient. Imported here, as it is
        # slow to load.
        from equinox.internal import while_loop

        options: dict[str, Any] = {
            "max_steps": MOST_SINGLE_STEPS,
            "kind": "checkpointed",
            "checkpoints": 32,
        }
        return while_loop(
            lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[1])), (0 * count, state), **options
        )[1]

    def step_if_due(state: Any, number: Array) -> tuple[Any, None]:
        return jax.lax.cond(number < count, step, lambda same: same, state), None

    # In two levels, so that a gradient keeps only about the root of the steps in memory.
    side = math.isqrt(max(most - 1, 0)) + 1
    stretch = jax.checkpoint(lambda state, numbers: jax.lax.scan(step_if_due, state, numbers))
    return jax.lax.scan(stretch, state, jnp.arange(side**2, dtype=count.dtype).reshape(side, side))[
        0
    ]


def any_covariances(
    rule: Rule, weights: Array, covariances: Array, noise: Array, counts: Array, most: int | None
) -> SequenceErrors:
    """`covariances` is `[T, d, d]`, or `[1, d, d]` for all tasks.

    `most` is the largest count, if it is known. A gradient computes each step and block again,
    as their products hold a matrix for every node of the integral.
    """
    (num_tasks, dims) = weights.shape
    g = 1 - rule.leak
    rate = rule.rate
    moments = jax.lax.map(lambda covariance: _key_moments(covariance, rule.normalized), covariances)

    def block(state: tuple[Array, ...], task: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        matrices, shares, key_moment = jax.tree.map(
            lambda each: each[task % len(covariances)], moments
        )
        gain = rate * einsum("r,rij->ij", shares, matrices)

        @jax.checkpoint
        def step(state: tuple[Array, ...], label: int = 1) -> tuple[Array, ...]:
            """`kept` is what the block so far has multiplied any earlier deviation of
            the state by.
            """
            mean, spread, kept = state
            miss = g * mean - label * weights[task]
            second = g**2 * spread + jnp.outer(miss, miss)
            moved = matmul(gain, miss)
            pulled = matmul(gain, spread)
            halves = matmul(matrices, second)
            fourth = 2 * einsum("r,rij,rjk->ik", shares, halves, matrices)
            fourth += einsum("r,rij->ij", shares * einsum("rii->r", halves), matrices)
            fourth += label * noise[task] * key_moment
            spread = (
                g**2 * (spread - pulled - pulled.T) + rate**2 * fourth - jnp.outer(moved, moved)
            )
            return g * mean - moved, (spread + spread.T) / 2, g * (kept - matmul(gain, kept))

        identity = jnp.eye(dims, dtype=weights.dtype)
        mean, spread, kept = _repeated(step, (*state, identity), counts[task], most)
        *after, kept_by_query = (
            step((mean, spread, identity), rule.query_label)
            if rule.query_steps
            else (mean, spread, identity)
        )
        return tuple(after), (mean, spread, kept, kept_by_query)

    start: tuple[Array, ...] = jnp.zeros_like(weights[0]), jnp.zeros_like(covariances[0])
    (mean, spread), (means, spreads, *factors) = jax.lax.scan(
        jax.checkpoint(block), start, jnp.arange(num_tasks)
    )

    def back_through(later: Array, factors: list[Array]) -> tuple[Array, Array]:
        since_query = matmul(later, factors[1])
        return matmul(since_query, factors[0]), since_query

    surviving = jax.lax.scan(
        back_through, jnp.eye(dims, dtype=weights.dtype), factors, reverse=True
    )[1]

    def mean_square(gaps: Array, spreads: Array) -> Array:
        return jnp.sum(covariances * (spreads + gaps[:, :, None] * gaps[:, None, :]), axis=(1, 2))

    return SequenceErrors(
        generalization=noise + mean_square(means - weights, spreads),
        forgetting=mean_square(
            mean[None] - means, spread[None] + spreads - 2 * matmul(surviving, spreads)
        ),
        final_error=noise + mean_square(mean[None] - weights, spread[None]),
    )
