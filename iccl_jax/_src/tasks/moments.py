"""Tasks that are known only by their moments."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import cholesky_and_inverse, einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.tasks import Tasks, shared_fields, task_matrix


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class MomentTasks(Tasks):
    weights: Float[Array, "T d"]
    residual: Float[Array, " T"]
    product_covariance: Float[Array, "T d d"]

    def linear_part(self) -> Float[Array, "T d"]:
        return self.weights

    def nonlinear_error(self) -> Float[Array, " T"]:
        return self.residual

    def product_spread(self, metric: Float[Array, "d d"]) -> Float[Array, " T"]:
        return einsum("tij,ij->t", self.product_covariance, metric)


def moment_tasks(
    product_mean: Numeric,
    product_covariance: Numeric,
    label_power: Numeric,
    *,
    covariance: Numeric | None = None,
) -> Tasks:
    """Returns tasks known only by their moments, which is all that the one-layer theory needs.

    Use exact moments. Sample estimates need far more rows than dimensions; see `fit_tasks` for
    data.

    Args:
        product_mean: `mu_t = E[x y]`, `[T, d]`.
        product_covariance: `Sigma_t = Cov(x y)`, `[T, d, d]`.
        label_power: `E[y^2]`, a scalar or `[T]`.
        covariance: `E[x x']`, which all tasks share. The inputs need not be Gaussian.

    Examples:
        >>> import iccl_jax as iccl
        >>> tasks = iccl.moment_tasks([[1.0]], [[[2.0]]], [1.0])  # those of y = x
        >>> tasks.linear_part().tolist()
        [[1.0]]
    """
    means = task_matrix("product_mean", product_mean)
    (num_tasks, dims) = means.shape
    dtype = means.dtype
    raw = checks.real_array("product_covariance", product_covariance)
    if raw.shape != (num_tasks, dims, dims):
        raise InputError(
            f"product_covariance must have shape {(num_tasks, dims, dims)}, but has {raw.shape}."
        )
    spreads = jnp.stack(
        [checks.symmetric_matrix("product_covariance", m, dims, dtype, definite=False) for m in raw]
    )
    power = checks.non_negative("label_power", label_power, ndim=(0, 1), dtype=dtype)
    power = checks.per_task("label_power", power, num_tasks)
    shared = shared_fields(covariance, 0.0, means.shape, dtype)
    _, inverse = cholesky_and_inverse(shared["covariance"])
    weights = matmul(matmul(means, inverse.T), inverse)
    residual = power - jnp.sum(weights * means, axis=-1)
    slack = 1e-4 * power
    if not checks.is_traced(residual) and (residual + slack < 0).any():
        task = int(jnp.argmin(residual + slack))
        raise InputError(
            f"label_power of task {task} is {power[task]:g}, but must be at least "
            f"{power[task] - residual[task]:g}: the power mu' Lambda^-1 mu of the best linear fit "
            "that product_mean implies."
        )
    residual = checks.nan_unless(jnp.all(residual + slack >= 0), residual)
    # Rounding may leave a linear task slightly below 0. Lifting it by a constant keeps the
    # gradient.
    residual = residual - jax.lax.stop_gradient(jnp.minimum(residual, 0))
    return MomentTasks(weights=weights, residual=residual, product_covariance=spreads, **shared)
