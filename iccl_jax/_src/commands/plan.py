"""`iccl plan`: from a user's table to an order, and what else would help."""

import dataclasses
import math
from typing import Any

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import setting
from iccl_jax._src.planning.budget import best_decay, best_split, leave_one_out
from iccl_jax._src.planning.choice import PAST_QUERIES_HELP, PREDICTOR_HELP, choose_predictor, described
from iccl_jax._src.planning.costs import Problem, checked_problem
from iccl_jax._src.planning.order import extreme_orders, order_matters
from iccl_jax._src.predictors.kernel import Kernel
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.tables.task_tables import NamedTasks, TaskSource, read_tasks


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
    named = read_tasks(
        settings, _one_or_each(settings.noise_std) if settings.noise_std or settings.data else usual_noise
    )
    note(named.summary)
    return named


def _theory_problem(settings: PlanSettings) -> tuple[NamedTasks, Problem]:
    options = {name: getattr(settings, name) for name in ("train_length", "decay", "past_queries")}
    own = choose_predictor(settings.predictor, **options, dims=1)
    named = _read(settings, getattr(own, "noise_std", None))
    counts = _one_or_each(settings.examples) if settings.examples else getattr(own, "num_examples", 20)
    predictor = (
        own if isinstance(own, Kernel) else choose_predictor(settings.predictor, **options, dims=named.tasks.dims)
    )
    return named, checked_problem(named.tasks, counts, predictor, settings.objective)


def _model_problem(settings: PlanSettings) -> tuple[NamedTasks, Problem, Any]:
    # Imported here, because they load Flax and Orbax, which a plan from the theory does without.
    from iccl_jax._src.evaluation.calibration import calibrate
    from iccl_jax._src.learners.interface import fingerprint
    from iccl_jax._src.storage.models import open_model

    if settings.weights is None:
        raise InputError("--model needs --weights: a kernel holds only for standard normal inputs.")
    checks.whole_number("--prompts", settings.prompts, 32)
    stored = open_model(str(settings.model), dims=read_tasks(settings).tasks.dims)
    if settings.predictor is not None:
        is_kernel = settings.predictor not in ("one_layer", "least_squares")
        noise = settings.noise_std or (None if is_kernel else (stored.distribution.noise_std or 0.0,))
        named, problem = _theory_problem(dataclasses.replace(settings, noise_std=noise))
        if getattr(problem.predictor, "fingerprint", None) not in (None, fingerprint(stored.model, stored.model.dims)):
            raise InputError(f"The kernel {settings.predictor} was calibrated on another model than {settings.model}.")
        return named, problem, stored.model
    named = _read(settings, stored.distribution.noise_std)
    # Least squares has the same settings as a kernel, so mistakes in them show before the calibration.
    options = {name: getattr(settings, name) for name in ("train_length", "decay", "past_queries")}
    stand_in = choose_predictor("least_squares", **options, dims=stored.model.dims)
    problem = checked_problem(named.tasks, _one_or_each(settings.examples or (20,)), stand_in, settings.objective)
    if (
        np.ptp(problem.counts)
        or np.ptp(named.tasks.noise_std)
        or settings.budget
        or settings.best_decay
        or settings.leave_one_out
    ):
        raise InputError(
            "A model's kernel holds for one layout: it takes one value of --examples and of --noise_std, and no "
            "--budget, --best_decay or --leave_one_out. Add --predictor=least_squares to plan by that, and try it on "
            "the model."
        )
    note(f"Calibrating {settings.model}.")
    kernel = calibrate(
        stored.model,
        dims=stored.model.dims,
        num_tasks=len(named.tasks),
        num_examples=problem.counts,
        noise_std=float(named.tasks.noise_std[0]),
        past_queries=stand_in.past_queries,
        norm=float(np.sqrt(np.sum(named.tasks._linear_part() ** 2) / len(named.tasks))) or None,
        num_prompts=8 * settings.prompts,
        seed=settings.seed,
    )
    return named, dataclasses.replace(problem, predictor=kernel), stored.model


def _trial(settings: PlanSettings, problem: Problem, model: Any, order: np.ndarray) -> dict[str, Any]:
    from iccl_jax._src.planning.confirmation import candidate_layouts, try_layouts

    past_queries = problem.predictor.past_queries
    # A kernel knows only its own split, so there the layer proposes another.
    layer = one_layer(train_length=2 * problem.tasks.dims, past_queries=past_queries)
    proposer = layer if isinstance(problem.predictor, Kernel) else problem.predictor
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
    named, problem, model = _model_problem(settings) if settings.model else (*_theory_problem(settings), None)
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
        "predictor": described(problem.predictor),
        "past_queries": problem.predictor.past_queries,
        "order_matters": order_matters(problem),
        "order_changes_final_error": order_matters(dataclasses.replace(problem, objective="final_error")),
        "given_cost": finite(problem.by_position(problem.given).sum()),
        "worst_order": worst.order.tolist(),
        "worst_cost": finite(worst.cost),
    }
    if isinstance(problem.predictor, Kernel):
        result["kernel_misses"] = list(map(dataclasses.asdict, problem.predictor.misses))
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
