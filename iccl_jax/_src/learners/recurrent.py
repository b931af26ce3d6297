"""Learners that carry a state along the prompt, and so can let go of an old task."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum, matmul, ridge_solution
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Learner, ProbingLearner, checked_prompts
from iccl_jax._src.learners.kalman import Posterior, log_likelihood, updated
from iccl_jax._src.predictors.delta_layer import checked_rate
from iccl_jax._src.theory.token_weights import checked_decay

# The exact filter keeps a d by d covariance for every point at which the current task may have
# begun.
_MAX_FILTER_ENTRIES = 2**26


class LinearRecurrence(ProbingLearner):
    """A learner whose state gives linear weights."""

    is_light = True

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        inputs, labels = checked_prompts(xs, ys)
        return jnp.sum(_weights_before(self, inputs, labels, None) * inputs, axis=-1)

    def weights_before(self, xs: Array, ys: Array) -> Float[Array, "batch points d"]:
        """Returns the weights with which it predicts each point."""
        return _weights_before(self, xs, ys, None)

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        return einsum("bqd,bqkd->bqk", _weights_before(self, xs, ys, positions), probes)

    def _start(self, xs: Float[Array, "points d"]) -> Any:
        raise NotImplementedError

    def _step(self, state: Any, x: Float[Array, " d"], y: Array) -> Any:
        """Returns the state after a point."""
        raise NotImplementedError

    def _weights(self, state: Any) -> Float[Array, " d"]:
        """Returns the linear weights that a state predicts with."""
        raise NotImplementedError


@light_jit
def _weights_before(
    learner: LinearRecurrence, xs: Array, ys: Array, positions: Array | None
) -> Float[Array, "batch positions d"]:
    """Returns the weights at some positions, or at all.

    Making them can cost far more than a step does.
    """
    learner = jax.tree.map(lambda leaf: leaf.astype(xs.dtype), learner)
    is_asked: Any = (
        np.ones(xs.shape[1], bool)
        if positions is None
        else jnp.isin(jnp.arange(xs.shape[1]), positions)
    )

    def step(state: Any, point: tuple[Array, Array, Array]) -> tuple[Any, Array]:
        x, y, asked = point
        return learner._step(state, x, y), jax.lax.cond(
            asked, learner._weights, lambda _: jnp.zeros_like(x), state
        )

    weights = jax.vmap(
        lambda xs, ys: jax.lax.scan(step, learner._start(xs), (xs, ys, is_asked))[1]
    )(xs, ys)
    return weights if positions is None else weights[:, positions]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class DeltaRule(LinearRecurrence):
    rate: Array
    decay: Array
    normalized: bool = dataclasses.field(metadata={"static": True})

    def _start(self, xs: Array) -> Array:
        return jnp.zeros_like(xs[0])

    def _step(self, state: Array, x: Array, y: Array) -> Array:
        state = self.decay * state
        norm = jnp.sum(x**2) if self.normalized else 1
        return state + self.rate * (y - matmul(state, x)) * x / jnp.where(norm == 0, 1, norm)

    def _weights(self, state: Array) -> Array:
        return state


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _RecursiveLeastSquares(LinearRecurrence):
    """The state is the triangle of a QR factorisation of `[X, y]`.

    Summing x x' would square the condition number.
    """

    factor: Array
    penalty: Array

    def _start(self, xs: Array) -> Array:
        return jnp.zeros((xs.shape[1], xs.shape[1] + 1), xs.dtype)

    def _step(self, state: Array, x: Array, y: Array) -> Array:
        def rotate(row: Array, pivot: tuple[Array, Array]) -> tuple[Array, Array]:
            """Givens's rotation, which moves one entry of the new row into the triangle."""
            old, column = pivot
            square = old[column] ** 2 + row[column] ** 2
            is_empty = square < jnp.finfo(x.dtype).tiny ** 0.5
            length = jnp.sqrt(jnp.where(is_empty, 1, square))
            cos = jnp.where(is_empty, 1, old[column] / length)
            sin = jnp.where(is_empty, 0, row[column] / length)
            return cos * row - sin * old, cos * old + sin * row

        return jax.lax.scan(
            rotate, jnp.append(x, y), (jnp.sqrt(self.factor) * state, jnp.arange(len(x)))
        )[1]

    def _weights(self, state: Array) -> Array:
        return ridge_solution(state[:, :-1], state[:, -1], self.penalty)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _ChangePoint(LinearRecurrence):
    """The state has a row for each age that the current task may have, youngest first."""

    change_rate: Array
    noise_std: Array
    task_std: Array
    hedges: bool = dataclasses.field(default=True, metadata={"static": True})

    def _start(self, xs: Array) -> tuple[Array, Array, Array]:
        points, dims = xs.shape
        if points * dims**2 > _MAX_FILTER_ENTRIES:
            raise InputError(
                f"change_point takes up to {_MAX_FILTER_ENTRIES // dims**2:,} points at d={dims}, "
                f"not {points:,}."
            )
        roots = jnp.broadcast_to(
            self.task_std * jnp.eye(dims, dtype=xs.dtype), (points, dims, dims)
        )
        return jnp.zeros(points, xs.dtype).at[0].set(1), jnp.zeros_like(xs), roots

    def _step(self, state: tuple[Array, Array, Array], x: Array, y: Array) -> tuple[Array, ...]:
        beliefs, means, roots = state
        log_likelihoods = jax.vmap(log_likelihood, (0, None, None, None))(
            Posterior(means, roots), x, y, self.noise_std
        )
        learned = jax.vmap(updated, (0, None, None, None))(
            Posterior(means, roots), x, y, self.noise_std
        )
        is_possible = beliefs > jnp.finfo(x.dtype).tiny ** 0.5
        log_odds = jnp.log(jnp.where(is_possible, beliefs, 1)) + log_likelihoods
        aged = ((1 - self.change_rate) * jax.nn.softmax(log_odds, where=is_possible), *learned)
        fresh = (self.change_rate, means[0], roots[0])
        return tuple(
            jnp.concatenate([new[None], old[:-1]]) for new, old in zip(fresh, aged, strict=True)
        )

    def _weights(self, state: tuple[Array, Array, Array]) -> Array:
        beliefs, means, _ = state
        return matmul(beliefs, means) / (1 if self.hedges else 1 - self.change_rate)


