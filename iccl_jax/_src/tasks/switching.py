"""Pretraining prompts in which the task changes at random points, and earlier tasks sometimes return."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from iccl_jax._src.tasks.families import Family, family_labels


@dataclasses.dataclass(frozen=True)
class SwitchingFamily:
    """Labels a prompt with a random sequence of `family`'s tasks, so it is a family itself.

    Attributes:
        change_rate: The chance that a point belongs to another task than the one before it.
        return_rate: The chance that such a change goes back to an earlier task, if there is one.
    """

    family: Family
    change_rate: float
    return_rate: float

    def task_numbers(self, key: PRNGKeyArray, points: int) -> Int[Array, " points"]:
        def advance(state: tuple[Array, Array], draws: Array) -> tuple[tuple[Array, Array], Array]:
            current, count = state
            changes, returns = draws[0] < self.change_rate, (draws[1] < self.return_rate) & (count > 1)
            other = (current + 1 + (draws[2] * (count - 1)).astype(count.dtype)) % count
            following = jnp.where(changes, jnp.where(returns, other, count), current)
            return (following, jnp.maximum(count, following + 1)), current

        return jax.lax.scan(advance, (jnp.int32(0), jnp.int32(1)), jax.random.uniform(key, (points, 3), jnp.float32))[1]

    def __call__(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, " points"]:
        schedule_key, task_key = jax.random.split(key)

        def label(task: Array, x: Array) -> Array:
            return family_labels(self.family, jax.random.fold_in(task_key, task), x[None])[0]

        return jax.vmap(label)(self.task_numbers(schedule_key, len(xs)), xs)
