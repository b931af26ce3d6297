"""A network's insides: recording them, putting another prompt's in their place, and taking heads
out.
"""

import re
from collections.abc import Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from iccl_jax._src.networks import custom, tokens
from iccl_jax._src.networks.architecture import (
    CUSTOM,
    Architecture,
    NetworkFactory,
    Params,
    Precision,
)
from iccl_jax._src.networks.network import as_predictions, embedded
from iccl_jax._src.networks.tokens import Tap


def _entering(params: Params, xs: Array, ys: Array, shape: Architecture) -> tuple[Any, Array]:
    inputs = tokens.prompt_tokens(xs, ys, shape)
    return embedded(params, inputs, jnp.arange(inputs.shape[1])[None], shape, Precision())


def records(
    params: Params, xs: Array, ys: Array, shape: Architecture
) -> dict[str, dict[int, Array]]:
    """Returns what the network sows in one pass, by name and then by layer.

    In a user's network, the n-th thing that is sown under a name counts as that of layer n.
    """
    network, stream = _entering(params, xs, ys, shape)
    if shape.is_custom:
        own: Any = custom.with_weights(
            cast(NetworkFactory, shape.network), params[CUSTOM], shape.width, jnp.float32
        )
        output, sown = nnx.capture(own, nnx.Intermediate)(stream)
    else:
        output, sown = nnx.capture(network.blocks, nnx.Intermediate)(stream, tap=Tap(records=True))
    found: dict[str, dict[int, Array]] = {}
    for path, variable in sorted(nnx.to_flat_state(sown), key=lambda pair: _natural_order(pair[0])):
        by_layer = found.setdefault(str(path[-1]), {})
        for value in jax.tree.leaves(variable.get_value()):
            by_layer[
                len(by_layer) if shape.is_custom else int(str(path[0]).removeprefix("block"))
            ] = value
    return {"activations": {0: output}} | found


def _natural_order(path: tuple) -> list[str]:
    """Puts layer10 after layer9."""
    return [re.sub(r"\d+", lambda number: number[0].zfill(9), str(part)) for part in path]


def predict_patched(
    params: Params,
    prompts: tuple[Array, Array],
    sources: tuple[Array, Array],
    is_patched: Bool[Array, "layers points"],
    shape: Architecture,
) -> Float[Array, "batch points *classes"]:
    """Returns the predictions where some points' activations, after some layers, are those of other
    prompts.
    """
    network, stream = _entering(params, *prompts, shape)
    _, source = _entering(params, *sources, shape)
    for block, at_points in zip(network.blocks.blocks, is_patched, strict=True):
        source = block(source, None, slice(None))
        at_tokens = jnp.repeat(at_points, shape.tokens_per_point)[None, :, None]
        stream = jnp.where(at_tokens, source, block(stream, None, slice(None)))
    outputs = network.read_out(network.final_norm(stream[:, :: shape.tokens_per_point]))
    return as_predictions(outputs, prompts[0], shape)


def without_heads(params: Params, heads: Iterable[tuple[int, int]], shape: Architecture) -> Params:
    """Returns weights in which these heads' outputs reach nothing: their rows of the output matrix
    are 0.
    """
    changed = jax.tree.map(jnp.asarray, params)
    for layer, head in heads:
        block = changed["blocks"][f"block{layer}"]
        output = (
            block["attention_out"] if shape.kinds[layer] == "gpt2" else block["mixer"]["mixer_out"]
        )
        size = len(output["kernel"]) // shape.heads
        output["kernel"] = output["kernel"].at[head * size : (head + 1) * size].set(0)
    return changed
