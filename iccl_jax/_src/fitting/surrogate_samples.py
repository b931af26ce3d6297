"""What a surrogate is fitted to.

Every point of a prompt is one sample of an answer, beside each task's true label.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum
from iccl_jax._src.fitting.geometries import varied_weights
from iccl_jax._src.learners.cue_adapters import tasks_for
from iccl_jax._src.learners.interface import Learner, as_pytree, call, learner_jit, spec_of
from iccl_jax._src.measure.errors import answers
from iccl_jax._src.measure.monte_carlo import Chunk, chunk_size, monte_carlo
from iccl_jax._src.predictors.surrogate import Query, latest_first
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.losses import SquaredLoss
from iccl_jax._src.tasks.prompts import Layout, Role, prompts_from_keys, sequence_layout

_SCALES = (0.8, 1.25)


class Samples(NamedTuple):
    """For each prompt: its tasks' inner products, where each block ends, and `[points, T]` answers
    and clean labels.

    A learner without cues gives the same answer whichever task is asked about.
    """

    grams: Array
    ends: Array
    answers: Array
    labels: Array


def training_weights(
    generator: np.random.Generator, count: int, num_tasks: int, dims: int
) -> np.ndarray:
    low, high = np.log(_SCALES)
    scales = np.exp(generator.uniform(low, high, (count, 1, 1)))
    return scales * varied_weights(generator, count, num_tasks, dims)


def random_counts(generator: np.random.Generator, num_tasks: int, total: int) -> np.ndarray:
    """Splits `total` examples among the tasks, evenly or very unevenly."""
    return generator.multinomial(
        total, generator.dirichlet(np.full(num_tasks, generator.choice([0.7, 2, 8])))
    )


def _block_ends(
    generator: np.random.Generator, max_tasks: int, points: int, past_queries: str
) -> np.ndarray:
    """Returns `[max_tasks]` ends, the last of which follows the final query.

    A prompt's last task runs on to the full length, as each of its points can stand for a final
    query. That is not so where past queries have the label 0, so those prompts have all lengths.
    """
    count = int(generator.integers(min(2, max_tasks), max_tasks + 1))
    query = int(past_queries != "dropped")
    room = points - 1 - count * query
    least = 0 if past_queries == "zero" else room // 4
    total = room if generator.random() < 0.5 else int(generator.integers(least, room + 1))
    ends = np.cumsum(random_counts(generator, count, total) + query)
    last = ends[-1] + 1 if past_queries == "zero" else points
    return np.append(ends[:-1], np.full(max_tasks - count + 1, last))


@learner_jit
def _answers_and_labels(
    learner: Learner, key: PRNGKeyArray, weights: Array, noise_std: float, task: Array, role: Array
) -> Float[Array, "prompts 2 points T"]:
    (count, num_tasks, dims) = weights.shape
    points = task.shape[1]

    def draw(key: PRNGKeyArray, weights: Array, task: Array, role: Array) -> tuple[Array, Array]:
        layout = Layout(task, role, jnp.zeros(num_tasks, jnp.int32), jnp.int32(points - 1), 1)
        prompt = prompts_from_keys(
            key[None], tasks_for(learner, linear_tasks(weights, noise_std=noise_std)), layout, 1
        )
        return prompt.xs[0], prompt.ys[0]

    xs, ys = jax.vmap(draw)(jax.random.split(key, count), weights, task, role)
    if cue_dims := spec_of(learner).cue_dims:
        # Each point's input is asked about under every task's cue.
        cues = jnp.broadcast_to(
            jnp.eye(num_tasks, cue_dims, dtype=xs.dtype), (count, points, num_tasks, cue_dims)
        )
        probes = jnp.concatenate(
            [jnp.repeat(xs[:, :, None, :dims], num_tasks, axis=2), cues], axis=-1
        )
        predictions = answers(learner, SquaredLoss(), xs, ys, jnp.arange(points), probes)
    else:
        predictions = call(learner, xs, ys)[..., None]
        if predictions.ndim != 3:
            raise InputError(
                "A surrogate predicts squared errors, so it cannot be fitted to a classifier."
            )
    return jnp.stack(
        jnp.broadcast_arrays(predictions, einsum("bpd,btd->bpt", xs[..., :dims], weights)), axis=1
    )


def measured_samples(
    learner: Learner,
    key: PRNGKeyArray,
    generator: np.random.Generator,
    weights: np.ndarray,
    *,
    norm: float,
    max_points: int,
    noise_std: float,
    past_queries: str,
) -> Samples:
    """Runs one prompt for each of the `[prompts, T, d]` weights, which are in units of `norm`."""
    count, max_tasks, _ = weights.shape
    ends = np.stack(
        [_block_ends(generator, max_tasks, max_points, past_queries) for _ in range(count)]
    )
    index = np.arange(max_points)
    task = (ends[:, None, :-1] <= index[None, :, None]).sum(axis=-1, dtype=np.int32)
    # The last task's own query stands just before the final one.
    is_query = (np.minimum(ends, ends[:, -1:] - 1)[:, None] - 1 == index[None, :, None]).any(
        axis=-1
    )
    role = np.where(is_query & (past_queries == "zero"), Role.ZERO_QUERY, Role.EXAMPLE).astype(
        np.int32
    )
    scaled = (norm * weights).astype(np.float32)
    pytree = as_pytree(learner)
    size = chunk_size(sequence_layout(1, max_points), 0)

    def measure(first: int) -> Chunk:
        own = np.arange(first, first + size) % count
        return {
            "": _answers_and_labels(
                pytree, jax.random.fold_in(key, first), scaled[own], noise_std, task[own], role[own]
            )
        }

    found = np.concatenate(
        [
            part[:, 0].astype(np.float32)
            for part in monte_carlo(measure, num_prompts=count, size=size)
        ]
    )
    if not np.isfinite(found).all():
        raise InputError(
            "The learner predicted NaN or infinity, so no predictor can be fitted to it."
        )
    grams = (weights @ weights.swapaxes(1, 2)).astype(np.float32)
    return Samples(
        *jax.device_put((grams, ends.astype(np.int32), *found.swapaxes(0, 1) / np.float32(norm)))
    )


def random_sample(
    key: PRNGKeyArray, samples: Samples, past_queries: str
) -> tuple[Query, Array, Array]:
    """Picks a prompt, a point, and a task to ask about: half the time the point's own.

    Returns the query, its answer, and the labels of the tasks so far, latest first.
    """
    (count, _, slots) = samples.labels.shape
    draws = jax.random.uniform(key, (5,), jnp.float32)
    prompt = jnp.floor(draws[0] * count).astype(jnp.int32)
    ends = samples.ends[prompt]
    point = jnp.floor(draws[1] * ends[-1]).astype(jnp.int32)
    final = ends[-1] - 1
    starts = jnp.append(0, ends[:-1])
    latest = jnp.sum(ends <= point)
    follows_zero = jnp.array(False)
    if past_queries == "zero":
        # Final queries follow a zero, and few points do. A third of the samples move to one, where
        # a block has ended.
        follows_zero = (draws[2] < 1 / 3) | (point == final)
        point = jnp.where(follows_zero, jnp.minimum(ends[latest], final), point)
    asked = jnp.where(
        draws[3] < 0.5, latest, jnp.floor(draws[4] * (latest + 1)).astype(latest.dtype)
    )
    before = jnp.clip(point - starts, 0, ends - starts).astype(jnp.float32)
    query = Query(samples.grams[prompt], before, latest, asked, follows_zero.astype(jnp.float32))
    task, is_there = latest_first(query, slots)
    return (
        query,
        samples.answers[prompt, point, asked],
        samples.labels[prompt, point, task] * is_there,
    )
