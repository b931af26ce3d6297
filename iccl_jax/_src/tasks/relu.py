"""Two-layer ReLU tasks, with their exact moments under Gaussian inputs."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.tasks import Tasks, shared_fields


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ReluTasks(Tasks):
    hidden: Float[Array, "T units d"]
    output: Float[Array, "T units"]

    def labels(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, "T points"]:
        return einsum(
            "tu,tup->tp", self.output, jax.nn.relu(einsum("tud,pd->tup", self.hidden, xs))
        )

    def linear_part(self) -> Float[Array, "T d"]:
        return einsum("tu,tud->td", self.output, self.hidden) / 2

    def _pairs(self) -> tuple[Array, Array, Array, Array]:
        """Returns the units at unit norm, the products of their rescaled outputs, and their cosines
        and angles.
        """
        power = einsum("tui,ij,tuj->tu", self.hidden, self.covariance, self.hidden)
        norms = jnp.sqrt(jnp.where(power == 0, 1, power))
        units = self.hidden / norms[..., None]
        gains = self.output * norms * (power != 0)
        cosines = einsum("tui,ij,tvj->tuv", units, self.covariance, units)
        # arccos has no derivative at parallel units, where the moments are flat in the angle.
        parallel = (jnp.abs(cosines) >= 1) | jnp.eye(cosines.shape[-1], dtype=bool)[None]
        angles = jnp.where(
            parallel,
            (cosines < 0).astype(cosines.dtype) * jnp.pi,
            jnp.arccos(jnp.where(parallel, 0, cosines)),
        )
        return units, gains[:, :, None] * gains[:, None, :], cosines, angles

    def nonlinear_error(self) -> Float[Array, " T"]:
        _, gains, cosines, angles = self._pairs()
        # The arc-cosine kernel (Cho and Saul 2009), less its linear part.
        return jnp.sum(gains * (jnp.sin(angles) + (jnp.pi / 2 - angles) * cosines), axis=(1, 2)) / (
            2 * jnp.pi
        )

    def product_spread(self, metric: Float[Array, "d d"]) -> Float[Array, " T"]:
        units, gains, _, angles = self._pairs()
        weights = self.linear_part()
        means = matmul(weights, self.covariance)
        directions = matmul(units, self.covariance)
        power = self.nonlinear_error() + jnp.sum(means * weights, axis=-1)
        inner = einsum("tui,ij,tvj->tuv", directions, metric, directions)
        own = jnp.diagonal(inner, axis1=1, axis2=2)[..., None]
        curvature = (
            jnp.sum(gains * ((jnp.pi - angles) * inner + jnp.sin(angles) * own), axis=(1, 2))
            / jnp.pi
        )
        return (
            jnp.sum(metric * self.covariance) * power
            - einsum("ti,ij,tj->t", means, metric, means)
            + curvature
        )


def relu_tasks(
    hidden: Numeric, output: Numeric, *, covariance: Numeric | None = None, noise_std: Numeric = 0.0
) -> Tasks:
    """Returns the tasks `y = sum_j output[t, j] relu(hidden[t, j] . x) + noise`, with
    `x ~ N(0, covariance)`.

    A linear attention layer can learn only their linear part; the rest is its irreducible error.

    Args:
        hidden: `[T, units, d]`.
        output: `[T, units]`.
        covariance: Lambda, `[d, d]`. The identity by default.
        noise_std: The standard deviation of the label noise, a scalar or one value a task.

    Examples:
        >>> import iccl_jax as iccl
        >>> tasks = iccl.relu_tasks([[[1.0]]], [[2.0]])  # y = 2 relu(x)
        >>> tasks.linear_part().tolist()
        [[1.0]]
    """
    first = checks.checked("hidden", hidden, ndim=(3,))
    second = checks.checked("output", output, dtype=first.dtype)
    if second.shape != first.shape[:2] or first.size == 0:
        raise InputError(
            f"hidden must be [T, units, d] and output [T, units], but they are {first.shape} and "
            f"{second.shape}."
        )
    return ReluTasks(
        hidden=first,
        output=second,
        **shared_fields(covariance, noise_std, first.shape[::2], first.dtype),
    )
