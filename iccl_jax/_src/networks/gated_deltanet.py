"""Gated DeltaNet's mixer (Yang, Kautz and Hatamizadeh 2025): a state that decays, and that each
token corrects.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from iccl_jax._src.networks import recurrence
from iccl_jax._src.networks.architecture import Architecture, Precision
from iccl_jax._src.networks.block import Projection
from iccl_jax._src.networks.convolution import ShortConvolution
from iccl_jax._src.networks.tokens import UNTAPPED, Probes, Tap


def _unit(vectors: Array) -> Array:
    vectors = vectors.astype(jnp.promote_types(vectors.dtype, jnp.float32))
    return vectors * jax.lax.rsqrt(jnp.sum(vectors**2, axis=-1, keepdims=True) + 1e-6)


class GatedDeltaNet(nnx.Module):
    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        width = shape.width
        keys = shape.heads * shape.key_size
        self.heads = shape.heads
        self.cuts = (keys, 2 * keys)
        self.mixer_in = Projection(width, 2 * keys + width, precision, rngs)
        self.convolution = ShortConvolution(2 * keys + width)
        self.step_size = nnx.Linear(width, shape.heads, rngs=rngs)
        self.log_decay_rate = nnx.Param(jnp.zeros(shape.heads, jnp.float32))
        self.write_rate = nnx.Linear(width, shape.heads, use_bias=False, rngs=rngs)
        self.gate = Projection(width, width, precision, rngs)
        self.output_norm = nnx.RMSNorm(shape.head_size, rngs=rngs)
        self.mixer_out = Projection(width, width, precision, rngs)

    def __call__(
        self, stream: Array, probes: Probes | None, read: slice, tap: Tap = UNTAPPED
    ) -> Array:
        parts = jnp.split(self.convolution(self.mixer_in(stream), probes), self.cuts, axis=-1)
        query, key, value = (part.reshape(*stream.shape[:2], self.heads, -1) for part in parts)
        log_decay = (
            -jax.nn.softplus(self.step_size(stream)) * jnp.exp(self.log_decay_rate[...])[None, None]
        )
        rate = jax.nn.sigmoid(self.write_rate(stream))
        steps = recurrence.Steps(
            _unit(query) * key.shape[-1] ** -0.5,
            _unit(key),
            value,
            log_decay[..., None],
            rate[..., None],
        )
        if tap.records:
            self.sow(nnx.Intermediate, "attention", recurrence.mixing_matrix(steps))
            self.sow(nnx.Intermediate, "state", recurrence.states(steps))
        gate = jax.nn.silu(self.gate(stream[:, read]))
        return self.mixer_out(
            self.output_norm(recurrence.outputs(steps, probes)[:, read]).reshape(gate.shape) * gate
        )
