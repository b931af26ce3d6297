"""The prompts of Lee (2025): tasks share a mean, and the query's task may not be the
demonstrations'.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum
from iccl_jax._src.tasks.spec import MAX_POINTS


def checked_mean(mean: Numeric) -> Float[Array, " d"]:
    vector = checks.checked("mean", mean, ndim=(1,))
    if not len(vector):
        raise InputError("mean must have one value for each dimension, but is empty.")
    return vector


@functools.partial(light_jit, static_argnames=("batch", "points"))
def draw_two_tasks(
    key: PRNGKeyArray, mean: Array, task_std: Array, noise_std: Array, batch: int, points: int
) -> tuple[Array, ...]:
    """Returns inputs, and their labels under two independent tasks, without and with noise."""
    input_key, task_key, noise_key = jax.random.split(key, 3)
    xs = jax.random.normal(input_key, (batch, points, len(mean)), mean.dtype)
    weights = mean[None, None] + task_std * jax.random.normal(
        task_key, (2, batch, len(mean)), mean.dtype
    )
    clean = einsum("tbd,bpd->tbp", weights, xs)
    return (
        xs,
        clean,
        clean + noise_std * jax.random.normal(noise_key, (1, batch, points), mean.dtype),
    )


def checked_spreads(
    mean: Numeric, task_std: Numeric, noise_std: Numeric
) -> tuple[Array, Array, Array]:
    vector = checked_mean(mean)
    spread = checks.non_negative("task_std", task_std, dtype=vector.dtype)
    return vector, spread, checks.non_negative("noise_std", noise_std, dtype=vector.dtype)


def sample_prompts(
    key: PRNGKeyArray,
    mean: Numeric,
    task_std: Numeric,
    *,
    train_length: int,
    num_prompts: int,
    noise_std: Numeric = 0.0,
    concept_shift: bool = False,
) -> tuple[Float[Array, "batch points d"], Float[Array, "batch points"]]:
    """Draws `xs` and `ys`: `train_length` demonstrations of a task from N(mean, task_std^2 I), and
    a query.

    The last label is the query's, which no learner reads. With `concept_shift` it comes from an
    independent task.

    Args:
        key: The source of all randomness.
        mean: The centre of the tasks' weights.
        task_std: Each weight's spread round it.
        train_length: N, the examples in a pretraining prompt.
        num_prompts: The number of prompts.
        noise_std: The label noise.
        concept_shift: Whether the query has another task.

    Examples:
        >>> import jax
        >>> import iccl_jax as iccl
        >>> xs, ys = iccl.two_parameter.sample_prompts(
        ...     jax.random.key(0), [2.0, 0.0], 0.6, train_length=20, num_prompts=4
        ... )
        >>> xs.shape
        (4, 21, 2)
    """
    sizes = (
        checks.whole_number("num_prompts", num_prompts),
        checks.whole_number("train_length", train_length, 0, MAX_POINTS) + 1,
    )
    xs, _, ys = draw_two_tasks(key, *checked_spreads(mean, task_std, noise_std), *sizes)
    return xs, ys[0].at[:, -1].set(jnp.where(concept_shift, ys[1, :, -1], ys[0, :, -1]))
