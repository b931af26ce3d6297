"""The block round a mixer, which is the part that passes information between tokens: RMSNorm and a
gated MLP.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from iccl_jax._src.networks.architecture import Architecture, Precision
from iccl_jax._src.networks.tokens import UNTAPPED, Probes, Tap


class Projection(nnx.Linear):
    """A linear map without a bias."""

    def __init__(self, inputs: int, outputs: int, precision: Precision, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, outputs, use_bias=False, dtype=precision.dtype, rngs=rngs)

    def __call__(self, inputs: Array) -> Array:  # type: ignore[override]
        # One long matrix of tokens multiplies faster than a batch of short ones.
        return (
            super().__call__(inputs.reshape(-1, inputs.shape[-1])).reshape(*inputs.shape[:-1], -1)
        )


class MixerBlock(nnx.Module):
    """`mixer(shape, precision, rngs)` builds a module that is called as this block is."""

    def __init__(
        self, mixer: type, shape: Architecture, precision: Precision, rngs: nnx.Rngs
    ) -> None:
        self.mixer_norm = nnx.RMSNorm(shape.width, rngs=rngs)
        self.mixer = mixer(shape, precision, rngs)

    def __call__(
        self, stream: Array, probes: Probes | None, read: slice, tap: Tap = UNTAPPED
    ) -> Array:
        return stream[:, read] + self.mixer(self.mixer_norm(stream), probes, read, tap).astype(
            stream.dtype
        )


class GatedBlock(MixerBlock):
    """A mixer, and then a gated MLP."""

    def __init__(
        self, mixer: type, shape: Architecture, precision: Precision, rngs: nnx.Rngs
    ) -> None:
        super().__init__(mixer, shape, precision, rngs)
        self.mlp_norm = nnx.RMSNorm(shape.width, rngs=rngs)
        self.mlp_gate = Projection(shape.width, 2 * shape.width, precision, rngs)
        self.mlp_in = Projection(shape.width, 2 * shape.width, precision, rngs)
        self.mlp_out = Projection(2 * shape.width, shape.width, precision, rngs)

    def __call__(
        self, stream: Array, probes: Probes | None, read: slice, tap: Tap = UNTAPPED
    ) -> Array:
        stream = super().__call__(stream, probes, read, tap)
        normed = self.mlp_norm(stream)
        return stream + self.mlp_out(
            jnp.multiply(jax.nn.silu(self.mlp_gate(normed)), self.mlp_in(normed))
        )
