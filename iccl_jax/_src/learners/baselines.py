"""Classical estimators as learners. Each is fitted anew to the points before a query, and predicts 0 from none."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.linalg import map_factorising, matmul, shortest_solution
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Learner, ProbingLearner, checked_prompts

_MAX_LASSO_STEPS = 200_000


class _Estimator(ProbingLearner):
    is_light = True
    _factorises: ClassVar[bool] = False

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        return _predict_each_point(self, *checked_prompts(xs, ys))

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        by_position = (positions, probes.swapaxes(0, 1))
        return jax.lax.map(lambda pair: self._predict_at(xs, ys, *pair), by_position).swapaxes(0, 1)

    def _predict_at(self, xs: Array, ys: Array, position: Array, probes: Array) -> Float[Array, "batch probes"]:
        seen = jnp.arange(xs.shape[1]) < position
        xs, ys = jnp.where(seen[None, :, None], xs, 0), jnp.where(seen[None], ys, 0)

        def predict(xs: Array, ys: Array, probes: Array) -> Array:
            return self._predict(xs, ys, seen, probes)

        return map_factorising(predict, xs, ys, probes) if self._factorises else jax.vmap(predict)(xs, ys, probes)

    def _predict(self, xs: Array, ys: Array, seen: Bool[Array, " points"], probes: Array) -> Float[Array, " probes"]:
        return matmul(probes, self._fit(xs, ys, jnp.maximum(seen.sum(), 1).astype(xs.dtype)))

    def _fit(self, xs: Float[Array, "points d"], ys: Float[Array, " points"], count: Array) -> Float[Array, " d"]:
        """Returns linear weights. The rows after the first `count` are 0."""
        raise NotImplementedError


@light_jit
def _predict_each_point(estimator: _Estimator, xs: Array, ys: Array) -> Array:
    return jax.lax.map(lambda i: estimator._predict_at(xs, ys, i, xs[:, i, None])[:, 0], jnp.arange(xs.shape[1])).T


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _LeastSquares(_Estimator):
    _factorises = True

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        return shortest_solution(xs, ys)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Ridge(_Estimator):
    penalty: Array
    _factorises = True

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        # QR of the stacked problem; the normal equations would square the condition number.
        prior = jnp.sqrt(self.penalty).astype(xs.dtype) * jnp.eye(xs.shape[1], dtype=xs.dtype)
        q, r = jnp.linalg.qr(jnp.concatenate([xs, prior]))
        return jax.scipy.linalg.solve_triangular(r, matmul(ys, q[: len(xs)]))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Averaging(_Estimator):
    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        return matmul(ys, xs) / count


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _NearestNeighbors(_Estimator):
    neighbors: int = dataclasses.field(metadata={"static": True})

    def _predict(self, xs: Array, ys: Array, seen: Array, probes: Array) -> Array:
        distances = jnp.where(seen[None], jnp.sum((probes[:, None] - xs[None]) ** 2, axis=-1), jnp.inf)
        _, nearest = jax.lax.top_k(-distances, min(self.neighbors, len(xs)))
        return ys[nearest].sum(axis=1) / jnp.clip(seen.sum(), 1, self.neighbors).astype(ys.dtype)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Lasso(_Estimator):
    penalty: Array

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        """FISTA (Beck and Teboulle 2009) with the gradient restart of O'Donoghue and Candès (2015)."""
        gram, moment = matmul(xs.T, xs) / count, matmul(ys, xs) / count
        rate = 1 / jnp.maximum(jnp.linalg.norm(gram), jnp.finfo(xs.dtype).tiny ** 0.5)
        threshold, eps = rate * self.penalty.astype(xs.dtype), jnp.finfo(xs.dtype).eps

        def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
            weights, ahead, run, steps, _ = state
            moved = ahead - rate * (matmul(gram, ahead) - moment)
            shrunk = jnp.sign(moved) * jnp.maximum(jnp.abs(moved) - threshold, 0)
            run = jnp.where(jnp.sum((ahead - shrunk) * (shrunk - weights)) > 0, 0, run + 1)
            unsettled = jnp.abs(shrunk - ahead).max() > 4 * eps * jnp.abs(moved).max()
            return shrunk, shrunk + run / (run + 3) * (shrunk - weights), run, steps + 1, unsettled

        zeros = jnp.zeros_like(moment)
        start: tuple[Array, ...] = (zeros, zeros, jnp.zeros((), xs.dtype), jnp.array(0), jnp.array(True))
        weights, *_, unsettled = jax.lax.while_loop(
            lambda state: state[4] & (state[3] < _MAX_LASSO_STEPS), improve, start
        )
        return checks.nan_unless(~unsettled, weights)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _ReluKernel(_Estimator):
    noise_variance: Array
    _factorises = True

    def _predict(self, xs: Array, ys: Array, seen: Array, probes: Array) -> Array:
        def kernel(rows: Array) -> Array:
            # The arc-cosine kernel (Cho and Saul 2009).
            norms, inner = jnp.outer(jnp.linalg.norm(rows, axis=1), jnp.linalg.norm(xs, axis=1)), matmul(rows, xs.T)
            angles = jnp.arccos(jnp.clip(inner / jnp.where(norms > 0, norms, 1), -1, 1))
            return (norms * jnp.sin(angles) + (jnp.pi - angles) * inner) / jnp.pi

        gram = kernel(xs)
        gram += jnp.diag(jnp.where(seen, self.noise_variance + 1e-4 * jnp.diag(gram), 1))
        return matmul(kernel(probes), jax.scipy.linalg.solve(gram, ys, assume_a="pos"))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _GradientDescent(_Estimator):
    rate: Array
    steps: int = dataclasses.field(metadata={"static": True})

    def _fit(self, xs: Array, ys: Array, count: Array) -> Array:
        gram, moment, rate = matmul(xs.T, xs) / count, matmul(ys, xs) / count, self.rate.astype(xs.dtype)
        return jax.lax.fori_loop(
            0, self.steps, lambda _, w: w + rate * (moment - matmul(gram, w)), jnp.zeros_like(moment)
        )


