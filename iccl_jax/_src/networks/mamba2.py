"""Mamba-2's mixer (Dao and Gu 2024): a state that decays, and to which each token adds its value."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from iccl_jax._src.networks import recurrence
from iccl_jax._src.networks.architecture import Architecture, Precision
from iccl_jax._src.networks.block import Projection
from iccl_jax._src.networks.convolution import ShortConvolution
from iccl_jax._src.networks.tokens import Probes


class Mamba2(nnx.Module):
    """The paper's x, B, C and D are the value, key, query and `skip`. Each head is a group of its own."""

    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        width, keys = shape.width, shape.heads * shape.key_size
        self.heads, self.cuts = shape.heads, (width, width + keys)
        self.mixer_in = Projection(width, width + 2 * keys, precision, rngs)
        self.convolution = ShortConvolution(width + 2 * keys)
        self.step_size = nnx.Linear(width, shape.heads, rngs=rngs)
        self.log_decay_rate = nnx.Param(jnp.zeros(shape.heads, jnp.float32))
        self.skip = nnx.Param(jnp.ones(shape.heads, jnp.float32))
        self.gate = Projection(width, width, precision, rngs)
        self.output_norm = nnx.RMSNorm(width, feature_axes=(-2, -1), rngs=rngs)
        self.mixer_out = Projection(width, width, precision, rngs)

    def __call__(self, stream: Array, probes: Probes | None, read: slice) -> Array:
        parts = jnp.split(self.convolution(self.mixer_in(stream), probes), self.cuts, axis=-1)
        value, key, query = (part.reshape(*stream.shape[:2], self.heads, -1) for part in parts)
        step = jax.nn.softplus(self.step_size(stream))[..., None]
        log_decay = -step * jnp.exp(self.log_decay_rate[...])[None, None, :, None]
        mixed = recurrence.outputs(recurrence.Steps(query, key, step * value, log_decay), probes)
        mixed = (mixed + self.skip[...][None, None, :, None] * value)[:, read]
        gate = jax.nn.silu(self.gate(stream[:, read]))
        return self.mixer_out(self.output_norm(mixed * gate.reshape(mixed.shape)).reshape(gate.shape))
