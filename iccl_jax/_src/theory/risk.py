"""The one formula behind every closed form of a linear attention layer.

For the prediction x' Gamma^-1 sum_i omega_i x_i y_i, with p_s and q_s the sums of task s's token
weights and squares:

    risk on task t = irreducible_t + sum_s q_s v_s + |sum_s p_s z_s - r_t|^2

Where tasks have their own inputs, v_s and the norm are those of the asked task's inputs. Where they
have cues, p_s gains the overlap of the two tasks' cues as a factor, and q_s its square.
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
from iccl_jax._src.base.linalg import cholesky_and_inverse, einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.cues import CuedTasks, split_cues
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.rounding import require_digits
from iccl_jax._src.tasks.tasks import Tasks, pretraining_covariance, require_solvable, require_tasks
from iccl_jax._src.theory.results import Forgetting, Risk
from iccl_jax._src.theory.token_weights import TokenWeights


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Pretraining:
    """The checked covariance, prompt length and label noise that a layer was pretrained with.

    `is_diagonal` says that this covariance and the tasks' are known to be diagonal, which saves d^3
    operations. `can_factor` says that the tasks are known to share a covariance that has a Cholesky
    factor.
    """

    covariance: Float[Array, "d d"]
    length: Float[Array, ""]
    noise_std: Float[Array, ""]
    is_diagonal: bool = dataclasses.field(default=False, metadata={"static": True})
    can_factor: bool = dataclasses.field(default=False, metadata={"static": True})


def _pretraining(covariance: Array, length: Numeric, noise_std: Numeric) -> Pretraining:
    noise = checks.non_negative("train_noise_std", noise_std, dtype=covariance.dtype)
    return Pretraining(covariance, checks.checked_train_length(length, covariance.dtype), noise)


def checked_pretraining(
    tasks: Tasks,
    train_length: Numeric,
    train_covariance: Numeric | None,
    train_noise_std: Numeric = 0.0,
) -> Pretraining:
    """Without `train_covariance`, pretraining had the tasks' own inputs, or all of a table's
    together.
    """
    plain = tasks.plain if isinstance(require_tasks(tasks), CuedTasks) else tasks  # type: ignore[attr-defined]
    plain.linear_part()  # Tasks without a closed form say so themselves.
    require_digits(plain)
    if plain.own_moments is None:
        require_solvable(plain)
    covariance = tasks.covariance
    is_definite = None if checks.is_traced(covariance) else checks.is_definite(covariance)
    if train_covariance is not None:
        covariance = checks.symmetric_matrix(
            "train_covariance", train_covariance, tasks.dims, covariance.dtype
        )
    elif getattr(plain, "is_fitted", False) and not checks.is_traced(covariance):
        covariance = checks.on_device(pretraining_covariance(plain).astype(covariance.dtype))
    elif plain.inputs_differ:
        raise InputError(
            "The tasks' inputs differ, so the layer cannot have been pretrained on theirs. Give "
            "train_covariance: the covariance of the inputs in pretraining, such as the identity."
        )
    elif (
        is_definite is not None
        and not is_definite
        and not checks.is_traced(train_length)
        and train_length == np.inf
    ):
        raise InputError(
            "With a singular covariance, give a finite train_length, or a train_covariance."
        )
    can_factor = plain.own_moments is None and bool(is_definite)
    is_diagonal = (
        can_factor and checks.is_diagonal(covariance) and checks.is_diagonal(tasks.covariance)
    )
    pretraining = _pretraining(covariance, train_length, train_noise_std)
    return dataclasses.replace(pretraining, is_diagonal=is_diagonal, can_factor=can_factor)


@formula_jit
def _gamma(pretraining: Pretraining) -> Float[Array, "d d"]:
    covariance = pretraining.covariance
    length = pretraining.length
    noise = pretraining.noise_std
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return covariance + (covariance + (jnp.trace(covariance) + noise**2) * identity) / length


def regularized_covariance(
    train_covariance: Numeric, *, train_length: Numeric, train_noise_std: Numeric = 0.0
) -> Float[Array, "d d"]:
    """Returns Gamma; pretraining teaches a linear attention layer its inverse.

    Gamma = (1 + 1/N) Lambda + (tr(Lambda) + s^2) / N * I   (Li et al. 2026, Theorem 4.3, where s =
    0)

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
    """Tasks in coordinates where errors are squared distances, in the norm of `metrics` if there
    are any.

    Attributes:
        learned: z, the mean prediction that a unit weight on the task's examples gives.
        best: r, the task's best linear predictor.
        variance: v, the variance that one example of unit weight brings. With `metrics`, a row for
            each asked task.
        irreducible: The error of `best`.
        task_covariance: For random weights, their covariance between tasks; else None.
        random_gram: For random weights, the expected inner products of the random parts of z and of
            z - r.
        metrics: The second moment of each task's inputs, where no one change of coordinates removes
            them all.
        overlaps: With cues, a row for each asked task of its cue's overlap with each task's.
    """

    learned: Float[Array, "T d"]
    best: Float[Array, "T d"]
    variance: Float[Array, "*asked T"]
    irreducible: Float[Array, " T"]
    task_covariance: Float[Array, "T T"] | None = None
    random_gram: Float[Array, "2 2"] | None = None
    metrics: Float[Array, "T d d"] | None = None
    overlaps: Float[Array, "T T"] | None = None

    def compressed(self) -> Self:
        """Returns the same inner products in at most 2T dimensions.

        It has no gradient where tasks are dependent.
        """
        if self.best.shape[1] <= 2 * len(self.best):
            return self
        stacked = jnp.concatenate([self.learned, self.best]).T
        count = len(self.best)
        if self.metrics is None:
            vectors = jnp.linalg.qr(stacked, mode="r").T
            metrics = None
        else:
            # Features may have any units, and only in the inputs' own does no coordinate drown the
            # others.
            scale = jnp.sqrt(einsum("tii->i", self.metrics))
            scale = jnp.where(scale > 0, scale, 1)[:, None]
            basis, triangle = jnp.linalg.qr(stacked * scale)
            vectors = triangle.T
            metrics = einsum("ia,tij,jb->tab", basis / scale, self.metrics, basis / scale)
        return dataclasses.replace(
            self, learned=vectors[:count], best=vectors[count:], metrics=metrics
        )

    def reordered(self, order: Int[Array, " T"]) -> Self:
        moved = {
            name: getattr(self, name)
            for name in ("learned", "best", "variance", "irreducible", "metrics")
        }
        between = {name: getattr(self, name) for name in ("task_covariance", "overlaps")}
        if self.variance.ndim == 2:
            between["variance"] = moved.pop("variance")
        moved = jax.tree.map(lambda values: values[order], moved)
        return dataclasses.replace(
            self, **moved, **jax.tree.map(lambda values: values[order][:, order], between)
        )

    def squared_distance(
        self,
        sums: Float[Array, "#queries T"],
        targets: Float[Array, "queries T"],
        asked: Array | None = None,
    ) -> Float[Array, " queries"]:
        """Returns E |sum_s sums_s z_s - sum_s targets_s r_s|^2.

        `asked` holds each query's task, one-hot. By default query t is on task t.
        """
        gaps = matmul(sums, self.learned) - matmul(targets, self.best)
        if self.metrics is None:
            distance = jnp.sum(gaps**2, axis=-1)
        else:
            distance = jnp.sum(
                einsum("qij,qj->qi", _of_asked(self.metrics, asked), gaps) * gaps, axis=-1
            )
            distance -= jax.lax.stop_gradient(jnp.minimum(distance, 0))
        if self.task_covariance is None or self.random_gram is None:
            return distance
        # As (sums - targets) z + targets (z - r), whose two terms are each small when the distance
        # is.
        factors = jnp.stack([sums - targets, jnp.broadcast_to(targets, (sums - targets).shape)])
        return distance + einsum(
            "aqt,bqt,ab->q", matmul(factors, self.task_covariance), factors, self.random_gram
        )

    def variance_and_bias(
        self, weights: TokenWeights, targets: Float[Array, "queries T"], asked: Array | None = None
    ) -> tuple[Float[Array, " queries"], Float[Array, " queries"]]:
        """The one formula: the two parts of the mean square of a prediction minus `targets` of the
        tasks' own.
        """
        sums, squares = self._cued(weights, asked)
        bias = self.squared_distance(sums, targets, asked)
        rows = self.variance[None] if self.variance.ndim == 1 else _of_asked(self.variance, asked)
        return jnp.broadcast_to(jnp.sum(squares * rows, axis=-1), bias.shape), bias

    def _cued(self, weights: TokenWeights, asked: Array | None) -> TokenWeights:
        if self.overlaps is None:
            return weights
        overlaps = _of_asked(self.overlaps, asked)
        return TokenWeights(weights.sums * overlaps, weights.squares * overlaps**2)

    def risk(self, weights: TokenWeights) -> Risk:
        """Returns each task's error under its row of weights, or under the only row."""
        variance, bias = self.variance_and_bias(
            weights, jnp.eye(len(self.best), dtype=self.best.dtype)
        )
        return Risk(self.irreducible, variance, bias, self.irreducible + variance + bias)

    def spread(self) -> Float[Array, ""]:
        """Returns the tasks' mean squared distance from their centre."""
        deviations = jnp.eye(len(self.best), dtype=self.best.dtype) - 1 / len(self.best)
        return self.squared_distance(jnp.zeros_like(deviations), deviations).mean()

    def forgetting(self, change: TokenWeights) -> Forgetting:
        """Returns the mean square of the prediction that a difference of token weights gives."""
        each = jnp.eye(len(self.best), dtype=self.best.dtype)
        variance, mean_part = self.variance_and_bias(change, 0 * each)
        if self.metrics is None:
            norms = self.squared_distance(each, 0 * each)[None]
        else:
            norms = jax.vmap(lambda task: self.squared_distance(task[None], 0 * each), out_axes=1)(
                each
            )
        intra_task = jnp.sum(self._cued(change, None).sums ** 2 * norms, axis=-1)
        return Forgetting(variance, intra_task, mean_part - intra_task, variance + mean_part)


