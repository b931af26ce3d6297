"""Runs that differ only in numbers, such as their seed or learning rate, and so train as one
program.
"""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array

from iccl_jax._src.base import devices
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.networks.architecture import Params
from iccl_jax._src.training.curriculum import Curriculum, Stage
from iccl_jax._src.training.optimizers import Rates
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.step import RunNumbers, State, Stepper, Stretch, choose_precision

# A pure function of frozen values, which the runs of a grid share. It takes a second for 500,000
# steps.
_padded_lengths = functools.lru_cache(maxsize=8)(Curriculum.padded_lengths)


def make_stepper(run: ResolvedRun, *, splits_batch: bool = False) -> Stepper:
    recipe = make_recipe(run)
    return Stepper(
        shape=run.architecture,
        precision=choose_precision(
            run.precision, run.recipe, run.architecture, jax.local_devices()[0]
        ),
        optimizer=recipe.optimizer,
        loss=run.loss_function,
        batch_size=run.batch_size,
        lengths=_padded_lengths(recipe.curriculum, run.steps),
        teacher=run.teacher if callable(run.teacher) else None,
        first_scored=run.first_scored,
        spread_over=recipe.spread_over,
        splits_batch=splits_batch,
    )


def program_of(run: ResolvedRun) -> Hashable:
    """Runs for which this is equal can form a cohort."""
    sampler = run.training_sampler()
    shapes = tuple(map(np.shape, jax.tree.leaves(sampler)))
    return (
        make_stepper(run),
        make_recipe(run).curriculum,
        run.steps,
        jax.tree.structure(sampler),
        shapes,
    )


def _rates(run: ResolvedRun) -> Rates:
    return Rates(np.float32(run.learning_rate), np.int32(run.steps))


def fresh_state(run: ResolvedRun, params: Params) -> State:
    """Returns the weights with an optimiser that has taken no step."""
    return State(params, _initial_moments(make_recipe(run).optimizer, _rates(run), params))


@functools.partial(jax.jit, static_argnames="optimizer")
def _initial_moments(optimizer: Any, rates: Rates, params: Params) -> Any:
    return optimizer(rates).init(params)


def run_numbers(run: ResolvedRun) -> RunNumbers:
    """A user's own sampler may hold a large table, so the runs share it."""
    key = jax.random.key_data(seeded_key(run.seed, Stream.TRAINING))
    return RunNumbers(key, _rates(run), run.training_sampler() if run.source == "family" else None)


def _placed(tree: Any, sharding: NamedSharding) -> Any:
    def place(leaf: np.ndarray) -> Array:
        return jax.make_array_from_callback(leaf.shape, sharding, lambda part: leaf[part])

    return jax.tree.map(place, jax.tree.map(np.array, tree))


@jax.jit
def _on_every_device(states: State) -> State:
    return jax.lax.with_sharding_constraint(states, devices.sharding())


def is_worth_dealing_out(num_runs: int) -> bool:
    """Whether so many runs keep most devices busy with one each.

    Fewer share each batch, one run after another.
    """
    return 2 * num_runs > jax.device_count()


class Cohort:
    """The runs' states on the devices. All take each step together."""

    def __init__(
        self, runs: Sequence[ResolvedRun], states: Sequence[State], *, is_dealt_out: bool
    ) -> None:
        self._size = len(runs)
        self._stepper = make_stepper(runs[0], splits_batch=not is_dealt_out)
        self._curriculum = make_recipe(runs[0]).curriculum
        members = list(zip(states, map(run_numbers, runs), strict=True))
        shared = runs[0].training_sampler() if members[0][1].sampler is None else None
        self._shared = _placed(shared, devices.sharding())
        at_once = 1
        if is_dealt_out:
            # Every device needs equally many runs, so the last is repeated.
            members += members[-1:] * (-len(members) % jax.device_count())
            # A CPU is fastest with one small run at a time in its caches. Its program is then also
            # the same for any number of runs, so that no run's rounding depends on which others are
            # beside it.
            at_once = jax.device_count() if jax.default_backend() == "cpu" else len(members)
        calls = [
            jax.tree.map(lambda *leaves: np.stack(leaves), *members[first : first + at_once])
            for first in range(0, len(members), at_once)
        ]
        self._calls = _placed(calls, devices.sharding(is_dealt_out))

    def stages(self, done: int, count: int) -> list[Stage]:
        return [self._curriculum.stage(step) for step in range(done, done + count)]

    def advance(self, done: int, count: int) -> np.ndarray:
        """Takes `count` further steps, up to `MOST_STEPS_AT_ONCE`.

        Returns the `[runs, count]` losses before each.
        """
        stretch = Stretch.of(done + 1, self.stages(done, count))
        losses = []
        for index, (states, numbers) in enumerate(self._calls):
            states, own_losses = self._stepper.advance(states, numbers, self._shared, stretch)
            self._calls[index] = states, numbers
            losses.append(own_losses)
        return np.concatenate(jax.device_get(losses))[: self._size, :count]

    def states(self) -> list[State]:
        """Returns a copy of each run's state on the host. All hosts must ask together."""
        on_host = [jax.device_get(_on_every_device(states)) for states, _ in self._calls]
        joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *on_host)
        return [jax.tree.map(operator.itemgetter(run), joined) for run in range(self._size)]
