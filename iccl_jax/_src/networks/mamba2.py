"""Mamba-2's mixer (Dao and Gu 2024): a state that decays, and to which each token adds
its value.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from iccl_jax._src.networks import recurrence
from iccl_jax._src.networks.architecture import Architecture, Precision
from iccl_jax._src.networks.block import GatedBlock, MixerBlock, Projection
from iccl_jax._src.networks.convolution import ShortConvolution
from iccl_jax._src.networks.tokens import UNTAPPED, Probes, Tap


class Mamba2(nnx.Module):
    """The paper's x, B, C and D are the value, key, query and `skip`.

    The reference doubles the width, has one key and one query for all heads, and a bias in its
    convolution. The variant `long_memory` does none of these.
    """

    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        width = shape.width
        values = 2 * width if shape.is_reference else width
        self.heads = shape.heads
        self.groups = 1 if shape.is_reference else shape.heads
        keys = self.groups * shape.key_size
        self.cuts = (values, values + keys)
        self.mixer_in = Projection(width, values + 2 * keys, precision, rngs)
        self.convolution = ShortConvolution(values + 2 * keys, has_bias=shape.is_reference)
        self.step_size = nnx.Linear(width, shape.heads, rngs=rngs)
        self.log_decay_rate = nnx.Param(jnp.zeros(shape.heads, jnp.float32))
        self.skip = nnx.Param(jnp.ones(shape.heads, jnp.float32))
        self.gate = Projection(width, values, precision, rngs)
        self.output_norm = nnx.RMSNorm(values, feature_axes=(-2, -1), rngs=rngs)
        self.mixer_out = Projection(values, width, precision, rngs)

    def _by_head(self, grouped: Array) -> Array:
        by_group = grouped.reshape(*grouped.shape[:2], self.groups, -1)
        return jnp.repeat(by_group, self.heads // self.groups, axis=2)

    def __call__(
        self, stream: Array, probes: Probes | None, read: slice, tap: Tap = UNTAPPED
    ) -> Array:
        convolved = self.convolution(self.mixer_in(stream), probes)
        value, key, query = jnp.split(convolved, self.cuts, axis=-1)
        value = value.reshape(*stream.shape[:2], self.heads, -1)
        step = jax.nn.softplus(self.step_size(stream))[..., None]
        log_decay = -step * jnp.exp(self.log_decay_rate[...])[None, None, :, None]
        steps = recurrence.Steps(self._by_head(query), self._by_head(key), step * value, log_decay)
        if tap.records:
            skips = (
                self.skip[...][None, :, None, None]
                * jnp.eye(stream.shape[1], dtype=stream.dtype)[None, None]
            )
            self.sow(
                nnx.Intermediate,
                "attention",
                recurrence.mixing_matrix(steps) * step.transpose(0, 2, 3, 1) + skips,
            )
            self.sow(nnx.Intermediate, "state", recurrence.states(steps))
        mixed = recurrence.outputs(steps, probes)
        mixed = (mixed + self.skip[...][None, None, :, None] * value)[:, read]
        gate = jax.nn.silu(self.gate(stream[:, read]))
        by_group = (mixed.reshape(gate.shape) * gate).reshape(*gate.shape[:2], self.groups, -1)
        return self.mixer_out(self.output_norm(by_group).reshape(gate.shape))


def mamba2_block(shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> nnx.Module:
    """The reference has no MLP: its gate does that work."""
    block = MixerBlock if shape.is_reference else GatedBlock
    return block(Mamba2, shape, precision, rngs)
