"""How to split a budget of examples, and which tasks help which."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.planning.costs import CostModel, checked_problem, error_problem
from iccl_jax._src.predictors.predictor import Predictor, predict, require_predictor, scope_of
from iccl_jax._src.tasks.tasks import Tasks

_MAX_ENUMERATED = 200_000
_MAX_EXCHANGES = 200
_DRAWN_SPLITS = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class BudgetSplit:
    """`num_examples` for each task, their summed `cost`, and whether every split was tried
    (`exact`).
    """

    num_examples: np.ndarray
    cost: float
    exact: bool


def _require_any_lengths(predictor: Predictor) -> None:
    if scope_of(require_predictor(predictor)).num_examples is not None:
        raise InputError(
            "A kernel, or any predictor that is fitted to one layout, holds only for its own "
            "numbers of tasks and examples. Use another predictor for this."
        )


def _rounded(shares: np.ndarray, total: int) -> np.ndarray:
    return np.diff(np.round(np.cumsum(np.append(0, shares)) / shares.sum() * total)).astype(int)


def equal_shares(total: int, count: int) -> np.ndarray:
    return _rounded(np.ones(count), total)


def _all_splits(total: int, parts: int) -> np.ndarray:
    """Each choice of `parts - 1` dividers in a row of slots splits the other `total` slots in one
    way.
    """
    slots = total + parts - 1
    dividers = [(-1, *inner, slots) for inner in itertools.combinations(range(slots), parts - 1)]
    return np.diff(dividers) - 1


def _relaxed_shares(problem: CostModel, spare: int, least: int) -> np.ndarray:
    """The best split into fractions of examples, by the predictor's gradient."""

    @jax.jit
    @jax.value_and_grad
    def cost(logits: Array) -> Array:
        counts = least + spare * jax.nn.softmax(logits)
        return predict(problem.predictor, problem.objective, problem.tasks, counts).total.sum()

    def on_host(logits: np.ndarray) -> tuple[Any, ...]:
        return tuple(
            np.nan_to_num(np.asarray(part, float), nan=0, posinf=1e30) for part in cost(logits)
        )

    # Imported here, because it takes longer to load than a small plan takes to compute.
    from scipy import optimize

    logits = optimize.minimize(on_host, np.zeros(len(problem.tasks)), jac=True, method="L-BFGS-B").x
    return np.exp(logits - logits.max())


def _costs(problem: CostModel, counts: np.ndarray) -> np.ndarray:
    # A split that the predictor has no formula for is never recommended.
    return np.nan_to_num(problem.totals(counts=counts), nan=np.inf, posinf=np.inf)


def _exchanged(problem: CostModel, counts: np.ndarray, least: int) -> np.ndarray:
    """Moves examples from one task to another while that helps."""
    one = np.eye(len(counts), dtype=int)
    generator = np.random.default_rng(0)
    pairs = np.array(list(itertools.permutations(range(len(counts)), 2)))
    sizes = 1 << np.arange(int(counts.sum()).bit_length())
    for _ in range(_MAX_EXCHANGES):
        givers, takers = generator.permutation(pairs)[: problem.chunk].T
        amounts = np.minimum(sizes[:, None], counts[givers] - least)
        options = np.vstack([counts, *(counts + amounts[..., None] * (one[takers] - one[givers]))])
        if not (choice := _costs(problem, options).argmin()):
            break
        counts = options[choice]
    return counts


def best_split(
    tasks: Tasks,
    budget: int,
    *,
    predictor: Predictor,
    objective: str = "generalization",
    at_least: int = 0,
) -> BudgetSplit:
    """Returns the split of `budget` examples among tasks, in their given order, with the least
    summed error.

    Up to 200,000 splits are all tried. Past that, exchanges improve the best fractional split and a
    few others.

    Args:
        tasks: T tasks.
        budget: The examples in all, every one of which is used.
        predictor: Any but a kernel, which holds for one split alone.
        objective: `generalization` or `final_error`.
        at_least: The fewest examples that a task may get.

    Examples:
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0], [3.0]])
        >>> layer = iccl.one_layer(train_length=10)
        >>> iccl.best_split(tasks, 10, predictor=layer).num_examples.tolist()
        [1, 9]
    """
    _require_any_lengths(predictor)
    problem = error_problem(tasks, 0, predictor, objective)
    count = len(tasks)
    least = checks.whole_number("at_least", at_least, 0)
    spare = checks.whole_number("budget", budget, least * count, 10**7) - least * count
    if scope_of(problem.predictor).most_points is not None:
        # Outside a trace, where the predictor can refuse a budget that is too long for it.
        dataclasses.replace(problem, counts=equal_shares(budget, count)).by_position(problem.given)
    exact = math.comb(spare + count - 1, count - 1) <= _MAX_ENUMERATED
    if exact:
        options = least + _all_splits(spare, count)
    else:
        # Least squares has a basin on each side of d points for every query, which random splits
        # reach into.
        drawn = np.random.default_rng(0).dirichlet(np.ones(count), _DRAWN_SPLITS)
        luckiest = _costs(
            problem, least + np.stack([_rounded(shares, spare) for shares in drawn])
        ).argsort()[:3]
        relaxed = (
            []
            if scope_of(problem.predictor).whole_examples
            else [_relaxed_shares(problem, spare, least)]
        )
        starts = (np.ones(count), *relaxed, *drawn[luckiest])
        options = np.stack(
            [_exchanged(problem, least + _rounded(shares, spare), least) for shares in starts]
        )
    costs = _costs(problem, options)
    if np.isinf(costs.min()):
        raise InputError(
            f"No split of {budget} examples has a finite, known error at d = {tasks.dims}. Raise "
            "the budget."
        )
    return BudgetSplit(options[costs.argmin()], float(costs.min()), exact)


def leave_one_out(
    tasks: Tasks, num_examples: Numeric, *, predictor: Predictor, objective: str = "generalization"
) -> np.ndarray:
    """Returns `[T, T]`: at `[t, s]`, how much task t's error rises once task s is taken out of the
    prompt.

    It is positive where s helps t, and 0 on the diagonal. Two infinite errors give NaN.

    Args:
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        predictor: Gives the errors.
        objective: `generalization`, `forgetting` or `final_error`.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> layer = iccl.one_layer(train_length=10)
        >>> effects = iccl.leave_one_out(tasks, 10, predictor=layer)
        >>> np.array(effects, float).round(2).tolist()
        [[0.0, 0.0], [-0.38, 0.0]]
    """
    _require_any_lengths(predictor)
    problem = checked_problem(tasks, num_examples, predictor, objective)
    whole = problem.by_position(problem.given)
    effects = np.zeros((len(tasks), len(tasks)))
    for absent in problem.given if len(tasks) > 1 else ():
        rest = np.delete(problem.given, absent)
        with np.errstate(invalid="ignore"):
            effects[rest, absent] = problem.by_position(rest) - whole[rest]
    # No task can touch a query that comes before it.
    return np.tril(effects) if objective == "generalization" else effects
