"""Our own networks: a stack of blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from iccl_jax._src.networks.architecture import Architecture, Params, Precision
from iccl_jax._src.networks.block import GatedBlock
from iccl_jax._src.networks.gated_deltanet import GatedDeltaNet
from iccl_jax._src.networks.gpt2 import GPT2Block
from iccl_jax._src.networks.llama import RotaryAttention
from iccl_jax._src.networks.mamba2 import mamba2_block
from iccl_jax._src.networks.tokens import UNTAPPED, Probes, Tap

_ALL = slice(None)
BLOCKS: dict[str, Callable[[Architecture, Precision, nnx.Rngs], nnx.Module]] = {
    "gpt2": GPT2Block,
    "llama": functools.partial(GatedBlock, RotaryAttention),
    "mamba2": mamba2_block,
    "gated_deltanet": functools.partial(GatedBlock, GatedDeltaNet),
}
# Fewer blocks than this compile just as fast one after the other, and then run faster.
_FEWEST_SCANNED = 3


def _scanned(blocks: Sequence[nnx.Module], stream: Array, probes: Probes | None, tap: Tap) -> Array:
    """Applies blocks of one kind in turn, in a loop that is traced and compiled only once."""
    structure = nnx.graphdef(blocks[0])
    weights = [nnx.to_pure_dict(nnx.state(block)) for block in blocks]

    def apply(stream: Array, own: Params) -> tuple[Array, None]:
        return nnx.merge(structure, own)(stream, probes, _ALL, tap), None

    return jax.lax.scan(apply, stream, jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights))[0]


class Stack(nnx.Module):
    """Keeps the contract of a user's network: `stack(stream)` is causal, and keeps the shape.

    Its further arguments save time, or look inside.
    """

    def __init__(self, shape: Architecture, precision: Precision, rngs: nnx.Rngs) -> None:
        self.kinds = shape.kinds
        for index, kind in enumerate(shape.kinds):
            setattr(self, f"block{index}", BLOCKS[kind](shape, precision, rngs))

    @property
    def blocks(self) -> list[Any]:
        return [getattr(self, f"block{index}") for index in range(len(self.kinds))]

    def __call__(
        self,
        stream: Float[Array, "batch tokens width"],
        probes: Probes | None = None,
        read: slice = _ALL,
        tap: Tap = UNTAPPED,
    ) -> Float[Array, "batch read width"]:
        *early, last = self.blocks
        if probes is not None and len(early) >= _FEWEST_SCANNED and len(set(self.kinds)) == 1:
            stream = _scanned(early, stream, probes, tap)
        else:
            for block in early:
                stream = _recorded(block, block(stream, probes, _ALL, tap), tap)
        # Nothing attends to the last block's output, so it is computed only where it is read.
        return _recorded(last, last(stream, probes, read, tap), tap)


def _recorded(block: nnx.Module, stream: Array, tap: Tap) -> Array:
    if tap.records:
        block.sow(nnx.Intermediate, "activations", stream)
    return stream
