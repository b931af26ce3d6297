"""The order of tasks with the least summed error."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.planning.costs import CostModel, checked_problem
from iccl_jax._src.planning.search import MAX_BY_SETS, Extremes, search_orders, search_sets
from iccl_jax._src.predictors.predictor import Predictor, scope_of
from iccl_jax._src.predictors.reordering import (
    PlacementCost,
    ignores_earlier_order,
    placement_cost,
)
from iccl_jax._src.tasks.tasks import Tasks


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """An order of tasks.

    Attributes:
        order: The 0-based task at each position.
        cost: The objective, summed over the positions.
        exact: Whether it is proved best for that predictor, up to rounding.
    """

    order: np.ndarray
    cost: float
    exact: bool


@functools.partial(light_jit, static_argnames=("count", "dtype"))
def _last_place_costs(cost: PlacementCost, sets: Array, count: int, dtype: np.dtype) -> Array:
    members = (sets[:, None] >> jnp.arange(count, dtype=sets.dtype)[None] & 1).astype(dtype)

    def as_last(own: Array) -> Array:
        costs = cost(members * (1 - own[None]), jnp.broadcast_to(own, members.shape))
        return jnp.where(jnp.any(members * own[None] > 0, axis=1), costs, 0)

    return jax.lax.map(as_last, jnp.eye(count, dtype=dtype)).T


def _known(costs: np.ndarray) -> np.ndarray:
    if np.isnan(costs).any():
        raise InputError(
            "The predictor has no value for some orders. A kernel needs the same number of "
            "examples for every task, and least squares needs at least d of them unless the "
            "covariance is a multiple of the identity. Weights near the limit of floating point "
            "need rescaling."
        )
    return costs


def order_matters(problem: CostModel) -> bool:
    """Where only the set of earlier tasks matters, a query after all of them sees the same set
    under every order.
    """
    return problem.objective != "final_error" or not ignores_earlier_order(problem.predictor)


def _nearest_finite_examples(problem: CostModel) -> str:
    shifts = np.array(
        [sign * step for step in range(1, problem.tasks.dims + 4) for sign in (1, -1)]
    )
    options = problem.counts + shifts[shifts >= 1 - problem.counts.min(), None]
    rising = np.argsort(problem.counts)
    works = [
        np.isfinite(problem.totals(order[None], options))
        for order in (problem.given, rising, rising[::-1])
    ]
    nearest = options[np.any(works, axis=0).argmax()]
    return ",".join(f"{count:g}" for count in (nearest if np.ptp(nearest) else nearest[:1]))


def _all_infinite(problem: CostModel, order: np.ndarray) -> InputError:
    if (cause := scope_of(problem.predictor).infinity_cause) is None:
        return InputError(
            "The errors are too large for floating point. Rescale the weights or the features."
        )
    position = int(np.isinf(problem.by_position(order)).argmax())
    is_final = problem.objective == "final_error"
    query = (
        "the final query"
        if is_final
        else f"the query at position {position} (task {order[position]})"
    )
    return InputError(
        f"Every order has an infinite error: {query} {cause}. The nearest number of examples that "
        f"works is {_nearest_finite_examples(problem)}."
    )


def _search(problem: CostModel, with_worst: bool) -> Extremes:
    count = len(problem.tasks)
    dtype = problem.tasks.covariance.dtype
    if not order_matters(problem):
        return Extremes(problem.given, problem.given, exact=True)
    if ignores_earlier_order(problem.predictor) and count <= MAX_BY_SETS:
        cost = placement_cost(problem.predictor, problem.objective, problem.tasks, problem.counts)
        return search_sets(
            lambda sets: _known(np.asarray(_last_place_costs(cost, sets, count, dtype))), count
        )

    return search_orders(
        lambda orders: _known(problem.totals(orders)),
        count,
        batch=problem.chunk,
        with_worst=with_worst,
    )


def extreme_orders(problem: CostModel, *, with_worst: bool = True) -> list[Plan]:
    """Returns the best order and then the worst."""
    problem.by_position(problem.given)  # A refusal should come before the search.
    found = _search(problem, with_worst)
    orders = [found.best, found.worst] if with_worst and found.worst is not None else [found.best]
    plans = [
        Plan(order, float(_known(problem.by_position(order)).sum()), found.exact)
        for order in orders
    ]
    if math.isinf(plans[0].cost):
        raise _all_infinite(problem, plans[0].order)
    return plans


def best_order(
    tasks: Tasks, num_examples: Numeric, *, predictor: Predictor, objective: str = "generalization"
) -> Plan:
    """Returns the order of tasks with the least summed error. It cannot be traced.

    For least squares and the undecayed layer a dynamic programme is exact up to 22 tasks. Otherwise
    all orders of up to 8 tasks are tried, and a local search takes up to 128; `.exact` tells.

    Args:
        tasks: T tasks.
        num_examples: M, a scalar or one value a task, which moves with its task.
        predictor: Any `Predictor`: a closed form, a fitted one, or your own.
        objective: `generalization`, `forgetting` (the two layers only), or `final_error`. No order
            changes the last for least squares or the undecayed layer, and the given order is then
            returned.

    Examples:
        >>> from iccl_jax import linear_tasks, one_layer
        >>> tasks = linear_tasks([[2.0], [1.0], [-1.0]])
        >>> best_order(tasks, 20, predictor=one_layer(train_length=40)).order.tolist()
        [0, 2, 1]
    """
    return extreme_orders(
        checked_problem(tasks, num_examples, predictor, objective), with_worst=False
    )[0]
