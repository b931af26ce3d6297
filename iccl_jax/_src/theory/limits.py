"""What no attention, and no learner at all, can get below."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul, solve_positive_definite
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.tasks import LinearTasks, Tasks, require_solvable
from iccl_jax._src.theory.results import Risk
from iccl_jax._src.theory.risk import Pretraining, checked_pretraining, factoring, whiten
from iccl_jax._src.theory.token_weights import TokenWeights, checked_counts


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class BestWeights:
    """`weights[t, s]` is what the query on task t gives each example of task s, and `risk` its
    error then.
    """

    weights: Float[Array, "T T"]
    risk: Risk


def best_token_weights(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    query: str = "own",
    train_covariance: Numeric | None = None,
) -> BestWeights:
    """Returns the token weights that give one linear attention layer its least error on each task.

    p* = (Z Z' + diag(v_s / M_s))^-1 Z r_t

    No mask or decay does better on these examples. Only a layer that is told the asked task could
    use them.

    Args:
        tasks: T tasks.
        num_examples: Each task's labelled points, a scalar or one value a task.
        train_length: N, the examples in each pretraining prompt.
        query: `own`, which sees the tasks up to its own, or `final`, which sees all.
        train_covariance: The inputs' covariance in pretraining.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> best = iccl.best_token_weights(tasks, 10, train_length=10)
        >>> np.array(best.weights, float).round(2).tolist()
        [[0.1, 0.0], [0.0, 0.1]]
    """
    pretraining = factoring(
        tasks, checked_pretraining(require_solvable(tasks), train_length, train_covariance)
    )
    counts = checked_counts(num_examples, len(tasks), tasks.covariance.dtype)
    return _best_token_weights(
        tasks, pretraining, counts, checks.one_of("query", query, ("own", "final"))
    )


@functools.partial(formula_jit, static_argnames=("query",))
def _best_token_weights(
    tasks: Tasks, pretraining: Pretraining, counts: Array, query: str
) -> BestWeights:
    whitened = whiten(tasks, pretraining)
    seen = jnp.ones((len(tasks), len(tasks)), counts.dtype)
    seen = jnp.tril(seen) if query == "own" else seen
    gram = matmul(whitened.learned, whitened.learned.T)
    reach = matmul(whitened.best, whitened.learned.T)
    if whitened.task_covariance is not None and whitened.random_gram is not None:
        gram += whitened.task_covariance * whitened.random_gram[0, 0]
        reach += whitened.task_covariance * (
            whitened.random_gram[0, 0] - whitened.random_gram[0, 1]
        )
    # A task that is 0 everywhere has no variance, and any weight serves it.
    ridge = jnp.diag(jnp.where(whitened.variance == 0, 1, whitened.variance))

    def solve(seen: Array, reach: Array) -> Array:
        return solve_positive_definite(
            seen[:, None] * gram * (seen * counts)[None] + ridge, seen * reach
        )

    weights = jax.vmap(solve)(seen, reach)
    return BestWeights(
        weights, whitened.risk(TokenWeights(weights * counts[None], weights**2 * counts[None]))
    )


def final_error_floor(tasks: Tasks) -> Array:
    """Returns the least final error, averaged over linear tasks, of any learner that gets no cue to
    the asked task.

    floor = mean_t noise_t^2 + mean_t |w_t - wbar|^2, in the norm of the covariance

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> final_error_floor(linear_tasks([[1.0], [-1.0]])).item()
        1.0
    """
    if not isinstance(require_solvable(tasks), LinearTasks):
        raise InputError(
            "tasks must be linear: a learner can get below the error of other tasks' best linear "
            "fit."
        )
    # Pretraining plays no part in either term.
    return _floor(tasks, factoring(tasks, checked_pretraining(tasks, 1, None)))


@formula_jit
def _floor(tasks: Tasks, pretraining: Pretraining) -> Array:
    whitened = whiten(tasks, pretraining)
    return whitened.irreducible.mean() + whitened.spread()
