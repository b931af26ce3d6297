"""From a user's table to an order, and what else would help."""

import dataclasses
import math
from typing import Any

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import setting
from iccl_jax._src.learners.interface import Learner, fingerprint, require_regression, spec_of
from iccl_jax._src.planning.budget import best_split, equal_shares, leave_one_out
from iccl_jax._src.planning.choice import (
    NORMALIZED_HELP,
    PAST_QUERIES_HELP,
    PREDICTOR_HELP,
    choose_predictor,
    own_predictor,
    usual_examples,
)
from iccl_jax._src.planning.costs import MAX_TASKS, CostModel, checked_problem
from iccl_jax._src.planning.order import extreme_orders, order_matters
from iccl_jax._src.planning.tuning import best_values
from iccl_jax._src.predictors.fitted import NormOutOfRangeError, direction_remark
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.predictor import Predictor, description_of, is_predictor, scope_of
from iccl_jax._src.storage import user_code
from iccl_jax._src.storage.user_code import NETWORK_HELP
from iccl_jax._src.tables.preparation import (
    Preparation,
    prepared,
    row_tasks,
    scale_remarks,
    without_padding,
)
from iccl_jax._src.tables.rows import read_rows
from iccl_jax._src.tables.sources import TaskSource
from iccl_jax._src.tables.task_tables import NamedTasks, fitted, for_predictor, read_tasks
from iccl_jax._src.tasks.prompts import (
    USUAL_PAST_QUERIES,
    most_examples,
    past_queries_of,
    sequence_points,
)
from iccl_jax._src.tasks.tasks import Tasks, pretraining_covariance


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(TaskSource, Preparation):
    examples: tuple[int, ...] | None = setting(
        None,
        help="M: one value, or one a task. Default: 20, or what a fitted predictor or a `model` "
        "allows.",
    )
    objective: str = setting("generalization", help="generalization, forgetting or final_error.")
    predictor: str | None = setting(None, help=PREDICTOR_HELP)
    train_length: float | None = setting(
        None, help="one_layer: N, the examples in a pretraining prompt. Default: 2 d."
    )
    decay: float | None = setting(
        None, help="one_layer and delta_layer: the decay, in (0, 1]. Default: 1."
    )
    rate: float | None = setting(None, help="delta_layer: the rate. Default: 1.")
    normalized: bool | None = setting(None, help=NORMALIZED_HELP)
    past_queries: str | None = setting(None, help=PAST_QUERIES_HELP)
    noise_std: tuple[float, ...] | None = setting(
        None, help="`weights`: one value, or one a task. Default: 0, or the model's."
    )
    budget: int | None = setting(
        None, help="Also split this many examples among the tasks, in the best order."
    )
    tune: tuple[str, ...] = setting(
        (), help="Also find the best values of these for the best order, such as rate,decay."
    )
    leave_one_out: bool = setting(
        False, help="Also say which tasks help or hurt each task in the best order."
    )
    model: str | None = setting(
        None, help="Plan for this model, by a surrogate of it, and try the plan on the model."
    )
    network: str | None = setting(None, help=NETWORK_HELP)
    prompts: int = setting(
        1024, help="`model`: prompts for each layout; the surrogate takes 16 times as many."
    )
    seed: int = setting(0, help="`model`: seeds the prompts.")


def _one_or_each(values: tuple | None) -> Any:
    return values[0] if values is not None and len(values) == 1 else values


@dataclasses.dataclass(frozen=True)
class _Check:
    """The model on which a plan is tried, and the tasks for that: real rows, if the
    user gave any.
    """

    model: Learner
    tasks: Tasks


def _read(
    settings: PlanSettings, usual_noise: float | None, dims: int | None
) -> tuple[NamedTasks, Tasks]:
    """Returns the tasks to plan by, and those to try the plan on.

    `dims` is the model's, if there is one.
    """
    if settings.data is None or settings.weights or settings.noise_std:
        noise = (
            _one_or_each(settings.noise_std) if settings.noise_std or settings.data else usual_noise
        )
        named = read_tasks(settings, noise, max_tasks=MAX_TASKS)
        settings.require_data()
        return named, named.tasks
    rows = read_rows(settings, max_tasks=MAX_TASKS)
    if settings.model is None and not (settings.standardize or settings.project):
        named = fitted(rows, settings)
        return named, named.tasks
    is_network = settings.model is not None and not user_code.names_python_file(settings.model)
    rows = prepared(rows, settings, dims, for_networks=is_network)
    for remark in scale_remarks(rows) if settings.model else ():
        note(f"warning: {remark}")
    return fitted(without_padding(rows) if settings.project else rows, settings), row_tasks(rows)


