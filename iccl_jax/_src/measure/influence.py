"""Which points of a prompt a learner uses."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.cue_adapters import under_one_cue
from iccl_jax._src.learners.interface import Learner, as_pytree
from iccl_jax._src.measure.errors import answers
from iccl_jax._src.measure.groups import Seeds, members_of, over_seeds
from iccl_jax._src.measure.monte_carlo import Chunk, monte_carlo, replicate_means
from iccl_jax._src.tasks.families import Family, LinearFamily
from iccl_jax._src.tasks.from_family import family_tasks
from iccl_jax._src.tasks.losses import SquaredLoss
from iccl_jax._src.tasks.tasks import Tasks, sample_examples

_CHUNK = 16
_PARTS = 4
_STEP = 0.05


@functools.partial(light_jit, static_argnames=("num_examples", "by_differences"))
def _shares(
    learner: Learner,
    key: PRNGKeyArray,
    first: int,
    tasks: Tasks,
    num_examples: int,
    by_differences: bool,
) -> Array:
    keys = jax.random.split(jax.random.fold_in(key, first), _CHUNK)
    xs, ys = jax.vmap(lambda key: sample_examples(key, tasks, num_examples + 1))(keys)

    def answer(xs: Array, ys: Array) -> Array:
        last = jnp.array([num_examples])
        return answers(learner, SquaredLoss(), xs, ys, last, xs[:, None, -1:])[:, 0, 0]

    def slope(point: Array) -> Array:
        above = answer(xs, ys.at[:, point].add(_STEP))
        below = answer(xs, ys.at[:, point].add(-_STEP))
        return (above - below) / (2 * _STEP)

    def gradient(part: tuple[Array, Array]) -> Array:
        return jax.grad(lambda ys: answer(part[0], ys).sum())(part[1])

    if by_differences:
        sensitivity = jax.lax.map(slope, jnp.arange(num_examples)).T
    else:
        # The gradient of a network's own loop over small batches would store all their activations.
        parts = tuple(array.reshape(_PARTS, -1, *array.shape[1:]) for array in (xs, ys))
        sensitivity = jax.lax.map(gradient, parts).reshape(ys.shape)[:, :-1]
    # The trace counts the live dimensions.
    return sensitivity * jnp.sum(xs * xs[:, -1:], axis=-1)[:, :-1] / jnp.trace(tasks.covariance)


def _has_gradient(learner: Learner, key: PRNGKeyArray, tasks: Tasks, num_examples: int) -> bool:
    try:
        jax.eval_shape(lambda: _shares(learner, key, 0, tasks, num_examples, False))
    except InputError:
        raise
    except (ValueError, NotImplementedError):
        return False
    return True


def influence(
    learner: Learner | Seeds,
    *,
    dims: int,
    num_examples: int,
    family: Family | None = None,
    num_prompts: int = 512,
    seed: int = 0,
) -> xr.Dataset:
    """Returns the share of a task's weights that a learner takes from each example.

    influence_i = E[(d prediction / d y_i) (x_i . x_query)] / d

    Least squares gives 1 / max(n, d) at every point, and a learner that ignores a stretch gives 0
    there. Where JAX cannot differentiate the learner, central differences stand in, at two passes a
    point.

    Args:
        learner: Asked about one query after `num_examples` examples of one task, with standard
            normal inputs. It may be a group of seeds.
        dims: d.
        num_examples: n.
        family: Where the tasks come from; `LinearFamily()` by default.
        num_prompts: Rounded up to a multiple of 16.
        seed: Fixes the prompts.

    Returns:
        `influence` and its standard error `influence_se` over `point`, and `influence_replicates`.

    Examples:
        >>> import iccl_jax as iccl
        >>> found = iccl.influence(iccl.averaging(), dims=3, num_examples=2)
        >>> found.influence.values.round(1).tolist()
        [0.5, 0.5]
    """
    tasks = family_tasks(family or LinearFamily(), num_tasks=1, dims=dims)
    return over_seeds(
        [influence_on(one, tasks, num_examples, num_prompts, seed) for one in members_of(learner)]
    )


def influence_on(
    learner: Learner, tasks: Tasks, num_examples: int, num_prompts: int, seed: int
) -> xr.Dataset:
    """Returns replicates."""
    key = seeded_key(seed, Stream.EVALUATION)
    num_examples = checks.whole_number("num_examples", num_examples)
    pytree = as_pytree(under_one_cue(learner))
    by_differences = not _has_gradient(pytree, key, tasks, num_examples)

    def measure(first: int) -> Chunk:
        return {"": _shares(pytree, key, first, tasks, num_examples, by_differences)}

    whole_chunks = math.ceil(checks.whole_number("num_prompts", num_prompts) / _CHUNK) * _CHUNK
    means = replicate_means(
        monte_carlo(measure, num_prompts=whole_chunks, size=_CHUNK), whole_chunks
    )[:, 0]
    return xr.Dataset(
        {"influence": (("replicate", "point"), means)}, {"point": np.arange(num_examples)}
    )
