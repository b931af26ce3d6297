"""GPT-2's block, as Garg et al. (2022) use it for regression."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from iccl_jax._src.networks.architecture import Architecture, Precision
from iccl_jax._src.networks.attention import attend
from iccl_jax._src.networks.tokens import UNTAPPED, Probes, Tap


class GPT2Block(nnx.Module):
    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        width = shape.width
        dtype = precision.dtype
        self.heads = shape.heads
        self.fused = precision.fused_attention
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attention_in = nnx.Linear(width, 3 * width, dtype=dtype, rngs=rngs)
        self.attention_out = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.mlp_in = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.mlp_out = nnx.Linear(4 * width, width, dtype=dtype, rngs=rngs)

    def __call__(
        self, stream: Array, probes: Probes | None, read: slice, tap: Tap = UNTAPPED
    ) -> Array:
        batch, tokens, width = stream.shape
        # One long matrix of tokens multiplies faster than a batch of short ones.
        projected = self.attention_in(self.attention_norm(stream.reshape(-1, width)))
        query, key, value = jnp.split(
            projected.reshape(batch, tokens, 3 * self.heads, -1), 3, axis=2
        )
        mixed = attend(self, query, key, value, probes, read, tap, fused=self.fused)
        stream = stream[:, read].reshape(-1, width) + self.attention_out(mixed.reshape(-1, width))
        stream = stream + self.mlp_out(
            jax.nn.gelu(self.mlp_in(self.mlp_norm(stream)), approximate=True)
        )
        return stream.reshape(batch, -1, width)
