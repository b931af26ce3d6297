"""Two side results of Li et al. (2026): attention without a mask, and the lengths that remove a
bias.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import eigensystem, matmul
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.tasks import Tasks, require_solvable
from iccl_jax._src.theory import token_weights
from iccl_jax._src.theory.results import Risk
from iccl_jax._src.theory.risk import Pretraining, checked_pretraining, whiten
from iccl_jax._src.theory.token_weights import Blocks, TokenWeights


def unmasked_error(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    normalizer: Numeric | None = None,
    train_covariance: Numeric | None = None,
) -> Risk:
    """Returns each task's error under linear attention without a mask (Lemma 4.1), where no order
    matters.

    Args:
        tasks: T tasks.
        num_examples: M, a scalar or one value a task.
        train_length: N, the examples in each pretraining prompt.
        normalizer: rho; every example has the weight 1 / rho. By default the mean M, as in the
            lemma, which adds the tasks up instead of averaging them.
        train_covariance: The inputs' covariance in pretraining.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> errors = iccl.unmasked_error(tasks, 10, train_length=10)
        >>> np.array(errors.total, float).round(2).tolist()
        [1.0, 1.0]
    """
    pretraining = checked_pretraining(tasks, train_length, train_covariance)
    dtype = tasks.covariance.dtype
    rho = None if normalizer is None else checks.positive("normalizer", normalizer, dtype=dtype)
    return _unmasked_error(
        tasks, pretraining, token_weights.checked_counts(num_examples, len(tasks), dtype), rho
    )


@formula_jit
def _unmasked_error(
    tasks: Tasks, pretraining: Pretraining, counts: Array, rho: Array | None
) -> Risk:
    rho = jnp.where(counts.mean() == 0, 1, counts.mean()) if rho is None else rho
    return whiten(tasks, pretraining).risk(
        TokenWeights(counts[None] / rho, counts[None] / rho / rho)
    )


def stationary_train_lengths(
    tasks: Tasks, num_examples: Numeric, *, decay: Numeric = 1.0
) -> Float[Array, "T d"]:
    """Returns N_i*, at which the bias of G_t vanishes along the covariance's i-th eigenvector
    (section 4.1).

    N_i* = m_i (lambda_i + tr Lambda) / (lambda_i (alpha s_i - m_i))

    Eigenvalues ascend. Only a positive value is a length that exists, and even that does not
    minimise the risk. Where eigenvalues repeat, the directions are `jnp.linalg.eigh`'s, and the
    gradient by the covariance is NaN.

    Args:
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        decay: In (0, 1]. A point k places back gets this to the k-th power of its weight.

    Examples:
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> iccl.stationary_train_lengths(tasks, 10).shape
        (2, 2)
    """
    blocks = Blocks.checked(
        num_examples, len(require_solvable(tasks)), tasks.covariance.dtype, decay=decay
    )
    if isinstance(tasks, PriorTasks):
        raise InputError(
            "tasks must have fixed weights: no length removes the bias of random ones."
        )
    return _stationary_train_lengths(tasks, blocks)


@formula_jit
def _stationary_train_lengths(tasks: Tasks, blocks: Blocks) -> Array:
    sums = token_weights.at_own_query(blocks).sums
    values, vectors = eigensystem(tasks.covariance)
    own = matmul(tasks.linear_part(), vectors)
    return own * (1 + values.sum() / values)[None] / (matmul(sums, own) - own)
