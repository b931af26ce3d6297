"""The whole distribution of the undecayed layer's errors, at a cost that does not depend on M.

The layer sees a task only through S = sum_i x_i y_i. Given c = sum_i y_i^2, which is Var(y) times a
chi-square with M degrees of freedom, S is Gaussian, with the mean c mu / Var y and the covariance c
(Lambda - mu mu' / Var y).
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.tasks.tasks import Tasks, has_fixed_weights
from iccl_jax._src.theory.results import SequenceErrors
from iccl_jax._src.theory.risk import Pretraining, checked_pretraining, preconditioned
from iccl_jax._src.theory.token_weights import checked_counts


def sample_errors(
    key: PRNGKeyArray,
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    num_samples: int,
    train_covariance: Numeric | None = None,
) -> SequenceErrors:
    """Draws the squared errors of single queries under the paper's masked layer, exactly and
    without building prompts.

    Each field is `[num_samples, T]`. Its mean is the closed form, and `jnp.quantile` gives the
    tails. It can be jitted and mapped, with `num_samples` static.

    Args:
        key: The source of all randomness.
        tasks: From `linear_tasks`.
        num_examples: M, a scalar or one value a task.
        train_length: N, the examples in each pretraining prompt.
        num_samples: The number of prompts that are stood in for.
        train_covariance: The inputs' covariance in pretraining.

    Examples:
        >>> import jax
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> key = jax.random.key(0)
        >>> iccl.sample_errors(key, tasks, 10, train_length=10, num_samples=8).forgetting.shape
        (8, 2)
    """
    if not has_fixed_weights(tasks):
        raise InputError(
            "tasks must come from linear_tasks, with shared inputs and no cues: only their sums "
            "can be drawn exactly."
        )
    counts = checked_counts(num_examples, len(tasks), tasks.covariance.dtype)
    pretraining = checked_pretraining(tasks, train_length, train_covariance)
    return _sample(key, tasks, counts, pretraining, checks.whole_number("num_samples", num_samples))


@functools.partial(light_jit, static_argnames=("num_samples",))
def _sample(
    key: PRNGKeyArray, tasks: Tasks, counts: Array, pretraining: Pretraining, num_samples: int
) -> SequenceErrors:
    dtype = counts.dtype
    shape = (num_samples, len(tasks))
    factor, filtered = preconditioned(tasks, pretraining)
    weights = matmul(tasks.linear_part(), factor)
    noise = tasks.noise_std
    power = jnp.sum(weights**2, axis=1) + noise**2
    probe_key, normal_key, square_key = jax.random.split(key, 3)
    probes = jax.random.normal(probe_key, (shape[0], tasks.dims), dtype)
    # Only S's component along the probe's direction is ever read, so one normal draws it.
    directions = matmul(probes, matmul(factor.T, filtered))
    along = matmul(directions, weights.T)
    across = jnp.sqrt(
        jnp.maximum(power[None] * jnp.sum(directions**2, axis=1, keepdims=True) - along**2, 0)
    )
    squares = 2 * jax.random.gamma(square_key, counts / 2, shape, dtype) * (counts > 0)[None]
    normals = jax.random.normal(normal_key, (2, *shape), dtype)
    sums: Float[Array, "samples T"] = jnp.cumsum(
        squares * along + jnp.sqrt(squares) * across * normals[0], axis=1
    )
    own = sums / jnp.cumsum(counts + 1)[None]
    final = sums[:, -1:] / (jnp.sum(counts + 1) + 1)
    targets = matmul(probes, weights.T) + noise[None] * normals[1]
    return SequenceErrors((own - targets) ** 2, (final - own) ** 2, (final - targets) ** 2)
