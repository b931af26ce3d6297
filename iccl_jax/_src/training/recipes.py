"""The two recipes: initial weights, an optimiser and a curriculum each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from iccl_jax._src.base.keys import Stream
from iccl_jax._src.networks.gpt2 import Architecture, Params, abstract_params
from iccl_jax._src.tasks.losses import LOSSES
from iccl_jax._src.training.curriculum import FIRST_DIMS, Curriculum, FastCurriculum, GargCurriculum
from iccl_jax._src.training.step import Stepper, choose_precision

_WRITES_TO_STREAM = ("attention_out", "mlp_out")
_WARMUP_STEPS = 50
_ADAM_SHARE = 0.3


@dataclasses.dataclass(frozen=True)
class Recipe:
    initializer: Callable[[np.random.Generator, Architecture, str, str, tuple[int, ...]], np.ndarray]
    optimizer: optax.GradientTransformation
    curriculum: Curriculum
    # Short prompts are spread over this many positions. Left at the start, they teach a model to ignore later points.
    spread_over: int = 0

    def initial_params(self, seed: int, shape: Architecture) -> Params:
        # NumPy draws them: JAX would compile a kernel for each shape, which costs more than a short run can spare.
        generator = np.random.default_rng([seed, int(Stream.INITIALIZATION)])

        def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
            layer, weight = path[-2].key, path[-1].key
            if layer.endswith("norm"):
                return np.full(leaf.shape, weight == "scale", np.float32)
            return self.initializer(generator, shape, layer, weight, leaf.shape).astype(np.float32)

        return jax.tree.map_with_path(draw, abstract_params(shape))


def _garg_weight(rng: np.random.Generator, shape: Architecture, layer: str, weight: str, size: tuple) -> np.ndarray:
    """PyTorch's default for the two linear maps, and Hugging Face's GPT-2 for the rest."""
    if layer in ("read_in", "read_out"):
        bound = (shape.dims if layer == "read_in" else shape.width) ** -0.5
        return rng.uniform(-bound, bound, size)
    if weight == "bias":
        return np.zeros(size)
    return rng.normal(0, 0.02 * ((2 * shape.layers) ** -0.5 if layer in _WRITES_TO_STREAM else 1), size)


def _fast_weight(
    query_key_gain: float, rng: np.random.Generator, shape: Architecture, layer: str, weight: str, size: tuple
) -> np.ndarray:
    if weight == "bias":
        return np.zeros(size)
    if layer == "position":
        # Sinusoids let a head find the previous token at every position from the first step on.
        tokens, width = size
        angles = np.outer(np.arange(tokens), np.pi * np.geomspace(1, 1 / tokens, (width + 1) // 2))
        return 0.5 * np.concatenate([np.sin(angles), np.cos(angles)], axis=1)[:, :width]
    if layer == "read_in":
        # Scaled for the first stage's live dimensions: any weaker beside the positions, and the plateau can last.
        return rng.normal(0, min(shape.dims, FIRST_DIMS) ** -0.5, size)
    if layer == "attention_in":
        # Attention starts nearly uniform. From sharp random patterns, some seeds settle at twice the error.
        return rng.normal(0, size[0] ** -0.5, size) * np.repeat([query_key_gain, query_key_gain, 1], shape.width)
    gain = 0.3 if layer == "read_out" else 0.4 if layer in _WRITES_TO_STREAM else 1.0
    return rng.normal(0, gain * size[0] ** -0.5, size)


def fast_schedule(peak: float, steps: int) -> optax.Schedule:
    """A short warm-up, and a linear decay over the second half."""
    return lambda step: peak * jnp.minimum(1, (step + 1) / _WARMUP_STEPS) * jnp.minimum(1, 2 * (steps - step) / steps)


def _block_matrices(params: Params) -> Params:
    def choose(path: Any, _: Any) -> optax.contrib.MuonDimensionNumbers | None:
        return optax.contrib.MuonDimensionNumbers() if (path[0].key, path[-1].key) == ("blocks", "kernel") else None

    return jax.tree.map_with_path(choose, params)


def make_recipe(settings: Any) -> Recipe:
    """Returns the recipe of resolved `TrainSettings`."""
    dims, points, steps, rate = settings.dims, settings.points, settings.steps, settings.learning_rate
    if settings.recipe == "garg":
        growth = (11, 2) if settings.is_linear else (26, 5)
        recipe = Recipe(_garg_weight, optax.adam(rate), GargCurriculum(dims, points, *growth))
    else:
        muon = optax.contrib.muon(
            fast_schedule(rate, steps),
            adam_learning_rate=fast_schedule(_ADAM_SHARE * rate, steps),
            muon_weight_dimension_numbers=_block_matrices,
        )
        # Where tasks change, even a short prompt must hold about two of them.
        short = max(2 * dims + 1, round(2 / settings.change_rate) if settings.change_rate else 0)
        curriculum = FastCurriculum(dims, points, steps, short)
        initializer = functools.partial(_fast_weight, settings.query_key_gain)
        recipe = Recipe(initializer, optax.chain(optax.clip_by_global_norm(1.0), muon), curriculum, points)
    return recipe if settings.init_from is None else dataclasses.replace(recipe, curriculum=Curriculum(dims, points))


def make_stepper(settings: Any, recipe: Recipe) -> Stepper:
    precision = choose_precision(settings.precision, settings.recipe, settings.architecture, jax.local_devices()[0])
    return Stepper(
        settings.architecture,
        precision,
        recipe.optimizer,
        settings.batch_size,
        recipe.spread_over,
        LOSSES[settings.loss],
    )
