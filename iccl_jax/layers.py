"""Attention layers as literal matrix operations on one prompt.

Map them over a batch with `jax.vmap`.
"""

from iccl_jax._src.learners.layers import (
    causal_softmax_attention,
    linear_self_attention,
    masked_linear_self_attention,
    optimal_weights,
    prompt_matrix,
)

__all__ = [
    "causal_softmax_attention",
    "linear_self_attention",
    "masked_linear_self_attention",
    "optimal_weights",
    "prompt_matrix",
]
