"""A predictor's errors under many orders of the same tasks.

A predictor may know a faster way to each.
"""

import functools
from collections.abc import Callable
from typing import Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from iccl_jax._src.base.metrics import OBJECTIVES
from iccl_jax._src.base.pytrees import as_partial, jit_argument
from iccl_jax._src.predictors.predictor import Predictor, metrics_of, predict
from iccl_jax._src.tasks.tasks import Tasks

# An order and each task's examples, in the tasks' given order -> the error at each position.
OrderErrors: TypeAlias = Callable[[Array, Array], Array]
# Orders, [orders, T], and how many consecutive ones agree up to each position -> each metric as
# [orders, M, T].
GridErrors: TypeAlias = Callable[[Array, tuple[int, ...]], dict[str, Array]]
# 0-1 masks of the earlier tasks and of the task placed after them, both [sets, T] -> that task's
# cost, [sets].
PlacementCost: TypeAlias = Callable[[Array, Array], Array]


@runtime_checkable
class Reorders(Protocol):
    def in_any_order(self, metric: str, tasks: Tasks) -> OrderErrors:
        """Does once what no order changes.

        A `jax.tree_util.Partial` is compiled only once for each shape.
        """


@runtime_checkable
class SweepsOrders(Protocol):
    def over_orders(self, tasks: Tasks, examples: Float[np.ndarray, " M"]) -> GridErrors | None:
        """Shares work between the cells of a sweep's block.

        None where it cannot for these tasks.
        """


@runtime_checkable
class PricesPlacements(Protocol):
    def placement_cost(
        self, metric: str, tasks: Tasks, counts: Real[np.ndarray, " T"]
    ) -> PlacementCost:
        """For a predictor that ignores the earlier order, and an error that some order changes."""


def ignores_earlier_order(predictor: Predictor) -> bool:
    """Whether every error depends only on the task and the set of those before it, which saves most
    of the work.
    """
    return getattr(predictor, "ignores_earlier_order", False)


def _errors_in_order(
    metric: str, predictor: Callable[[], Predictor], tasks: Tasks, order: Array, counts: Array
) -> Array:
    return predict(predictor(), metric, tasks[order], counts[order]).total


# One function a metric, because `jit` tells a `Partial` by its function's identity.
_IN_ORDER = {metric: functools.partial(_errors_in_order, metric) for metric in OBJECTIVES}


def in_any_order(predictor: Predictor, metric: str, tasks: Tasks) -> OrderErrors:
    if isinstance(predictor, Reorders):
        return as_partial(predictor.in_any_order(metric, tasks))
    return jax.tree_util.Partial(_IN_ORDER[metric], jit_argument(predictor), tasks)


def over_orders(
    predictor: Predictor, tasks: Tasks, examples: Float[np.ndarray, " M"]
) -> GridErrors:
    if isinstance(predictor, SweepsOrders) and (own := predictor.over_orders(tasks, examples)):
        return own
    counts = jnp.broadcast_to(examples[:, None], (len(examples), len(tasks)))
    rows = {
        name: jax.vmap(in_any_order(predictor, name, tasks), (None, 0))
        for name in metrics_of(predictor)
    }
    return lambda orders, _: {
        name: jax.vmap(row, (0, None))(orders, counts) for name, row in rows.items()
    }


def _cost_in_some_order(errors: OrderErrors, counts: Array, earlier: Array, own: Array) -> Array:
    def cost(earlier: Array, own: Array) -> Array:
        order = jnp.argsort(-2 * earlier - own)
        return errors(order, counts)[earlier.sum().astype(int)]

    return jax.vmap(cost)(earlier, own)


def placement_cost(
    predictor: Predictor, metric: str, tasks: Tasks, counts: Real[np.ndarray, " T"]
) -> PlacementCost:
    if isinstance(predictor, PricesPlacements):
        return as_partial(predictor.placement_cost(metric, tasks, counts))
    return jax.tree_util.Partial(
        _cost_in_some_order, in_any_order(predictor, metric, tasks), counts
    )
