"""The two-parameter model of Lee (2025) on the task sequences of Li et al. (2026)."""

import jax.numpy as jnp
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.theory import token_weights
from iccl_jax._src.theory.results import SequenceErrors
from iccl_jax._src.theory.token_weights import Blocks, TokenWeights
from iccl_jax._src.theory.two_parameter import Prior, checked_parameters, checked_prior


def sequence_errors(
    alpha: Numeric,
    kappa: Numeric,
    mean: Numeric,
    task_std: Numeric,
    *,
    num_tasks: int,
    num_examples: Numeric,
    noise_std: Numeric = 0.0,
) -> SequenceErrors:
    """Returns the exact errors on independent tasks from N(mean, task_std^2 I), under Li et al.'s
    masked layer.

    That mask includes the query's own token, and past queries stay with the label 0. Unlike under
    the paper's W*, both add to the prediction here, through `alpha * mean`. The arguments are those
    of `losses`, with T and M. Each field has the shape of `alpha` and `kappa`, and then one value a
    task.

    Args:
        alpha: Minus the strength of the prior.
        kappa: Minus the strength of the context.
        mean: The centre of the tasks' weights.
        task_std: Each weight's spread round it.
        num_tasks: T.
        num_examples: M: one value, or one for each task.
        noise_std: The label noise.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> errors = iccl.two_parameter.sequence_errors(
        ...     0.0, -1.0, [2.0, 0.0], 0.6, num_tasks=2, num_examples=5
        ... )
        >>> np.array(errors.final_error, float).round(2).tolist()
        [1.43, 1.43]
    """
    prior = checked_prior(mean, task_std, noise_std)
    blocks = Blocks.checked(
        num_examples, checks.whole_number("num_tasks", num_tasks, most=10_000), prior.own.dtype
    )
    return _sequence_errors(*checked_parameters(alpha, kappa, prior), prior, blocks)


@formula_jit
def _sequence_errors(alpha: Array, kappa: Array, prior: Prior, blocks: Blocks) -> SequenceErrors:
    (m, s, nu, d) = prior
    dtype = prior.own.dtype
    num_tasks = len(blocks.counts)
    alpha, kappa = jnp.broadcast_arrays(alpha[..., None], kappa[..., None])
    earlier = jnp.arange(num_tasks, dtype=dtype)

    def mean_square(
        weights: TokenWeights, queries: Array, query_squares: Array, own: Array, target: float
    ) -> Array:
        """`queries` and `query_squares` sum the past queries' weights, and `own` is the weight of
        the query itself.
        """
        sums = weights.sums.sum(axis=1)
        squares = weights.squares.sum(axis=1)
        shared = m * ((alpha + kappa) * sums + alpha * (queries + (d + 2) * own) + target) ** 2
        specific = s * jnp.sum(
            (kappa[..., None] * weights.sums + target * jnp.eye(num_tasks, dtype=dtype)) ** 2,
            axis=-1,
        )
        examples = squares * (
            (d + 1) * (m * (alpha + kappa) ** 2 + s * kappa**2) + d * nu * kappa**2
        )
        unlabelled = m * alpha**2 * ((d + 1) * query_squares + 2 * (d + 2) * own**2)
        return shared + specific + examples + unlabelled + target * nu

    own = blocks.point / jnp.cumsum(blocks.lengths)
    final = blocks.point / (blocks.lengths.sum() + blocks.point)
    shift = final - own
    later = num_tasks - earlier
    return SequenceErrors(
        mean_square(token_weights.at_own_query(blocks), earlier * own, earlier * own**2, own, 1),
        mean_square(
            token_weights.change(blocks),
            earlier * shift + later * final,
            earlier * shift**2 + later * final**2,
            shift,
            0,
        ),
        mean_square(
            token_weights.at_final_query(blocks), num_tasks * final, num_tasks * final**2, final, 1
        ),
    )
