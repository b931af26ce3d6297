"""One chunk of a sweep: its predicted cells, and beside them each learner's measured ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from iccl_jax._src.learners.cue_adapters import ignoring_cues, tasks_for
from iccl_jax._src.learners.interface import spec_of
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.lengths import ROUND_POINTS
from iccl_jax._src.sweeps.grid import SweepGrid, TaskPoint, Unit
from iccl_jax._src.sweeps.predict import PredictedCells
from iccl_jax._src.tasks.cues import CuedTasks
from iccl_jax._src.tasks.prompts import sequence_layout, sequence_points
from iccl_jax._src.tasks.tasks import Tasks

_PROBES = 8


def fits(grid: SweepGrid, name: str, examples: int) -> bool:
    return (
        sequence_points(grid.num_tasks, examples, grid.past_queries_for(name))
        <= spec_of(grid.learners[name]).max_points
    )


def _measure(grid: SweepGrid, tasks: Tasks, examples: int) -> dict[str, np.ndarray]:
    """Returns each error and its standard error as `[learners, T]`, missing where a learner takes
    no such prompt.
    """

    found = {
        name: np.full((len(grid.learners), grid.num_tasks), np.nan, np.float32)
        for name in grid.variables
    }
    for index, (name, learner) in enumerate(grid.learners.items()):
        if fits(grid, name, examples):
            # Each length costs a compilation, so lengths are rounded up.
            layout = sequence_layout(
                grid.num_tasks, examples, past_queries=grid.past_queries_for(name)
            )
            layout = layout.padded(
                min(
                    math.ceil(layout.points / ROUND_POINTS) * ROUND_POINTS,
                    spec_of(learner).max_points,
                )
            )
            options: dict[str, Any] = {
                "num_prompts": grid.settings.prompts,
                "num_probes": _PROBES,
                "seed": grid.settings.seed,
            }
            if isinstance(tasks, CuedTasks):
                learner = ignoring_cues(learner, tasks.cues.shape[1] - spec_of(learner).cue_dims)
            measured = evaluate(
                {name: learner}, tasks_for(learner, tasks), layout, **options, transfer=False
            ).by_task
            for variable, values in found.items():
                values[index] = measured[variable].values[0]
    return found


def chunk_maker(grid: SweepGrid) -> Callable[[Unit, int], dict[str, np.ndarray]]:
    """Returns the function from a unit and a first order to arrays
    `[learners, orders, degrees, M, T]`.
    """
    predicted = PredictedCells(grid)

    @functools.lru_cache(maxsize=4096)
    def measured(point: TaskPoint, order: tuple[int, ...]) -> dict[str, np.ndarray]:
        rows = [
            _measure(grid, predicted.tasks_at(point)[list(order)], count)
            for count in grid.axes["examples"]
        ]
        return {name: np.stack([row[name] for row in rows], axis=1) for name in grid.variables}

    def at_angle(
        outer: tuple[int, ...], angle: float, start: int, stop: int
    ) -> dict[str, np.ndarray]:
        theory = predicted.between(outer, angle, start, stop)
        if not grid.learners:
            return {name: values[None] for name, values in theory.items()}
        point = grid.task_point(angle, outer)
        orders = grid.orders.between(start, stop)
        theory |= predicted.standard_errors(
            grid.tuned_values(outer), predicted.tasks_at(point), orders
        )
        rows = [measured(point, tuple(order)) for order in orders.tolist()]
        return {
            name: np.concatenate(
                [np.asarray(theory[name])[None], np.stack([row[name] for row in rows], axis=1)]
            )
            for name in grid.variables
        }

    def make(unit: Unit, start: int) -> dict[str, np.ndarray]:
        stop = min(start + unit.orders.step, unit.orders.stop)
        parts = [
            at_angle(unit.outer, grid.axes["degrees"][index], start, stop) for index in unit.degrees
        ]
        # A large chunk has one angle, and is then not copied.
        chunk = {
            name: parts[0][name][:, :, None]
            if len(parts) == 1
            else np.stack([part[name] for part in parts], axis=2)
            for name in grid.variables
        }
        return {name: values.astype(np.float32, copy=False) for name, values in chunk.items()}

    return make
