"""Fitting a surrogate to a learner, and checking it on cases that it never saw."""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.metrics import LABEL_ERRORS, in_words
from iccl_jax._src.base.progress import progress
from iccl_jax._src.fitting.calibration import (
    MAX_TASKS,
    errors_on,
    held_out_error,
    predicted_errors,
    warn_of_misses,
)
from iccl_jax._src.fitting.geometries import rotated, varied_weights
from iccl_jax._src.fitting.surrogate_samples import (
    Samples,
    measured_samples,
    random_counts,
    random_sample,
    training_weights,
)
from iccl_jax._src.learners.interface import Learner, fingerprint, spec_of
from iccl_jax._src.predictors.predictor import HeldOutError, Predictor
from iccl_jax._src.predictors.surrogate import Layers, Surrogate, features, outputs
from iccl_jax._src.tasks.prompts import PAST_QUERIES, past_queries_of, sequence_layout
from iccl_jax._src.tasks.spec import Spec, require_a_cue_each, require_fit

_WIDTHS = (64, 64)
_BATCH = 1024
_STEPS_AT_ONCE = 256
_MOST_POINTS = 4096
_MOST_SAMPLES = 2**28
_MOST_STEPS = 12_288
_USUAL_POINTS = 3 * 2**19
_MOST_USUAL_PROMPTS = 2**15
CASES = 32


@functools.partial(jax.jit, static_argnames=("dims", "past_queries"))
def _batch(
    key: PRNGKeyArray, samples: Samples, dims: int, past_queries: str
) -> tuple[Array, Array, Array]:
    _, points, slots = samples.labels.shape
    queries, answers, labels = jax.vmap(lambda key: random_sample(key, samples, past_queries))(
        jax.random.split(key, _BATCH)
    )
    return jax.vmap(lambda query: features(query, slots, dims, points))(queries), answers, labels


