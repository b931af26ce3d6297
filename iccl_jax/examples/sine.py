"""The sine benchmark of Lee, Son and Kim (2023): many tasks of five examples, and then questions on
all of them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array

import iccl_jax as iccl

TIMES = np.linspace(0, 10, 50)
EXAMPLES = 5
NOISE = 0.1


def stream(key: Array, points: int, *, tasks: int) -> tuple[Array, Array]:
    """A task maps a noisy sine to one of the same amplitude and frequency, at another phase.

    None is named.
    """
    frequency_key, phase_key, question_key, amplitude_key, noise_key = jax.random.split(key, 5)
    frequencies = jax.random.uniform(frequency_key, (tasks, 1), minval=0.1, maxval=1.1)
    phases = jax.random.uniform(phase_key, (2, tasks, 1), maxval=2 * jnp.pi)
    questions = jax.random.randint(question_key, (points - tasks * EXAMPLES,), 0, tasks)
    task = jnp.append(jnp.repeat(jnp.arange(tasks), EXAMPLES), questions)
    amplitudes = jax.random.uniform(amplitude_key, (1, points, 1), minval=0.5, maxval=1.5)
    xs, ys = amplitudes * jnp.sin((2 * jnp.pi * frequencies * TIMES[None])[None] + phases)[:, task]
    return xs + NOISE * jax.random.normal(noise_key, xs.shape), ys


def _unit(vectors: Array) -> Array:
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


def nearest_neighbor(xs: Array, ys: Array) -> Array:
    """The label of the nearest earlier input by cosine, rescaled to the query's amplitude."""
    is_earlier = jnp.tri(xs.shape[1], k=-1, dtype=bool)[None]
    nearest = jnp.where(is_earlier, _unit(xs) @ _unit(xs).mT, -jnp.inf).argmax(axis=-1)[..., None]
    sizes = jnp.linalg.norm(xs, axis=-1, keepdims=True)
    answers = sizes * jnp.take_along_axis(ys / sizes, nearest, axis=1)
    return answers.at[:, 0].set(0)


@jax.vmap
def near_bayes(xs: Array, ys: Array) -> Array:
    """Labels have no noise, so they tell which examples share a task.

    Each task's inputs are fitted from those.
    """
    sizes = jnp.linalg.norm(ys, axis=-1)
    is_same = _unit(ys) @ _unit(ys).T > 1 - 1e-5

    def answer(point: Array) -> Array:
        is_earlier = jnp.arange(len(xs)) < point
        weights = is_same * (is_earlier * sizes)[None]
        power = jnp.maximum(weights @ sizes, 1e-6)
        # For each earlier example: its task's input at a label of size 1, and the query's size by
        # that.
        shapes = weights @ xs / power[:, None]
        scales = shapes @ xs[point] / jnp.maximum(jnp.sum(shapes**2, axis=1), 1e-6)
        residuals = jnp.sum((xs[point][None] - scales[:, None] * shapes) ** 2, axis=1)
        variances = NOISE**2 * (1 + scales**2 / power)
        log_odds = -(residuals / variances + len(TIMES) * jnp.log(variances)) / 2
        chances = jax.nn.softmax(log_odds, where=is_earlier & (scales > 0))
        return (chances * scales) @ _unit(ys)

    return jax.lax.map(answer, jnp.arange(len(xs)))


def stage(tasks: int, questions: int, steps: int, batch_size: int) -> iccl.TrainSettings:
    """Only the questions count in the loss, as in the benchmark.

    In training they see the ones before them.
    """
    return iccl.TrainSettings(
        sampler=functools.partial(stream, tasks=tasks),
        points=tasks * EXAMPLES + questions,
        first_scored=tasks * EXAMPLES,
        steps=steps,
        batch_size=batch_size,
        network="llama",
        tokens="paired",
        layers=3,
        width=96,
        heads=2,
    )


# Short streams teach the look-up cheaply, and the second stage goes on from there.
STAGES = (
    stage(tasks=4, questions=20, steps=2500, batch_size=32),
    stage(tasks=20, questions=80, steps=4000, batch_size=12),
)


def run(
    out: Path,
    stages: Sequence[iccl.TrainSettings] = STAGES,
    task_counts: Sequence[int] = (5, 10, 20, 30),
    num_prompts: int = 4096,
    seed: int = 0,
) -> tuple[xr.Dataset, iccl.TrainedModel]:
    """Returns the errors on the first question, which sees no other, and the model."""
    parent = None
    for number, settings in enumerate(stages):
        folder = out / f"stage_{number}"
        model = iccl.train(folder, dataclasses.replace(settings, init_from=parent, seed=seed))
        parent = str(folder)
    learners: dict = {
        "llama": model,
        "nearest_neighbor": nearest_neighbor,
        "near_bayes": near_bayes,
    }

    def on_first_question(tasks: int) -> xr.Dataset:
        sampler = functools.partial(stream, tasks=tasks)
        errors = iccl.errors_by_position(
            learners, sampler, tasks * EXAMPLES + 1, num_prompts=num_prompts, seed=seed
        )
        return errors.isel(position=-1, drop=True)

    return xr.concat(map(on_first_question, task_counts), "tasks").assign_coords(
        tasks=list(task_counts)
    ), model
