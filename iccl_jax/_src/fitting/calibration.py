"""Measuring a learner's kernel: its errors on many geometries, regressed on the tasks' inner
products.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.metrics import LABEL_ERRORS
from iccl_jax._src.base.statistics import standard_error
from iccl_jax._src.fitting.geometries import held_out_geometries, rotated, varied_weights
from iccl_jax._src.fitting.kernel_fit import fitted_arrays
from iccl_jax._src.learners.cue_adapters import tasks_for
from iccl_jax._src.learners.interface import Learner, as_pytree, fingerprint, learner_jit
from iccl_jax._src.measure.errors import prompt_errors
from iccl_jax._src.measure.monte_carlo import Chunk, chunk_size, monte_carlo
from iccl_jax._src.predictors.fitted import CalibrationWarning
from iccl_jax._src.predictors.kernel import Kernel
from iccl_jax._src.predictors.predictor import HeldOutError, Predictor, predict
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.prompts import Layout, past_queries_of, prompts_from_keys, sequence_layout

MAX_TASKS = 12
_PROBES = 8
_LARGE_MISS = 0.15


@learner_jit
def _errors(
    learner: Learner, key: PRNGKeyArray, weights: Array, noise_std: Array, layout: Layout
) -> Array:
    tasks = jax.vmap(lambda own: tasks_for(learner, linear_tasks(own, noise_std=noise_std)))(
        weights
    )
    prompts = prompts_from_keys(jax.random.split(key, len(weights)), tasks, layout, _PROBES)
    errors = prompt_errors(learner, prompts, transfer=False)
    return jnp.stack([errors.generalization, errors.final_error], axis=1)


def errors_on(
    learner: Learner, weights: np.ndarray, *, key: PRNGKeyArray, noise_std: float, layout: Layout
) -> np.ndarray:
    """Returns `[..., 2, T]`: generalization and final error, on one prompt for each of the
    `[..., T, d]` weights.
    """
    flat = weights.reshape(-1, *weights.shape[-2:]).astype(np.float32)
    pytree = as_pytree(learner)
    size = chunk_size(layout, _PROBES)

    def measure(first: int) -> Chunk:
        own = flat.take(range(first, first + size), axis=0, mode="wrap")
        return {"": _errors(pytree, jax.random.fold_in(key, first), own, noise_std, layout)}

    errors = np.concatenate(list(monte_carlo(measure, num_prompts=len(flat), size=size)))[:, 0]
    if not np.isfinite(errors).all():
        raise InputError(
            "The learner predicted NaN or infinity, so no predictor can be fitted to it."
        )
    return errors.reshape(*weights.shape[:-2], *errors.shape[1:])


@formula_jit
def predicted_errors(
    predictor: Predictor, weights: Array, noise_std: float, num_examples: Array
) -> Array:
    """The counterpart of `errors_on`, for `[sequences, T, d]` weights."""

    def errors(own: Array) -> Array:
        tasks = linear_tasks(own, noise_std=noise_std)
        return jnp.stack(
            [predict(predictor, name, tasks, num_examples).total for name in LABEL_ERRORS]
        )

    return jax.vmap(errors)(weights)


def held_out_error(name: str, predicted: np.ndarray, samples: np.ndarray) -> HeldOutError:
    """`samples` has the independent measurements along its first axis."""
    # A fitted predictor refuses norms far from those that it saw, which under a trace gives NaN.
    is_answered = ~np.isnan(predicted)
    predicted = predicted[is_answered]
    samples = samples[:, is_answered]
    measured = np.maximum(samples.mean(axis=0), np.finfo(np.float32).tiny)
    gaps = np.abs(predicted - measured)
    noise = (2 / np.pi) ** 0.5 * standard_error(samples)
    value, by_chance = (float(values.sum() / measured.sum()) for values in (gaps, noise))
    return HeldOutError(name, value, by_chance, float(np.median(gaps / measured)))


def warn_of_misses(kind: str, misses: Sequence[HeldOutError]) -> None:
    worst = max(misses, key=lambda one: one.value - one.noise)
    if worst.value - worst.noise > _LARGE_MISS:
        message = (
            f"The {kind}'s relative error on this learner is {worst.value:.0%} "
            f"({worst.geometries}), where sampling explains {worst.noise:.0%}. Measure the "
            "layouts that matter with evaluate instead."
        )
        warnings.warn(message, CalibrationWarning, stacklevel=3)


def _held_out_errors(
    kernel: Kernel, measure: Callable, generator: np.random.Generator, repeats: int
) -> tuple[HeldOutError, ...]:
    equal = kernel.norm * held_out_geometries(generator, len(kernel.num_examples), kernel.dims)
    gaussian = (
        equal * np.sqrt(generator.chisquare(kernel.dims, equal.shape[:2]) / kernel.dims)[..., None]
    )
    misses = []
    cases = {
        "equal norms, rotated": equal,
        "equal norms, fixed weights": equal,
        "Gaussian norms, rotated": gaussian,
    }
    for index, (name, geometries) in enumerate(cases.items(), 1):
        weights = np.broadcast_to(geometries, (repeats, *geometries.shape))
        samples = measure(index, rotated(generator, weights) if "rotated" in name else weights)
        predicted = np.asarray(
            predicted_errors(kernel, geometries, kernel.noise_std, np.array(kernel.num_examples))
        )
        for metric, label in enumerate(("generalization", "final error")):
            misses.append(
                held_out_error(f"{label}, {name}", predicted[:, metric], samples[:, :, metric])
            )
    return tuple(misses)


def calibrate(
    learner: Learner,
    *,
    dims: int,
    num_tasks: int,
    num_examples: Numeric,
    noise_std: float = 0.0,
    past_queries: str | None = None,
    seed: int = 0,
    norm: float | None = None,
    num_prompts: int = 8192,
) -> Kernel:
    """Measures a learner once, and returns a predictor of its errors for any task weights in that
    layout.

    It then checks the predictor on ten geometries that it was not fitted to, stores the outcome in
    `.misses`, and warns (`CalibrationWarning`) where a relative error exceeds its sampling error by
    over 15 points.

    Args:
        learner: Any causal `(xs, ys) -> predictions`. Inputs are standard normal.
        dims: d.
        num_tasks: T, up to 12.
        num_examples: M, a whole number or one for each position.
        noise_std: The label noise of every task.
        past_queries: As in `evaluate`.
        seed: Fixes the geometries and the prompts.
        norm: The typical norm of a task's weights; sqrt(d) by default.
        num_prompts: For the fit. The check takes about as many again.

    Examples:
        >>> import iccl_jax as iccl
        >>> kernel = iccl.calibrate(iccl.averaging(), dims=2, num_tasks=2, num_examples=5)
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> kernel.final_error(tasks, 5).total.shape
        (2,)
    """
    dims = checks.whole_number("dims", dims)
    count = checks.whole_number("num_tasks", num_tasks, most=MAX_TASKS)
    past_queries = past_queries_of(learner, past_queries)
    layout = sequence_layout(count, num_examples, past_queries=past_queries)
    checks.non_negative("noise_std", noise_std)
    scale = float(checks.positive("norm", dims**0.5 if norm is None else norm))
    num_prompts = checks.whole_number("num_prompts", num_prompts, 256, 2**22)
    key = seeded_key(seed, Stream.CALIBRATION)
    generator = np.random.default_rng([seed, int(Stream.CALIBRATION)])
    on_layout = functools.partial(errors_on, learner, noise_std=float(noise_std), layout=layout)

    def measure(branch: int, weights: np.ndarray) -> np.ndarray:
        return on_layout(weights, key=jax.random.fold_in(key, branch))

    weights = scale * varied_weights(generator, num_prompts, count, dims)
    low, high = np.quantile(np.linalg.norm(weights, axis=-1), [0.005, 0.995])
    kernel = Kernel(
        **fitted_arrays(weights / scale, measure(0, weights)),  # type: ignore[arg-type]
        dims=dims,
        num_examples=tuple(np.broadcast_to(np.asarray(num_examples), count).astype(int).tolist()),
        noise_std=float(noise_std),
        past_queries=past_queries,
        norm=scale,
        norms=(float(low), float(high)),
        misses=(),
        fingerprint=fingerprint(learner, dims),
    )
    misses = _held_out_errors(kernel, measure, generator, num_prompts // 32)
    warn_of_misses("kernel", misses)
    return dataclasses.replace(kernel, misses=misses)
