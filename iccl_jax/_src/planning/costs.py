"""The summed cost of many layouts of the same tasks, in chunks of one compiled shape."""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.predictors.predictor import (
    Predictor,
    checked_objective,
    predict,
    require_predictor,
)
from iccl_jax._src.predictors.reordering import (
    OrderErrors,
    in_any_order,
)
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

MAX_TASKS = 128


@light_jit
def _totals(errors: OrderErrors, orders: Array, counts: Array) -> Array:
    return jax.vmap(errors)(orders, counts).sum(axis=1)


@dataclasses.dataclass(frozen=True, eq=False)
class CostModel:
    """Tasks, their examples, and whose errors are to be made small."""

    tasks: Tasks
    counts: np.ndarray
    predictor: Predictor
    objective: str

    @property
    def given(self) -> np.ndarray:
        return np.arange(len(self.tasks))

    @property
    def chunk(self) -> int:
        """How many layouts to price at once.

        T tasks span at most 2 T dimensions, with a matrix if inputs differ.
        """
        count = len(self.tasks)
        span = min(self.tasks.dims, 2 * count)
        return int(
            np.clip(2**20 // (count * (count + span ** (1 + self.tasks.has_own_probes))), 16, 512)
        )

    @functools.cached_property
    def _in_any_order(self) -> OrderErrors:
        return in_any_order(self.predictor, self.objective, self.tasks)

    def by_position(self, order: np.ndarray) -> np.ndarray:
        """Returns the errors of one order.

        It runs outside a trace, where the predictor can refuse or warn.
        """
        tasks = self.tasks if np.array_equal(order, self.given) else self.tasks[order]
        return np.asarray(
            predict(self.predictor, self.objective, tasks, self.counts[order]).total, float
        )

    def totals(
        self, orders: np.ndarray | None = None, counts: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the cost of each row of `orders`, or of `counts`, which holds one
        value a task.
        """
        orders, counts = np.broadcast_arrays(
            self.given if orders is None else orders,
            self.counts if counts is None else counts.astype(float),
        )
        parts = []
        for start in range(0, len(orders), self.chunk):
            # The last chunk wraps round to the full size.
            rows = np.arange(start, start + self.chunk) % len(orders)
            parts.append(_totals(self._in_any_order, orders[rows], counts[rows]))
        return np.concatenate(parts, dtype=float)[: len(orders)]


def checked_problem(
    tasks: Tasks, num_examples: Numeric, predictor: Predictor, objective: str
) -> CostModel:
    if any(map(checks.is_traced, jax.tree.leaves((require_tasks(tasks), num_examples, predictor)))):
        raise InputError(
            "The planner searches on the host, so it cannot be traced, mapped or differentiated."
        )
    if len(tasks) > MAX_TASKS:
        raise InputError(f"The planner takes up to {MAX_TASKS} tasks, but got {len(tasks):,}.")
    counts = checks.checked("num_examples", num_examples, "at least 0", lambda m: m >= 0)
    counts = checks.per_task("num_examples", counts, len(tasks))
    predictor = require_predictor(predictor)
    return CostModel(
        tasks, np.asarray(counts, float), predictor, checked_objective(predictor, objective)
    )


def error_problem(
    tasks: Tasks, num_examples: Numeric, predictor: Predictor, objective: str
) -> CostModel:
    """For searches that could make forgetting vanish by learning nothing."""
    if objective == "forgetting":
        raise InputError(
            "objective must be generalization or final_error: a layer that predicts 0 never "
            "forgets."
        )
    return checked_problem(tasks, num_examples, predictor, objective)
