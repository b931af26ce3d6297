"""The summed cost of many layouts of the same tasks, in chunks of one compiled shape."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import jit_argument
from iccl_jax._src.predictors.predictor import Predictor, checked_objective, require_predictor
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

MAX_TASKS = 128


@jax.jit(static_argnames="objective")
def _totals(predictor: Callable[[], Predictor], tasks: Tasks, counts: Array, orders: Array, objective: str) -> Array:
    def total(counts: Array, order: Array) -> Array:
        return predictor().predict(objective, tasks[order], counts[order]).total.sum()

    return jax.vmap(total)(counts, orders)


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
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
        return int(np.clip(2**20 // (len(self.tasks) * (len(self.tasks) + self.tasks.dims)), 16, 512))

    @functools.cached_property
    def _packed_predictor(self) -> Callable[[], Predictor]:
        return jit_argument(self.predictor)

    def by_position(self, order: np.ndarray) -> np.ndarray:
        """Returns the errors of one order. It runs outside a trace, where the predictor can refuse or warn."""
        tasks = self.tasks if np.array_equal(order, self.given) else self.tasks[order]
        return np.asarray(self.predictor.predict(self.objective, tasks, self.counts[order]).total, float)

    def totals(self, orders: np.ndarray | None = None, counts: np.ndarray | None = None) -> np.ndarray:
        """Returns the cost of each row of `orders`, or of `counts`, which holds one value a task."""
        rows = np.broadcast_arrays(self.counts if counts is None else counts, self.given if orders is None else orders)
        parts = []
        for start in range(0, len(rows[0]), self.chunk):
            # The last chunk wraps round to the full size.
            index = np.arange(start, start + self.chunk) % len(rows[0])
            parts.append(
                _totals(
                    self._packed_predictor, self.tasks, rows[0][index].astype(float), rows[1][index], self.objective
                )
            )
        return np.concatenate(parts, dtype=float)[: len(rows[0])]


def checked_problem(tasks: Tasks, num_examples: Numeric, predictor: Predictor, objective: str) -> Problem:
    if any(map(checks.is_traced, jax.tree.leaves((require_tasks(tasks), num_examples, predictor)))):
        raise InputError("The planner searches on the host, so it cannot be traced, mapped or differentiated.")
    if len(tasks) > MAX_TASKS:
        raise InputError(f"The planner takes up to {MAX_TASKS} tasks, but got {len(tasks):,}.")
    counts = checks.checked("num_examples", num_examples, "at least 0", lambda m: m >= 0)
    counts = checks.per_task("num_examples", counts, len(tasks))
    predictor = require_predictor(predictor)
    return Problem(tasks, np.asarray(counts, float), predictor, checked_objective(predictor, objective))
