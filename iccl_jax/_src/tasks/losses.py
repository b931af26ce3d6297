"""What a prediction costs, in training and in measurement."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array


def one_hot(labels: Array, classes: int) -> Array:
    """For classes held as floats. -1, which is no label, gives zeros, and NaN stays NaN."""
    labels = labels[..., None]
    return 0 * labels + (
        labels == jnp.arange(classes, dtype=labels.dtype).reshape((1,) * (labels.ndim - 1) + (-1,))
    )


@dataclasses.dataclass(frozen=True)
class Loss(abc.ABC):
    """A loss. Subclass it as a frozen dataclass, and return it from your tasks' `loss`."""

    @property
    def no_label(self) -> float:
        """What a learner is shown at a point whose label is withheld."""
        return 0.0

    @property
    def prediction_shape(self) -> tuple[int, ...]:
        """The shape of one prediction."""
        return ()

    @abc.abstractmethod
    def __call__(self, predictions: Array, targets: Array) -> Array:
        """Returns the loss of each prediction. The two arguments broadcast."""

    def change(self, earlier: Array, later: Array) -> Array:
        """Returns how far a prediction has moved, whose mean is the forgetting."""
        return jnp.square(later - earlier)


@dataclasses.dataclass(frozen=True)
class SquaredLoss(Loss):
    def __call__(self, predictions: Array, targets: Array) -> Array:
        return jnp.square(predictions - targets)


@dataclasses.dataclass(frozen=True)
class HuberLoss(Loss):
    """The square up to an error of `threshold`, and a straight line past it."""

    threshold: float = 0.3

    def __call__(self, predictions: Array, targets: Array) -> Array:
        error = jnp.abs(predictions - targets)
        inside = jnp.minimum(error, self.threshold)
        return inside**2 + 2 * self.threshold * (error - inside)


@dataclasses.dataclass(frozen=True)
class MeanOverCoordinates(Loss):
    """For labels that are vectors of `length` numbers."""

    of_numbers: Loss
    length: int

    @property
    def prediction_shape(self) -> tuple[int, ...]:
        return (self.length,)

    def __call__(self, predictions: Array, targets: Array) -> Array:
        return self.of_numbers(predictions, targets).mean(axis=-1)


@dataclasses.dataclass(frozen=True)
class LogisticLoss(Loss):
    """The log-loss, in nats.

    A prediction has a logit for each class, and a target is a class from 0.
    """

    classes: int

    @property
    def no_label(self) -> float:
        return -1.0

    @property
    def prediction_shape(self) -> tuple[int, ...]:
        return (self.classes,)

    def __call__(self, predictions: Array, targets: Array) -> Array:
        return -self._at_target(jax.nn.log_softmax(predictions), targets)

    def change(self, earlier: Array, later: Array) -> Array:
        """The squared distance between the two predictions' probabilities."""
        return jnp.sum(jnp.square(jax.nn.softmax(later) - jax.nn.softmax(earlier)), axis=-1)

    def _at_target(self, values: Array, targets: Array) -> Array:
        return (
            jnp.sum(jnp.where(one_hot(targets, self.classes) == 1, values, 0), axis=-1)
            + 0 * targets
        )


@dataclasses.dataclass(frozen=True)
class Misclassification(LogisticLoss):
    """One minus the accuracy.

    Classes that tie for the largest logit share the answer, as a fair draw would.
    """

    def __call__(self, predictions: Array, targets: Array) -> Array:
        is_best = predictions == predictions.max(axis=-1, keepdims=True)
        # NaN ties with nothing, so it gives 0 / 0.
        return 1 - self._at_target(is_best.astype(predictions.dtype), targets) / is_best.sum(
            axis=-1
        )


LOSSES: dict[str, Loss] = {"squared": SquaredLoss(), "huber": HuberLoss()}
