"""The time of one of our training steps."""

import itertools

import jax
from timing import median_seconds

import iccl_jax as iccl
from iccl_jax._src.training.recipes import make_recipe, make_stepper
from iccl_jax._src.training.step import State


def step_seconds(settings: iccl.TrainSettings, points: int, *, in_a_row: int) -> float:
    """Times steps on prompts of `points`, sampling and the optimiser included. `settings` are resolved."""
    recipe, tasks, numbers = make_recipe(settings), settings.tasks(), itertools.count(1)
    stepper, params = make_stepper(settings, recipe), recipe.initial_params(0, settings.architecture)
    state = State(params, recipe.optimizer.init(params))

    def advance() -> State:
        nonlocal state
        for number in itertools.islice(numbers, in_a_row):
            state, _ = stepper.step(state, jax.random.key(0), tasks, number, settings.dims, points, points)
        return state

    return median_seconds(advance) / in_a_row
