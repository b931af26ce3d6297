"""A small network that has learned one learner's errors, for any number of tasks, lengths, norms
and angles.

It reads the blocks before a query, latest first: their lengths and shares, and the inner products
of their tasks' weights. Averaged over rotations of all weights together, any learner's answer to x
is

    sum_s a_s (w_s . x) + scatter,    so its error on the task t is    |sum_s a_s w_s - w_t|^2 +
    var(scatter).

The network gives the `a_s`, and the logarithm of that variance. Both are far easier to learn than
the error itself.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.predictors.fitted import (
    agrees,
    has_measured_inputs,
    has_measured_norms,
    require_fixed_weights,
)
from iccl_jax._src.predictors.predictor import Estimate, HeldOutError, Predictor, Scope
from iccl_jax._src.tasks.cues import CuedTasks, split_cues
from iccl_jax._src.tasks.tasks import Tasks

_STATIC = {"static": True}
# Squared distances below this, in units of the typical squared norm, all look alike.
_NEAR = 0.003

Layers = tuple[tuple[Array, Array], ...]


class Query(NamedTuple):
    """A query on the task `asked`, after the blocks up to `latest`.

    Tasks come in the prompt's order.

    Attributes:
        gram: The inner products of the tasks' weights, in units of the typical squared norm.
        points: Each block's points before the query, past queries included.
        follows_zero: 1 if the point before the query is a past query with the label 0.
    """

    gram: Float[Array, "T T"]
    points: Float[Array, " T"]
    latest: Int[Array, ""]
    asked: Int[Array, ""]
    follows_zero: Array


def latest_first(query: Query, slots: int) -> tuple[Int[Array, " slots"], Float[Array, " slots"]]:
    """Returns the task in each of the network's slots, and 1 for each slot that holds one."""
    task = query.latest - jnp.arange(slots)
    return jnp.maximum(task, 0), (task >= 0).astype(query.gram.dtype)


def features(query: Query, slots: int, dims: int, max_points: int) -> Float[Array, " features"]:
    """Stored surrogates were fitted to these, so they must never change."""
    task, is_there = latest_first(query, slots)
    gram = query.gram[task][:, task] * jnp.outer(is_there, is_there)
    points = query.points[task] * is_there
    squares = jnp.diag(gram)
    own_square = query.gram[query.asked, query.asked]
    inner = query.gram[query.asked, task] * is_there
    total = points.sum()
    shares = points / jnp.maximum(total, 1)
    pooled_square = matmul(shares, matmul(gram, shares))
    upper = np.triu_indices(slots, 1)

    def log_distance(first: Array, second: Array, between: Array) -> Array:
        return jnp.log(jnp.abs(first + second - 2 * between) + _NEAR) / 2

    def lengths(count: Array) -> list[Array]:
        # Errors change fastest near d points, and over the first few.
        return [
            jnp.log1p(count) / 2,
            2 * count / max_points,
            2 * jnp.tanh(2 * (count / dims - 1)),
            2 / (1 + count),
        ]

    by_block = [1 + 0 * points, task == query.asked, 2 * shares, squares, inner, *lengths(points)]
    by_block += [log_distance(squares, own_square, inner), jnp.log1p(jnp.cumsum(points)) / 2]
    pairs = log_distance(squares[:, None], squares[None], gram) * jnp.outer(is_there, is_there)
    whole = [
        *lengths(total),
        *lengths(query.points[query.asked]),
        own_square,
        jnp.log(own_square + _NEAR),
    ]
    whole += [
        log_distance(pooled_square, own_square, matmul(shares, inner)),
        log_distance(matmul(shares, squares), pooled_square, pooled_square),
        query.follows_zero,
    ]
    return jnp.concatenate(
        [
            (jnp.stack(by_block) * is_there[None]).ravel(),
            gram[upper],
            pairs[upper],
            jnp.stack(whole),
        ]
    )


