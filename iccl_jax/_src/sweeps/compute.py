"""One chunk of a sweep: predicted on every local device, and measured."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from iccl_jax._src.evaluation.evaluate import evaluate
from iccl_jax._src.predictors.predictor import Predictor, metrics_of
from iccl_jax._src.sweeps.grid import Grid, Unit
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.tasks.tasks import Tasks

_PROBES = 8


def has_fast_path(predictor: Predictor) -> bool:
    return (
        hasattr(predictor, "_over_examples")
        and predictor.past_queries == "zero"
        and bool(getattr(predictor, "decay", 0) == 1)
    )


def by_public_methods(predictor: Predictor, tasks: Tasks, examples: Array, orders: Array) -> dict[str, Array]:
    def cell(order: Array, count: Array) -> dict[str, Array]:
        return {name: getattr(predictor, name)(tasks[order], count).total for name in metrics_of(predictor)}

    return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(orders, examples)


@functools.partial(jax.jit, static_argnames="fast")
def _predict_blocks(predictor: Predictor, tasks: Tasks, examples: Array, blocks: Array, fast: bool) -> dict[str, Array]:
    function = type(predictor)._over_examples if fast else by_public_methods  # type: ignore[attr-defined]

    return jax.lax.map(lambda orders: function(predictor, tasks, examples, orders), blocks)


def predict(
    predictor: Predictor, tasks: Tasks, examples: np.ndarray, orders: np.ndarray, shape: tuple[int, int]
) -> list[dict[str, np.ndarray]]:
    """Returns each error as `[orders, M, T]`, in consecutive shards that the local devices compute in turn.

    All run one program, on blocks of one `shape`. A program partitioned by the compiler would round differently for
    each number of devices and each chunk size.
    """
    size, shards = math.prod(shape), []
    for start, device in zip(range(0, len(orders), size), itertools.cycle(jax.local_devices()), strict=False):
        own = orders[start : start + size].astype(np.int32)
        blocks = jax.device_put(np.resize(own, (*shape, own.shape[1])), device)
        shards.append((len(own), _predict_blocks(predictor, tasks, examples, blocks, has_fast_path(predictor))))
    return [
        {name: np.asarray(v).reshape(size, *v.shape[2:])[:count] for name, v in found.items()}
        for count, found in shards
    ]


def shard_shape(grid: Grid) -> tuple[int, int]:
    """Returns the blocks of a shard and the orders of a block, whose scratch should stay in a CPU's cache."""
    scratch = len(grid.axes["examples"]) * grid.num_tasks * (grid.num_tasks + grid.dims)
    block = min(grid.orders.count, 1 << (min(max(2**20 // scratch, 1), 128).bit_length() - 1))
    return min(-(-grid.orders.count // block), 1 if grid.learners else 16), block


def fits(grid: Grid, name: str, examples: int) -> bool:
    points = grid.num_tasks * (examples + (grid.predictor.past_queries != "dropped")) + 1
    return points <= getattr(grid.learners[name], "usable_points", math.inf)


def _measure(grid: Grid, tasks: Tasks, examples: int) -> dict[str, np.ndarray]:
    """Returns each error and its standard error as `[learners, T]`, missing where a learner takes no such prompt."""
    found = {name: np.full((len(grid.learners), grid.num_tasks), np.nan, np.float32) for name in grid.variables}
    for index, (name, learner) in enumerate(grid.learners.items()):
        if fits(grid, name, examples):
            layout = sequence_layout(grid.num_tasks, examples, past_queries=grid.predictor.past_queries)
            # Each length costs a compilation, so lengths are rounded up.
            layout = layout.padded(min(-(-layout.points // 32) * 32, getattr(learner, "usable_points", 2**19)))
            options: dict[str, Any] = {
                "num_prompts": grid.settings.prompts,
                "num_probes": _PROBES,
                "seed": grid.settings.seed,
            }
            measured = evaluate({name: learner}, tasks, layout, **options, transfer=False).by_task
            for variable, values in found.items():
                values[index] = measured[variable].values[0]
    return found


def chunk_maker(grid: Grid) -> Callable[[Unit, np.ndarray], dict[str, np.ndarray]]:
    """Returns the function that gives a chunk's variables as `[learners, orders, degrees, M, T]`."""
    examples, tasks_at = np.array(grid.axes["examples"], np.float32), jax.jit(grid.tasks_at, static_argnums=0)

    @functools.lru_cache(maxsize=4096)
    def measured(noise: int, angle: float, order: tuple[int, ...]) -> dict[str, np.ndarray]:
        rows = [_measure(grid, tasks_at(noise, angle)[list(order)], count) for count in grid.axes["examples"]]
        return {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}

    def make(unit: Unit, orders: np.ndarray) -> dict[str, np.ndarray]:
        shape = (len(grid.learner_names), len(orders), len(unit.degrees), len(examples), grid.num_tasks)
        chunk, predictor = {name: np.empty(shape, np.float32) for name in grid.variables}, grid.predictor_at(unit.outer)
        for column, angle in enumerate(grid.axes["degrees"][index] for index in unit.degrees):
            tasks = tasks_at(unit.outer[0], angle)
            shards = predict(predictor, tasks, examples, orders, shard_shape(grid))
            for name in grid.metrics:
                np.concatenate([shard[name] for shard in shards], out=chunk[name][0, :, column])
                if grid.learners:
                    chunk[f"{name}_se"][0, :, column] = _standard_errors(predictor, name, tasks, examples, orders)
            for row, order in enumerate(orders.tolist() if grid.learners else ()):
                for name, values in measured(unit.outer[0], angle, tuple(order)).items():
                    chunk[name][1:, row, column] = values
        return chunk

    return make


@functools.partial(jax.jit, static_argnames="metric")
def _standard_errors(predictor: Predictor, metric: str, tasks: Tasks, examples: Array, orders: Array) -> Array:
    """A kernel's own; a closed form has none."""

    def cell(order: Array, count: Array) -> Array:
        found = getattr(predictor, metric)(tasks[order], count)
        return getattr(found, "standard_error", jnp.zeros_like(found.total))

    return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(orders, examples)
