"""The one formula behind every closed form of a linear attention layer.

For the prediction x' Gamma^-1 sum_i omega_i x_i y_i, with p_s and q_s the sums of task s's token weights and squares:

    risk on task t = irreducible_t + sum_s q_s v_s + |sum_s p_s z_s - r_t|^2
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.tasks import Tasks, require_solvable
from iccl_jax._src.theory.results import Forgetting, Risk
from iccl_jax._src.theory.token_weights import TokenWeights


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Pretraining:
    """The checked covariance, prompt length and label noise that a layer was pretrained with.

    `is_diagonal` says that this covariance and the tasks' are known to be diagonal, which saves d^3 operations.
    """

    covariance: Float[Array, "d d"]
    length: Float[Array, ""]
    noise_std: Float[Array, ""]
    is_diagonal: bool = dataclasses.field(default=False, metadata={"static": True})


def _is_diagonal(matrix: Array) -> bool:
    """A traced matrix never counts: its gradient needs the entries off the diagonal."""
    return not checks.is_traced(matrix) and np.count_nonzero(np.asarray(matrix)) == len(matrix)


def _pretraining(covariance: Array, length: Numeric, noise_std: Numeric) -> Pretraining:
    noise = checks.non_negative("train_noise_std", noise_std, dtype=covariance.dtype)
    return Pretraining(covariance, checks.checked_train_length(length, covariance.dtype), noise)


def checked_pretraining(
    tasks: Tasks, train_length: Numeric, train_covariance: Numeric | None, train_noise_std: Numeric = 0.0
) -> Pretraining:
    """Without `train_covariance`, pretraining had the tasks' own."""
    covariance = require_solvable(tasks).covariance
    if train_covariance is not None:
        covariance = checks.symmetric_matrix("train_covariance", train_covariance, tasks.dims, covariance.dtype)
    is_diagonal = _is_diagonal(covariance) and _is_diagonal(tasks.covariance)
    return dataclasses.replace(_pretraining(covariance, train_length, train_noise_std), is_diagonal=is_diagonal)


@formula_jit
def _gamma(pretraining: Pretraining) -> Float[Array, "d d"]:
    covariance, length, noise = pretraining.covariance, pretraining.length, pretraining.noise_std
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return covariance + (covariance + (jnp.trace(covariance) + noise**2) * identity) / length


def regularized_covariance(
    train_covariance: Numeric, *, train_length: Numeric, train_noise_std: Numeric = 0.0
) -> Float[Array, "d d"]:
    """Returns Gamma; pretraining teaches a linear attention layer its inverse.

    Gamma = (1 + 1/N) Lambda + (tr(Lambda) + s^2) / N * I   (Li et al. 2026, Theorem 4.3, where s = 0)

    Args:
        train_covariance: Lambda, the covariance of the inputs in pretraining.
        train_length: N, the examples in each pretraining prompt. May be infinite.
        train_noise_std: s, the label noise in pretraining.

    Examples:
        >>> regularized_covariance([[1.0]], train_length=2).item()
        2.0
    """
    covariance = checks.symmetric_matrix("train_covariance", train_covariance, None)
    return _gamma(_pretraining(covariance, train_length, train_noise_std))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Whitened:
    """Tasks in coordinates where errors are squared distances.

    Attributes:
        learned: z, the mean prediction that a unit weight on the task's examples gives.
        best: r, the task's best linear predictor.
        variance: v, the variance that one example of unit weight brings.
        irreducible: The error of `best`.
        task_covariance: For random weights, their covariance between tasks; else None.
        random_gram: For random weights, the expected inner products of the random parts of z and of z - r.
    """

    learned: Float[Array, "T d"]
    best: Float[Array, "T d"]
    variance: Float[Array, " T"]
    irreducible: Float[Array, " T"]
    task_covariance: Float[Array, "T T"] | None = None
    random_gram: Float[Array, "2 2"] | None = None

    def compressed(self) -> Self:
        """Returns the same inner products in at most 2T dimensions. It has no gradient where tasks are dependent."""
        if self.best.shape[1] <= 2 * len(self.best):
            return self
        vectors = jnp.linalg.qr(jnp.concatenate([self.learned, self.best]).T, mode="r").T
        return dataclasses.replace(self, learned=vectors[: len(self.best)], best=vectors[len(self.best) :])

    def reordered(self, order: Int[Array, " T"]) -> Self:
        moved = {name: getattr(self, name)[order] for name in ("learned", "best", "variance", "irreducible")}
        between = None if self.task_covariance is None else self.task_covariance[order][:, order]
        return dataclasses.replace(self, **moved, task_covariance=between)

    def squared_distance(
        self, sums: Float[Array, "#queries T"], targets: Float[Array, "queries T"]
    ) -> Float[Array, " queries"]:
        """Returns E |sum_s sums_s z_s - sum_s targets_s r_s|^2."""
        distance = jnp.sum((matmul(sums, self.learned) - matmul(targets, self.best)) ** 2, axis=-1)
        if self.task_covariance is None or self.random_gram is None:
            return distance
        # As (sums - targets) z + targets (z - r), whose two terms are each small when the distance is.
        factors = jnp.stack([sums - targets, jnp.broadcast_to(targets, (sums - targets).shape)])
        return distance + einsum("aqt,bqt,ab->q", matmul(factors, self.task_covariance), factors, self.random_gram)

    def risk(self, weights: TokenWeights) -> Risk:
        """Returns each task's error under its row of weights, or under the only row."""
        bias = self.squared_distance(weights.sums, jnp.eye(len(self.best), dtype=self.best.dtype))
        variance = jnp.broadcast_to(matmul(weights.squares, self.variance), bias.shape)
        return Risk(self.irreducible, variance, bias, self.irreducible + variance + bias)

    def spread(self) -> Float[Array, ""]:
        """Returns the tasks' mean squared distance from their centre."""
        deviations = jnp.eye(len(self.best), dtype=self.best.dtype) - 1 / len(self.best)
        return self.squared_distance(jnp.zeros_like(deviations), deviations).mean()

    def forgetting(self, change: TokenWeights) -> Forgetting:
        """Returns the mean square of the prediction that a difference of token weights gives."""
        none = jnp.zeros_like(change.sums)
        variance, mean_part = matmul(change.squares, self.variance), self.squared_distance(change.sums, none)
        each = jnp.eye(len(self.best), dtype=self.best.dtype)
        norms = self.squared_distance(each, jnp.zeros_like(each))
        intra_task = matmul(change.sums**2, norms)
        return Forgetting(variance, intra_task, mean_part - intra_task, variance + mean_part)


