"""A sweep's predicted cells, on every local device.

Every device runs one program, on blocks of one shape. A program partitioned by the compiler would
round differently for each number of devices and each chunk size.
"""

import functools
import itertools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from iccl_jax._src.predictors.predictor import metrics_of, predict
from iccl_jax._src.predictors.reordering import ignores_earlier_order, over_orders
from iccl_jax._src.predictors.tunable import with_values
from iccl_jax._src.sweeps.grid import SweepGrid
from iccl_jax._src.tasks.tasks import Tasks

# A block's scratch should stay in a CPU's cache. An accelerator wants far more work at once.
_SCRATCH_NUMBERS = 2**20
_MOST_IN_A_BLOCK = 128
_BLOCKS_A_SHARD = 24
_ACCELERATOR_FACTOR = 32
_TABLE_NUMBERS = 2**23
_KEPT_NUMBERS = 2**24

Errors = dict[str, np.ndarray]


@functools.cache
def _placements(num_tasks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lists each task after each set of others.

    Returns an order that has each, the task's position there, and a `[2^T, T]` array that gives the
    number of such a pair from the set, as a bit mask, and the task.
    """
    is_member = np.arange(2**num_tasks)[:, None] >> np.arange(num_tasks) & 1
    sets, tasks = np.nonzero(is_member == 0)
    ranks = 2 * is_member[sets] + (np.arange(num_tasks) == tasks[:, None])
    numbers = np.zeros(is_member.shape, np.int32)
    numbers[sets, tasks] = np.arange(len(sets))
    return np.argsort(-ranks, axis=1, kind="stable"), is_member[sets].sum(axis=1), numbers


@jax.jit
def _gathered(table: dict[str, Array], numbers: Array, orders: Array) -> dict[str, Array]:
    bits = 1 << orders
    rows = numbers[jnp.cumsum(bits, axis=1) - bits, orders]
    return {
        name: values.at[rows]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
        .swapaxes(1, 2)
        for name, values in table.items()
    }


class PredictedCells:
    """The errors of one grid's predictor.

    Its programs are compiled once, and its tables are kept while they fit.
    """

    def __init__(self, grid: SweepGrid) -> None:
        self._grid = grid
        self._examples = np.array(grid.axes["examples"], np.float32)
        self._table_rows = grid.num_tasks * 2 ** (grid.num_tasks - 1)
        self.program = jax.jit(self._blocks, static_argnames="runs")
        self.standard_errors = jax.jit(self._standard_errors)
        self.tasks_at = functools.lru_cache(maxsize=1)(grid.tasks_at)
        tables_kept = max(1, _KEPT_NUMBERS // (self._table_rows * len(self._examples)))
        self._table = functools.lru_cache(maxsize=tables_kept)(self._make_table)

    def uses_table(self, outer: tuple[int, ...]) -> bool:
        """Whether errors depend only on a task and the set before it, and those pairs are fewer
        than the orders.
        """
        is_small = (
            self._table_rows < self._grid.orders.count
            and self._table_rows * len(self._examples) <= _TABLE_NUMBERS
        )
        return is_small and ignores_earlier_order(
            with_values(self._grid.predictor, **self._grid.tuned_values(outer))
        )

    def between(self, outer: tuple[int, ...], degrees: float, start: int, stop: int) -> Errors:
        """Returns each error as `[orders, M, T]`, for the orders with these numbers."""
        orders = self._grid.orders
        if self.uses_table(outer):
            return self._from_table(self._table(outer, degrees), orders.between(start, stop))
        tasks = self.tasks_at(self._grid.task_point(degrees, outer))
        if orders.listed is not None:
            return self._computed(
                outer, tasks, orders.between(start, stop), self._block_of_any_orders()
            )
        # In the list of all orders, each k! in a row share all but their last k tasks. Blocks keep
        # to those bounds.
        block = max(
            math.factorial(k)
            for k in range(min(orders.num_tasks, 7) + 1)
            if math.factorial(k) <= self._most
        )
        runs = tuple(
            min(block, math.factorial(later)) for later in reversed(range(orders.num_tasks))
        )
        first = start - start % block
        found = self._computed(
            outer, tasks, orders.between(first, math.ceil(stop / block) * block), block, runs
        )
        return {name: values[start - first : stop - first] for name, values in found.items()}

    @property
    def _most(self) -> int:
        """The most orders that a block may have."""
        grid = self._grid
        factor = 1 if jax.default_backend() == "cpu" else _ACCELERATOR_FACTOR
        scratch = len(self._examples) * grid.num_tasks * (grid.num_tasks + grid.dims)
        return factor * min(max(_SCRATCH_NUMBERS // scratch, 1), _MOST_IN_A_BLOCK)

    def _block_of_any_orders(self) -> int:
        return min(self._grid.orders.count, 1 << (self._most.bit_length() - 1))

    def _blocks(
        self, tuned: Mapping[str, Array], tasks: Tasks, blocks: Array, runs: tuple[int, ...]
    ) -> dict[str, Array]:
        errors = over_orders(with_values(self._grid.predictor, **tuned), tasks, self._examples)
        return jax.lax.map(lambda orders: errors(orders, runs), blocks)

    def _computed(
        self,
        outer: tuple[int, ...],
        tasks: Tasks,
        orders: np.ndarray,
        block: int,
        runs: tuple[int, ...] | None = None,
    ) -> Errors:
        grid = self._grid
        # Measured sweeps go one order at a time, so a long shard would be mostly padding.
        needed = self._table_rows if self.uses_table(outer) else grid.orders.count
        count = min(math.ceil(needed / block), 1 if grid.learners else _BLOCKS_A_SHARD)
        size = count * block
        tuned = grid.tuned_values(outer)
        shards = []
        for start, device in zip(range(0, len(orders), size), itertools.cycle(jax.local_devices())):
            blocks = np.resize(orders[start : start + size], (count, block, grid.num_tasks)).astype(
                np.int32
            )
            shards.append(
                self.program(
                    tuned, tasks, jax.device_put(blocks, device), runs or (1,) * grid.num_tasks
                )
            )
        cell_shape = (len(self._examples), grid.num_tasks)
        found = {
            name: np.empty((len(shards), count, block, *cell_shape), shards[0][name].dtype)
            for name in grid.metrics
        }
        # A shard is copied while the later ones are still computed.
        for index, shard in enumerate(shards):
            for name, values in found.items():
                values[index] = shard[name]
        return {
            name: values.reshape(-1, *cell_shape)[: len(orders)] for name, values in found.items()
        }

    def _make_table(self, outer: tuple[int, ...], degrees: float) -> dict[str, Array]:
        """Returns each error as `[pairs of a set and a task, M]`."""
        orders, positions, _ = _placements(self._grid.num_tasks)
        tasks = self.tasks_at(self._grid.task_point(degrees, outer))
        parts = []
        for start in range(0, len(orders), 2**13):
            own = slice(start, start + 2**13)
            found = self._computed(outer, tasks, orders[own], self._block_of_any_orders())
            parts.append(
                {
                    name: values[np.arange(len(values)), :, positions[own]]
                    for name, values in found.items()
                }
            )
        return jax.device_put(jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts))

    def _from_table(self, table: dict[str, Array], orders: np.ndarray) -> Errors:
        # Gathering is as fast as memory, so more devices would gain nothing. Padding keeps to a few
        # shapes.
        padded = np.resize(orders, (1 << (len(orders) - 1).bit_length(), orders.shape[1])).astype(
            np.int32
        )
        found = _gathered(table, _placements(orders.shape[1])[2], padded)
        return {name: np.asarray(values)[: len(orders)] for name, values in found.items()}

    def _standard_errors(
        self, tuned: Mapping[str, Array], tasks: Tasks, orders: Array
    ) -> dict[str, Array]:
        """Those of a predictor that was fitted to measurements. A closed form has none."""
        predictor = with_values(self._grid.predictor, **tuned)

        def cell(order: Array, count: Array) -> dict[str, Array]:
            found = {
                name: predict(predictor, name, tasks[order], count)
                for name in metrics_of(predictor)
            }
            return {
                f"{name}_se": jnp.zeros_like(one.total)
                if one.standard_error is None
                else one.standard_error
                for name, one in found.items()
            }

        return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(orders, jnp.asarray(self._examples))
