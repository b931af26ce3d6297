"""Llama's mixer (Touvron et al. 2023): softmax attention with rotary positions."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from iccl_jax._src.networks.architecture import Architecture, Precision
from iccl_jax._src.networks.attention import attend
from iccl_jax._src.networks.block import Projection
from iccl_jax._src.networks.tokens import UNTAPPED, Probes, Tap

_ROTARY_BASE = 10_000.0


def _rotated(
    vectors: Float[Array, "batch tokens heads size"], slots: Int[Array, " tokens"]
) -> Float[Array, "batch tokens heads size"]:
    """Turns the coordinates i and i + size / 2 together, by an angle that grows with the token's
    slot.
    """
    half = vectors.shape[-1] // 2
    frequencies = jnp.asarray(_ROTARY_BASE ** (-np.arange(half) / half), jnp.float32)
    angles = jnp.outer(slots.astype(jnp.float32), frequencies)[None, :, None]
    cos = jnp.cos(angles).astype(vectors.dtype)
    sin = jnp.sin(angles).astype(vectors.dtype)
    first = vectors[..., :half]
    second = vectors[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class RotaryAttention(nnx.Module):
    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        self.heads = shape.heads
        self.fused = precision.fused_attention
        inner = shape.heads * shape.attention_size
        self.query = Projection(shape.width, inner, precision, rngs)
        self.key = Projection(shape.width, inner, precision, rngs)
        self.value = Projection(shape.width, inner, precision, rngs)
        self.mixer_out = Projection(inner, shape.width, precision, rngs)

    def __call__(
        self, stream: Array, probes: Probes | None, read: slice, tap: Tap = UNTAPPED
    ) -> Array:
        batch, tokens, _ = stream.shape
        query, key, value = (
            project(stream).reshape(batch, tokens, self.heads, -1)
            for project in (self.query, self.key, self.value)
        )
        slots = jnp.arange(tokens) if probes is None else probes.all_slots()
        mixed = attend(
            self,
            _rotated(query, slots),
            _rotated(key, slots),
            value,
            probes,
            read,
            tap,
            fused=self.fused,
        )
        return self.mixer_out(mixed.reshape(batch, mixed.shape[1], -1))
