"""What a predictor is. A learner predicts labels; a predictor predicts a learner's errors."""

import abc
import dataclasses
from typing import Protocol, cast, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.metrics import LABEL_ERRORS, OBJECTIVES
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.tasks import Tasks


class Prediction(Protocol):
    """What a predictor's methods return: an `Estimate`, a `Risk`, or anything else with one `total`
    a task.
    """

    @property
    def total(self) -> Array: ...


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """Predicted errors.

    `standard_error` is that of a fit to measurements, without its misfit; None if exact.
    """

    total: Float[Array, " T"]
    standard_error: Float[Array, " T"] | None = None


@dataclasses.dataclass(frozen=True)
class HeldOutError:
    """On geometries that a predictor was not fitted to: sum |predicted - measured| / sum measured.

    Attributes:
        noise: The value that sampling alone would give a perfect predictor.
        median: The median of |predicted - measured| / measured, which large errors do not dominate,
            if it is known.
    """

    geometries: str
    value: float
    noise: float
    median: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scope:
    """What a predictor is tied to; None where it takes any value.

    Commands take their defaults from it.

    Attributes:
        num_examples: One value a task, which also fixes their number.
        learner: The fingerprint of the learner that it was fitted to.
        most_tasks: The most tasks that it takes.
        most_points: The longest prompt that it takes, with queries.
        held_out_errors: How far off it was on cases that it was not fitted to.
        whole_examples: Whether it has values only at whole numbers of examples.
        infinity_cause: Ends the sentence "the query ...", if an infinite error can be a true
            result.
    """

    dims: int | None = None
    num_examples: tuple[int, ...] | None = None
    noise_std: float | None = None
    learner: str | None = None
    held_out_errors: tuple[HeldOutError, ...] = ()
    most_tasks: int | None = None
    most_points: int | None = None
    whole_examples: bool = False
    infinity_cause: str | None = None


class Predictor(abc.ABC):
    """Predicts a learner's errors, by two methods that JAX can trace.

    Any object that has them will do.

    It may also have any of these:

    - `past_queries`: The layout that it predicts, as in `sequence_layout`. By default `dropped`.
    - `forgetting(tasks, num_examples)`: The mean squared change of the prediction between the two
      queries.
    - `description`: What it predicts, as it reads after "Planning for".
    - `scope`: A `Scope`, if it holds only for some sizes.
    - `tunable`: The fields that a sweep or a search may vary, with their values. By default all
      that are numbers.
    - `ignores_earlier_order`: True if an error depends only on the task and the set of those before
      it.

    Examples:
        >>> from iccl_jax import best_order, linear_tasks
        >>> class ShortFirst(Predictor):
        ...     def generalization(self, tasks, num_examples):
        ...         return Estimate(jnp.cumsum(jnp.sum(tasks.linear_part() ** 2, axis=1)))
        ...
        ...     final_error = generalization
        >>> best_order(linear_tasks([[2.0], [1.0]]), 5, predictor=ShortFirst()).order.tolist()
        [1, 0]
    """

    @abc.abstractmethod
    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        """Returns the error at each task's own query.

        `num_examples` is a scalar or one value a task.
        """

    @abc.abstractmethod
    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        """Returns the error on each task at a query after all tasks."""


@runtime_checkable
class PredictsForgetting(Protocol):
    def forgetting(self, tasks: Tasks, num_examples: Numeric) -> Prediction: ...


def is_predictor(candidate: object) -> bool:
    return all(callable(getattr(candidate, name, None)) for name in LABEL_ERRORS)


def require_predictor(candidate: object) -> Predictor:
    if not is_predictor(candidate):
        raise InputError(
            "predictor must come from one_layer, pooled_least_squares, delta_layer, calibrate or "
            f"surrogate, or be your own subclass of Predictor, but is {candidate!r:.60}."
        )
    return cast(Predictor, candidate)


def metrics_of(predictor: Predictor) -> tuple[str, ...]:
    return OBJECTIVES if isinstance(predictor, PredictsForgetting) else LABEL_ERRORS


def description_of(predictor: Predictor) -> str:
    return getattr(predictor, "description", type(predictor).__name__)


def scope_of(predictor: Predictor | None) -> Scope:
    return getattr(predictor, "scope", Scope())


def predict(predictor: Predictor, metric: str, tasks: Tasks, num_examples: Numeric) -> Estimate:
    """Returns one of its errors by name."""
    found = getattr(predictor, metric)(tasks, num_examples)
    total = jnp.asarray(found.total)
    if total.shape != (len(tasks),):
        raise InputError(
            f"{metric} must give one total for each of {len(tasks)} tasks, but gave {total.shape}."
        )
    return Estimate(total, getattr(found, "standard_error", None))


def checked_objective(predictor: Predictor, objective: str) -> str:
    if checks.one_of("objective", objective, OBJECTIVES) not in metrics_of(predictor):
        raise InputError(
            "Only one_layer, delta_layer, or a predictor of your own that defines it, predicts "
            "forgetting. Choose the objective generalization or final_error."
        )
    return objective
