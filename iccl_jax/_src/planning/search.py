"""Searches over orders.

They know nothing of tasks or predictors: only a function that prices orders.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from iccl_jax._src.base.progress import progress
from iccl_jax._src.tasks.orders import Orders

MAX_BY_SETS = 22
MAX_ENUMERATED = 8
_SETS_AT_ONCE = 1024
_STARTS = 4
_BATCHES_A_START = 100

# [orders, T] -> each order's cost.
OrderCost: TypeAlias = Callable[[np.ndarray], np.ndarray]
# Sets of tasks as bit masks -> [sets, T]: the cost of each member as the last of its set.
LastPlaceCost: TypeAlias = Callable[[np.ndarray], np.ndarray]


class Extremes(NamedTuple):
    """The cheapest and the dearest order found, and whether they are proved so."""

    best: np.ndarray
    worst: np.ndarray | None
    exact: bool


def search_orders(
    cost: OrderCost, num_tasks: int, *, batch: int, with_worst: bool = True
) -> Extremes:
    """Tries all orders of a few tasks, and otherwise searches locally, pricing `batch` orders at a
    time.
    """
    if num_tasks <= MAX_ENUMERATED:
        orders = Orders(num_tasks).between(0, math.factorial(num_tasks)).astype(int)
        costs = cost(orders)
        return Extremes(orders[costs.argmin()], orders[costs.argmax()], exact=True)
    worst = _local_search(lambda orders: -cost(orders), num_tasks, batch) if with_worst else None
    return Extremes(_local_search(cost, num_tasks, batch), worst, exact=False)


def search_sets(cost: LastPlaceCost, num_tasks: int) -> Extremes:
    """The exact search for costs that depend only on the set of earlier tasks, by dynamic
    programming.

    best(S) = min over j in S of best(S - j) + cost(j last in S), and the same with max for the
    worst.
    """
    bits = 1 << np.arange(num_tasks, dtype=np.int32)
    num_sets = 1 << num_tasks
    sizes = np.bitwise_count(np.arange(num_sets, dtype=np.int32))
    batch = min(_SETS_AT_ONCE, num_sets)
    # Row 0 is for the best order of each set, and row 1 for the worst.
    totals = np.zeros((2, num_sets))
    last_tasks = np.zeros((2, num_sets), np.int8)
    for size in progress(range(1, num_tasks + 1), "planning"):
        of_this_size = np.flatnonzero(sizes == size).astype(np.int32)
        for start in range(0, len(of_this_size), batch):
            sets = of_this_size[start : start + batch]
            # Each set's members from the highest down, so that a tie keeps the given order.
            members = np.nonzero(sets[:, None] & bits)[1].reshape(-1, size)[:, ::-1]
            # Batches of one size share a compilation.
            steps = np.take_along_axis(cost(np.resize(sets, batch))[: len(sets)], members, axis=1)
            for row, choose in enumerate((np.argmin, np.argmax)):
                candidates = totals[row][sets[:, None] ^ bits[members]] + steps
                chosen = np.arange(len(sets)), choose(candidates, axis=1)
                totals[row, sets] = candidates[chosen]
                last_tasks[row, sets] = members[chosen]
    return Extremes(_traced_back(last_tasks[0]), _traced_back(last_tasks[1]), exact=True)


def _traced_back(last_tasks: np.ndarray) -> np.ndarray:
    order = []
    remaining = len(last_tasks) - 1
    while remaining:
        order.append(int(last_tasks[remaining]))
        remaining ^= 1 << order[-1]
    return np.array(order[::-1])


def _moves(num_tasks: int) -> np.ndarray:
    """Returns `[moves, T]` permutations of the places: one task put elsewhere, or two tasks
    swapped.
    """
    places = list(range(num_tasks))
    moves = []
    for source, target in itertools.permutations(places, 2):
        moved = places.copy()
        moved.insert(target, moved.pop(source))
        moves.append(moved)
        if source < target:
            swapped = places.copy()
            swapped[source] = target
            swapped[target] = source
            moves.append(swapped)
    return np.array(moves)


def _local_search(cost: OrderCost, num_tasks: int, batch: int) -> np.ndarray:
    """Moves or swaps tasks while that helps, from the given order and a few seeded random ones."""
    generator = np.random.default_rng(0)
    moves = _moves(num_tasks)
    found = []
    starts = [np.arange(num_tasks), *(generator.permutation(num_tasks) for _ in range(_STARTS - 1))]
    for order in progress(starts, "searching"):
        least = cost(order[None])[0]
        shuffled = generator.permutation(moves)
        tried_in_vain = 0
        for first in range(0, _BATCHES_A_START * batch, batch):
            neighbours = order[shuffled.take(range(first, first + batch), axis=0, mode="wrap")]
            costs = cost(neighbours)
            if costs.min() < least:
                order = neighbours[costs.argmin()]
                least = costs.min()
                tried_in_vain = 0
            else:
                tried_in_vain += batch
            if tried_in_vain >= len(moves):
                break
        found.append((least, order))
    return min(found, key=lambda pair: pair[0])[1]