def outputs(layers: Layers, values: Float[Array, "*rows features"]) -> tuple[Array, Array]:
    """Returns the logarithm of the scatter's variance, in units of the typical squared norm, and
    each slot's `a_s`.
    """
    for index, (weights, bias) in enumerate(layers):
        values = matmul(jax.nn.silu(values) if index else values, weights)
        values += jnp.broadcast_to(bias, values.shape)
    return values[..., 0], values[..., 1:]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Surrogate(Predictor):
    """Predicts one learner's errors in any layout within its ranges.

    Make it with `surrogate`, or `load_surrogate`.

    Attributes:
        layers: The network's weights and biases.
        max_points: The longest prompt that it saw, with all queries.
        norm: The typical norm of a task's weights.
        norms: The least and the greatest norm that it saw often.
        cue_dims: For a learner that takes cues, their size. Each task is then assumed to have a
            one-hot cue of its own.
        misses: Its own check, on cases that it was not fitted to.
        fingerprint: A digest of the learner.
    """

    layers: Layers = dataclasses.field(repr=False)
    dims: int = dataclasses.field(metadata=_STATIC)
    max_tasks: int = dataclasses.field(metadata=_STATIC)
    max_points: int = dataclasses.field(metadata=_STATIC)
    noise_std: float = dataclasses.field(metadata=_STATIC)
    past_queries: str = dataclasses.field(metadata=_STATIC)
    norm: float = dataclasses.field(metadata=_STATIC)
    norms: tuple[float, float] = dataclasses.field(metadata=_STATIC)
    cue_dims: int = dataclasses.field(metadata=_STATIC)
    misses: tuple[HeldOutError, ...] = dataclasses.field(metadata=_STATIC)
    fingerprint: str = dataclasses.field(metadata=_STATIC)

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns the error at each task's own query."""
        return Estimate(_errors(self, *self._checked(tasks, num_examples))[0])

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns the error on each task at a query after all tasks."""
        return Estimate(_errors(self, *self._checked(tasks, num_examples))[1])

    @property
    def description(self) -> str:
        return f"the surrogate of the learner {self.fingerprint}"

    @property
    def scope(self) -> Scope:
        return Scope(
            dims=self.dims,
            noise_std=self.noise_std,
            learner=self.fingerprint,
            held_out_errors=self.misses,
            most_tasks=self.max_tasks,
            most_points=self.max_points,
        )

    def _has_one_hot_cues(self, tasks: CuedTasks) -> Any:
        if tasks.cues.shape[1] != self.cue_dims:
            raise InputError(
                f"The surrogate's learner takes cues of {self.cue_dims}, not {tasks.cues.shape[1]}."
            )
        xp = checks.array_module(tasks.cues, tasks.probe_cues)
        cues = xp.asarray(tasks.cues)
        asked = xp.asarray(tasks.probe_cues)
        gaps = xp.concatenate(
            [cues - cues**2, asked - cues, cues @ cues.T - xp.eye(len(cues))], axis=1
        )
        return agrees("surrogate", "cues", gaps, 0, "that are one-hot, and each task's own")

    def _checked(self, tasks: Tasks, num_examples: Numeric) -> tuple[Array, Array, Any]:
        """Refuses what it did not see, or under a trace returns False for it."""
        valid: Any = True
        if self.cue_dims and isinstance(tasks, CuedTasks):
            valid = self._has_one_hot_cues(tasks)
            tasks = split_cues(tasks)[0]
        require_fixed_weights("surrogate", tasks)
        if len(tasks) > self.max_tasks or tasks.dims != self.dims:
            raise InputError(
                f"The surrogate was fitted for up to {self.max_tasks} tasks at d={self.dims}, but "
                f"these are {len(tasks)} at d={tasks.dims}. Fit it again."
            )
        counts = checks.non_negative(
            "num_examples", num_examples, ndim=(0, 1), dtype=tasks.covariance.dtype
        )
        counts = checks.per_task("num_examples", counts, len(tasks))
        points = (
            checks.array_module(counts).asarray(counts).sum()
            + len(tasks) * (self.past_queries != "dropped")
            + 1
        )
        fits = points <= self.max_points + 1e-3
        if not checks.is_traced(fits) and not fits:
            raise InputError(
                f"The prompt has {points:g} points with its queries, but the surrogate was fitted "
                f"for up to {self.max_points}. Use fewer examples, or fit it again."
            )
        valid &= has_measured_norms("surrogate", tasks, self.norms)
        return (
            tasks.linear_part(),
            counts,
            valid & fits & has_measured_inputs("surrogate", tasks, self.noise_std),
        )


@formula_jit
def _errors(
    surrogate: Surrogate, weights: Array, counts: Array, valid: Array
) -> Float[Array, "2 T"]:
    gram = matmul(weights, weights.T) / surrogate.norm**2
    index = jnp.arange(len(counts))
    closed = counts + (surrogate.past_queries != "dropped")
    one = jnp.ones((), gram.dtype)

    layers = jax.tree.map(lambda leaf: leaf.astype(gram.dtype), surrogate.layers)

    def beyond_noise(query: Query) -> Array:
        log_scatter, mixture = outputs(
            layers, features(query, surrogate.max_tasks, surrogate.dims, surrogate.max_points)
        )
        # A stored network may have one output only. Its mixture is then empty, and its scatter is
        # the whole error.
        task, is_there = latest_first(query, len(mixture))
        bias = (mixture - (task == query.asked)) * is_there
        return jnp.maximum(matmul(bias, matmul(gram[task][:, task], bias)), 0) + jnp.exp(
            log_scatter
        )

    def own_and_final(task: Array) -> Array:
        own = Query(gram, jnp.where(index == task, counts, closed), task, task, 0 * one)
        final = Query(gram, closed, index[-1], task, one * (surrogate.past_queries == "zero"))
        return jnp.stack([beyond_noise(own), beyond_noise(final)])

    excess = jax.vmap(own_and_final, out_axes=1)(index)
    return checks.nan_unless(valid, surrogate.noise_std**2 + surrogate.norm**2 * excess)
