"""The two recipes: initial weights, an optimiser and a curriculum each."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from iccl_jax._src.networks.architecture import CUSTOM, Architecture, Params
from iccl_jax._src.tasks.losses import LOSSES
from iccl_jax._src.training.curriculum import CuedCurriculum, Curriculum, FastCurriculum, GargCurriculum
from iccl_jax._src.training.initial_weights import Initializer, fast_weight, garg_weight, initial_params
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.step import Stepper, choose_precision

_WARMUP_STEPS = 50
_ADAM_SHARE = 0.3


@dataclasses.dataclass(frozen=True)
class Recipe:
    initializer: Initializer
    optimizer: optax.GradientTransformation
    curriculum: Curriculum
    # Short prompts are spread over this many positions. Left at the start, they teach a model to ignore later points.
    spread_over: int = 0

    def initial_params(self, seed: int, shape: Architecture) -> Params:
        return initial_params(self.initializer, seed, shape)


def fast_schedule(peak: float, steps: int) -> optax.Schedule:
    """A short warm-up, and a linear decay over the second half."""
    return lambda step: peak * jnp.minimum(1, (step + 1) / _WARMUP_STEPS) * jnp.minimum(1, 2 * (steps - step) / steps)


def _block_matrices(params: Params) -> Params:
    def choose(path: Any, leaf: Any) -> optax.contrib.MuonDimensionNumbers | None:
        is_matrix = path[0].key in ("blocks", CUSTOM) and path[-1].key.endswith("kernel") and np.ndim(leaf) == 2
        # These give one number a head, so there is no direction to balance.
        is_gate = path[-2].key in ("step_size", "write_rate")
        return optax.contrib.MuonDimensionNumbers() if is_matrix and not is_gate else None

    return jax.tree.map_with_path(choose, params)


def _fast_curriculum(run: ResolvedRun) -> Curriculum:
    if run.cues:
        return CuedCurriculum(run.dims, run.training_points, run.steps, run.points_per_cued_task)
    # Where tasks change, even a short prompt must hold about two of them.
    short_points = max(2 * run.dims + 1, round(2 / run.change_rate) if run.change_rate else 0)
    return FastCurriculum(run.dims, run.training_points, run.steps, short_points)


def _fast_recipe(run: ResolvedRun) -> Recipe:
    muon = optax.contrib.muon(
        fast_schedule(run.learning_rate, run.steps),
        adam_learning_rate=fast_schedule(_ADAM_SHARE * run.learning_rate, run.steps),
        muon_weight_dimension_numbers=_block_matrices,
    )
    return Recipe(
        functools.partial(fast_weight, run.query_key_gain),
        optax.chain(optax.clip_by_global_norm(1.0), muon),
        _fast_curriculum(run),
        spread_over=run.training_points if run.architecture.has_position_table else 0,
    )


def _garg_recipe(run: ResolvedRun) -> Recipe:
    growth = (11, 2) if run.is_linear else (26, 5)
    return Recipe(garg_weight, optax.adam(run.learning_rate), GargCurriculum(run.dims, run.training_points, *growth))


def make_recipe(run: ResolvedRun) -> Recipe:
    recipe = _garg_recipe(run) if run.recipe == "garg" else _fast_recipe(run)
    if run.init_from is None:
        return recipe
    return dataclasses.replace(recipe, curriculum=Curriculum(run.dims, run.training_points))


def make_stepper(run: ResolvedRun, recipe: Recipe) -> Stepper:
    return Stepper(
        run.architecture,
        choose_precision(run.precision, run.recipe, run.architecture, jax.local_devices()[0]),
        recipe.optimizer,
        run.batch_size,
        recipe.spread_over,
        run.architecture.label.loss(LOSSES[run.loss]),
    )
