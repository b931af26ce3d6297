"""Samplers of whole prompts, from which every model is trained."""

import abc
import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.spec import Spec
from iccl_jax._src.tasks.tasks import Tasks, own_labels, sample_examples

Prompt: TypeAlias = tuple[Float[Array, "points d"], Float[Array, "points *label"]]
# A user's sampler: (key, points) -> one prompt's xs and ys.
SamplerFunction: TypeAlias = Callable[[PRNGKeyArray, int], tuple[Array, Array]]


class Sampler(abc.ABC):
    """A pytree that draws prompts."""

    @property
    @abc.abstractmethod
    def spec(self) -> Spec:
        """The form of its prompts."""

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, points: int, live_dims: Array | int | None = None) -> Prompt:
        """Returns one prompt. A curriculum sets the inputs past `live_dims` to 0."""


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class OneTask(Sampler):
    """Each prompt holds the first of `tasks` alone, which it draws anew if that is random."""

    tasks: Tasks

    @property
    def spec(self) -> Spec:
        return self.tasks.spec

    def draw(self, key: PRNGKeyArray, points: int, live_dims: Array | int | None = None) -> Prompt:
        return sample_examples(key, self.tasks, points, live_dims)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class TaskStream(Sampler):
    """Each prompt draws from `schedule` which of `tasks` each point belongs to."""

    tasks: Tasks
    schedule: Callable[[PRNGKeyArray, int], Int[Array, " points"]] = dataclasses.field(
        metadata={"static": True}
    )

    @property
    def spec(self) -> Spec:
        return self.tasks.spec

    def draw(self, key: PRNGKeyArray, points: int, live_dims: Array | int | None = None) -> Prompt:
        input_key, task_key, noise_key = jax.random.split(key, 3)
        schedule_key, task_key = jax.random.split(task_key)
        task = self.schedule(schedule_key, points)
        xs, labels = self.tasks.draw([input_key], task_key, [task], live_dims)
        noise = self.tasks.noise_std[task] * jax.random.normal(noise_key, (points,), xs.dtype)
        return xs, own_labels(labels, task) + noise


def sample_batch(
    key: PRNGKeyArray,
    sampler: Sampler,
    number: Array | int,
    batch_size: int,
    points: int,
    live_dims: Array | int | None = None,
) -> tuple[Array, Array]:
    """Returns one batch of prompts.

    They depend on the key and the batch's number alone, never on the devices.
    """
    keys = jax.random.split(jax.random.fold_in(key, number), batch_size)
    xs, ys = jax.vmap(lambda key: sampler.draw(key, points, live_dims))(keys)
    return xs.astype(jnp.float32), ys.astype(jnp.float32)
