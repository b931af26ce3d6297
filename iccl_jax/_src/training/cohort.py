"""Runs that differ only in their seed, and take each step together."""

import dataclasses
import operator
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
class LoneRun:
    """One run, whose batch the devices share."""

    stepper: Stepper
    tasks: Tasks
    state: State
    key: Array

    def advance(self, step: int, stage: Stage) -> list[Array]:
        """Takes a step, and returns the loss before it."""
        self.state, loss = self.stepper.step(self.state, self.key, self.tasks, step, *stage)
        return [loss]

    def states(self) -> list[State]:
        return [jax.tree.map(np.array, self.state)]


@dataclasses.dataclass
class Cohort:
    """Several runs, dealt out among the devices. Each entry of `stacks` is one call's states and keys."""

    stepper: Stepper
    tasks: Tasks
    size: int
    stacks: list[tuple[State, Array]]

    def advance(self, step: int, stage: Stage) -> list[Array]:
        """Takes a step, and returns the losses before it. Any past the first `size` are padding."""
        losses = []
        for index, (states, keys) in enumerate(self.stacks):
            states, own_losses = self.stepper.step_each(states, keys, self.tasks, step, *stage)
            self.stacks[index] = states, keys
            losses.append(own_losses)
        return losses

    def states(self) -> list[State]:
        """Returns a copy of each run's state on the host. All hosts must ask together."""
        on_host = [jax.device_get(_on_every_device(states)) for states, _ in self.stacks]
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *on_host)
        return [jax.tree.map(operator.itemgetter(run), joined) for run in range(self.size)]


def lone_run(stepper: Stepper, tasks: Tasks, seed: int, state: State) -> LoneRun:
    return LoneRun(stepper, tasks, _placed(state, devices.sharding()), seeded_key(seed, Stream.TRAINING))


def cohort(stepper: Stepper, tasks: Tasks, seeds: Sequence[int], states: Sequence[State]) -> Cohort:
    keys = [jax.random.key_data(seeded_key(seed, Stream.TRAINING)) for seed in seeds]
    runs = list(zip(states, keys, strict=True))
    # Every device needs equally many runs, so the last is repeated.
    runs += runs[-1:] * (-len(runs) % jax.device_count())
    # A CPU is fastest with one small run at a time in its caches. Its program is then also the same
    # for any number of runs, so that no run's rounding depends on which others are beside it.
    at_once = jax.device_count() if jax.default_backend() == "cpu" else len(runs)
    stacks = [
        jax.tree.map(lambda *leaves: np.stack(leaves), *runs[first : first + at_once])
        for first in range(0, len(runs), at_once)
    ]
    return Cohort(stepper, tasks, len(seeds), _placed(stacks, devices.sharding(True)))
