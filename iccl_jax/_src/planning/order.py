"""The order of tasks with the least summed error."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import progress
from iccl_jax._src.planning.costs import Problem, checked_problem
from iccl_jax._src.predictors.least_squares import PooledLeastSquares
from iccl_jax._src.predictors.predictor import PlacementCost, Predictor
from iccl_jax._src.tasks.orders import Orders
from iccl_jax._src.tasks.tasks import Tasks

MAX_PROGRAMMED, MAX_ENUMERATED = 22, 8
_SETS_AT_ONCE, _STARTS, _CHUNKS_A_START = 1024, 4, 100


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


def _programme(cost: PlacementCost, problem: Problem) -> list[np.ndarray]:
    """best(S) = min over j in S of best(S - j) + cost(S - j, j), and the same with max. Sets are bit masks."""
    count, dtype = len(problem.tasks), problem.tasks.covariance.dtype
    bits = 1 << np.arange(count, dtype=np.int32)

    @jax.jit
    def costs(sets: Array) -> Array:
        members = (sets[:, None] & bits[None] > 0).astype(dtype)
        return jax.lax.map(
            lambda own: cost(members * (1 - own[None]), jnp.broadcast_to(own, members.shape)),
            jnp.eye(count, dtype=dtype),
        ).T

    sizes = np.bitwise_count(np.arange(1 << count, dtype=np.int32))
    totals, lasts = np.zeros((2, 1 << count)), np.zeros((2, 1 << count), np.int8)
    for size in progress(range(1, count + 1), "planning"):
        layer = np.flatnonzero(sizes == size).astype(np.int32)
        for start in range(0, len(layer), _SETS_AT_ONCE):
            sets = layer[start : start + _SETS_AT_ONCE]
            members = np.nonzero(sets[:, None] & bits)[1].reshape(-1, size)
            steps = np.take_along_axis(np.asarray(costs(np.resize(sets, _SETS_AT_ONCE)))[: len(sets)], members, axis=1)
            for side, choose in enumerate((np.argmin, np.argmax)):
                candidates = totals[side][sets[:, None] ^ bits[members]] + _known(steps)
                # Reversed, so that a tie keeps the given order.
                chosen = np.arange(len(sets)), size - 1 - choose(candidates[:, ::-1], axis=1)
                totals[side, sets], lasts[side, sets] = candidates[chosen], members[chosen]

    def trace_back(lasts: np.ndarray) -> np.ndarray:
        order, left = [], (1 << count) - 1
        while left:
            order.append(int(lasts[left]))
            left ^= 1 << order[-1]
        return np.array(order[::-1])

    return [trace_back(side) for side in lasts]


def _known(costs: np.ndarray) -> np.ndarray:
    if np.isnan(costs).any():
        raise InputError(
            "The predictor has no value for some orders. A kernel needs the same number of examples for every task, "
            "and least squares needs at least d of them unless the covariance is a multiple of the identity."
        )
    return costs


def _moved(order: np.ndarray, source: int, target: int, is_swap: bool) -> np.ndarray:
    if not is_swap:
        return np.insert(np.delete(order, source), target, order[source])
    swapped = order.copy()
    swapped[[source, target]] = order[[target, source]]
    return swapped


def _local_search(cost: Callable[[np.ndarray], np.ndarray], problem: Problem) -> np.ndarray:
    """Moves or swaps tasks while that helps, from the given order and a few seeded random ones."""
    generator, count, found = np.random.default_rng(0), len(problem.tasks), []
    moves = [
        (a, b, swap)
        for a in range(count)
        for b in range(count)
        for swap in (False, True)
        if a < b or (a > b and not swap)
    ]
    for order in progress([problem.given, *(generator.permutation(count) for _ in range(_STARTS - 1))], "searching"):
        least, shuffled, fruitless = cost(order[None])[0], generator.permutation(len(moves)), 0
        for step in range(_CHUNKS_A_START):
            picked = shuffled[np.arange(step * problem.chunk, (step + 1) * problem.chunk) % len(moves)]
            neighbours = np.stack([_moved(order, *moves[index]) for index in picked])
            costs = cost(neighbours)
            fruitless = 0 if costs.min() < least else fruitless + problem.chunk
            if fruitless >= len(moves):
                break
            if not fruitless:
                order, least = neighbours[costs.argmin()], costs.min()
        found.append((least, order))
    return min(found, key=lambda pair: pair[0])[1]


def _placement_cost(problem: Problem) -> PlacementCost | None:
    make = getattr(problem.predictor, "_placement_cost", None)
    return make(problem.tasks, problem.counts, problem.objective) if make else None


def order_matters(problem: Problem) -> bool:
    """Where only the set of earlier tasks matters, a query after all of them sees the same set under every order."""
    return problem.objective != "final_error" or _placement_cost(problem) is None


def _all_infinite(problem: Problem, order: np.ndarray) -> InputError:
    if not isinstance(problem.predictor, PooledLeastSquares):
        return InputError("The errors are too large for floating point. Rescale the weights or the features.")
    position = int(np.isinf(problem.by_position(order)).argmax())
    query = (
        "the final query"
        if problem.objective == "final_error"
        else f"the query at position {position} (task {order[position]})"
    )
    shifts = np.array([sign * step for step in range(1, problem.tasks.dims + 4) for sign in (1, -1)])
    options = problem.counts + shifts[shifts >= 1 - problem.counts.min(), None]
    rising = np.argsort(problem.counts)
    works = [np.isfinite(problem.totals(one[None], options)) for one in (problem.given, rising, rising[::-1])]
    nearest = options[np.any(works, axis=0).argmax()]
    examples = ",".join(f"{count:g}" for count in (nearest if np.ptp(nearest) else nearest[:1]))
    return InputError(
        f"Every order has an infinite error: {query} follows about d = {problem.tasks.dims} points, where least "
        f"squares has no finite mean. The nearest number of examples that works is {examples}."
    )


def extreme_orders(problem: Problem, *, with_worst: bool = True) -> list[Plan]:
    """Returns the best order and then the worst."""
    count, exact = len(problem.tasks), True
    problem.by_position(problem.given)  # A refusal should come before the search.
    if not order_matters(problem):
        orders = [problem.given] * 2
    elif count <= MAX_PROGRAMMED and (cost := _placement_cost(problem)):
        orders = _programme(cost, problem)
    elif count <= MAX_ENUMERATED:
        everything = Orders(count).between(0, math.factorial(count)).astype(int)
        costs = _known(problem.totals(everything))
        orders = [everything[costs.argmin()], everything[costs.argmax()]]
    else:

        def signed(sign: int, orders: np.ndarray) -> np.ndarray:
            return sign * _known(problem.totals(orders))

        orders, exact = (
            [_local_search(functools.partial(signed, sign), problem) for sign in (1, -1)[: 1 + with_worst]],
            False,
        )
    plans = [Plan(order, float(problem.by_position(order).sum()), exact) for order in orders[: 1 + with_worst]]
    if math.isinf(plans[0].cost):
        raise _all_infinite(problem, plans[0].order)
    return plans


def best_order(tasks: Tasks, num_examples: Numeric, *, predictor: Predictor, objective: str = "generalization") -> Plan:
    """Returns the order of tasks with the least summed error. It cannot be traced.

    For least squares and the undecayed layer a dynamic programme is exact up to 22 tasks. Otherwise all orders of up
    to 8 tasks are tried, and a local search takes up to 128; `.exact` tells.

    Args:
        tasks: T tasks.
        num_examples: M, a scalar or one value a task, which moves with its task.
        predictor: From `one_layer`, `pooled_least_squares` or `calibrate`.
        objective: `generalization`, `forgetting` (the layer only), or `final_error`. No order changes the last for
            least squares or the undecayed layer, and the given order is then returned.

    Examples:
        >>> from iccl_jax import linear_tasks, one_layer
        >>> best_order(linear_tasks([[2.0], [1.0], [-1.0]]), 20, predictor=one_layer(train_length=40)).order.tolist()
        [0, 2, 1]
    """
    return extreme_orders(checked_problem(tasks, num_examples, predictor, objective), with_worst=False)[0]
