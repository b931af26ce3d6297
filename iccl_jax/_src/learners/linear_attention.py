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
from iccl_jax._src.tasks.spec import Spec
from iccl_jax._src.theory.token_weights import checked_decay


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class LinearAttention(ProbingLearner):
    """The layer's last output row.

    Point i asks as the column (x_i, 0), since its own label would leak.
    """

    w: Float[Array, "d_plus_1 d_plus_1"]
    v: Float[Array, "d_plus_1 d_plus_1"]
    decay: Float[Array, ""]
    attends_to_query: bool = dataclasses.field(default=True, metadata={"static": True})
    cue_dims: int = dataclasses.field(default=0, metadata={"static": True})
    is_light = True
    # It is measured on the paper's prompt, of which Theorem 4.3 speaks. A label of 0 adds nothing
    # to its sum.
    past_queries = "zero"

    @property
    def spec(self) -> Spec:
        return Spec(dims=len(self.v) - 1, cue_dims=self.cue_dims)

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        inputs, labels = checked_prompts(xs, ys, self.spec)
        return self._attend(inputs, labels, jnp.arange(inputs.shape[1]), inputs[:, :, None])[..., 0]

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        xs, ys = checked_prompts(xs, ys, self.spec)
        return self._attend(xs, ys, positions, probes)

    @light_jit
    def _attend(
        self, xs: Array, ys: Array, positions: Array, asked: Float[Array, "batch queries probes d"]
    ) -> Array:
        value_row, v, decay = (array.astype(xs.dtype) for array in (self.w[-1], self.v, self.decay))
        # Without cues, all points have the one cue 1.
        (xs, cues), (asked, asked_cues) = (
            jnp.split(points, [len(v) - 1], axis=-1)
            if self.cue_dims
            else (points, jnp.ones_like(points[..., :1]))
            for points in (xs, asked)
        )
        keys = jnp.concatenate([xs, ys[..., None]], axis=-1)
        queries = jnp.concatenate([asked, jnp.zeros_like(asked[..., :1])], axis=-1)
        distance = (positions[:, None] - jnp.arange(xs.shape[1])[None]).astype(xs.dtype)
        mask = jnp.where(distance > 0, decay ** jnp.abs(distance), 0)
        scored = matmul(queries, v.T)
        written = (matmul(keys, value_row)[..., None] * keys)[:, :, None] * cues[..., None]
        recalled = einsum("bqci,bqki->bqkc", einsum("qp,bpci->bqci", mask, written), scored)
        output = jnp.sum(recalled * asked_cues, axis=-1)
        total = mask.sum(axis=1)
        if self.attends_to_query:
            own_score = jnp.sum(queries * scored, axis=-1) * jnp.sum(asked_cues**2, axis=-1)
            output = output + matmul(queries, value_row) * own_score
            total = total + 1
        return output / jnp.where(total == 0, 1, total)[None, :, None]


def linear_attention(w: Numeric, v: Numeric, *, decay: Numeric = 1.0, cue_dims: int = 0) -> Learner:
    """Returns the masked linear self-attention layer with the weights W and V, as a learner.

    Measurements give it the paper's prompt by default, in which past queries stay with the label 0.

    With `cue_dims`, an input's last coordinates are its cue. Keys and queries are then the outer
    product of the cue and the rest, so each score gains the overlap of two cues as a factor.

    Examples:
        >>> from iccl_jax import layers
        >>> learner = linear_attention(*layers.optimal_weights([[1.0]], train_length=float("inf")))
        >>> learner([[[1.0], [2.0]]], [[3.0, 0.0]]).tolist()
        [[0.0, 3.0]]
    """
    values, scores = checks.layer_matrices(w=w, v=v)
    return LinearAttention(
        values,
        scores,
        checked_decay(decay, values.dtype),
        cue_dims=checks.whole_number("cue_dims", cue_dims, 0),
    )
