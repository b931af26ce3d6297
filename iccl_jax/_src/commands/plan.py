"""`iccl plan`: from a user's table to an order, and what else would help."""

import dataclasses
import math
from typing import Any

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import setting
from iccl_jax._src.learners.interface import Learner, fingerprint
from iccl_jax._src.planning.budget import best_decay, best_split, leave_one_out
from iccl_jax._src.planning.choice import PAST_QUERIES_HELP, PREDICTOR_HELP, choose_predictor, own_predictor
from iccl_jax._src.planning.costs import MAX_TASKS, Problem, checked_problem
from iccl_jax._src.planning.order import extreme_orders, order_matters
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.predictor import Predictor, Scope
from iccl_jax._src.tables.task_tables import NamedTasks, TaskSource, read_tasks
from iccl_jax._src.tasks.tasks import Tasks


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(TaskSource):
    examples: tuple[int, ...] | None = setting(
        None, help="M: one value, or one a task. Default: 20, or a kernel's own."
    )
    objective: str = setting("generalization", help="generalization, forgetting or final_error.")
    predictor: str | None = setting(None, help=PREDICTOR_HELP)
    train_length: float | None = setting(None, help="one_layer: N, the examples in a pretraining prompt. Default: 2 d.")
    decay: float | None = setting(None, help="one_layer: the mask's decay, in (0, 1]. Default: 1.")
    past_queries: str | None = setting(None, help=PAST_QUERIES_HELP)
    noise_std: tuple[float, ...] | None = setting(
        None, help="--weights: one value, or one a task. Default: 0, or the model's."
    )
    budget: int | None = setting(None, help="Also split this many examples among the tasks, in the best order.")
    best_decay: bool = setting(False, help="one_layer: also find the best decay for the best order.")
    leave_one_out: bool = setting(False, help="Also say which tasks help or hurt each task in the best order.")
    model: str | None = setting(None, help="Calibrate this model, plan for it, and try the plan on the model itself.")
    prompts: int = setting(1024, help="--model: prompts for each layout; calibration takes 8 times as many.")
    seed: int = setting(0, help="--model: seeds the prompts.")


def _one_or_each(values: tuple | None) -> Any:
    return values[0] if values is not None and len(values) == 1 else values


def _read(settings: PlanSettings, usual_noise: float | None) -> NamedTasks:
    noise = _one_or_each(settings.noise_std) if settings.noise_std or settings.data else usual_noise
    return read_tasks(settings, noise, max_tasks=MAX_TASKS)


def _problem(settings: PlanSettings, choice: str | Predictor | None, tasks: Tasks) -> Problem:
    predictor = choose_predictor(
        choice,
        train_length=settings.train_length,
        decay=settings.decay,
        past_queries=settings.past_queries,
        dims=tasks.dims,
    )
    counts = _one_or_each(settings.examples) if settings.examples else predictor.scope.num_examples or 20
    return checked_problem(tasks, counts, predictor, settings.objective)


def _with_calibrated_kernel(settings: PlanSettings, tasks: Tasks, model: Learner) -> Problem:
    # Imported here, because it loads xarray and SciPy, which a plan from the theory does without.
    from iccl_jax._src.evaluation.calibration import calibrate

    # Least squares has the same settings as a kernel, so mistakes in them show before the calibration.
    problem = _problem(settings, "least_squares", tasks)
    varies_layout = settings.budget or settings.best_decay or settings.leave_one_out
    if np.ptp(problem.counts) or np.ptp(tasks.noise_std) or varies_layout:
        raise InputError(
            "A model's kernel holds for one layout: it takes one value of --examples and of --noise_std, and no "
            "--budget, --best_decay or --leave_one_out. Add --predictor=least_squares to plan by that, and try it on "
            "the model."
        )
    note(f"Calibrating {settings.model}.")
    typical_norm = float(np.sqrt(np.sum(tasks.linear_part() ** 2) / len(tasks)))
    kernel = calibrate(
        model,
        dims=tasks.dims,
        num_tasks=len(tasks),
        num_examples=problem.counts,
        noise_std=float(tasks.noise_std[0]),
        past_queries=problem.predictor.past_queries,
        norm=typical_norm or None,
        num_prompts=8 * settings.prompts,
        seed=settings.seed,
    )
    return dataclasses.replace(problem, predictor=kernel)


