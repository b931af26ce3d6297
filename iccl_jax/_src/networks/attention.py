"""Causal softmax attention, which GPT-2 and Llama share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from iccl_jax._src.networks.tokens import Probes, Tap


def _suits_cudnn(query: Array) -> bool:
    """The conditions of JAX's `check_is_flash_attention`, for a gradient on any card from Ampere
    on.
    """
    _, tokens, _, size = query.shape
    return query.dtype == jnp.bfloat16 and tokens % 2 == 0 and size % 8 == 0 and size <= 128


def attend(
    owner: nnx.Module,
    query: Float[Array, "batch tokens heads size"],
    key: Float[Array, "batch tokens heads size"],
    value: Float[Array, "batch tokens heads size"],
    probes: Probes | None,
    read: slice,
    tap: Tap,
    *,
    fused: bool,
) -> Float[Array, "batch read heads size"]:
    """Returns the output at the tokens that are `read`. What is recorded is sown on `owner`."""
    if fused and probes is None and _suits_cudnn(query):
        return jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation="cudnn"
        )[:, read]
    tokens = key.shape[1]
    visible = jnp.tri(tokens, dtype=bool) if probes is None else probes.visible()
    bias = (
        0 if tap.key_bias is None else jnp.where(jnp.eye(tokens, dtype=bool), 0, tap.key_bias[None])
    )
    # Heads first: on a CPU this is faster than the layout that jax.nn.dot_product_attention
    # computes in.
    query, key, value = (
        array.swapaxes(1, 2) for array in (query[:, read] * query.shape[-1] ** -0.5, key, value)
    )
    scores = jnp.einsum(
        "bhqs,bhks->bhqk",
        query,
        key,
        preferred_element_type=jnp.promote_types(key.dtype, "float32"),
    )
    weights = jax.nn.softmax(
        scores + jnp.where(visible, bias, -jnp.inf)[None, None, read].astype(scores.dtype)
    )
    if tap.records:
        owner.sow(nnx.Intermediate, "attention", weights)
    return jnp.einsum("bhqk,bhks->bhqs", weights.astype(value.dtype), value).swapaxes(1, 2)
