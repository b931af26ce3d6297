"""A whole network: the read-in, blocks of any kind or a user's module, and the read-out."""

import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from iccl_jax._src.networks import custom, tokens
from iccl_jax._src.networks.architecture import (
    CUSTOM,
    Architecture,
    NetworkFactory,
    Params,
    Precision,
)
from iccl_jax._src.networks.stack import Stack
from iccl_jax._src.networks.tokens import UNTAPPED, Probes, Tap


class _Network(nnx.Module):
    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        self.read_in = nnx.Linear(tokens.token_size(shape), shape.width, rngs=rngs)
        if shape.has_position_table:
            self.position = nnx.Embed(
                shape.tokens_per_point * shape.positions, shape.width, rngs=rngs
            )
        if not shape.is_custom:
            self.blocks = Stack(shape, precision, rngs)
        norm = functools.partial(nnx.LayerNorm, epsilon=1e-5) if shape.is_gpt2 else nnx.RMSNorm
        self.final_norm = norm(shape.width, rngs=rngs)
        self.read_out = nnx.Linear(shape.width, shape.outputs, rngs=rngs)


@functools.cache
def _abstract(shape: Architecture, precision: Precision) -> tuple[Any, Any]:
    return nnx.split(nnx.eval_shape(lambda: _Network(shape, precision, nnx.Rngs(0))))


def abstract_params(shape: Architecture) -> Params:
    """Returns the shape and dtype of every weight, as nested dicts.

    A user's own are under `CUSTOM`.
    """
    state = nnx.to_pure_dict(_abstract(shape, Precision())[1])
    if callable(network := shape.network):
        state[CUSTOM] = jax.eval_shape(lambda: custom.initial_params(network, shape.width, 0))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)


def embedded(
    params: Params, inputs: Array, slots: Array, shape: Architecture, precision: Precision
) -> tuple[Any, Array]:
    """Returns the module with these weights, and the stream that enters its first layer."""
    network = nnx.merge(
        _abstract(shape, precision)[0], {name: params[name] for name in params if name != CUSTOM}
    )
    stream = network.read_in(inputs)
    return network, stream + network.position(slots) if shape.has_position_table else stream


def _outputs(
    params: Params,
    inputs: Float[Array, "batch tokens size"],
    slots: Int[Array, "#batch tokens"],
    probes: Probes | None,
    shape: Architecture,
    precision: Precision,
    tap: Tap = UNTAPPED,
) -> Array:
    network, stream = embedded(params, inputs, slots, shape, precision)
    read = (
        slice(0, None, shape.tokens_per_point)
        if probes is None
        else slice(probes.prompt_length, None)
    )
    if shape.is_custom:
        stream = custom.apply(
            cast(NetworkFactory, shape.network), params[CUSTOM], stream, precision.dtype
        )[:, read]
    else:
        stream = network.blocks(stream, probes, read, tap)
    return network.read_out(network.final_norm(stream))


def as_predictions(outputs: Array, xs: Array, shape: Architecture) -> Array:
    if shape.read_out == "weights":
        return jnp.sum(outputs * xs[..., : shape.dims], axis=-1)
    return shape.label.read_out(outputs)


def read_out(
    params: Params,
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points *label"],
    shape: Architecture,
    precision: Precision,
    starts: Int[Array, " batch"] | None = None,
) -> Float[Array, "batch points outputs"]:
    """Returns the numbers that are read at every point.

    `starts` is the position of each prompt's first point.
    """
    inputs = tokens.prompt_tokens(xs, ys, shape)
    slots = jnp.arange(inputs.shape[1])[None] + (
        0 if starts is None else shape.tokens_per_point * starts[:, None]
    )
    return _outputs(params, inputs, slots, None, shape, precision)


def predict(
    params: Params,
    xs: Array,
    ys: Array,
    shape: Architecture,
    precision: Precision,
    starts: Array | None = None,
) -> Float[Array, "batch points *classes"]:
    return as_predictions(read_out(params, xs, ys, shape, precision, starts), xs, shape)


def predict_probes(
    params: Params,
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points *label"],
    positions: Int[Array, " queries"],
    probes: Float[Array, "batch queries probes d"],
    shape: Architecture,
    example_bias: Float[Array, " points"] | None = None,
) -> Float[Array, "batch queries probes *classes"]:
    """Returns the output for each probe as if it stood at each position, all in one pass.

    Not for a user's network.

    `example_bias` is added to the attention scores of each example's tokens.
    """
    prompt = tokens.prompt_tokens(xs, ys, shape)
    appended = Probes(prompt.shape[1], shape.tokens_per_point * positions, probes.shape[2])
    inputs = appended.join(prompt, tokens.probe_tokens(xs, ys, positions, probes, shape))
    tap = UNTAPPED
    if example_bias is not None:
        _, examples = tokens.token_points(xs.shape[1], shape)
        bias = jnp.where(examples >= 0, example_bias[examples], 0)
        tap = Tap(key_bias=jnp.pad(bias, (0, inputs.shape[1] - len(bias))))
    outputs = _outputs(
        params, inputs, appended.all_slots()[None], appended, shape, Precision(), tap
    )
    return as_predictions(outputs.reshape(*probes.shape[:3], -1), probes, shape)
