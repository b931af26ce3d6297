"""Masked linear attention as a learner."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.linalg import einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Learner, ProbingLearner, checked_prompts
from iccl_jax._src.theory.token_weights import checked_decay


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class LinearAttention(ProbingLearner):
    """The layer's last output row. Point i asks as the column (x_i, 0), since its own label would leak."""

    w: Float[Array, "d_plus_1 d_plus_1"]
    v: Float[Array, "d_plus_1 d_plus_1"]
    decay: Float[Array, ""]
    attends_to_query: bool = dataclasses.field(default=True, metadata={"static": True})
    is_light = True

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        inputs, labels = checked_prompts(xs, ys, len(self.v) - 1)
        return self._attend(inputs, labels, jnp.arange(inputs.shape[1]), inputs[:, :, None])[..., 0]

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        xs, ys = checked_prompts(xs, ys, len(self.v) - 1)
        return self._attend(xs, ys, positions, probes)

    @light_jit
    def _attend(self, xs: Array, ys: Array, positions: Array, asked: Float[Array, "batch queries probes d"]) -> Array:
        value_row, v, decay = (array.astype(xs.dtype) for array in (self.w[-1], self.v, self.decay))
        keys = jnp.concatenate([xs, ys[..., None]], axis=-1)
        queries = jnp.concatenate([asked, jnp.zeros_like(asked[..., :1])], axis=-1)
        distance = (positions[:, None] - jnp.arange(xs.shape[1])[None]).astype(xs.dtype)
        mask = jnp.where(distance > 0, decay ** jnp.abs(distance), 0)
        scored = matmul(queries, v.T)
        memory = einsum("qp,bpi->bqi", mask, matmul(keys, value_row)[..., None] * keys)
        output, total = einsum("bqi,bqki->bqk", memory, scored), mask.sum(axis=1)
        if self.attends_to_query:
            output, total = output + matmul(queries, value_row) * jnp.sum(queries * scored, axis=-1), total + 1
        return output / jnp.where(total == 0, 1, total)[None, :, None]


def linear_attention(w: Numeric, v: Numeric, *, decay: Numeric = 1.0) -> Learner:
    """Returns the masked linear self-attention layer with the weights W and V, as a learner.

    Examples:
        >>> from iccl_jax import layers
        >>> learner = linear_attention(*layers.optimal_weights([[1.0]], train_length=float("inf")))
        >>> learner([[[1.0], [2.0]]], [[3.0, 0.0]]).tolist()
        [[0.0, 3.0]]
    """
    values, scores = checks.layer_matrices(w=w, v=v)
    return LinearAttention(values, scores, checked_decay(decay, values.dtype))
