"""How much any learner relies on its prior, and how much on its context (Lee 2025)."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.linalg import einsum, matmul
from iccl_jax._src.base.statistics import SeedErrors
from iccl_jax._src.learners.interface import Learner, as_pytree, learner_jit, predict_probes
from iccl_jax._src.measure.groups import Seeds, members_of
from iccl_jax._src.measure.monte_carlo import Chunk, monte_carlo
from iccl_jax._src.tasks.noncentral import checked_spreads, draw_two_tasks
from iccl_jax._src.tasks.spec import MAX_POINTS

_CHUNK = 64
_PROBES = 8
_LOSSES = ("train_loss", "test_loss", "no_demonstrations_loss")


@functools.partial(learner_jit, static_argnames=("count",))
def _measure(
    learner: Learner, key: PRNGKeyArray, first: int, prior: tuple[Array, Array, Array], count: int
) -> Array:
    """Returns nine numbers a prompt: its three losses, and the 2 by 2 matrix and the vector of the
    regression.
    """
    xs, clean, ys = draw_two_tasks(jax.random.fold_in(key, first), *prior, _CHUNK, count + _PROBES)
    probes = xs[:, count:]
    (good, bad) = ys[:, :, count:]
    asked = predict_probes(
        learner, xs[:, : count + 1], ys[0, :, : count + 1], jnp.array([count, 0]), probes[:, None]
    )
    errors = jnp.stack([asked[:, 0] - good, asked[:, 0] - bad, asked[:, 1] - good], axis=1)
    features = jnp.stack([matmul(probes, prior[0]), clean[0, :, count:]], axis=-1)
    gram = einsum("bki,bkj->bij", features, features)
    moment = einsum("bki,bk->bi", features, asked[:, 0])
    return jnp.concatenate([jnp.mean(errors**2, axis=-1), gram.reshape(-1, 4), moment], axis=1)


def strengths(
    learner: Learner | Seeds,
    mean: Numeric,
    task_std: Numeric,
    *,
    num_examples: int,
    noise_std: Numeric = 0.0,
    num_prompts: int = 4096,
    seed: int = 0,
) -> xr.Dataset:
    """Measures how much a learner relies on the tasks' shared mean, and how much on its context.

    prediction = prior (mean . x) + context (w . x) + a residual

    For the two-parameter transformer they are -alpha and -kappa. Standard errors count prompts as
    the independent unit.

    Args:
        learner: Any causal `(xs, ys) -> predictions`, or a group of seeds.
        mean: mu, `[d]`, not 0.
        task_std: sigma, above 0: otherwise the two cannot be told apart.
        num_examples: The demonstrations before the query.
        noise_std: The label noise.
        num_prompts: Rounded up to a multiple of 64.
        seed: Fixes the prompts.

    Returns:
        The scalars `prior` and `context`; the errors with good, bad and no demonstrations,
        `train_loss`, `test_loss` and `no_demonstrations_loss`; and each one's standard error, as
        `prior_se` and so on, with half the width of its 95% interval, as `prior_ci95`.

    Examples:
        >>> import iccl_jax as iccl
        >>> found = iccl.strengths(iccl.averaging(), [2.0, 0.0], 0.6, num_examples=20)
        >>> round(float(found.context), 1)
        1.0
    """
    prior = checked_spreads(mean, task_std, noise_std)
    if not (np.any(np.asarray(prior[0])) and float(prior[1]) > 0):
        raise InputError(
            "mean must not be 0 and task_std must be above 0, or prior and context cannot be told "
            "apart."
        )
    count = checks.whole_number("num_examples", num_examples, 0, MAX_POINTS)
    key = seeded_key(seed, Stream.EVALUATION)
    whole_chunks = (
        math.ceil(checks.whole_number("num_prompts", num_prompts, most=10**7) / _CHUNK) * _CHUNK
    )
    seeds = {f"seed {number}": as_pytree(one) for number, one in enumerate(members_of(learner))}

    def measure(first: int) -> Chunk:
        return {
            name if len(seeds) > 1 else "": _measure(one, key, first, prior, count)
            for name, one in seeds.items()
        }

    samples = np.concatenate(list(monte_carlo(measure, num_prompts=whole_chunks, size=_CHUNK)))
    effects = np.stack([_effects(own) for own in samples.swapaxes(0, 1)])
    errors = SeedErrors.of(effects)
    parts = {
        "": effects.mean(axis=(0, 1)),
        "_se": errors.standard_error,
        "_ci95": errors.half_width(),
    }
    names = ("prior", "context", *_LOSSES)
    return xr.Dataset(
        {
            name + end: found[index]
            for end, found in parts.items()
            for index, name in enumerate(names)
        }
    )


def _effects(samples: np.ndarray) -> np.ndarray:
    """Returns each prompt's first-order effect on the fit, whose spread is the sandwich estimate,
    and its losses.
    """
    losses = samples[:, :3]
    grams = samples[:, 3:7].reshape(-1, 2, 2)
    moments = samples[:, 7:]
    inverse = np.linalg.inv(grams.mean(axis=0))
    fit = inverse @ moments.mean(axis=0)
    return np.concatenate([fit + (moments - grams @ fit) @ inverse, losses], axis=1)
