"""What a predictor is. A learner predicts labels; a predictor predicts a learner's errors."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.metrics import OBJECTIVES, RISKS
from iccl_jax._src.base.pytrees import as_partial, jit_argument, pytree
from iccl_jax._src.tasks.tasks import Tasks

# 0-1 masks of the earlier tasks and of the task placed after them, both [sets, T] -> that task's cost, [sets].
PlacementCost: TypeAlias = Callable[[Array, Array], Array]
# An order and each task's examples, in the tasks' given order -> the error at each position.
OrderErrors: TypeAlias = Callable[[Array, Array], Array]
# Orders, [orders, T], and how many consecutive ones agree up to each position -> each metric as [orders, M, T].
GridErrors: TypeAlias = Callable[[Array, tuple[int, ...]], dict[str, Array]]


class Prediction(Protocol):
    """What a predictor's methods return: an `Estimate`, a `Risk`, or anything else with one `total` a task."""

    @property
    def total(self) -> Array: ...


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """Predicted errors. `standard_error` is that of a fit to measurements, without its misfit; None if exact."""

    total: Float[Array, " T"]
    standard_error: Float[Array, " T"] | None = None


@dataclasses.dataclass(frozen=True)
class HeldOutError:
    """On geometries that a predictor was not fitted to: sum |predicted - measured| / sum measured.

    Attributes:
        noise: The value that sampling alone would give a perfect predictor.
        median: The median of |predicted - measured| / measured, which large errors do not dominate, if it is known.
    """

    geometries: str
    value: float
    noise: float
    median: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scope:
    """What a predictor is tied to; None where it takes any value. Commands take their defaults from it.

    Attributes:
        num_examples: One value a task, which also fixes their number.
        learner: The fingerprint of the learner that it was fitted to.
        most_tasks: The most tasks that it takes.
        most_points: The longest prompt that it takes, with queries.
        held_out_errors: How far off it was on cases that it was not fitted to.
    """

    dims: int | None = None
    num_examples: tuple[int, ...] | None = None
    noise_std: float | None = None
    learner: str | None = None
    held_out_errors: tuple[HeldOutError, ...] = ()
    most_tasks: int | None = None
    most_points: int | None = None