def _problem(
    settings: PlanSettings, choice: str | Predictor | None, tasks: Tasks, model: Learner | None
) -> CostModel:
    # A model would read the paper's zeros as labels.
    is_for_a_model = model is not None and not is_predictor(choice)
    predictor = choose_predictor(
        choice,
        {name: getattr(settings, name) for name in ("train_length", "decay", "rate")},
        past_queries=settings.past_queries or (USUAL_PAST_QUERIES if is_for_a_model else None),
        dims=tasks.dims,
        normalized=settings.normalized,
        train_covariance=pretraining_covariance(tasks) if tasks.inputs_differ else None,
    )
    counts = scope_of(predictor).num_examples or usual_examples(predictor, len(tasks))
    if settings.examples:
        counts = _one_or_each(settings.examples)
    elif model is not None and settings.budget is not None:
        counts = tuple(
            equal_shares(checks.whole_number("budget", settings.budget, 0), len(tasks)).tolist()
        )
    elif model is not None and isinstance(counts, int):
        counts = min(
            counts,
            max(
                0, most_examples(len(tasks), spec_of(model).max_points, past_queries_of(predictor))
            ),
        )
    return checked_problem(tasks, counts, predictor, settings.objective)


def _with_surrogate(settings: PlanSettings, tasks: Tasks, model: Learner) -> CostModel:
    # Imported here, because it loads Optax, xarray and SciPy, which a plan from the theory does
    # without.
    from iccl_jax._src.fitting.surrogate_fit import surrogate

    # Least squares has the same settings as a surrogate, so mistakes in them show before the fit.
    problem = _problem(settings, "least_squares", tasks, model)
    if np.ptp(tasks.noise_std) or settings.tune:
        raise InputError(
            "A model's surrogate takes one value of `noise_std`, and has nothing for `tune`. Name "
            "another `predictor` to plan by that, and try it on the model."
        )
    note(f"Fitting a surrogate of {settings.model}.")
    past_queries = past_queries_of(problem.predictor)
    examples = max(int(problem.counts.sum()), settings.budget or 0)
    fit = surrogate(
        model,
        dims=tasks.dims,
        max_tasks=len(tasks),
        max_points=max(examples + sequence_points(len(tasks), 0, past_queries), len(tasks) + 1),
        noise_std=float(tasks.noise_std[0]),
        past_queries=past_queries,
        norm=float(np.sqrt(np.sum(tasks.linear_part() ** 2) / len(tasks))) or None,
        num_prompts=16 * settings.prompts,
        seed=settings.seed,
    )
    try:
        fit.generalization(tasks, 0)
    except NormOutOfRangeError:
        note(
            "The tasks' norms are too unequal for a surrogate, so the plan is by the one-layer "
            "theory."
        )
        return _problem(settings, None, tasks, model)
    return dataclasses.replace(problem, predictor=fit)


def _prepare(settings: PlanSettings) -> tuple[NamedTasks, CostModel, _Check | None]:
    """Returns the user's tasks, what is to be minimised, and how to try the plan."""
    own = own_predictor(settings.predictor)
    scope = scope_of(own)
    if settings.model is None:
        named, _ = _read(settings, scope.noise_std, None)
        note(named.summary)
        return named, _problem(settings, own or settings.predictor, named.tasks, None), None

    # Imported here, because it loads Flax and Orbax, which a plan from the theory does without.
    from iccl_jax._src.storage.models import open_model

    checks.whole_number("`prompts`", settings.prompts, 32)
    # A user's function may not say what d it takes. Weights cannot be projected, so a model must
    # have theirs.
    takes_table_dims = settings.weights or (
        user_code.names_python_file(settings.model) and not settings.project
    )
    stored = open_model(
        settings.model,
        dims=_read_dims(settings) if takes_table_dims else None,
        network=settings.network,
    )
    require_regression(stored.name, stored.model)
    if scope.learner is not None and scope.learner != fingerprint(stored.model, stored.dims):
        raise InputError(
            f"{settings.predictor} was calibrated on another model than {settings.model}."
        )
    noise = stored.measured_on.noise_std if scope.noise_std is None else scope.noise_std
    named, tried_on = _read(settings, noise, stored.dims)
    note(named.summary)
    # A surrogate holds only for standard normal inputs, so real rows are planned for by the theory.
    if settings.predictor is None and settings.data is None:
        if stored.measured_on.favours_directions:
            note(f"warning: {direction_remark('surrogate', stored.name)} Trust the measured costs.")
        problem = _with_surrogate(settings, named.tasks, stored.model)
    else:
        problem = _problem(settings, own or settings.predictor, named.tasks, stored.model)
    return named, problem, _Check(stored.model, tried_on)


