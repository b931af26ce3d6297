"""The Bayes learner for streams whose tasks change and return unannounced."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Learner, checked_prompts
from iccl_jax._src.learners.kalman import Posterior, log_likelihood, updated
from iccl_jax._src.learners.recurrent import LinearRecurrence, change_point

_MOST_ENTRIES = 2**24


class Belief(NamedTuple):
    """What `RecallFilter.belief` returns.

    Attributes:
        same_task: At `[b, i, j]`, the chance that points i and j are of one task, once the later of
            them is known.
        task: Each point's task in the likeliest reading of the whole prompt, numbered from 0 as
            they first come.
    """

    same_task: Float[Array, "batch points points"]
    task: Int[Array, "batch points"]


class _Beam(NamedTuple):
    """Assignments of the points so far to tasks.

    Each has `slots` tasks, and then one that is always new.
    """

    log_chance: Float[Array, " beam"]
    tasks: Posterior
    # The number of points since each slot's task last had one: 0 for the present task, and infinite
    # for none.
    idle: Float[Array, "beam slots"]


class _Choice(NamedTuple):
    """For each assignment that is kept: the one that it extends, its task's slot, and whether that
    task is new.
    """

    parent: Array
    slot: Array
    is_new: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class RecallFilter(LinearRecurrence):
    """Make it with `recall_filter`.

    Attributes:
        without_returns: If no task returns, the old ones cannot matter, and this learner needs no
            beam.
    """

    change_rate: Array
    return_rate: Array
    noise_std: Array
    task_std: Array
    without_returns: Learner | None
    beam: int = dataclasses.field(metadata={"static": True})
    slots: int = dataclasses.field(metadata={"static": True})

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        if isinstance(self.without_returns, LinearRecurrence):
            return self.without_returns(xs, ys)
        return super().__call__(xs, ys)

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        if isinstance(self.without_returns, LinearRecurrence):
            return self.without_returns.predict_probes(xs, ys, positions, probes)
        return super().predict_probes(xs, ys, positions, probes)

    def belief(self, xs: Numeric, ys: Numeric) -> Belief:
        """Returns which points it takes for the same task: `.same_task`, `[batch, points, points]`,
        and `.task`.
        """
        return _belief(self, *checked_prompts(xs, ys))

    def _start(self, xs: Array) -> _Beam:
        dims = xs.shape[1]
        if self.beam * self.slots * dims**2 > _MOST_ENTRIES:
            raise InputError(
                f"beam * slots * d^2 must be at most {_MOST_ENTRIES:,}. Lower beam or slots."
            )
        shape = (self.beam, self.slots + 1, dims)
        roots = jnp.broadcast_to(self.task_std * jnp.eye(dims, dtype=xs.dtype), (*shape, dims))
        log_chance = jnp.where(jnp.arange(self.beam) == 0, 0, -jnp.inf).astype(xs.dtype)
        idle = jnp.full((self.beam, self.slots), jnp.inf, xs.dtype)
        return _Beam(log_chance, Posterior(jnp.zeros(shape, xs.dtype), roots), idle)

    def _priors(self, state: _Beam) -> Float[Array, "beam slots_and_new"]:
        """The chance that the next point is of each task, under each assignment."""
        is_present = state.idle == 0
        is_old = jnp.isfinite(state.idle) & ~is_present
        old_tasks = is_old.sum(axis=1, keepdims=True).astype(state.idle.dtype)
        change = jnp.where(is_present.any(axis=1, keepdims=True), self.change_rate, 1)
        back = jnp.where(old_tasks > 0, change * self.return_rate, 0)
        known = is_present * (1 - change) + is_old * back / jnp.maximum(old_tasks, 1)
        return jnp.concatenate([known, change - back], axis=1)

    def _weights(self, state: _Beam) -> Array:
        return einsum(
            "b,bs,bsd->d", jnp.exp(state.log_chance), self._priors(state), state.tasks.mean
        )

    def _step(self, state: _Beam, x: Array, y: Array) -> _Beam:
        return self._extended(state, x, y)[0]

    def _extended(self, state: _Beam, x: Array, y: Array) -> tuple[_Beam, _Choice]:
        fits = jax.vmap(jax.vmap(lambda task: log_likelihood(task, x, y, self.noise_std)))(
            state.tasks
        )
        priors = self._priors(state)
        # The inner `where` keeps the gradient finite where a prior is 0.
        log_priors = jnp.where(priors > 0, jnp.log(jnp.where(priors > 0, priors, 1)), -jnp.inf)
        best, places = jax.lax.top_k(
            (state.log_chance[:, None] + log_priors + fits).ravel(), self.beam
        )
        parent, option = jnp.divmod(places, self.slots + 1)
        tasks = jax.tree.map(lambda values: values[parent], state.tasks)
        idle = state.idle[parent]
        # A new task takes an empty slot, or else that which was used longest ago.
        is_new = option == self.slots
        slot = jnp.where(is_new, idle.argmax(axis=1), option)
        rows = jnp.arange(self.beam)
        chosen = jax.tree.map(lambda values: values[rows, option], tasks)
        learned = jax.vmap(lambda task: updated(task, x, y, self.noise_std))(chosen)
        tasks = jax.tree.map(lambda old, new: old.at[rows, slot].set(new), tasks, learned)
        following = _Beam(jax.nn.log_softmax(best), tasks, (idle + 1).at[rows, slot].set(0))
        return following, _Choice(parent, slot, is_new)


@light_jit
def _belief(learner: RecallFilter, xs: Array, ys: Array) -> Belief:
    learner = jax.tree.map(lambda leaf: leaf.astype(xs.dtype), learner)
    points = xs.shape[1]
    rows = jnp.arange(learner.beam)

    def step(
        carried: tuple[_Beam, Array, Array], point: tuple[Array, Array, Array]
    ) -> tuple[tuple, Array]:
        state, task_in_slot, task_of_point = carried
        index, x, y = point
        state, choice = learner._extended(state, x, y)
        task_in_slot = task_in_slot[choice.parent]
        task_of_point = task_of_point[choice.parent]
        task = jnp.where(
            choice.is_new, task_of_point.max(axis=1) + 1, task_in_slot[rows, choice.slot]
        )
        task_of_point = task_of_point.at[:, index].set(task)
        same = jnp.sum(
            jnp.exp(state.log_chance)[:, None] * (task_of_point == task[:, None]), axis=0
        )
        return (state, task_in_slot.at[rows, choice.slot].set(task), task_of_point), same

    def of_prompt(xs: Array, ys: Array) -> Belief:
        no_slots, no_points = (
            jnp.full((learner.beam, size), -1, jnp.int32) for size in (learner.slots, points)
        )
        first = (learner._start(xs), no_slots, no_points)
        (*_, task_of_point), same = jax.lax.scan(step, first, (jnp.arange(points), xs, ys))
        return Belief(jnp.maximum(same, same.T), task_of_point[0])

    return jax.vmap(of_prompt)(xs, ys)


def recall_filter(
    change_rate: Numeric,
    return_rate: Numeric,
    *,
    noise_std: Numeric,
    beam: int = 8,
    slots: int = 8,
    task_std: Numeric = 1.0,
) -> RecallFilter:
    """Returns the posterior mean for streams of linear tasks that change, and return, without
    notice.

    Before each point the task changes with the chance `change_rate`. It then goes back with the
    chance `return_rate` to one of the other tasks so far, and is otherwise a new one from N(0,
    task_std^2 I). The Bayes learner sums over all assignments of points to tasks. This one keeps
    the `beam` likeliest, each with a Kalman filter for every task.

    Args:
        change_rate: From 0 to 1.
        return_rate: From 0 to 1. At 0 the learner is `change_point`.
        noise_std: The label noise that it assumes, above 0.
        beam: The assignments that it keeps. A point costs beam * slots * d^2.
        slots: The tasks that it keeps. Past that it gives up the one that was used longest ago.
        task_std: Each weight's prior spread.

    Examples:
        >>> learner = recall_filter(0.2, 0.7, noise_std=0.01)
        >>> learner.belief(np.ones((1, 5, 1)), [[1.0, 1.0, -1.0, -1.0, 1.0]]).task.tolist()
        [[0, 0, 1, 1, 0]]
    """
    returns = checks.probability("return_rate", return_rate)
    never_returns = not checks.is_traced(returns) and not np.any(returns)
    return RecallFilter(
        checks.probability("change_rate", change_rate),
        returns,
        checks.positive("noise_std", noise_std),
        checks.positive("task_std", task_std),
        change_point(change_rate, noise_std=noise_std, task_std=task_std)
        if never_returns
        else None,
        checks.whole_number("beam", beam, most=2**16),
        checks.whole_number("slots", slots, most=1024),
    )
