"""The weight that masked linear attention gives each task's examples, with or without decay.

A query at position n gives the key at position i the weight g^(n - i) / Z_n, where Z_n = 1 + g +
... + g^(n - 1). Every distance is summed from block lengths, never subtracted from positions, which
would cost float32 its digits.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.pytrees import pytree

# Stands in for infinitely many examples: its reciprocal vanishes beside 1 in float64, and its
# square fits float32.
_UNBOUNDED = 2.0**60
_SERIES = [1 / math.factorial(power + 1) for power in reversed(range(18))]


class TokenWeights(NamedTuple):
    """For each query (rows) and task (columns): the sum of the weights of its examples, and of
    their squares.
    """

    sums: Float[Array, "queries T"]
    squares: Float[Array, "queries T"]


def _bounded_counts(num_examples: Numeric, dtype: Any) -> Array:
    counts = checks.checked(
        "num_examples", num_examples, "at least 0", lambda m: m >= 0, dtype=dtype
    )
    xp = checks.array_module(counts)
    return checks.on_device(
        xp.where(xp.asarray(counts) > _UNBOUNDED, _UNBOUNDED, counts).astype(dtype)
    )


def checked_counts(num_examples: Numeric, num_tasks: int, dtype: Any) -> Float[Array, " T"]:
    return checks.per_task("num_examples", _bounded_counts(num_examples, dtype), num_tasks)


def checked_decay(decay: Numeric, dtype: Any = None) -> Array:
    return checks.checked(
        "decay",
        decay,
        "above 0 and at most 1",
        lambda g: (g > 0) & (g <= 1),
        ndim=(0,),
        dtype=dtype,
    )


def log_decay(decay: Numeric, dtype: Any) -> Array:
    # A concrete decay takes its logarithm in float64: rounding 0.999999 to float32 first would move
    # it by 1%.
    value = checked_decay(decay, dtype)
    return (
        jnp.log(value)
        if checks.is_traced(decay)
        else checks.on_device(np.log(np.asarray(decay, float)).astype(dtype))
    )


def scaled_expm1(count: Array, rate: Array) -> Array:
    """Returns expm1(count * rate) / rate, with all derivatives right at and near rate 0."""
    exponent = count * rate
    near = exponent > -1
    series = jnp.polyval(
        jnp.asarray(_SERIES, exponent.dtype), jnp.where(near, exponent, 0), unroll=len(_SERIES)
    )
    return jnp.where(near, count * series, jnp.expm1(exponent) / jnp.where(near, -1, rate))


def _later(blocks: Array) -> Array:
    """Sums what follows each entry of the last axis."""
    shifted = jnp.concatenate([blocks[..., 1:], jnp.zeros_like(blocks[..., :1])], axis=-1)
    return jax.lax.cumsum(shifted, axis=blocks.ndim - 1, reverse=True)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """A prompt: each task's examples, the decay, and what becomes of past queries.

    Attributes:
        counts: Each task's examples, in units of which one point is `point`.
        point: 1, or 1 / M where all tasks share an M. Their shares of the prompt then depend on M
            through this one number. Otherwise the derivative by a large M would be a difference of
            terms a million times its size.
        rate: The logarithm of the decay; None without one.
    """

    counts: Float[Array, " T"]
    point: Float[Array, ""]
    rate: Float[Array, ""] | None
    past_queries: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def checked(
        cls,
        num_examples: Numeric,
        num_tasks: int,
        dtype: Any,
        past_queries: str = "zero",
        decay: Numeric = 1.0,
    ) -> Self:
        counts = _bounded_counts(num_examples, dtype)
        is_undecayed = not checks.is_traced(decay) and np.ndim(decay) == 0 and decay == 1
        rate = None if is_undecayed else log_decay(decay, dtype)
        xp = checks.array_module(counts, rate)
        unit = xp.ones((), dtype)
        relative = counts
        if counts.ndim == 0:
            # A decay that fades within one block sets a scale of its own, and M is then no natural
            # unit.
            m = xp.asarray(counts)
            is_unit = (m > 1) & (True if rate is None else m * xp.asarray(rate) > -1)
            unit = xp.where(is_unit, m, 1)
            relative = xp.where(is_unit, 1, m)
        return cls(
            checks.per_task("num_examples", relative, num_tasks),
            checks.on_device(1 / unit),
            rate,
            past_queries,
        )

    def with_counts(self, counts: Float[Array, " T"]) -> Self:
        """Returns the same decay and layout, with each task's own number of examples."""
        own = checked_counts(counts, len(self.counts), self.point.dtype)
        return dataclasses.replace(self, counts=own, point=jnp.ones_like(self.point))

    @property
    def query(self) -> Array:
        """The length of a past query."""
        return self.point * int(self.past_queries != "dropped")

    @property
    def zero_query(self) -> Array:
        """The length of a past query that has the label 0."""
        return self.point * int(self.past_queries == "zero")

    @property
    def labelled(self) -> Float[Array, " T"]:
        """Each block's labelled points, once its query is past."""
        return self.counts + self.point * int(self.past_queries == "labelled")

    @property
    def lengths(self) -> Float[Array, " T"]:
        return self.counts + self.query

    def faded(self, distance: Array) -> Array:
        """Returns g^distance."""
        return (
            jnp.ones_like(distance)
            if self.rate is None
            else jnp.exp(distance * (self.rate / self.point))
        )

    def mass(self, length: Array, power: int = 1) -> Array:
        """Returns Z, the sum of g^(power k) over the last `length` points, which may
        be fractional.
        """
        if self.rate is None:
            return length
        rate = power * self.rate
        return scaled_expm1(length, rate / self.point) / scaled_expm1(jnp.ones_like(rate), rate)

    def weights(self, counts: Array, distance: Array, position: Array) -> TokenWeights:
        """Returns the weights of blocks whose last example lies `distance` before a query at
        `position`.
        """
        nearest = self.faded(distance) / self.mass(position)
        return TokenWeights(
            nearest * self.mass(counts), nearest * self.mass(counts, 2) * nearest * self.point
        )


