"""Runs that differ only in their seed, and take each step together."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array

from iccl_jax._src.base import devices
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.tasks.tasks import Tasks
from iccl_jax._src.training.curriculum import Stage
from iccl_jax._src.training.step import State, Stepper


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    def place(leaf: np.ndarray) -> Array:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda part: leaf[part])

    return jax.tree.map(place, jax.tree.map(np.array, tree))


@jax.jit
def _on_every_device(states: State) -> State:
    return jax.lax.with_sharding_constraint(states, devices.sharding())


@dataclasses.dataclass
class Cohort:
    """The devices share a single run's batch. Several runs are dealt out among them instead."""

    stepper: Stepper
    tasks: Tasks
    size: int
    state: State
    keys: Array

    def advance(self, step: int, stage: Stage) -> Array:
        """Takes a step, and returns the losses before it. Any past the first `size` are padding."""
        take = self.stepper.step if self.size == 1 else self.stepper.step_each
        self.state, losses = take(self.state, self.keys, self.tasks, step, *stage)
        return losses

    def states(self) -> list[State]:
        """Returns a copy of each run's state on the host. All hosts must ask together."""
        if self.size == 1:
            return [jax.tree.map(np.array, self.state)]
        stacked = jax.tree.map(np.array, _on_every_device(self.state))
        return [jax.tree.map(lambda leaf, run=run: leaf[run], stacked) for run in range(self.size)]


def cohort(stepper: Stepper, tasks: Tasks, seeds: Sequence[int], states: Sequence[State]) -> Cohort:
    keys = [seeded_key(seed, Stream.TRAINING) for seed in seeds]
    if len(seeds) == 1:
        return Cohort(stepper, tasks, 1, _placed(states[0], devices.sharding()), keys[0])
    runs = list(zip(states, map(jax.random.key_data, keys), strict=True))
    # Every device needs equally many runs, so the last is repeated.
    runs += runs[-1:] * (-len(runs) % jax.device_count())
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *runs)
    return Cohort(stepper, tasks, len(seeds), *_placed(stacked, devices.sharding(True)))
