"""What the closed forms return. Every field has one value a task, and none is divided by d."""

import dataclasses
from typing import Self

import jax
from jaxtyping import Array, Float

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.pytrees import pytree


class _ByTask:
    @formula_jit
    def mean(self) -> Self:
        """Averages every part over the tasks."""
        return jax.tree.map(lambda part: part.mean(axis=-1), self)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Risk(_ByTask):
    """A mean squared error, and the three parts that it is the sum of.

    Attributes:
        irreducible: The error of the best linear predictor.
        variance: From having finitely many examples.
        bias: The squared distance of the mean prediction from the best linear one.
    """

    irreducible: Float[Array, " T"]
    variance: Float[Array, " T"]
    bias: Float[Array, " T"]
    total: Float[Array, " T"]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Forgetting(_ByTask):
    """The mean squared change of a prediction, and the three parts that it is the sum of.

    Attributes:
        variance: From having finitely many examples. The paper's Remark 4.5 counts it as
            intra-task.
        intra_task: Each task's mean with itself.
        inter_task: The means of different tasks with each other. It may be negative.
    """

    variance: Float[Array, " T"]
    intra_task: Float[Array, " T"]
    inter_task: Float[Array, " T"]
    total: Float[Array, " T"]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ForgettingSources(_ByTask):
    """Forgetting by where it comes from (Corollary B.3): `past.total + later.total + cross`.

    Attributes:
        past: From the tasks up to and including t.
        later: From the tasks after t.
        cross: From a past task's mean with a later one's.
    """

    past: Forgetting
    later: Forgetting
    cross: Float[Array, " T"]
    total: Float[Array, " T"]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class MeanFinalError:
    """The final error averaged over the tasks (Corollary B.5), and the four scalars that it is the
    sum of.

    Attributes:
        offset: The squared distance of the mean prediction from the tasks' centre.
        spread: The tasks' mean squared distance from their centre, which no prompt without a cue
            removes.
    """

    irreducible: Float[Array, ""]
    variance: Float[Array, ""]
    offset: Float[Array, ""]
    spread: Float[Array, ""]
    total: Float[Array, ""]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class RiskDifference(_ByTask):
    """One risk minus another on the same task, part by part. The irreducible part cancels."""

    variance: Float[Array, " T"]
    bias: Float[Array, " T"]
    total: Float[Array, " T"]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class SequenceErrors(_ByTask):
    """The three errors of a task sequence, without their parts."""

    generalization: Float[Array, "... T"]
    forgetting: Float[Array, "... T"]
    final_error: Float[Array, "... T"]


@formula_jit
def difference(first: Risk, second: Risk) -> RiskDifference:
    variance = first.variance - second.variance
    bias = first.bias - second.bias
    return RiskDifference(variance, bias, variance + bias)