def _prepare(settings: PlanSettings) -> tuple[NamedTasks, Problem, Learner | None]:
    """Returns the user's tasks, what is to be minimised, and the model to try the plan on."""
    own = own_predictor(settings.predictor)
    scope = own.scope if own else Scope()
    if settings.model is not None and settings.weights is None:
        raise InputError("--model needs --weights: a kernel holds only for standard normal inputs.")
    named = _read(settings, scope.noise_std)
    note(named.summary)
    if settings.model is None:
        return named, _problem(settings, own or settings.predictor, named.tasks), None

    # Imported here, because it loads Flax and Orbax, which a plan from the theory does without.
    from iccl_jax._src.storage.models import open_model

    checks.whole_number("--prompts", settings.prompts, 32)
    stored = open_model(settings.model, dims=named.tasks.dims)
    if scope.learner is not None and scope.learner != fingerprint(stored.model, stored.dims):
        raise InputError(f"The kernel {settings.predictor} was calibrated on another model than {settings.model}.")
    if scope.noise_std is None:
        named = _read(settings, stored.measured_on.noise_std)
    if settings.predictor is None:
        return named, _with_calibrated_kernel(settings, named.tasks, stored.model), stored.model
    return named, _problem(settings, own or settings.predictor, named.tasks), stored.model


def _trial(settings: PlanSettings, problem: Problem, model: Learner, order: np.ndarray) -> dict[str, Any]:
    from iccl_jax._src.planning.confirmation import candidate_layouts, try_layouts

    past_queries = problem.predictor.past_queries
    # A kernel knows only its own split, so there the layer proposes another.
    layer = one_layer(train_length=2 * problem.tasks.dims, past_queries=past_queries)
    proposer = layer if problem.predictor.scope.num_examples else problem.predictor
    objective = "final_error" if problem.objective == "final_error" else "generalization"
    split = best_split(problem.tasks[order], int(problem.counts.sum()), predictor=proposer, objective=objective)
    layouts = candidate_layouts(problem.counts, order, split.num_examples, past_queries)
    options = {"objective": problem.objective, "past_queries": past_queries}
    trial = try_layouts(model, problem.tasks, layouts, **options, num_prompts=settings.prompts, seed=settings.seed)
    rows = [
        {"name": name, **layouts[name]._asdict(), "cost": cost, "standard_error": error}
        for name, (cost, error) in trial.costs.items()
    ]
    return {"layouts": rows, "winner": trial.winner, "gain": trial.gain, "confirmed": trial.is_confirmed}


def plan(settings: PlanSettings) -> dict[str, Any]:
    """Returns the plan as plain data. Tasks are 0-based rows, and an infinite cost is None."""
    named, problem, model = _prepare(settings)
    best, worst = extreme_orders(problem)
    tasks, counts = problem.tasks[best.order], problem.counts[best.order]
    options: dict[str, Any] = {"predictor": problem.predictor, "objective": problem.objective}

    def finite(value: float) -> float | None:
        return float(value) if math.isfinite(value) else None

    result: dict[str, Any] = {
        "order": best.order.tolist(),
        "cost": best.cost,
        "exact": best.exact,
        "names": list(named.names),
        "objective": problem.objective,
        "predictor": problem.predictor.description,
        "past_queries": problem.predictor.past_queries,
        "order_matters": order_matters(problem),
        "order_changes_final_error": order_matters(dataclasses.replace(problem, objective="final_error")),
        "given_cost": finite(problem.by_position(problem.given).sum()),
        "worst_order": worst.order.tolist(),
        "worst_cost": finite(worst.cost),
    }
    if held_out := problem.predictor.scope.held_out_errors:
        result["kernel_misses"] = list(map(dataclasses.asdict, held_out))
    if settings.budget is not None:
        split = best_split(tasks, settings.budget, **options)
        result["split"] = {"examples": split.num_examples.tolist(), "cost": split.cost, "exact": split.exact}
    if settings.best_decay:
        result["decay"] = dataclasses.asdict(best_decay(tasks, counts, **options))
    if settings.leave_one_out:
        result["leave_one_out"] = [list(map(finite, row)) for row in leave_one_out(tasks, counts, **options)]
    if model is not None:
        result["measured"] = _trial(settings, problem, model, best.order)
    return result
