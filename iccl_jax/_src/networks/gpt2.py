"""The GPT-2 network for regression, as Garg et al. (2022) use it, in Flax NNX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

Params: TypeAlias = dict[str, Any]
# Fewer blocks than this compile just as fast one after the other, and then run faster.
_FEWEST_SCANNED = 3


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network's shape. `positions` counts points, each of which is an x token and a y token."""

    dims: int
    positions: int
    layers: int
    heads: int
    width: int


@dataclasses.dataclass(frozen=True)
class Precision:
    """How the blocks compute. Weights, the residual stream and the softmax are always float32."""

    dtype: str = "float32"
    fused_attention: bool = False


def _attend(
    query: Float[Array, "batch read heads size"],
    key: Float[Array, "batch tokens heads size"],
    value: Float[Array, "batch tokens heads size"],
    visible: Bool[Array, "read tokens"],
) -> Float[Array, "batch read heads size"]:
    # Heads first: on a CPU this is faster than the layout that jax.nn.dot_product_attention computes in.
    query, key, value = (array.swapaxes(1, 2) for array in (query * query.shape[-1] ** -0.5, key, value))
    scores = jnp.einsum("bhqs,bhks->bhqk", query, key, preferred_element_type=jnp.promote_types(key.dtype, "float32"))
    weights = jax.nn.softmax(scores + jnp.where(visible, 0, -jnp.inf).astype(scores.dtype))
    return jnp.einsum("bhqk,bhks->bhqs", weights.astype(value.dtype), value).swapaxes(1, 2)


class _Block(nnx.Module):
    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        width, dtype = shape.width, precision.dtype
        self.heads, self.fused = shape.heads, precision.fused_attention
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attention_in = nnx.Linear(width, 3 * width, dtype=dtype, rngs=rngs)
        self.attention_out = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.mlp_in = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, stream: Array, visible: Array | None, read: slice) -> Array:
        batch, tokens, width = stream.shape
        # One long matrix of tokens multiplies faster than a batch of short ones.
        projected = self.attention_in(self.attention_norm(stream.reshape(-1, width)))
        query, key, value = jnp.split(projected.reshape(batch, tokens, 3 * self.heads, -1), 3, axis=2)
        if self.fused and visible is None:
            mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True, implementation="cudnn")[:, read]
        else:
            visible = jnp.tri(tokens, dtype=bool) if visible is None else visible
            mixed = _attend(query[:, read], key, value, visible[read])
        stream = stream[:, read].reshape(-1, width) + self.attention_out(mixed.reshape(-1, width))
        stream = stream + self.mlp_out(jax.nn.gelu(self.mlp_in(self.mlp_norm(stream)), approximate=True))
        return stream.reshape(batch, -1, width)


def _scanned(blocks: Sequence[_Block], stream: Array, visible: Array | None) -> Array:
    """Applies the blocks in turn, in a loop that is traced and compiled only once."""
    structure, weights = nnx.graphdef(blocks[0]), [nnx.to_pure_dict(nnx.state(block)) for block in blocks]

    def apply(stream: Array, own: Params) -> tuple[Array, None]:
        return nnx.merge(structure, own)(stream, visible, slice(None)), None

    return jax.lax.scan(apply, stream, jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights))[0]


class _Network(nnx.Module):
    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        self.read_in = nnx.Linear(shape.dims, shape.width, rngs=rngs)
        self.position = nnx.Embed(2 * shape.positions, shape.width, rngs=rngs)
        self.blocks = nnx.Dict({f"block{index}": _Block(shape, precision, rngs) for index in range(shape.layers)})
        self.final_norm = nnx.LayerNorm(shape.width, epsilon=1e-5, rngs=rngs)
        self.read_out = nnx.Linear(shape.width, 1, rngs=rngs)

    def __call__(self, tokens: Array, slots: Array, visible: Array | None, read: slice, scans: bool = False) -> Array:
        stream = self.read_in(tokens) + self.position(jnp.atleast_2d(slots))
        *early, last = (self.blocks[f"block{index}"] for index in range(len(self.blocks)))
        if scans and len(early) >= _FEWEST_SCANNED:
            stream = _scanned(early, stream, visible)
        else:
            for block in early:
                stream = block(stream, visible, slice(None))
        # Nothing attends to the last block's output, so it is computed only where it is read.
        return self.read_out(self.final_norm(last(stream, visible, read)))[..., 0]


@functools.cache
def _abstract(shape: Architecture, precision: Precision) -> tuple[Any, Any]:
    return nnx.split(nnx.eval_shape(lambda: _Network(shape, precision, nnx.Rngs(0))))


def abstract_params(shape: Architecture) -> Params:
    """Returns the shape and dtype of every weight, as nested dicts."""
    state = nnx.to_pure_dict(_abstract(shape, Precision())[1])
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)


def _network(params: Params, shape: Architecture, precision: Precision) -> _Network:
    return nnx.merge(_abstract(shape, precision)[0], params)


def _tokens(xs: Float[Array, "batch points d"], ys: Float[Array, "batch points"]) -> Float[Array, "batch tokens d"]:
    label_tokens = jnp.pad(ys[..., None], ((0, 0), (0, 0), (0, xs.shape[-1] - 1)))
    return jnp.stack([xs, label_tokens], axis=2).reshape(len(xs), -1, xs.shape[-1])


def predict(
    params: Params,
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points"],
    shape: Architecture,
    precision: Precision,
    starts: Int[Array, " batch"] | None = None,
) -> Float[Array, "batch points"]:
    """Returns the network's output at every x token. `starts` is the position of each prompt's first point."""
    tokens = _tokens(xs, ys)
    slots = jnp.arange(tokens.shape[1])[None] + (0 if starts is None else 2 * starts[:, None])
    return _network(params, shape, precision)(tokens, slots, None, slice(0, None, 2))


def predict_probes(
    params: Params,
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points"],
    positions: Int[Array, " queries"],
    probes: Float[Array, "batch queries probes d"],
    shape: Architecture,
) -> Float[Array, "batch queries probes"]:
    """Returns the output for each probe as if it stood at each position, all in one pass.

    The probes are appended to the prompt. Each takes its position's embedding, and sees itself and the
    tokens before that position; nothing else sees it.
    """
    prompt = _tokens(xs, ys)
    length = prompt.shape[1]
    tokens = jnp.concatenate([prompt, probes.reshape(len(xs), -1, probes.shape[-1])], axis=1)
    slots = jnp.concatenate([jnp.arange(length), jnp.repeat(2 * positions, probes.shape[2])])
    index = jnp.arange(len(slots))
    visible = (index[None, :] < slots[:, None]) | (index[None, :] == index[:, None])
    outputs = _network(params, shape, Precision())(tokens, slots, visible, slice(length, None), scans=True)
    return outputs.reshape(len(xs), len(positions), -1)
