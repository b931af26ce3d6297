"""Which points of a prompt a learner uses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.evaluation.moments import Moments
from iccl_jax._src.learners.interface import Learner, as_pytree, call
from iccl_jax._src.tasks.families import Family, LinearFamily
from iccl_jax._src.tasks.tasks import Tasks, family_tasks, sample_examples

_CHUNK = 16


@functools.partial(jax.jit, static_argnames="num_examples")
def _shares(learner: Learner, key: PRNGKeyArray, tasks: Tasks, num_examples: int) -> Array:
    xs, ys = jax.vmap(lambda key: sample_examples(key, tasks, num_examples + 1))(jax.random.split(key, _CHUNK))
    sensitivity = jax.grad(lambda ys: call(learner, xs, ys)[:, -1].sum())(ys)
    return (sensitivity * jnp.mean(xs * xs[:, -1:], axis=-1))[:, :-1]


def influence(
    learner: Learner,
    *,
    dims: int,
    num_examples: int,
    family: Family | None = None,
    num_prompts: int = 512,
    seed: int = 0,
) -> xr.Dataset:
    """Returns the share of a task's weights that a differentiable learner takes from each example.

    influence_i = E[(d prediction / d y_i) (x_i . x_query)] / d

    Least squares gives 1 / max(n, d) at every point, and a learner that ignores a stretch gives 0 there.

    Args:
        learner: Asked about one query after `num_examples` examples of one task, with standard normal inputs.
        dims: d.
        num_examples: n.
        family: Where the tasks come from; `LinearFamily()` by default.
        num_prompts: Rounded up to a multiple of 16.
        seed: Fixes the prompts.

    Returns:
        `influence` and its standard error `influence_se`, over `point`.
    """
    tasks, key = family_tasks(family or LinearFamily(), num_tasks=1, dims=dims), seeded_key(seed, Stream.EVALUATION)
    num_examples, moments = checks.whole_number("num_examples", num_examples), Moments()
    for first in range(0, checks.whole_number("num_prompts", num_prompts), _CHUNK):
        moments = moments.add(_shares(as_pytree(learner), jax.random.fold_in(key, first), tasks, num_examples))
    variables = {"influence": ("point", moments.mean), "influence_se": ("point", moments.standard_error)}
    return xr.Dataset(variables, {"point": np.arange(num_examples)})
