"""Pretraining prompts in which the task changes at random points, and earlier tasks sometimes
return.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from iccl_jax._src.tasks.families import Family, family_labels

_CUED_CHANGE_RATES = (0.05, 0.74)


@dataclasses.dataclass(frozen=True)
class Switching:
    """Draws each point's task.

    Attributes:
        change_rate: The chance that a point belongs to another task than the one before it.
        return_rate: The chance that such a change goes back to an earlier task, if there is one.
    """

    change_rate: float
    return_rate: float

    def __call__(self, key: PRNGKeyArray, points: int) -> Int[Array, " points"]:
        def advance(state: tuple[Array, Array], draws: Array) -> tuple[tuple[Array, Array], Array]:
            current, count = state
            changes = draws[0] < self.change_rate
            returns = (draws[1] < self.return_rate) & (count > 1)
            other = (current + 1 + (draws[2] * (count - 1)).astype(count.dtype)) % count
            following = jnp.where(changes, jnp.where(returns, other, count), current)
            return (following, jnp.maximum(count, following + 1)), current

        return jax.lax.scan(
            advance, (jnp.int32(0), jnp.int32(1)), jax.random.uniform(key, (points, 3), jnp.float32)
        )[1]


@dataclasses.dataclass(frozen=True)
class SwitchingAmong:
    """Draws each point's task among a fixed number, which each prompt takes in an
    order of its own.
    """

    num_tasks: int
    switching: Switching

    def __call__(self, key: PRNGKeyArray, points: int) -> Int[Array, " points"]:
        order_key, change_key = jax.random.split(key)
        order = jax.random.permutation(order_key, self.num_tasks)
        return order[self.switching(change_key, points) % self.num_tasks]


@dataclasses.dataclass(frozen=True)
class Revisiting:
    """Draws each point's task, among a few that keep returning.

    Frequent changes give many recalls to learn from.

    A prompt holds from two tasks up to one for each `points_per_task`, and has its own chance of a
    change.
    """

    most_tasks: int
    points_per_task: int

    def __call__(self, key: PRNGKeyArray, points: int) -> Int[Array, " points"]:
        count_key, rate_key, change_key, jump_key, order_key = jax.random.split(key, 5)
        most = min(self.most_tasks, math.ceil(points / self.points_per_task))
        count = jax.random.randint(count_key, (), min(2, most), most + 1, jnp.int32)
        rate = jnp.exp(
            jax.random.uniform(rate_key, (), jnp.float32, *map(math.log, _CUED_CHANGE_RATES))
        )
        jumps = jax.random.randint(jump_key, (points,), 1, jnp.maximum(count, 2), jnp.int32)
        visited = (
            jnp.cumsum(jnp.where(jax.random.bernoulli(change_key, rate, (points,)), jumps, 0))
            % count
        )
        return jax.random.permutation(order_key, self.most_tasks)[visited]


@dataclasses.dataclass(frozen=True)
class SwitchingFamily:
    """Labels a prompt with a random sequence of `family`'s tasks, so it is a family itself."""

    family: Family
    change_rate: float
    return_rate: float

    def task_numbers(self, key: PRNGKeyArray, points: int) -> Int[Array, " points"]:
        return Switching(self.change_rate, self.return_rate)(key, points)

    def __call__(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, " points"]:
        schedule_key, task_key = jax.random.split(key)

        def label(task: Array, x: Array) -> Array:
            return family_labels(self.family, jax.random.fold_in(task_key, task), x[None])[0]

        return jax.vmap(label)(self.task_numbers(schedule_key, len(xs)), xs)
