"""Classical estimators as learners.

Each is fitted anew to the points before a query, and predicts 0 from none.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.linalg import map_factorising, matmul, ridge_solution, shortest_solution
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Learner, ProbingLearner, checked_prompts, uncued_dims
from iccl_jax._src.tasks.labels import Vector
from iccl_jax._src.tasks.spec import Spec
from iccl_jax._src.tasks.tasks import task_matrix

_MAX_STEPS = 200_000


class Estimator(ProbingLearner):
    """A learner that is fitted anew at each query.

    A subclass defines `_fit` for linear weights, or else `_predict`.
    """

    is_light = True
    _factorises: ClassVar[bool] = False

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points *classes"]:
        labels = checks.real_array("ys", ys)
        if labels.ndim != 3:
            return _predict_each_point(self, *checked_prompts(xs, labels))
        # Each coordinate of a vector is fitted apart.
        inputs, labels = checked_prompts(xs, labels, Spec(label=Vector(labels.shape[-1])))
        by_coordinate = jax.lax.map(
            lambda own: _predict_each_point(self, inputs, own), jnp.moveaxis(labels, -1, 0)
        )
        return jnp.moveaxis(by_coordinate, 0, -1)

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        by_position = (positions, probes.swapaxes(0, 1))
        return jax.lax.map(lambda pair: self._predict_at(xs, ys, *pair), by_position).swapaxes(0, 1)

    def _predict_at(self, xs: Array, ys: Array, position: Array, probes: Array) -> Array:
        seen = jnp.arange(xs.shape[1]) < position
        xs = jnp.where(seen[None, :, None], xs, 0)
        ys = jnp.where(seen[None], ys, 0)

        def predict(xs: Array, ys: Array, probes: Array) -> Array:
            return self._predict(xs, ys, seen, probes)

        return (
            map_factorising(predict, xs, ys, probes)
            if self._factorises
            else jax.vmap(predict)(xs, ys, probes)
        )

    def _predict(
        self, xs: Array, ys: Array, seen: Bool[Array, " points"], probes: Array
    ) -> Float[Array, " probes"]:
        return matmul(probes, self._fit(xs, ys, jnp.maximum(seen.sum(), 1).astype(xs.dtype)))

    def _fit(
        self, xs: Float[Array, "points d"], ys: Float[Array, " points"], count: Array
    ) -> Float[Array, " d"]:
        """Returns linear weights. The rows after the first `count` are 0."""
        raise NotImplementedError


@light_jit
def _predict_each_point(estimator: Estimator, xs: Array, ys: Array) -> Array:
    return jax.lax.map(
        lambda i: estimator._predict_at(xs, ys, i, xs[:, i, None])[:, 0], jnp.arange(xs.shape[1])
    ).swapaxes(0, 1)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class LeastSquares(Estimator):
    _factorises = True

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        return shortest_solution(xs, ys)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Ridge(Estimator):
    penalty: Array
    _factorises = True

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        # QR of the stacked problem; the normal equations would square the condition number.
        prior = jnp.sqrt(self.penalty).astype(xs.dtype) * jnp.eye(xs.shape[1], dtype=xs.dtype)
        q, r = jnp.linalg.qr(jnp.concatenate([xs, prior]))
        return jax.scipy.linalg.solve_triangular(r, matmul(ys, q[: len(xs)]))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Zero(Estimator):
    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        return jnp.zeros_like(xs[0])


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Averaging(Estimator):
    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        return matmul(ys, xs) / count


def nearest_points(xs: Array, seen: Array, probes: Array, count: int) -> Array:
    """Returns `[probes, count]` indices.

    Where fewer points were seen, unseen ones fill the rest.
    """
    distances = jnp.where(seen[None], jnp.sum((probes[:, None] - xs[None]) ** 2, axis=-1), jnp.inf)
    return jax.lax.top_k(-distances, min(count, len(xs)))[1]


def accelerated_descent(step: Callable[[Array], tuple[Array, Array]], start: Array) -> Array:
    """FISTA (Beck and Teboulle 2009) with the gradient restart of O'Donoghue and Candès (2015).

    `step` returns better weights, and the size of the numbers whose rounding a change must exceed.
    Weights that never settle are NaN.
    """
    eps = jnp.finfo(start.dtype).eps

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        weights, ahead, run, steps, _ = state
        better, size = step(ahead)
        run = jnp.where(jnp.sum((ahead - better) * (better - weights)) > 0, 0, run + 1)
        unsettled = jnp.abs(better - ahead).max() > 4 * eps * size
        return better, better + run / (run + 3) * (better - weights), run, steps + 1, unsettled

    first: tuple[Array, ...] = (
        start,
        start,
        jnp.zeros((), start.dtype),
        jnp.array(0),
        jnp.array(True),
    )
    weights, *_, unsettled = jax.lax.while_loop(
        lambda state: state[4] & (state[3] < _MAX_STEPS), improve, first
    )
    return checks.nan_unless(~unsettled, weights)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _NearestNeighbors(Estimator):
    neighbors: int = dataclasses.field(metadata={"static": True})

    def _predict(self, xs: Array, ys: Array, seen: Array, probes: Array) -> Array:
        nearest = nearest_points(xs, seen, probes, self.neighbors)
        return ys[nearest].sum(axis=1) / jnp.clip(seen.sum(), 1, self.neighbors).astype(ys.dtype)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Lasso(Estimator):
    penalty: Array

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        gram = matmul(xs.T, xs) / count
        moment = matmul(ys, xs) / count
        rate = 1 / jnp.maximum(jnp.linalg.norm(gram), jnp.finfo(xs.dtype).tiny ** 0.5)
        threshold = rate * self.penalty.astype(xs.dtype)

        def step(weights: Array) -> tuple[Array, Array]:
            moved = weights - rate * (matmul(gram, weights) - moment)
            return jnp.sign(moved) * jnp.maximum(jnp.abs(moved) - threshold, 0), jnp.abs(
                moved
            ).max()

        return accelerated_descent(step, jnp.zeros_like(moment))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _CuedRidge(Estimator):
    penalty: Array
    cue_dims: int = dataclasses.field(metadata={"static": True})

    def _predict(self, xs: Array, ys: Array, seen: Array, probes: Array) -> Array:
        dims = uncued_dims(xs, self.cue_dims)

        def predict(probe: Array) -> Array:
            is_own = jnp.all(xs[:, dims:] == probe[None, dims:], axis=1)
            return matmul(
                probe[:dims],
                ridge_solution(xs[:, :dims] * is_own[:, None], ys * is_own, self.penalty),
            )

        return jax.vmap(predict)(probes)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _ReluKernel(Estimator):
    noise_variance: Array
    _factorises = True

    def _predict(self, xs: Array, ys: Array, seen: Array, probes: Array) -> Array:
        def kernel(rows: Array) -> Array:
            # The arc-cosine kernel (Cho and Saul 2009).
            norms = jnp.outer(jnp.linalg.norm(rows, axis=1), jnp.linalg.norm(xs, axis=1))
            inner = matmul(rows, xs.T)
            angles = jnp.arccos(jnp.clip(inner / jnp.where(norms > 0, norms, 1), -1, 1))
            return (norms * jnp.sin(angles) + (jnp.pi - angles) * inner) / jnp.pi

        gram = kernel(xs)
        gram += jnp.diag(jnp.where(seen, self.noise_variance + 1e-4 * jnp.diag(gram), 1))
        return matmul(kernel(probes), jax.scipy.linalg.solve(gram, ys, assume_a="pos"))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _GradientDescent(Estimator):
    rate: Array
    steps: int = dataclasses.field(metadata={"static": True})

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        gram = matmul(xs.T, xs) / count
        moment = matmul(ys, xs) / count
        rate = self.rate.astype(xs.dtype)
        return jax.lax.fori_loop(
            0,
            self.steps,
            lambda _, w: w + rate * (moment - matmul(gram, w)),
            jnp.zeros_like(moment),
        )


def gradient_descent(steps: int, rate: Numeric) -> Learner:
    """Returns the learner that takes `steps` gradient steps from 0 on |y - Xw|^2 / (2n).

    Args:
        steps: The number of steps.
        rate: The step size.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.gradient_descent(2, 0.5)
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        2.25
    """
    return _GradientDescent(
        checks.positive("rate", rate), checks.whole_number("steps", steps, most=100_000)
    )


def least_squares() -> Learner:
    """Returns the learner that fits the minimum-norm least-squares weights to all earlier points,
    pooled.

    Examples:
        >>> least_squares()([[[1.0], [2.0]]], [[3.0, 0.0]]).tolist()
        [[0.0, 6.0]]
    """
    return LeastSquares()


def ridge(penalty: Numeric) -> Learner:
    """Returns the learner that minimises |y - Xw|^2 + penalty |w|^2, as scikit-learn's `Ridge`
    does.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.ridge(1.0)
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        2.0
    """
    return _Ridge(checks.positive("penalty", penalty))


def cued_ridge(penalty: Numeric, *, cue_dims: int) -> Learner:
    """Returns `ridge` on only those points whose cue, the last `cue_dims` coordinates, equals the
    query's.

    For independent tasks from N(0, I), with `penalty` the noise's variance, no learner does better.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.array([[[1.0, 1.0], [1.0, -1.0], [1.0, 1.0]]])  # the cues are 1, -1 and 1
        >>> round(float(iccl.cued_ridge(1.0, cue_dims=1)(xs, [[2.0, 9.0, 0.0]])[0, -1]), 2)
        1.0
    """
    return _CuedRidge(
        checks.positive("penalty", penalty), checks.whole_number("cue_dims", cue_dims)
    )


def predict_zero() -> Learner:
    """Returns the learner that learns nothing, against which errors are read."""
    return _Zero()


def averaging() -> Learner:
    """Returns the learner whose weights are the mean of x y over the earlier points.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.averaging()
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        3.0
    """
    return _Averaging()


def nearest_neighbors(neighbors: int = 3) -> Learner:
    """Returns the learner that averages the labels of the nearest earlier points.

    Ties go to the earliest.

    Args:
        neighbors: How many points count.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.nearest_neighbors(2)
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        3.0
    """
    return _NearestNeighbors(checks.whole_number("neighbors", neighbors))


def lasso(penalty: Numeric) -> Learner:
    """Returns the learner that minimises |y - Xw|^2 / (2n) + penalty |w|_1, as scikit-learn's
    `Lasso` does.

    It iterates until a step is lost in rounding, and predicts NaN if 200,000 steps do not get
    there. With fewer points than dimensions, use float64 for penalties below 0.001 of the labels'
    scale. It has no reverse-mode gradient.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.ones((1, 3, 1))
        >>> learner = iccl.lasso(0.5)
        >>> round(float(learner(xs, [[2.0, 4.0, 0.0]])[0, -1]), 2)
        2.5
    """
    return _Lasso(checks.positive("penalty", penalty))


def relu_kernel_regression(noise_std: float) -> Learner:
    """Returns the best learner that is linear in the labels for `ReluFamily`, whose covariance is
    this kernel.
    """
    return _ReluKernel(jnp.asarray(noise_std**2))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _DiscreteBayes(Estimator):
    pool: Float[Array, "tasks d"]
    noise_std: Array

    @property
    def dims(self) -> int:
        return self.pool.shape[-1]

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        return super().__call__(*checked_prompts(xs, ys, Spec(dims=self.dims)))

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        pool = self.pool.astype(xs.dtype)
        squares = jnp.sum((matmul(pool, xs.T) - ys[None]) ** 2, axis=1)
        return matmul(jax.nn.softmax(-squares / (2 * self.noise_std.astype(xs.dtype) ** 2)), pool)


def discrete_bayes(pool: Numeric, *, noise_std: Numeric) -> Learner:
    """Returns the posterior mean for linear tasks from a finite pool: the dMMSE learner of Raventós
    et al. (2023).

    prediction = sum_p a_p (w_p . x),   a = softmax over p of -sum_i (y_i - w_p . x_i)^2 / (2
    noise_std^2)

    Args:
        pool: `[tasks, d]`, such as `task_pool` gives.
        noise_std: The label noise that it assumes, above 0.

    Examples:
        >>> discrete_bayes([[1.0], [3.0]], noise_std=0.1)([[[1.0], [1.0]]], [[3.0, 3.0]]).tolist()
        [[2.0, 3.0]]
    """
    return _DiscreteBayes(task_matrix("pool", pool), checks.positive("noise_std", noise_std))
