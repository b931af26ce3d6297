"""What a predictor is. A learner predicts labels; a predictor predicts a learner's errors.

Besides the two methods below, the layer has `forgetting`. The planner and the sweep use two more where they exist:
`_placement_cost`, if only the set of earlier tasks matters, and `_over_examples`, a fast path over M.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tasks.tasks import Tasks

METRICS = ("generalization", "forgetting", "final_error")
# 0-1 masks of the earlier tasks and of the task placed after them, both [sets, T] -> that task's cost, [sets].
PlacementCost: TypeAlias = Callable[[Array, Array], Array]


class Predictor(Protocol):
    """A pytree whose methods can be traced, and return an object whose `.total` has one error a task."""

    @property
    def past_queries(self) -> str: ...

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Any: ...

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Any: ...


def metrics_of(predictor: Predictor) -> tuple[str, ...]:
    if not (hasattr(predictor, "generalization") and hasattr(predictor, "final_error")):
        raise InputError(
            f"predictor must come from one_layer, pooled_least_squares or calibrate, not {predictor!r:.60}."
        )
    return tuple(name for name in METRICS if hasattr(predictor, name))


def checked_objective(predictor: Predictor, objective: str) -> str:
    if checks.one_of("objective", objective, METRICS) not in metrics_of(predictor):
        raise InputError(f"Only one_layer predicts {objective}. Choose the objective generalization or final_error.")
    return objective
