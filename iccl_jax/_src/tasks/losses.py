"""What a prediction costs, in training and in measurement."""

import abc
import dataclasses

import jax.numpy as jnp
from jaxtyping import Array


@dataclasses.dataclass(frozen=True)
class Loss(abc.ABC):
    """A loss. Subclass it as a frozen dataclass, and return it from your tasks' `loss`."""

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


LOSSES: dict[str, Loss] = {"squared": SquaredLoss(), "huber": HuberLoss()}
