"""Linear tasks whose weights are Gaussian, and possibly correlated between tasks."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.linalg import einsum, matmul, semidefinite_root
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.tasks import LinearTasks, Tasks, shared_fields, task_matrix


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class PriorTasks(LinearTasks):
    """`weights` is the mean, and `Cov(w_s, w_r) = task_covariance[s, r] * weight_covariance`."""

    task_covariance: Float[Array, "T T"]
    weight_covariance: Float[Array, "d d"]

    unordered_fields = ("covariance", "weight_covariance", "task_covariance")

    def select(self, indices: Array | np.ndarray) -> Self:
        return dataclasses.replace(
            super().select(indices), task_covariance=self.task_covariance[indices][:, indices]
        )

    def labels(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, "T points"]:
        normal = jax.random.normal(key, self.weights.shape, self.weights.dtype)
        roots = semidefinite_root(self.task_covariance), semidefinite_root(self.weight_covariance)
        return matmul(self.weights + einsum("st,ij,tj->si", *roots, normal), xs.T)

    def product_spread(self, metric: Float[Array, "d d"]) -> Float[Array, " T"]:
        signal = jnp.sum(self.covariance * self.weight_covariance)
        means = einsum(
            "ij,jk,kl,li->", metric, self.covariance, self.weight_covariance, self.covariance
        )
        return super().product_spread(metric) + jnp.diag(self.task_covariance) * (
            signal * jnp.sum(self.covariance * metric) + means
        )


def prior_tasks(
    mean: Numeric,
    *,
    task_covariance: Numeric | None = None,
    weight_covariance: Numeric | None = None,
    covariance: Numeric | None = None,
    noise_std: Numeric = 0.0,
) -> Tasks:
    """Returns linear tasks with Gaussian weights.

    Closed forms average over them, and each prompt draws its own.

    E w_t = mean[t],   Cov(w_s, w_r) = task_covariance[s, r] * weight_covariance

    Args:
        mean: `[T, d]`. Zeros give the independent standard normal tasks of Garg et al. (2022).
        task_covariance: `[T, T]`, the identity by default. All ones makes the tasks identical.
        weight_covariance: `[d, d]`, the identity by default.
        covariance: Lambda, the inputs' covariance.
        noise_std: The standard deviation of the label noise, a scalar or one value a task.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.prior_tasks(np.zeros((2, 3)))
        >>> iccl.final_error_floor(tasks).item()
        1.5
    """
    matrix = task_matrix("mean", mean)

    def semidefinite(name: str, value: Numeric | None, size: int) -> Array:
        if value is None:
            return checks.on_device(np.eye(size, dtype=matrix.dtype))
        return checks.symmetric_matrix(name, value, size, matrix.dtype, definite=False)

    return PriorTasks(
        weights=matrix,
        task_covariance=semidefinite("task_covariance", task_covariance, matrix.shape[0]),
        weight_covariance=semidefinite("weight_covariance", weight_covariance, matrix.shape[1]),
        **shared_fields(covariance, noise_std, matrix.shape, matrix.dtype),
    )