def _of_asked(by_task: Array, asked: Array | None) -> Array:
    return by_task if asked is None else by_task[asked.argmax(axis=-1)]


def preconditioned(
    tasks: Tasks, pretraining: Pretraining
) -> tuple[Float[Array, "d d"], Float[Array, "d d"]]:
    """Returns the covariance's Cholesky factor C, and Gamma^-1 C."""
    # Cholesky, because gradients through an eigendecomposition fail at repeated eigenvalues.
    factor, _ = cholesky_and_inverse(tasks.covariance)
    _, gamma_inverse = cholesky_and_inverse(_gamma(pretraining))
    return factor, matmul(gamma_inverse.T, matmul(gamma_inverse, factor))


def whiten(tasks: Tasks, pretraining: Pretraining) -> Whitened:
    plain, overlaps = split_cues(tasks)
    whitened = (
        _factored(plain, pretraining)
        if pretraining.can_factor
        else _in_own_norms(plain, pretraining)
    )
    return dataclasses.replace(whitened, overlaps=overlaps)


def _in_own_norms(tasks: Tasks, pretraining: Pretraining) -> Whitened:
    """It needs no factor or inverse of the tasks' second moments, so they may be singular, in
    gradients too.
    """
    own = tasks.own_moments
    count = len(tasks)
    dims = tasks.dims
    distinct = tasks.covariance[None] if own is None else own
    _, inverse = cholesky_and_inverse(_gamma(pretraining))

    def filtered(matrices: Array) -> Array:
        """Returns each matrix times Gamma^-1."""
        return matmul(matmul(matrices, inverse.T), inverse)

    to_learned = filtered(distinct)
    noise = tasks.noise_std**2
    scores = filtered(to_learned.mT)
    moments = jnp.broadcast_to(distinct, (count, dims, dims))
    variance = jax.vmap(tasks.product_spread)(scores) + noise[None] * einsum(
        "tij,sij->ts", scores, distinct
    )
    whitened = Whitened(
        matmul(tasks.linear_part()[:, None], to_learned)[:, 0],
        tasks.linear_part(),
        jnp.broadcast_to(variance, (count, count)),
        tasks.nonlinear_error() + noise,
        metrics=moments,
    )
    if not isinstance(tasks, PriorTasks):
        return whitened
    maps = jnp.stack([to_learned[0], to_learned[0] - jnp.eye(dims, dtype=noise.dtype)])
    gram = einsum("aik,ij,bjl,kl->ab", maps, tasks.weight_covariance, maps, tasks.covariance)
    return dataclasses.replace(whitened, task_covariance=tasks.task_covariance, random_gram=gram)


