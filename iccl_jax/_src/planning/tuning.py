"""The values of a predictor's tunable fields, such as a rate and a decay, that give the least
summed error.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.planning.costs import CostModel, error_problem
from iccl_jax._src.predictors.predictor import Predictor, predict, require_predictor
from iccl_jax._src.predictors.tunable import search_grid, tunable_of, with_values
from iccl_jax._src.tasks.tasks import Tasks

_LINE = 256
_GRID_POINTS = 1024
_ZOOMS = 4
_MOST_FIELDS = 4
_MOST_MOVES = 8


@dataclasses.dataclass(frozen=True, eq=False)
class Tuned:
    """The best `values` by name, the `predictor` that has them, and its summed `cost`."""

    values: Mapping[str, float]
    predictor: Predictor
    cost: float


def _zoomed(axis: np.ndarray, centre: int, reach: int, size: int) -> np.ndarray:
    """Returns `size` values that run along `axis` from `reach` places before `centre` to as many
    after it.
    """
    places = np.linspace(max(centre - reach, 0), min(centre + reach, len(axis) - 1), size)
    return np.interp(places, np.arange(len(axis)), axis)


def best_values(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    predictor: Predictor,
    fields: Sequence[str] | None = None,
    objective: str = "generalization",
) -> Tuned:
    """Returns the values of a predictor's tunable fields with the least summed error, on tasks in
    their order.

    A grid over all fields finds the lowest basin, finer grids follow it down, and the gradient
    finds its bottom.

    Args:
        tasks: T tasks.
        num_examples: M, a scalar or one value a task.
        predictor: One with numeric fields. A decay is searched from 0.001 to 1, and your own fields
            round their values.
        fields: Those to tune; all by default. The others keep their values.
        objective: `generalization` or `final_error`.

    Examples:
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> layer = iccl.one_layer(train_length=10)
        >>> best = iccl.best_values(tasks, 10, predictor=layer, fields=["decay"])
        >>> round(best.values["decay"], 1)
        0.9
    """
    tunable = tunable_of(require_predictor(predictor))
    if not tunable:
        raise InputError(
            "This predictor has nothing to tune. one_layer and delta_layer have, and your own may."
        )
    wanted = [fields] if isinstance(fields, str) else fields or tunable
    names = [checks.one_of("A field to tune", name, tunable) for name in dict.fromkeys(wanted)]
    checks.whole_number("The number of fields to tune", len(names), most=_MOST_FIELDS)
    problem = error_problem(tasks, num_examples, predictor, objective)
    problem.by_position(problem.given)  # A refusal should come before the search.
    for _ in range(_MOST_MOVES):
        found = _best_on_grids(problem, names)
        if not any(_lies_on_a_moving_edge(problem.predictor, found, name) for name in names):
            break
        problem = dataclasses.replace(problem, predictor=found.predictor)
    return found


def _lies_on_a_moving_edge(start: Predictor, found: Tuned, name: str) -> bool:
    """Some grids lie round the predictor's own value, and then the best one may lie beyond them."""
    grid = search_grid(start, name)
    return not grid[2] < found.values[name] < grid[-3] and not np.array_equal(
        grid, search_grid(found.predictor, name)
    )


def _best_on_grids(problem: CostModel, names: Sequence[str]) -> Tuned:
    tasks = problem.tasks
    predictor = problem.predictor
    objective = problem.objective

    def cost(values: Array) -> Array:
        varied = with_values(predictor, **dict(zip(names, values, strict=True)))
        return predict(varied, objective, tasks, problem.counts).total.sum()

    on_line = jax.jit(
        lambda points: jax.lax.map(
            jax.value_and_grad(cost), jnp.asarray(points, tasks.covariance.dtype)
        )
    )

    def priced(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lines = np.resize(points, (-(-len(points) // _LINE), _LINE, len(names)))
        costs, slopes = (
            np.concatenate(part)[: len(points)] for part in zip(*map(on_line, lines), strict=True)
        )
        return np.nan_to_num(costs, nan=np.inf, posinf=np.inf), slopes

    side = min(_LINE, max(8, round(_GRID_POINTS ** (1 / len(names)))))
    axes = [
        _zoomed(grid, 0, len(grid), side)
        for grid in (search_grid(predictor, name) for name in names)
    ]
    for zoom in range(1 if len(names) == 1 else _ZOOMS):
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        lowest = np.unravel_index(
            priced(points.reshape(-1, len(names)))[0].argmin(), points.shape[:-1]
        )
        # A valley may run across the grid, so its lowest cell can be a few places from the bottom.
        reach = 1 if len(names) == 1 or zoom == _ZOOMS - 1 else side // 8 + 1
        best = points[lowest]
        axes = [_zoomed(axis, int(at), reach, side) for axis, at in zip(axes, lowest, strict=True)]
    for field, axis in enumerate(axes):
        line = np.tile(best, (_LINE, 1))
        line[:, field] = np.linspace(axis[0], axis[-1], _LINE)
        costs, slopes = priced(line)
        # Near the bottom the slope's sign is still sure where the costs differ only by rounding.
        rises = (slopes[:, field] > 0) | np.isinf(costs) & (np.arange(_LINE) > costs.argmin())
        chosen = int(rises.argmax()) if rises.any() else -1
        best = line[chosen]
        least = float(costs[chosen])
    if np.isinf(least):
        raise InputError(f"No value of {' and '.join(names)} that was tried has a finite error.")
    values = dict(zip(names, best.tolist(), strict=True))
    return Tuned(values, with_values(predictor, **values), least)
