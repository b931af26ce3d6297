"""Classical classifiers as learners.

Each returns a logit for every class, and equal ones before its first example.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.baselines import Estimator, accelerated_descent, nearest_points
from iccl_jax._src.learners.interface import Learner, checked_prompts, spec_of
from iccl_jax._src.tasks.classes import MAX_CLASSES
from iccl_jax._src.tasks.losses import one_hot


@dataclasses.dataclass(frozen=True, eq=False)
class _Classifier(Estimator):
    classes: int = dataclasses.field(metadata={"static": True})

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points classes"]:
        return super().__call__(*checked_prompts(xs, ys, spec_of(self)))

    def _predict(self, xs: Array, ys: Array, seen: Array, probes: Array) -> Array:
        labels = one_hot(jnp.where(seen, ys, -1), self.classes)
        return checks.nan_unless(jnp.isfinite(ys).all(), self._logits(xs, labels, probes))

    def _logits(self, xs: Array, labels: Float[Array, "points classes"], probes: Array) -> Array:
        """`labels` is one-hot, and 0 at points that are unseen or have no label."""
        raise NotImplementedError


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _LogisticRegression(_Classifier):
    penalty: Array
    _factorises = True

    def _logits(self, xs: Array, labels: Array, probes: Array) -> Array:
        rows, probes = (
            jnp.pad(values, ((0, 0), (0, 1)), constant_values=1) for values in (xs, probes)
        )
        rows = rows * labels.sum(axis=1, keepdims=True)
        prior = jnp.sqrt(self.penalty).astype(xs.dtype) * jnp.eye(rows.shape[1], dtype=xs.dtype)
        # The curvature is at most X'X / 2 + penalty (Böhning 1992). In coordinates where that is
        # the identity, a step of 1 suits every direction, whatever the features' means and units.
        basis, triangle = jnp.linalg.qr(jnp.concatenate([rows * 0.5**0.5, prior]))
        rows, prior = basis[: len(rows)] * 2**0.5, basis[len(rows) :]
        shrinkage = matmul(prior.T, prior)

        def step(weights: Array) -> tuple[Array, Array]:
            gradient = matmul(rows.T, jax.nn.softmax(matmul(rows, weights)) - labels) + matmul(
                shrinkage, weights
            )
            # Where the data cancel and the weights are near 0, the gradient's own rounding is what
            # counts.
            return weights - gradient, jnp.abs(weights).max() + jnp.abs(rows).sum(axis=0).max()

        weights = accelerated_descent(step, jnp.zeros((rows.shape[1], self.classes), xs.dtype))
        return matmul(probes, jax.scipy.linalg.solve_triangular(triangle, weights))


def _hedged(probabilities: Array, count: Array) -> Array:
    """Adds one made-up example that is of every class alike.

    It changes no answer, and keeps the log-loss finite.
    """
    return jnp.log((count * probabilities + 1 / probabilities.shape[-1]) / (count + 1))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _NearestMean(_Classifier):
    def _logits(self, xs: Array, labels: Array, probes: Array) -> Array:
        counts = labels.sum(axis=0)
        means = matmul(labels.T, xs) / jnp.maximum(counts, 1)[:, None]

        def distances(points: Array) -> Array:
            return jnp.sum((points[:, None] - means[None]) ** 2, axis=-1)

        # One made-up example of unit variance stands in while no class has a spread of its own.
        variance = (jnp.sum(labels * distances(xs)) / xs.shape[1] + 1) / (
            jnp.maximum(counts - 1, 0).sum() + 1
        )
        nearness = jax.nn.softmax(-distances(probes) / (2 * variance), where=counts[None] > 0)
        return _hedged(nearness, counts.sum())


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _NearestVotes(_Classifier):
    neighbors: int = dataclasses.field(metadata={"static": True})

    def _logits(self, xs: Array, labels: Array, probes: Array) -> Array:
        votes = labels[nearest_points(xs, labels.any(axis=1), probes, self.neighbors)].sum(axis=1)
        count = votes.sum(axis=1, keepdims=True)
        return _hedged(votes / jnp.maximum(count, 1), count)


def _checked_classes(classes: int) -> int:
    return checks.whole_number("classes", classes, 2, MAX_CLASSES)


def logistic_regression(classes: int, *, penalty: Numeric = 1.0) -> Learner:
    """Returns the learner that minimises the summed log-loss plus penalty |W|^2 / 2, over all
    earlier points.

    The intercepts are among the penalised weights, so a class that has not come yet keeps a finite
    logit.

    Args:
        classes: The number of classes.
        penalty: The weight of the penalty.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.array([[[-1.0], [1.0], [0.9]]])
        >>> logits = iccl.logistic_regression(2)(xs, [[0, 1, 0]])
        >>> int(logits[0, -1].argmax())
        1
    """
    return _LogisticRegression(_checked_classes(classes), checks.positive("penalty", penalty))


def nearest_mean(classes: int) -> Learner:
    """Returns the learner that answers with the class whose mean so far is nearest.

    Its probabilities are those of Gaussians with one shared variance, hedged by one example of
    every class alike. That variance starts from 1, so its log-loss, unlike its answers, needs
    features of about that size.

    Args:
        classes: The number of classes.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.array([[[-1.0], [1.0], [0.9]]])
        >>> logits = iccl.nearest_mean(2)(xs, [[0, 1, 0]])
        >>> int(logits[0, -1].argmax())
        1
    """
    return _NearestMean(_checked_classes(classes))


def neighbor_votes(classes: int, *, neighbors: int = 3) -> Learner:
    """Returns the learner whose nearest earlier points vote on the class.

    One further vote is spread over all.

    Args:
        classes: The number of classes.
        neighbors: How many points count.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> xs = np.array([[[-1.0], [1.0], [0.9]]])
        >>> logits = iccl.neighbor_votes(2, neighbors=1)(xs, [[0, 1, 0]])
        >>> int(logits[0, -1].argmax())
        1
    """
    return _NearestVotes(_checked_classes(classes), checks.whole_number("neighbors", neighbors))
