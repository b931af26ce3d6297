"""Inputs whose scale and covariance change from prompt to prompt."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.from_family import FamilyTasks
from iccl_jax._src.tasks.tasks import only_live


def random_factor(key: PRNGKeyArray, variances: Float[Array, " d"]) -> Float[Array, "d d"]:
    """Returns F such that `z @ F`, for a standard normal z, has these variances along random
    orthogonal directions.
    """
    return jnp.sqrt(variances)[:, None] * jax.random.orthogonal(
        key, len(variances), dtype=variances.dtype
    )


def skewed_variances(dims: int, skew: Array | float) -> Float[Array, " d"]:
    """Returns variances in proportion to `1 / i^skew`, whose mean is 1."""
    variances = jnp.arange(1, dims + 1, dtype=jnp.float32) ** -skew
    return variances / variances.mean()


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class VariedInputTasks(FamilyTasks):
    """Each prompt has a scale, log-uniform from `1 / most_scale` to `most_scale`, and a skew up to
    `most_skew`.
    """

    most_scale: float = dataclasses.field(metadata={"static": True})
    most_skew: float = dataclasses.field(metadata={"static": True})

    unordered_fields = (*FamilyTasks.unordered_fields, "most_scale", "most_skew")

    def draw(
        self,
        input_keys: Sequence[PRNGKeyArray],
        task_key: PRNGKeyArray,
        groups: Sequence[Array],
        live_dims: Array | int | None = None,
    ) -> tuple[Array, Array]:
        scale_key, skew_key, basis_key, task_key = jax.random.split(task_key, 4)
        xs, _ = super().draw(input_keys, task_key, groups)
        if self.most_skew:
            skew = jax.random.uniform(skew_key, (), xs.dtype, 0, self.most_skew)
            xs = matmul(xs, random_factor(basis_key, skewed_variances(self.dims, skew)))
        reach = math.log(self.most_scale)
        xs = only_live(
            xs * jnp.exp(jax.random.uniform(scale_key, (), xs.dtype, -reach, reach)), live_dims
        )
        return xs, self.labels(task_key, xs)