def gradient_descent(steps: int, rate: Numeric) -> Learner:
    """Returns the learner that takes `steps` gradient steps from 0 on |y - Xw|^2 / (2n)."""
    return _GradientDescent(checks.positive("rate", rate), checks.whole_number("steps", steps, most=100_000))


def least_squares() -> Learner:
    """Returns the learner that fits the minimum-norm least-squares weights to all earlier points, pooled.

    Examples:
        >>> least_squares()([[[1.0], [2.0]]], [[3.0, 0.0]]).tolist()
        [[0.0, 6.0]]
    """
    return _LeastSquares()


def ridge(penalty: Numeric) -> Learner:
    """Returns the learner that minimises |y - Xw|^2 + penalty |w|^2, as scikit-learn's `Ridge` does."""
    return _Ridge(checks.positive("penalty", penalty))


def averaging() -> Learner:
    """Returns the learner whose weights are the mean of x y over the earlier points."""
    return _Averaging()


def nearest_neighbors(neighbors: int = 3) -> Learner:
    """Returns the learner that averages the labels of the nearest earlier points. Ties go to the earliest."""
    return _NearestNeighbors(checks.whole_number("neighbors", neighbors))


def lasso(penalty: Numeric) -> Learner:
    """Returns the learner that minimises |y - Xw|^2 / (2n) + penalty |w|_1, as scikit-learn's `Lasso` does.

    It iterates until a step is lost in rounding, and predicts NaN if 200,000 steps do not get there. With fewer
    points than dimensions, use float64 for penalties below 0.001 of the labels' scale. It has no reverse-mode gradient.
    """
    return _Lasso(checks.positive("penalty", penalty))


def relu_kernel_regression(noise_std: float) -> Learner:
    """Returns the best learner that is linear in the labels for `ReluFamily`, whose covariance is this kernel."""
    return _ReluKernel(jnp.asarray(noise_std**2))
