"""The kinds of label: a number, a vector, or a class.

Each owns its token, its read-out and its loss.
"""

import abc
import dataclasses
from typing import Any, ClassVar

from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.tasks.losses import LogisticLoss, Loss, MeanOverCoordinates, SquaredLoss, one_hot


@dataclasses.dataclass(frozen=True)
class LabelKind(abc.ABC):
    """What stands in `ys`, and what a learner predicts of it."""

    loss_name: ClassVar[str] = "MSE"
    # Whether its token lies in the coordinates of the input's, as in Garg et al. (2022).
    overlays_input: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """As it reads after "predicts"."""

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The numbers in its token, and in a prediction."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one label."""
        return ()

    def token(self, ys: Array) -> Array:
        return ys

    def read_out(self, outputs: Array) -> Array:
        """From a network's `size` outputs to a prediction."""
        return outputs

    @abc.abstractmethod
    def loss(self, of_numbers: Loss = SquaredLoss()) -> Loss:
        """Returns its loss, where a single number's is `of_numbers`."""

    def checked(self, ys: Any) -> Any:
        return ys

    def as_sampled(self, ys: Any) -> Any:
        """We hold all labels as floats.

        A user's function gets them as the user's sampler gave them.
        """
        return ys


@dataclasses.dataclass(frozen=True)
class Number(LabelKind):
    overlays_input = True

    @property
    def description(self) -> str:
        return "one number"

    @property
    def size(self) -> int:
        return 1

    def token(self, ys: Array) -> Array:
        return ys[..., None]

    def read_out(self, outputs: Array) -> Array:
        return outputs[..., 0]

    def loss(self, of_numbers: Loss = SquaredLoss()) -> Loss:
        return of_numbers


@dataclasses.dataclass(frozen=True)
class Vector(LabelKind):
    length: int

    @property
    def description(self) -> str:
        return f"a vector of {self.length} numbers"

    @property
    def size(self) -> int:
        return self.length

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def loss(self, of_numbers: Loss = SquaredLoss()) -> Loss:
        return MeanOverCoordinates(of_numbers, self.length)


@dataclasses.dataclass(frozen=True)
class Class(LabelKind):
    """A whole number from 0, or -1 for no label. A prediction has a logit for each class."""

    count: int
    loss_name = "log-loss"

    @property
    def description(self) -> str:
        return f"one of {self.count} classes"

    @property
    def size(self) -> int:
        return self.count

    def token(self, ys: Array) -> Array:
        return one_hot(ys, self.count)

    def loss(self, of_numbers: Loss = SquaredLoss()) -> Loss:
        return LogisticLoss(self.count)

    def checked(self, ys: Any) -> Any:
        requirement = f"classes from 0 to {self.count - 1}, or -1 for no label"
        return checks.checked(
            "ys", ys, requirement, lambda y: (y >= -1) & (y < self.count) & (y % 1 == 0)
        )

    def as_sampled(self, ys: Any) -> Any:
        return ys.astype("int32")


def label_kind(*, classes: int | None = None, label_size: int | None = None) -> LabelKind:
    """From the two settings by which a stored run says it."""
    if classes:
        return Class(classes)
    return Vector(label_size) if label_size else Number()


def scored_by(loss: Loss) -> LabelKind | None:
    """Returns the kind of label that a loss is for. A user's own loss may be for none of ours."""
    if isinstance(loss, LogisticLoss):
        return Class(loss.classes)
    return None if loss.prediction_shape else Number()
