"""The short causal convolution before a recurrence."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from iccl_jax._src.networks.tokens import Probes

TAPS = 4


class ShortConvolution(nnx.Module):
    """Each channel mixes its last four tokens, and then passes SiLU. The last tap is the token's
    own.
    """

    def __init__(self, channels: int, *, has_bias: bool = False) -> None:
        self.taps = nnx.Param(jnp.zeros((TAPS, channels), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(channels, jnp.float32)) if has_bias else None

    def __call__(
        self, values: Float[Array, "batch tokens channels"], probes: Probes | None
    ) -> Float[Array, "batch tokens channels"]:
        *earlier_taps, own_tap = self.taps[...].astype(values.dtype)[:, None, None]
        prompt = values if probes is None else probes.split(values)[0]
        padded = jnp.pad(prompt, ((0, 0), (TAPS - 1, 0), (0, 0)))
        past = sum(
            tap * padded[:, index : index + prompt.shape[1]]
            for index, tap in enumerate(earlier_taps)
        )
        if probes is not None:
            past = jnp.asarray(past)[:, probes.all_slots()]
        mixed = past + own_tap * values
        if self.bias is not None:
            mixed += self.bias[...].astype(values.dtype)[None, None]
        return jax.nn.silu(mixed)