def factoring(tasks: Tasks, pretraining: Pretraining) -> Pretraining:
    """For formulas that need one norm for all tasks.

    A traced covariance that is singular then gives NaN.
    """
    require_solvable(tasks)
    return dataclasses.replace(pretraining, can_factor=True)


def _factored(tasks: Tasks, pretraining: Pretraining) -> Whitened:
    weights = tasks.linear_part()
    covariance = tasks.covariance
    if pretraining.is_diagonal:
        variances = jnp.diag(covariance)
        filtered = jnp.sqrt(variances) / jnp.diag(_gamma(pretraining))
        factor, metric, to_learned = map(
            jnp.diag, (jnp.sqrt(variances), filtered**2, variances * filtered)
        )
    else:
        factor, filtered = preconditioned(tasks, pretraining)
        metric = matmul(filtered, filtered.T)
        to_learned = matmul(covariance, filtered)
    noise = tasks.noise_std**2
    variance = tasks.product_spread(metric) + noise * jnp.sum(metric * covariance)
    whitened = Whitened(
        matmul(weights, to_learned),
        matmul(weights, factor),
        variance,
        tasks.nonlinear_error() + noise,
    )
    if not isinstance(tasks, PriorTasks):
        return whitened
    maps = jnp.stack([to_learned, to_learned - factor])
    gram = einsum("aik,ij,bjk->ab", maps, tasks.weight_covariance, maps)
    return dataclasses.replace(whitened, task_covariance=tasks.task_covariance, random_gram=gram)


