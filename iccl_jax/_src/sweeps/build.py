"""From a sweep's settings to its grid.

Whatever is wrong with them shows here, before anything is written.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.learners.interface import Learner, require_regression, spec_of
from iccl_jax._src.planning.choice import choose_predictor, own_predictor, usual_examples
from iccl_jax._src.predictors.predictor import predict, scope_of
from iccl_jax._src.predictors.tunable import tunable_of, with_values
from iccl_jax._src.sweeps.grid import (
    MAX_TASKS,
    OUTER_AXES,
    THEORY,
    TUNED_AXES,
    SweepGrid,
    TaskPoint,
)
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.tasks.orders import parse_orders
from iccl_jax._src.tasks.prompts import past_queries_of
from iccl_jax._src.tasks.spec import require_a_cue_each
from iccl_jax._src.tasks.tasks import Tasks, pretraining_covariance

_OTHER_DIMS = ("degrees", "examples", "order", "position", "learner", "task")
_MAX_AXIS = 10_000
_MAX_DIMS = 4096
# Errors are sums of many squared labels, and the store holds them in float32.
_LEAST_POWER = 1e-24
_MOST_POWER = 1e30


def _axis(name: str, values: Any, default: Any) -> tuple:
    array = checks.real_array(name, default if values is None else values).ravel()
    if not 0 < len(array) <= _MAX_AXIS:
        raise InputError(f"{name} must have 1 to {_MAX_AXIS:,} values, but has {len(array):,}.")
    return tuple(dict.fromkeys((array if name == "examples" else array.astype(float)).tolist()))


def _agreed(name: str, default: int, most: int, *values: int | None) -> int:
    given = [value for value in values if value is not None]
    if len(set(given)) > 1:
        raise InputError(
            f"The flags, the table, the kernel and the models must agree on {name}, but have "
            f"{given}."
        )
    return checks.whole_number(name, given[0] if given else default, most=most)


def _opened_models(
    settings: SweepSettings, dims: int | None
) -> tuple[dict[str, Learner], int | None]:
    """Returns the models by name, and the d that they take."""
    if not settings.model:
        return {}, None
    # Imported here, because it loads Flax and Orbax, which a sweep of the theory does without.
    from iccl_jax._src.storage.models import open_models

    opened = open_models(
        [settings.model] if isinstance(settings.model, str) else settings.model,
        dims=dims,
        network=settings.network,
    )
    return {stored.name: stored.model for stored in opened}, opened[0].dims


def _check_values(grid: SweepGrid) -> None:
    """Tries the ends of every axis concretely, so that a bad value is refused and not stored as
    NaN.
    """
    for count in grid.axes["examples"]:
        checks.whole_number("examples", count, 0)
    checks.non_negative("noise_std", grid.axes["noise_std"], ndim=(1,))
    checks.checked("degrees", grid.axes["degrees"])
    checks.checked("train_length", grid.axes["train_length"], "above 0", lambda n: n > 0)
    checks.checked(
        "decay", grid.axes["decay"], "above 0 and at most 1", lambda g: (g > 0) & (g <= 1)
    )
    for name in {"input_overlap", "cue_overlap"} & grid.axes.keys():
        checks.checked(
            name, grid.axes[name], "from 0 to 1", lambda overlap: (overlap >= 0) & (overlap <= 1)
        )
    degrees = grid.axes["degrees"]
    noise = grid.axes["noise_std"]
    first = grid.tasks_at(grid.task_point(min(degrees)))
    noisiest = grid.tasks_at(TaskPoint(max(degrees), max(noise)))
    _check_scale(noisiest)
    if len(noise) > 1 and scope_of(grid.predictor).noise_std is None:
        predict(grid.predictor, "generalization", noisiest, max(grid.axes["examples"]))
    for name, learner in grid.learners.items():
        require_regression(name, learner)
        if (own := grid.past_queries_for(name)) != past_queries_of(grid.predictor):
            note(
                f"Past queries are {own} for {name}, and {past_queries_of(grid.predictor)} for "
                "the predictor."
            )
        if spec_of(learner).cue_dims and "cue_overlap" not in grid.axes:
            note(
                f"{name} gets a one-hot cue for each task, and the theory none. `cue_overlap=0` "
                "gives them to both."
            )
        require_a_cue_each(name, spec_of(learner), grid.num_tasks)
    for name in grid.tuned_axes:
        _check_field(grid, name, first)
    if scope_of(grid.predictor).noise_std is not None and len(noise) > 1:
        raise InputError("A kernel or a surrogate holds only for its own noise_std.")
    positive = [count for count in grid.axes["examples"] if count] or [0]
    for count in {min(grid.axes["examples"]), min(positive), max(positive)}:
        predict(grid.predictor, "generalization", first, count)


def _check_field(grid: SweepGrid, name: str, tasks: Tasks) -> None:
    def errors(value: Any) -> jax.Array:
        varied = with_values(grid.predictor, **{name: value})
        return predict(varied, "generalization", tasks, grid.axes["examples"][0]).total

    values = grid.axes[name]
    if len(values) == 1:
        return
    errors(min(values))
    errors(max(values))
    try:
        jax.eval_shape(errors, values[0])
    except jax.errors.JAXTypeError as error:
        raise InputError(
            f"A sweep traces {name}, but the predictor needs its value. Use jax.numpy on it."
        ) from error


def _check_scale(tasks: Tasks) -> None:
    weights, covariance, noise = (
        np.asarray(x, float) for x in (tasks.linear_part(), tasks.covariance, tasks.noise_std)
    )
    power = (np.sum(weights @ covariance * weights, axis=1) + noise**2).max()
    if power and not _LEAST_POWER < power < _MOST_POWER:
        raise InputError(
            f"The labels have a mean square of {power:.1e}, but a sweep's float32 holds their "
            f"errors only from {_LEAST_POWER:g} to {_MOST_POWER:g}. Rescale the weights, the "
            "target or the noise."
        )


def make_grid(
    settings: SweepSettings, own_tasks: Tasks | None, learners: Mapping[str, Learner]
) -> SweepGrid:
    """`own_tasks` are those of the user's table, and `learners` are measured beside the models that
    are named.
    """
    if own_tasks is not None and settings.degrees is not None:
        raise InputError("Tasks from a table have their own angles, so they take no `degrees`.")
    if settings.data and settings.input_overlap is not None:
        raise InputError(
            "`data` brings its own inputs, so it takes no `input_overlap`. See `own_inputs`."
        )
    own = own_predictor(settings.predictor)
    scope = scope_of(own)
    table_dims, table_tasks = (
        (None, None) if own_tasks is None else (own_tasks.dims, len(own_tasks))
    )
    sizes = [
        settings.dims,
        table_dims,
        scope.dims,
        *(spec_of(one).dims for one in learners.values()),
    ]
    models, model_dims = _opened_models(settings, next(filter(None, sizes), None))
    learners = {**models, **learners}
    if THEORY in learners:
        raise InputError(
            f"The name {THEORY!r} is taken by the predictor. Call the learner something else."
        )
    dims = _agreed("dims", 20, _MAX_DIMS, *sizes, model_dims)
    scope_tasks = len(scope.num_examples) if scope.num_examples else None
    count = _agreed(
        "num_tasks",
        min(5, scope.most_tasks or 5),
        MAX_TASKS,
        settings.num_tasks,
        table_tasks,
        scope_tasks,
    )
    own_axes = {name: _axis(name, values, ()) for name, values in (settings.grid or {}).items()}
    for name in own_axes.keys() & {*OUTER_AXES, *_OTHER_DIMS}:
        raise InputError(
            f"{name} is an axis of every sweep, so it cannot stand in `grid`. Give `{name}` itself."
        )
    given = {name: values for name in TUNED_AXES if (values := getattr(settings, name)) is not None}
    first = {name: _axis(name, values, ())[0] for name, values in (given | own_axes).items()}
    # The layer was pretrained on standard inputs, or on all of a table's together.
    pooled = (
        pretraining_covariance(own_tasks)
        if own_tasks is not None and own_tasks.inputs_differ
        else None
    )
    predictor = choose_predictor(
        own or settings.predictor,
        first,
        past_queries=settings.past_queries,
        dims=dims,
        normalized=settings.normalized,
        train_covariance=pooled if settings.input_overlap is None else np.eye(dims),
    )
    has_angle = own_tasks is None and settings.geometry != "independent"
    defaults: dict[str, Any] = {
        "noise_std": scope.noise_std or 0,
        "train_length": tunable_of(predictor).get("train_length", 2 * dims),
        "decay": tunable_of(predictor).get("decay", 1),
        "degrees": np.arange(0, 91, 15) if has_angle else 0,
        "examples": scope.num_examples[0]
        if scope.num_examples
        else np.arange(1, usual_examples(predictor, count) + 1),
    }
    defaults |= {
        name: () for name in ("input_overlap", "cue_overlap") if getattr(settings, name) is not None
    }
    if "rate" in tunable_of(predictor):
        defaults["rate"] = tunable_of(predictor)["rate"]
    checks.whole_number("prompts", settings.prompts, 2)
    axes = {
        name: _axis(name, getattr(settings, name), default) for name, default in defaults.items()
    } | own_axes
    orders = parse_orders(
        settings.orders, count, checks.whole_number("seed", settings.seed, 0, checks.MAX_SEED)
    )
    grid = SweepGrid(settings, count, dims, orders, axes, predictor, own_tasks, learners)
    _check_values(grid)
    return grid