class Predictor(abc.ABC):
    """Predicts a learner's errors. The sweep and the planner know a predictor only through this class.

    A subclass sets `past_queries`, and defines `generalization` and `final_error` in code that JAX can trace. All else
    has a default, and the last three methods only make it faster.

    Attributes:
        past_queries: The layout that it predicts: past queries are `labelled`, have the label `zero`, or are `dropped`.
    """

    past_queries: str

    @abc.abstractmethod
    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        """Returns the error at each task's own query. `num_examples` is a scalar or one value a task."""

    @abc.abstractmethod
    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        """Returns the error on each task at a query after all tasks."""

    def forgetting(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        """Returns the mean squared change of the prediction between those two queries, if a subclass defines it."""
        raise _no_forgetting()

    @property
    def metrics(self) -> tuple[str, ...]:
        """The errors that it predicts."""
        return RISKS if type(self).forgetting is Predictor.forgetting else OBJECTIVES

    @property
    def description(self) -> str:
        """What it predicts, as it reads after "Planning for"."""
        return type(self).__name__

    @property
    def scope(self) -> Scope:
        """The sizes that it holds for."""
        return Scope()

    @property
    def tunable(self) -> Mapping[str, float]:
        """Its fields that a sweep or a search may vary, such as `train_length` and `decay`, with their values."""
        return {}

    @property
    def ignores_earlier_order(self) -> bool:
        """Whether every error depends only on the task and the set of those before it, which saves most of the work."""
        return False

    @property
    def takes_fractional_examples(self) -> bool:
        """Whether it has values, and a gradient, between whole numbers of examples."""
        return True

    def search_grid(self, name: str) -> np.ndarray:
        """Returns rising values of a `tunable` field, which span all that a search should consider."""
        if name == "decay":
            return np.append(np.exp(-np.geomspace(-np.log(1e-3), 1e-7, 255)), 1)
        return np.sort(self.tunable[name] * np.geomspace(1e-3, 1e3, 256))

    def with_values(self, **values: Numeric) -> Self:
        """Returns a copy with other values for some `tunable` fields."""
        return dataclasses.replace(cast(Any, self), **values) if values else self

    def infinity_cause(self, dims: int) -> str | None:
        """Ends the sentence "the query ...", if an infinite error can be a true result and not an overflow."""
        return None

    def predict(self, metric: str, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns one of its `metrics` by name."""
        found = getattr(self, metric)(tasks, num_examples)
        total = jnp.asarray(found.total)
        if total.shape != (len(tasks),):
            raise InputError(f"{metric} must give one total for each of {len(tasks)} tasks, but gave {total.shape}.")
        return Estimate(total, getattr(found, "standard_error", None))

    def in_any_order(self, metric: str, tasks: Tasks) -> OrderErrors:
        """Returns a function from an order and each task's examples to the error at each position.

        Override it to do once what no order changes. A `jax.tree_util.Partial` is compiled only once for each shape.
        """
        return jax.tree_util.Partial(_IN_ORDER[metric], jit_argument(self), tasks)

    def over_orders(self, tasks: Tasks, examples: Float[Array, " M"]) -> GridErrors:
        """Returns a function that gives each of its `metrics` as `[orders, M, T]`, for a block of a sweep.

        That function takes the orders, `[orders, T]`, and for each position how many consecutive ones agree up to it.
        """
        counts = jnp.broadcast_to(examples[:, None], (len(examples), len(tasks)))
        cells = {name: jax.vmap(self.in_any_order(name, tasks), (None, 0)) for name in self.metrics}
        return lambda orders, _: {name: jax.vmap(row, (0, None))(orders, counts) for name, row in cells.items()}

    def placement_cost(self, metric: str, tasks: Tasks, counts: Real[np.ndarray, " T"]) -> PlacementCost:
        """With `ignores_earlier_order`: returns a function that prices placing a task after a set of others.

        It takes 0-1 masks of the earlier tasks and of the placed one, both `[sets, T]`, and returns `[sets]` costs.
        """
        return jax.tree_util.Partial(_cost_in_some_order, as_partial(self.in_any_order(metric, tasks)), counts)


def _errors_in_order(
    metric: str, predictor: Callable[[], Predictor], tasks: Tasks, order: Array, counts: Array
) -> Array:
    return predictor().predict(metric, tasks[order], counts[order]).total


# One function a metric, because `jit` tells a `Partial` by its function's identity.
_IN_ORDER = {metric: functools.partial(_errors_in_order, metric) for metric in OBJECTIVES}


def _cost_in_some_order(errors: OrderErrors, counts: Array, earlier: Array, own: Array) -> Array:
    def cost(earlier: Array, own: Array) -> Array:
        order = jnp.argsort(-2 * earlier - own)
        return errors(order, counts)[earlier.sum().astype(int)]

    return jax.vmap(cost)(earlier, own)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedPredictor(Predictor):
    """An object that has a predictor's two methods, and perhaps `forgetting`, without being a subclass."""

    own: Callable[[], Predictor]
    past_queries: str = dataclasses.field(metadata={"static": True})

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        return self.own().generalization(tasks, num_examples)

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        return self.own().final_error(tasks, num_examples)

    def forgetting(self, tasks: Tasks, num_examples: Numeric) -> Prediction:
        return self.own().forgetting(tasks, num_examples)

    @property
    def metrics(self) -> tuple[str, ...]:
        return OBJECTIVES if hasattr(self.own(), "forgetting") else RISKS

    @property
    def description(self) -> str:
        return type(self.own()).__name__


def require_predictor(predictor: object) -> Predictor:
    if isinstance(predictor, Predictor):
        return predictor
    if not all(callable(getattr(predictor, name, None)) for name in RISKS):
        raise InputError(
            "predictor must come from one_layer, pooled_least_squares, delta_layer, calibrate or surrogate, or be your "
            f"own subclass of Predictor, but is {predictor!r:.60}."
        )
    return AdaptedPredictor(jit_argument(cast(Predictor, predictor)), getattr(predictor, "past_queries", "dropped"))


def _no_forgetting() -> InputError:
    return InputError(
        "Only one_layer, delta_layer, or a predictor of your own that defines it, predicts forgetting. Choose the "
        "objective generalization or final_error."
    )


def checked_objective(predictor: Predictor, objective: str) -> str:
    if checks.one_of("objective", objective, OBJECTIVES) not in predictor.metrics:
        raise _no_forgetting()
    return objective
