"""The two recipes: initial weights, an optimiser and a curriculum each."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from iccl_jax._src.networks.architecture import CUSTOM, Architecture, Params
from iccl_jax._src.tasks.losses import LOSSES, LogisticLoss
from iccl_jax._src.training.curriculum import CuedCurriculum, Curriculum, FastCurriculum, GargCurriculum
from iccl_jax._src.training.initial_weights import Initializer, fast_weight, garg_weight, initial_params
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


def make_recipe(settings: Any) -> Recipe:
    """Returns the recipe of resolved `TrainSettings`."""
    dims, points, steps, rate = settings.dims, settings.points, settings.steps, settings.learning_rate
    if settings.recipe == "garg":
        growth = (11, 2) if settings.is_linear else (26, 5)
        recipe = Recipe(garg_weight, optax.adam(rate), GargCurriculum(dims, points, *growth))
    else:
        muon = optax.contrib.muon(
            fast_schedule(rate, steps),
            adam_learning_rate=fast_schedule(_ADAM_SHARE * rate, steps),
            muon_weight_dimension_numbers=_block_matrices,
        )
        # Where tasks change, even a short prompt must hold about two of them.
        short = max(2 * dims + 1, round(2 / settings.change_rate) if settings.change_rate else 0)
        curriculum: Curriculum = FastCurriculum(dims, points, steps, short)
        if settings.cues:
            curriculum = CuedCurriculum(dims, points, steps, settings.points_per_cued_task)
        spread_over = points if settings.architecture.has_position_table else 0
        initializer = functools.partial(fast_weight, settings.query_key_gain)
        recipe = Recipe(initializer, optax.chain(optax.clip_by_global_norm(1.0), muon), curriculum, spread_over)
    return recipe if settings.init_from is None else dataclasses.replace(recipe, curriculum=Curriculum(dims, points))


def make_stepper(settings: Any, recipe: Recipe) -> Stepper:
    precision = choose_precision(settings.precision, settings.recipe, settings.architecture, jax.local_devices()[0])
    return Stepper(
        settings.architecture,
        precision,
        recipe.optimizer,
        settings.batch_size,
        recipe.spread_over,
        LogisticLoss(settings.classes) if settings.classes else LOSSES[settings.loss],
    )