def _fitted_layers(
    key: PRNGKeyArray,
    generator: np.random.Generator,
    samples: Samples,
    dims: int,
    past_queries: str,
) -> Layers:
    steps = (
        min(max(len(samples.labels), 4 * _STEPS_AT_ONCE), _MOST_STEPS)
        // _STEPS_AT_ONCE
        * _STEPS_AT_ONCE
    )
    schedule = optax.warmup_cosine_decay_schedule(0, 0.01, steps // 20, steps)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.99, weight_decay=0.02)
    )

    def loss(layers: Layers, values: Array, answers: Array, labels: Array) -> Array:
        log_scatter, mixture = outputs(layers, values)
        scatter = jnp.square(answers - jnp.sum(mixture * labels, axis=-1))
        # Tweedie's loss of power 1.5. Its minimum is the mean, and small errors count for more than
        # in a square.
        return jnp.mean(scatter * jnp.exp(-log_scatter / 2) + jnp.exp(log_scatter / 2))

    @jax.jit
    def advance(state: tuple, key: PRNGKeyArray, samples: Samples) -> tuple:
        def step(state: tuple, key: PRNGKeyArray) -> tuple[tuple, None]:
            gradient = jax.grad(loss)(state[0], *_batch(key, samples, dims, past_queries))
            updates, moments = optimizer.update(gradient, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), None

        return jax.lax.scan(step, state, jax.random.split(key, _STEPS_AT_ONCE))[0]

    inputs = _batch.eval_shape(key, samples, dims, past_queries)[0].shape[1]
    layers = tuple(
        (
            generator.normal(0, 0.5 * rows**-0.5, (rows, columns)).astype(np.float32),
            np.zeros(columns, np.float32),
        )
        for rows, columns in itertools.pairwise((inputs, *_WIDTHS, 1 + samples.labels.shape[-1]))
    )
    state = layers, jax.jit(optimizer.init)(layers)
    for stretch in progress(range(steps // _STEPS_AT_ONCE), "fitting"):
        state = jax.block_until_ready(advance(state, jax.random.fold_in(key, stretch), samples))
    return jax.tree.map(np.asarray, state[0])


class Case(NamedTuple):
    """Tasks and lengths, with `[repeats, 2, T]` measurements of generalization and final error."""

    weights: np.ndarray
    counts: np.ndarray
    samples: np.ndarray

    def predicted_by(self, predictor: Predictor, noise_std: float) -> np.ndarray:
        return np.asarray(predicted_errors(predictor, self.weights[None], noise_std, self.counts))[
            0
        ]


def measured_case(
    learner: Learner,
    fitted: Surrogate,
    weights: np.ndarray,
    counts: np.ndarray,
    key: PRNGKeyArray,
    generator: np.random.Generator,
    repeats: int,
) -> Case:
    """`weights` has the surrogate's most tasks, so that all cases share a program.

    The first `len(counts)` are used.
    """
    tasks = len(counts)
    layout = sequence_layout(tasks, counts, past_queries=fitted.past_queries).with_tasks(
        len(weights)
    )
    samples = errors_on(
        learner,
        rotated(generator, np.broadcast_to(weights, (repeats, *weights.shape))),
        key=key,
        noise_std=fitted.noise_std,
        layout=dataclasses.replace(layout.padded(fitted.max_points), alone_points=1),
    )
    return Case(weights[:tasks], counts, samples[..., :tasks])


def unseen_cases(
    learner: Learner, fitted: Surrogate, *, repeats: int, seed: int, count: int = CASES
) -> list[Case]:
    """Measures 2 to all of a surrogate's tasks, at random lengths and Gaussian norms, each turned
    anew for a prompt.
    """
    key = seeded_key(seed, Stream.CONFIRMATION)
    generator = np.random.default_rng([seed, int(Stream.CONFIRMATION)])
    most = fitted.max_tasks
    cases = []
    geometries = varied_weights(generator, 2 * count, most, fitted.dims)[1::2].astype(np.float32)
    for number, weights in enumerate(progress(fitted.norm * geometries, "checking")):
        tasks = most - number % max(most - 1, 1)
        room = fitted.max_points - 1 - tasks * (fitted.past_queries != "dropped")
        counts = random_counts(generator, tasks, int(generator.integers(room // 3, room + 1)))
        cases.append(
            measured_case(
                learner,
                fitted,
                weights,
                counts,
                jax.random.fold_in(key, number),
                generator,
                repeats,
            )
        )
    return cases


def _misses(fitted: Surrogate, cases: list[Case]) -> tuple[HeldOutError, ...]:
    predicted = np.concatenate(
        [case.predicted_by(fitted, fitted.noise_std) for case in cases], axis=-1
    )
    samples = np.concatenate([case.samples for case in cases], axis=-1)
    return tuple(
        held_out_error(
            f"{in_words(metric)}, random lengths and norms", predicted[index], samples[:, index]
        )
        for index, metric in enumerate(LABEL_ERRORS)
    )


def surrogate(
    learner: Learner,
    *,
    dims: int,
    max_tasks: int,
    max_points: int,
    noise_std: float = 0.0,
    past_queries: str | None = None,
    seed: int = 0,
    norm: float | None = None,
    num_prompts: int | None = None,
) -> Surrogate:
    """Measures a learner once, and returns a predictor of its errors for any tasks and lengths
    within these ranges.

    It then checks the predictor on 32 cases that it was not fitted to, stores the outcome in
    `.misses`, and warns (`CalibrationWarning`) where a relative error exceeds its sampling error by
    over 15 points.

    Args:
        learner: Any causal `(xs, ys) -> predictions`. Inputs are standard normal. If it has
            `cue_dims`, each task gets a one-hot cue of its own.
        dims: d, without a cue.
        max_tasks: The most tasks in a prompt, up to 12.
        max_points: The longest prompt, with all its queries, up to 4,096.
        noise_std: The label noise of every task.
        past_queries: As in `evaluate`.
        seed: Fixes the tasks, the prompts and the fit.
        norm: The typical norm of a task's weights; sqrt(d) by default.
        num_prompts: For the fit; by default as many as hold about 1.5 million points. The check
            takes up to 4,096 more.

    Examples:
        >>> import iccl_jax as iccl
        >>> fitted = iccl.surrogate(iccl.averaging(), dims=2, max_tasks=2, max_points=12)
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> fitted.generalization(tasks, [3, 6]).total.shape
        (2,)
    """
    dims = checks.whole_number("dims", dims)
    max_tasks = checks.whole_number("max_tasks", max_tasks, most=MAX_TASKS)
    max_points = checks.whole_number("max_points", max_points, max_tasks + 1, _MOST_POINTS)
    spec = spec_of(learner)
    require_fit("the learner", spec, Spec(dims=dims, cue_dims=spec.cue_dims, max_points=max_points))
    require_a_cue_each("The learner", spec, max_tasks)
    usual = min(_USUAL_POINTS // max_points, _MOST_USUAL_PROMPTS)
    count = checks.whole_number(
        "num_prompts",
        usual if num_prompts is None else num_prompts,
        256,
        _MOST_SAMPLES // (max_points * max_tasks),
    )
    checks.non_negative("noise_std", noise_std)
    past_queries = past_queries_of(learner, past_queries)
    ranges: dict[str, Any] = {
        "max_points": max_points,
        "noise_std": float(noise_std),
        "past_queries": checks.one_of("past_queries", past_queries, PAST_QUERIES),
        "norm": float(checks.positive("norm", dims**0.5 if norm is None else norm)),
    }
    prompt_key, fit_key = jax.random.split(seeded_key(seed, Stream.CALIBRATION))
    generator = np.random.default_rng([seed, int(Stream.CALIBRATION)])
    weights = training_weights(generator, count, max_tasks, dims)
    samples = measured_samples(learner, prompt_key, generator, weights, **ranges)
    low, high = ranges["norm"] * np.quantile(np.linalg.norm(weights, axis=-1), [0.005, 0.995])
    fitted = Surrogate(
        _fitted_layers(fit_key, generator, samples, dims, past_queries),
        dims=dims,
        max_tasks=max_tasks,
        norms=(float(low), float(high)),
        cue_dims=spec_of(learner).cue_dims,
        misses=(),
        fingerprint=fingerprint(learner, dims),
        **ranges,
    )
    misses = _misses(
        fitted,
        unseen_cases(
            learner, fitted, repeats=int(np.clip(count // (2 * CASES), 8, 128)), seed=seed
        ),
    )
    warn_of_misses("surrogate", misses)
    return dataclasses.replace(fitted, misses=misses)