def at_own_query(blocks: Blocks) -> TokenWeights:
    own = jnp.eye(len(blocks.counts), dtype=blocks.counts.dtype)
    past = jnp.tril(jnp.ones_like(own), -1)
    lengths = past * blocks.lengths[None] + own * blocks.counts[None]
    distance = _later(lengths) + past * blocks.zero_query + blocks.point
    labelled = past * blocks.labelled[None] + own * blocks.counts[None]
    return blocks.weights(labelled, distance, lengths.sum(axis=1, keepdims=True) + blocks.point)


def at_final_query(blocks: Blocks) -> TokenWeights:
    distance = _later(blocks.lengths[None]) + blocks.zero_query + blocks.point
    return blocks.weights(blocks.labelled[None], distance, blocks.lengths.sum() + blocks.point)


def alone(blocks: Blocks) -> TokenWeights:
    """The weights when each task is the only one in its prompt."""
    weights = blocks.weights(blocks.counts, blocks.point, blocks.counts + blocks.point)
    return TokenWeights(jnp.diag(weights.sums), jnp.diag(weights.squares))


def change(blocks: Blocks) -> TokenWeights:
    """The final query's weights minus those of each task's own query, token by token."""
    own = at_own_query(blocks)
    final = at_final_query(blocks)
    steps = _later(blocks.lengths) + blocks.query
    total = blocks.mass(blocks.lengths.sum() + blocks.point)
    # What task t's query saw shrinks by the share of attention that the points after it take.
    lost = (blocks.mass(steps) / total)[:, None]
    # With its true label, that query is itself a point that only the final query sees.
    new = jnp.diag(
        blocks.faded(steps) / total * blocks.point * int(blocks.past_queries == "labelled")
    )
    seen = jnp.tri(len(blocks.counts), dtype=bool)
    return TokenWeights(
        jnp.where(seen, new - lost * own.sums, final.sums),
        jnp.where(seen, new**2 + lost**2 * own.squares, final.squares),
    )


def after_any_of(
    earlier: Float[Array, "sets T"], own: Float[Array, "sets T"], blocks: Blocks
) -> tuple[TokenWeights, TokenWeights]:
    """`at_own_query` and `change` without decay, where only the set of earlier tasks matters.

    Both are 0-1 masks.
    """
    seen = earlier * blocks.labelled[None] + own * blocks.counts[None]
    before = jnp.sum(
        earlier * blocks.lengths[None] + own * blocks.counts[None], axis=1, keepdims=True
    )
    weight = 1 / (before + blocks.point)
    final = 1 / (blocks.lengths.sum() + blocks.point)
    shift = final - weight
    unseen = blocks.labelled[None] - seen
    at_own = TokenWeights(seen * weight, seen * weight**2 * blocks.point)
    return at_own, TokenWeights(
        seen * shift + unseen * final, (seen * shift**2 + unseen * final**2) * blocks.point
    )