def _read_dims(settings: PlanSettings) -> int:
    if settings.data and not settings.weights:
        return len(read_rows(settings, max_tasks=MAX_TASKS).features)
    return read_tasks(settings, max_tasks=MAX_TASKS).tasks.dims


def _trial(
    settings: PlanSettings, problem: CostModel, check: _Check, order: np.ndarray
) -> dict[str, Any]:
    from iccl_jax._src.planning.confirmation import candidate_layouts, try_layouts

    past_queries = past_queries_of(problem.predictor)
    if settings.budget not in (None, problem.counts.sum()):
        note(
            f"The model is tried on layouts of the given {problem.counts.sum():g} examples. To "
            "try the split of `budget` instead, leave out `examples`."
        )
    # A kernel knows only its own split, so there the layer proposes another.
    layer = one_layer(train_length=2 * problem.tasks.dims, past_queries=past_queries)
    proposer = layer if scope_of(problem.predictor).num_examples else problem.predictor
    objective = "final_error" if problem.objective == "final_error" else "generalization"
    split = best_split(
        problem.tasks[order], int(problem.counts.sum()), predictor=proposer, objective=objective
    )
    layouts = candidate_layouts(problem.counts, order, split.num_examples, past_queries)
    options = {"objective": problem.objective, "past_queries": past_queries}
    trial = try_layouts(
        check.model,
        check.tasks,
        layouts,
        **options,
        num_prompts=settings.prompts,
        seed=settings.seed,
    )
    rows = [
        {"name": name, **layouts[name]._asdict(), "cost": cost, "standard_error": error}
        for name, (cost, error) in trial.costs.items()
    ]
    return {
        "layouts": rows,
        "winner": trial.winner,
        "gain": trial.gain,
        "confirmed": trial.is_confirmed,
    }


def plan(settings: PlanSettings) -> dict[str, Any]:
    """Returns the plan as plain data. Tasks are 0-based rows, and an infinite cost is None."""
    named, problem, check = _prepare(for_predictor(settings, settings.predictor))
    best, worst = extreme_orders(problem)
    tasks = problem.tasks[best.order]
    counts = problem.counts[best.order]
    options: dict[str, Any] = {"predictor": problem.predictor, "objective": problem.objective}

    def finite(value: float) -> float | None:
        return float(value) if math.isfinite(value) else None

    result: dict[str, Any] = {
        "order": best.order.tolist(),
        "cost": best.cost,
        "exact": best.exact,
        "names": list(named.names),
        "objective": problem.objective,
        "predictor": description_of(problem.predictor),
        "past_queries": past_queries_of(problem.predictor),
        "order_matters": order_matters(problem),
        "order_changes_final_error": order_matters(
            dataclasses.replace(problem, objective="final_error")
        ),
        "given_cost": finite(problem.by_position(problem.given).sum()),
        "worst_order": worst.order.tolist(),
        "worst_cost": finite(worst.cost),
    }
    if held_out := scope_of(problem.predictor).held_out_errors:
        result["held_out_errors"] = list(map(dataclasses.asdict, held_out))
    if settings.budget is not None:
        split = best_split(tasks, settings.budget, **options)
        result["split"] = {
            "examples": split.num_examples.tolist(),
            "cost": split.cost,
            "exact": split.exact,
        }
    if settings.tune:
        tuned = best_values(tasks, counts, fields=settings.tune, **options)
        result["tuned"] = {"values": dict(tuned.values), "cost": tuned.cost}
    if settings.leave_one_out:
        result["leave_one_out"] = [
            list(map(finite, row)) for row in leave_one_out(tasks, counts, **options)
        ]
    if check is not None:
        result["measured"] = _trial(settings, problem, check, best.order) | {
            "on_rows": settings.data is not None
        }
    return result
