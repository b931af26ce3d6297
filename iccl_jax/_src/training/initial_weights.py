"""The weights that a run starts from."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.networks import custom
from iccl_jax._src.networks.architecture import CUSTOM, Architecture, Params
from iccl_jax._src.networks.convolution import TAPS
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.networks.tokens import token_size

# (generator, architecture, the layer's name, the weight's name, its shape) -> its values.
Initializer: TypeAlias = Callable[
    [np.random.Generator, Architecture, str, str, tuple[int, ...]], np.ndarray
]

_WRITES_TO_STREAM = ("attention_out", "mixer_out", "mlp_out")
# A token's decay is exp(-A softplus(dt)). The authors' code draws A uniformly, and softplus(dt)
# log-uniformly, within these bounds.
_REFERENCE_RATES = {"mamba2": (1, 16), "gated_deltanet": (0, 16)}
_LEAST_STEP = 0.001
_MOST_STEP = 0.1
_LONG_MEMORY_RATES = (0.002, 0.05)
_CUE_GAIN = 2.0


def initial_params(initializer: Initializer, seed: int, shape: Architecture) -> Params:
    # NumPy draws them: JAX would compile a kernel for each shape, which costs more than a short run
    # can spare.
    generator = np.random.default_rng([seed, int(Stream.INITIALIZATION)])

    def draw(path: Any, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        layer = path[-2].key
        weight = path[-1].key
        if layer.endswith("norm"):
            return np.full(leaf.shape, weight == "scale", np.float32)
        if layer not in ("mixer", "convolution") and (layer, weight) != ("step_size", "bias"):
            values = initializer(generator, shape, layer, weight, leaf.shape)
        elif shape.is_reference:
            kind = shape.kinds[int(path[1].key.removeprefix("block"))]
            values = _reference_recurrence(generator, kind, layer, weight, leaf.shape)
        else:
            values = _long_memory_recurrence(generator, weight, leaf.shape)
        return values.astype(np.float32)

    params = jax.tree.map_with_path(
        draw, {name: w for name, w in abstract_params(shape).items() if name != CUSTOM}
    )
    if callable(network := shape.network):
        draw_own = jax.jit(lambda key: custom.initial_params(network, shape.width, key))
        params[CUSTOM] = draw_own(seeded_key(seed, Stream.INITIALIZATION))
    return params


def _reference_recurrence(
    rng: np.random.Generator, kind: str, layer: str, weight: str, size: tuple
) -> np.ndarray:
    """As in `state-spaces/mamba` and `flash-linear-attention`, under any recipe."""
    if layer == "convolution":
        return rng.uniform(-(TAPS**-0.5), TAPS**-0.5, size)  # PyTorch's default
    if layer == "step_size":
        steps = np.exp(rng.uniform(np.log(_LEAST_STEP), np.log(_MOST_STEP), size))
        return np.log(np.expm1(steps))  # The inverse of softplus
    if weight == "log_decay_rate":
        return np.log(rng.uniform(*_REFERENCE_RATES[kind], size))
    return np.ones(size)


def _long_memory_recurrence(rng: np.random.Generator, weight: str, size: tuple) -> np.ndarray:
    """The state decays slowly, and the convolution is near the identity."""
    if weight == "log_decay_rate":
        return np.log(np.geomspace(*_LONG_MEMORY_RATES, *size))
    if weight == "taps":
        return rng.normal(0, 0.1, size) + (np.arange(size[0]) == size[0] - 1)[:, None]
    return np.zeros(size) if weight == "bias" else np.ones(size)


def garg_weight(
    rng: np.random.Generator, shape: Architecture, layer: str, weight: str, size: tuple
) -> np.ndarray:
    """PyTorch's default for the two linear maps, and Hugging Face's GPT-2 for the rest."""
    if layer in ("read_in", "read_out"):
        bound = (token_size(shape) if layer == "read_in" else shape.width) ** -0.5
        return rng.uniform(-bound, bound, size)
    if weight == "bias":
        return np.zeros(size)
    return rng.normal(
        0, 0.02 * ((2 * shape.layers) ** -0.5 if layer in _WRITES_TO_STREAM else 1), size
    )


def fast_weight(
    query_key_gain: float,
    first_dims: int,
    rng: np.random.Generator,
    shape: Architecture,
    layer: str,
    weight: str,
    size: tuple,
) -> np.ndarray:
    if weight == "bias":
        return np.zeros(size)
    if layer == "position":
        # Sinusoids let a head find the previous token at every position from the first step on.
        tokens, width = size
        angles = np.outer(np.arange(tokens), np.pi * np.geomspace(1, 1 / tokens, (width + 1) // 2))
        return 0.5 * np.concatenate([np.sin(angles), np.cos(angles)], axis=1)[:, :width]
    if layer == "read_in":
        # Scaled for the first stage's live dimensions: any weaker beside the positions, and the
        # plateau can last.
        inputs_a_token = 2 if shape.tokens == "paired" else 1
        gains = np.ones(size[0])
        own = np.repeat([1, _CUE_GAIN], [shape.dims, shape.cues])
        gains[: inputs_a_token * len(own)] = np.tile(own, inputs_a_token)
        return rng.normal(0, (inputs_a_token * first_dims) ** -0.5, size) * gains[:, None]
    if layer == "attention_in":
        # Attention starts nearly uniform. From sharp random patterns, some seeds settle at twice
        # the error.
        return rng.normal(0, size[0] ** -0.5, size) * np.repeat(
            [query_key_gain, query_key_gain, 1], shape.width
        )
    by_layer = {
        "read_out": 0.3 * (shape.dims**-0.5 if shape.read_out == "weights" else 1),
        "step_size": 0.3,
        "query": query_key_gain,
        "key": query_key_gain,
    }
    gain = 0.4 if layer in _WRITES_TO_STREAM else by_layer.get(layer, 1.0)
    return rng.normal(0, gain * size[0] ** -0.5, size)