def risk(
    tasks: Tasks,
    sums: Numeric,
    squares: Numeric,
    *,
    train_length: Numeric,
    train_covariance: Numeric | None = None,
) -> Risk:
    """Returns each task's error under any token weights that do not depend on the data.

    The prediction is x' Gamma^-1 sum_i omega_i x_i y_i. Only the two sums below matter;
    `Layout.sum_by_task` makes them from the weights omega themselves.

    Args:
        tasks: T tasks.
        sums: `[T, T]`: in row t, the sum of the weights that the query on task t gives each task's
            labelled points. Or `[T]`, if every query gives the same.
        squares: The sums of their squares, in the same shape.
        train_length: N, the examples in each pretraining prompt. May be infinite.
        train_covariance: The inputs' covariance in pretraining. That of `tasks` by default.

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> tasks = linear_tasks([[1.0]])
        >>> risk(tasks, [1.0], [1 / 4], train_length=float("inf")).total.item()  # 4 examples
        0.5
    """
    pretraining = checked_pretraining(tasks, train_length, train_covariance)
    dtype = tasks.covariance.dtype
    count = len(tasks)
    weights = (
        checks.checked("sums", sums, dtype=dtype),
        checks.non_negative("squares", squares, ndim=(1, 2), dtype=dtype),
    )
    if weights[0].shape not in ((count,), (count, count)) or weights[1].shape != weights[0].shape:
        shapes = f"{weights[0].shape} and {weights[1].shape}"
        raise InputError(
            f"sums and squares must both have shape {(count, count)} or {(count,)}, but have "
            f"{shapes}."
        )
    return _risk_of_weights(tasks, pretraining, *weights)


@formula_jit
def _risk_of_weights(tasks: Tasks, pretraining: Pretraining, sums: Array, squares: Array) -> Risk:
    return whiten(tasks, pretraining).risk(
        TokenWeights(jnp.atleast_2d(sums), jnp.atleast_2d(squares))
    )
