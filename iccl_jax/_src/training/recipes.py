"""The two recipes: initial weights, an optimiser and a curriculum each."""

import dataclasses
import functools
from collections.abc import Callable

import optax

from iccl_jax._src.networks.architecture import Architecture, Params
from iccl_jax._src.training import optimizers
from iccl_jax._src.training.curriculum import (
    FIRST_DIMS,
    CuedCurriculum,
    Curriculum,
    FastCurriculum,
    GargCurriculum,
)
from iccl_jax._src.training.initial_weights import (
    Initializer,
    fast_weight,
    garg_weight,
    initial_params,
)
from iccl_jax._src.training.optimizers import Rates
from iccl_jax._src.training.resolved_run import ResolvedRun


@dataclasses.dataclass(frozen=True)
class Recipe:
    initializer: Initializer
    optimizer: Callable[[Rates], optax.GradientTransformation]
    curriculum: Curriculum
    # Short prompts are spread over this many positions. Left at the start, they teach a model to
    # ignore later points.
    spread_over: int = 0

    def initial_params(self, seed: int, shape: Architecture) -> Params:
        return initial_params(self.initializer, seed, shape)


def _fast_curriculum(run: ResolvedRun) -> Curriculum:
    if run.cues and not run.change_rate:
        return CuedCurriculum(run.dims, run.training_points, run.steps, run.points_per_cued_task)
    # Where tasks change, even a short prompt must hold about two of them.
    short_points = max(2 * run.dims + 1, round(2 / run.change_rate) if run.change_rate else 0)
    return FastCurriculum(run.dims, run.training_points, run.steps, short_points)


def _fast_recipe(run: ResolvedRun) -> Recipe:
    first_dims = run.dims if run.source == "sampler" else min(run.dims, FIRST_DIMS)
    return Recipe(
        functools.partial(fast_weight, run.query_key_gain, first_dims),
        optimizers.muon,
        _fast_curriculum(run),
        spread_over=run.training_points if run.architecture.has_position_table else 0,
    )


def _garg_recipe(run: ResolvedRun) -> Recipe:
    growth = (11, 2) if run.is_linear else (26, 5)
    return Recipe(
        garg_weight, optimizers.adam, GargCurriculum(run.dims, run.training_points, *growth)
    )


def make_recipe(run: ResolvedRun) -> Recipe:
    recipe = _garg_recipe(run) if run.recipe == "garg" else _fast_recipe(run)
    if run.init_from is None and run.source != "sampler":
        return recipe
    return dataclasses.replace(recipe, curriculum=Curriculum(run.dims, run.training_points))
