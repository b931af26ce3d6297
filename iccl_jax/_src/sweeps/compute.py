"""One chunk of a sweep: predicted on every local device, and measured."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from iccl_jax._src.evaluation.evaluate import evaluate
from iccl_jax._src.sweeps.grid import Grid, Unit
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.tasks.tasks import Tasks
from iccl_jax._src.theory.predictor import Predictor, metrics_of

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

    def on_device(predictor: Predictor, tasks: Tasks, examples: Array, blocks: Array) -> dict[str, Array]:
        return jax.lax.map(lambda orders: function(predictor, tasks, examples, orders), blocks)

    mesh, whole, split = Mesh(np.array(jax.local_devices()), ("orders",)), PartitionSpec(), PartitionSpec("orders")
    sharded = jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, whole, whole, split), out_specs=split, check_vma=False
    )
    return sharded(predictor, tasks, examples, blocks)


def predict(
    predictor: Predictor, tasks: Tasks, examples: np.ndarray, orders: np.ndarray, *, block: int, padded: int
) -> dict[str, np.ndarray]:
    """Returns each error as `[orders, M, T]`.

    Every device works through blocks of one fixed shape, so no value depends on the chunk size or the devices.
    """
    size = block * jax.local_device_count()
    blocks = np.resize(orders.astype(np.int32), (math.ceil(padded / size) * size, orders.shape[1])).reshape(
        -1, block, orders.shape[1]
    )
    found = _predict_blocks(predictor, tasks, examples, blocks, has_fast_path(predictor))
    return {name: np.asarray(values).reshape(-1, *values.shape[2:])[: len(orders)] for name, values in found.items()}


def block_size(grid: Grid) -> int:
    scratch = len(grid.axes["examples"]) * grid.num_tasks * (grid.num_tasks + grid.dims)
    return min(grid.orders.count, 1 << (min(max(2**20 // scratch, 1), 128).bit_length() - 1))


def fits(grid: Grid, name: str, examples: int) -> bool:
    points = grid.num_tasks * (examples + (grid.predictor.past_queries != "dropped")) + 1
    return points <= getattr(grid.learners[name], "usable_points", math.inf)


def _measure(grid: Grid, tasks: Tasks, examples: int) -> dict[str, np.ndarray]:
    """Returns each error and its standard error as `[learners, T]`, missing where a learner takes no such prompt."""
    names = [f"{metric}{end}" for metric in grid.metrics for end in ("", "_se")]
    found = {name: np.full((len(grid.learners), grid.num_tasks), np.nan, np.float32) for name in names}
    for index, (name, learner) in enumerate(grid.learners.items()):
        if fits(grid, name, examples):
            layout = sequence_layout(grid.num_tasks, examples, past_queries=grid.predictor.past_queries)
            # Each length costs a compilation, so lengths are rounded up.
            layout = layout.padded(min(-(-layout.points // 32) * 32, getattr(learner, "usable_points", 2**19)))
            options = {"num_prompts": grid.settings.prompts, "num_probes": _PROBES, "seed": grid.settings.seed}
            measured = evaluate({name: learner}, tasks, layout, **options, transfer=False).by_task
            for variable, values in found.items():
                values[index] = measured[variable].values[0]
    return found


def chunk_maker(grid: Grid, chunk_orders: int) -> Callable[[Unit, np.ndarray], dict[str, np.ndarray]]:
    """Returns the function that gives a chunk's variables as `[learners, orders, degrees, M, T]`."""
    examples, tasks_at = np.array(grid.axes["examples"], np.float32), jax.jit(grid.tasks_at, static_argnums=0)

    @functools.lru_cache(maxsize=4096)
    def measured(noise: int, angle: float, order: tuple[int, ...]) -> dict[str, np.ndarray]:
        rows = [_measure(grid, tasks_at(noise, angle)[list(order)], count) for count in grid.axes["examples"]]
        return {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}

    def at_angle(unit: Unit, angle: float, orders: np.ndarray) -> dict[str, np.ndarray]:
        predictor, tasks = grid.predictor_at(unit.outer), tasks_at(unit.outer[0], angle)
        exact = predict(predictor, tasks, examples, orders, block=block_size(grid), padded=chunk_orders)
        if not grid.learners:
            return {name: values[None] for name, values in exact.items()}
        errors = {f"{name}_se": _standard_errors(predictor, name, tasks, examples, orders) for name in exact}
        rows = [measured(unit.outer[0], angle, tuple(order)) for order in orders.tolist()]
        return {
            name: np.concatenate([values[None], np.stack([row[name] for row in rows], axis=1)])
            for name, values in (exact | errors).items()
        }

    def make(unit: Unit, orders: np.ndarray) -> dict[str, np.ndarray]:
        parts = [at_angle(unit, grid.axes["degrees"][index], orders) for index in unit.degrees]
        return {name: np.stack([part[name] for part in parts], axis=2) for name in parts[0]}

    return make


@functools.partial(jax.jit, static_argnames="metric")
def _standard_errors(predictor: Predictor, metric: str, tasks: Tasks, examples: Array, orders: Array) -> Array:
    """A kernel's own; a closed form has none."""

    def cell(order: Array, count: Array) -> Array:
        found = getattr(predictor, metric)(tasks[order], count)
        return getattr(found, "standard_error", jnp.zeros_like(found.total))

    return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(orders, examples)