def delta_rule(rate: Numeric, *, decay: Numeric = 1.0, normalized: bool = True) -> Learner:
    """Returns the learner that steps w <- decay w + rate (y - decay w . x) k, as gated DeltaNet's
    attention does.

    The key k is x / |x|^2, with 0 < rate < 2, or without `normalized` x itself. `delta_layer`
    predicts its errors.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.delta_rule(0.5)
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        2.5
    """
    return DeltaRule(checked_rate(rate, normalized), checked_decay(decay), bool(normalized))


def recursive_least_squares(factor: Numeric, *, penalty: Numeric = 0.01) -> Learner:
    """Returns ridge regression in which each newer point shrinks the older ones' weight by
    `factor`, in (0, 1].

    The penalty does not shrink with them, so the weights stay bounded where the inputs stop
    varying.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.recursive_least_squares(0.5)
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        3.31
    """
    checked = checks.checked(
        "factor", factor, "above 0 and at most 1", lambda x: (x > 0) & (x <= 1), ndim=(0,)
    )
    return _RecursiveLeastSquares(checked, checks.positive("penalty", penalty))


def change_point(change_rate: Numeric, *, noise_std: Numeric, task_std: Numeric = 1.0) -> Learner:
    """Returns the posterior mean under exact online change-point inference (Adams and MacKay 2007).

    It is the best possible learner only if tasks are independent draws from N(0, task_std^2 I), and
    change at each point with the chance `change_rate`. A prompt costs points^2 d^2.

    Args:
        change_rate: From 0 to 1.
        noise_std: The label noise that it assumes, above 0.
        task_std: Each weight's prior spread.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.change_point(0.1, noise_std=0.1)
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        3.56
    """
    scales = checks.positive("noise_std", noise_std), checks.positive("task_std", task_std)
    return _ChangePoint(checks.probability("change_rate", change_rate), *scales)


def unhedged(learner: Any) -> Learner:
    """Returns a `change_point` learner that is told that the task does not change at the query
    itself.
    """
    return dataclasses.replace(learner, hedges=False)