def preconditioned(tasks: Tasks, pretraining: Pretraining) -> tuple[Float[Array, "d d"], Float[Array, "d d"]]:
    """Returns the covariance's Cholesky factor C, and Gamma^-1 C."""
    # Cholesky and solves, because gradients through an eigendecomposition fail at repeated eigenvalues.
    # One call for both, as `base/linalg.py` explains.
    factor, gamma_factor = jnp.linalg.cholesky(jnp.stack([tasks.covariance, _gamma(pretraining)]))
    return factor, jax.scipy.linalg.cho_solve((gamma_factor, True), factor)


def whiten(tasks: Tasks, pretraining: Pretraining) -> Whitened:
    weights, covariance = tasks.linear_part(), tasks.covariance
    if pretraining.is_diagonal:
        variances = jnp.diag(covariance)
        filtered = jnp.sqrt(variances) / jnp.diag(_gamma(pretraining))
        factor, metric, to_learned = map(jnp.diag, (jnp.sqrt(variances), filtered**2, variances * filtered))
    else:
        factor, filtered = preconditioned(tasks, pretraining)
        metric, to_learned = matmul(filtered, filtered.T), matmul(covariance, filtered)
    noise = tasks.noise_std**2
    variance = tasks.product_spread(metric) + noise * jnp.sum(metric * covariance)
    whitened = Whitened(matmul(weights, to_learned), matmul(weights, factor), variance, tasks.nonlinear_error() + noise)
    if not isinstance(tasks, PriorTasks):
        return whitened
    maps = jnp.stack([to_learned, to_learned - factor])
    gram = einsum("aik,ij,bjk->ab", maps, tasks.weight_covariance, maps)
    return dataclasses.replace(whitened, task_covariance=tasks.task_covariance, random_gram=gram)


def risk(
    tasks: Tasks, sums: Numeric, squares: Numeric, *, train_length: Numeric, train_covariance: Numeric | None = None
) -> Risk:
    """Returns each task's error under any token weights that do not depend on the data.

    The prediction is x' Gamma^-1 sum_i omega_i x_i y_i. Only the two sums below matter; `Layout.sum_by_task`
    makes them from the weights omega themselves.

    Args:
        tasks: T tasks.
        sums: `[T, T]`: in row t, the sum of the weights that the query on task t gives each task's labelled
            points. Or `[T]`, if every query gives the same.
        squares: The sums of their squares, in the same shape.
        train_length: N, the examples in each pretraining prompt. May be infinite.
        train_covariance: The inputs' covariance in pretraining. That of `tasks` by default.

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> risk(linear_tasks([[1.0]]), [1.0], [1 / 4], train_length=float("inf")).total.item()  # 4 examples
        0.5
    """
    pretraining = checked_pretraining(tasks, train_length, train_covariance)
    dtype, count = tasks.covariance.dtype, len(tasks)
    weights = (
        checks.checked("sums", sums, dtype=dtype),
        checks.non_negative("squares", squares, ndim=(1, 2), dtype=dtype),
    )
    if weights[0].shape not in ((count,), (count, count)) or weights[1].shape != weights[0].shape:
        shapes = f"{weights[0].shape} and {weights[1].shape}"
        raise InputError(f"sums and squares must both have shape {(count, count)} or {(count,)}, but have {shapes}.")
    return _risk_of_weights(tasks, pretraining, *weights)


@formula_jit
def _risk_of_weights(tasks: Tasks, pretraining: Pretraining, sums: Array, squares: Array) -> Risk:
    return whiten(tasks, pretraining).risk(TokenWeights(jnp.atleast_2d(sums), jnp.atleast_2d(squares)))
