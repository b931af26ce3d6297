"""The weight that masked linear attention gives each task's examples, with or without decay.

A query at position n gives the key at position i the weight g^(n - i) / Z_n, where Z_n = 1 + g + ... + g^(n - 1).
Every distance is summed from block lengths, never subtracted from positions, which would cost float32 its digits.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric

# Stands in for infinitely many examples: its reciprocal vanishes beside 1 in float64, and its square fits float32.
_UNBOUNDED = 2.0**60
_SERIES = [1 / math.factorial(power + 1) for power in reversed(range(18))]


class TokenWeights(NamedTuple):
    """For each query (rows) and task (columns): the sum of the weights of its examples, and of their squares."""

    sums: Float[Array, "queries T"]
    squares: Float[Array, "queries T"]


def checked_counts(num_examples: Numeric, num_tasks: int, dtype: Any) -> Float[Array, " T"]:
    counts = checks.checked("num_examples", num_examples, "at least 0", lambda m: m >= 0, dtype=dtype)
    return checks.per_task("num_examples", jnp.where(counts > _UNBOUNDED, _UNBOUNDED, counts), num_tasks)


def checked_decay(decay: Numeric, dtype: Any = None) -> Array:
    return checks.checked("decay", decay, "above 0 and at most 1", lambda g: (g > 0) & (g <= 1), ndim=(0,), dtype=dtype)


def log_decay(decay: Numeric, dtype: Any) -> Array:
    # A concrete decay takes its logarithm in float64: rounding 0.999999 to float32 first would move it by 1%.
    value = checked_decay(decay, dtype)
    return jnp.log(value) if checks.is_traced(decay) else jnp.asarray(np.log(np.asarray(decay, float)), dtype)


def scaled_expm1(count: Array, rate: Array) -> Array:
    """Returns expm1(count * rate) / rate, with all derivatives right at and near rate 0."""
    exponent = count * rate
    near = exponent > -1
    series = jnp.polyval(jnp.asarray(_SERIES, exponent.dtype), jnp.where(near, exponent, 0), unroll=len(_SERIES))
    return jnp.where(near, count * series, jnp.expm1(exponent) / jnp.where(near, -1, rate))


def geometric_sum(count: Array, rate: Array) -> Array:
    """Returns Z = (1 - g^count) / (1 - g), where rate = log g. The count may be fractional."""
    return scaled_expm1(count, rate) / scaled_expm1(jnp.ones_like(rate), rate)


def _weights(counts: Array, distance: Array, position: Array, rate: Array) -> TokenWeights:
    """The weights of blocks whose last example lies `distance` before a query at `position`."""
    nearest = jnp.exp(distance * rate) / geometric_sum(position, rate)
    return TokenWeights(nearest * geometric_sum(counts, rate), nearest * geometric_sum(counts, 2 * rate) * nearest)


def _later(blocks: Array) -> Array:
    """Sums what follows each entry of the last axis."""
    shifted = jnp.concatenate([blocks[..., 1:], jnp.zeros_like(blocks[..., :1])], axis=-1)
    return jax.lax.cumsum(shifted, axis=blocks.ndim - 1, reverse=True)


class Blocks(NamedTuple):
    """A prompt: each task's examples, the logarithm of the decay, and what becomes of past queries."""

    counts: Float[Array, " T"]
    rate: Array
    past_queries: str = "zero"

    @property
    def stays(self) -> int:
        return int(self.past_queries != "dropped")

    @property
    def labelled(self) -> Float[Array, " T"]:
        """Each block's labelled points, once its query is past."""
        return self.counts + int(self.past_queries == "labelled")

    @property
    def lengths(self) -> Float[Array, " T"]:
        return self.counts + self.stays


def at_own_query(blocks: Blocks) -> TokenWeights:
    own = jnp.eye(len(blocks.counts), dtype=blocks.counts.dtype)
    past = jnp.tril(jnp.ones_like(own), -1)
    lengths = past * blocks.lengths[None] + own * blocks.counts[None]
    distance = _later(lengths) + past * int(blocks.past_queries == "zero") + 1
    labelled = past * blocks.labelled[None] + own * blocks.counts[None]
    return _weights(labelled, distance, lengths.sum(axis=1, keepdims=True) + 1, blocks.rate)


def at_final_query(blocks: Blocks) -> TokenWeights:
    distance = _later(blocks.lengths[None]) + int(blocks.past_queries == "zero") + 1
    return _weights(blocks.labelled[None], distance, blocks.lengths.sum() + 1, blocks.rate)


def alone(blocks: Blocks) -> TokenWeights:
    """The weights when each task is the only one in its prompt."""
    weights = _weights(blocks.counts, jnp.ones_like(blocks.counts), blocks.counts + 1, blocks.rate)
    return TokenWeights(jnp.diag(weights.sums), jnp.diag(weights.squares))


def change(blocks: Blocks) -> TokenWeights:
    """The final query's weights minus those of each task's own query, token by token."""
    own, final = at_own_query(blocks), at_final_query(blocks)
    steps, total = _later(blocks.lengths) + blocks.stays, geometric_sum(blocks.lengths.sum() + 1, blocks.rate)
    # What task t's query saw shrinks by the share of attention that the points after it take.
    lost = (geometric_sum(steps, blocks.rate) / total)[:, None]
    # With its true label, that query is itself a point that only the final query sees.
    new = jnp.diag(jnp.exp(steps * blocks.rate) / total * int(blocks.past_queries == "labelled"))
    seen = jnp.tri(len(blocks.counts), dtype=bool)
    return TokenWeights(
        jnp.where(seen, new - lost * own.sums, final.sums),
        jnp.where(seen, new**2 + lost**2 * own.squares, final.squares),
    )


def after_any_of(
    earlier: Float[Array, "sets T"], own: Float[Array, "sets T"], blocks: Blocks
) -> tuple[TokenWeights, TokenWeights]:
    """`at_own_query` and `change` without decay, where only the set of earlier tasks matters. Both are 0-1 masks."""
    seen = earlier * blocks.labelled[None] + own * blocks.counts[None]
    weight = 1 / (jnp.sum(earlier * blocks.lengths[None] + own * blocks.counts[None], axis=1, keepdims=True) + 1)
    final, unseen = 1 / (blocks.lengths.sum() + 1), blocks.labelled[None] - seen
    shift = final - weight
    return TokenWeights(seen * weight, seen * weight**2), TokenWeights(
        seen * shift + unseen * final, seen * shift**2 + unseen * final**2
    )
