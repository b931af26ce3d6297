"""Measuring a learner's kernel: its errors on many geometries, regressed on the tasks' inner products."""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy import stats

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.progress import progress
from iccl_jax._src.evaluation.errors import prompt_errors
from iccl_jax._src.evaluation.evaluate import chunk_size
from iccl_jax._src.evaluation.geometries import held_out_geometries, rotated, varied_weights
from iccl_jax._src.learners.interface import Learner, as_pytree, fingerprint
from iccl_jax._src.tasks.prompts import Layout, prompts_from_keys, sequence_layout
from iccl_jax._src.tasks.tasks import linear_tasks
from iccl_jax._src.theory.kernel import CalibrationWarning, Kernel, Miss, gram_features

MAX_TASKS = 12
_PROBES, _LARGE_MISS, _FIT_STEPS = 8, 0.15, 4000


@jax.jit
def _errors(learner: Learner, key: PRNGKeyArray, weights: Array, noise_std: Array, layout: Layout) -> Array:
    tasks = jax.vmap(lambda own: linear_tasks(own, noise_std=noise_std))(weights)
    prompts = prompts_from_keys(jax.random.split(key, len(weights)), tasks, layout, _PROBES)
    errors = prompt_errors(learner, prompts, transfer=False)
    return jnp.stack([errors.generalization, errors.final_error], axis=1)


def errors_on(
    learner: Learner, weights: np.ndarray, *, key: PRNGKeyArray, noise_std: float, layout: Layout
) -> np.ndarray:
    """Returns `[..., 2, T]`: generalization and final error, on one prompt for each of the `[..., T, d]` weights."""
    flat, size, parts = weights.reshape(-1, *weights.shape[-2:]).astype(np.float32), chunk_size(layout, _PROBES), []
    for start in progress(range(0, len(flat), size), "measuring"):
        chunk = flat[np.arange(start, start + size) % len(flat)]
        parts.append(np.asarray(_errors(as_pytree(learner), jax.random.fold_in(key, start), chunk, noise_std, layout)))
    errors = np.concatenate(parts, dtype=float)[: len(flat)]
    if not np.isfinite(errors).all():
        raise InputError("The learner predicted NaN or infinity, so it has no kernel.")
    return errors.reshape(*weights.shape[:-2], *errors.shape[1:])


def _matrix(coefficients: np.ndarray, size: int) -> np.ndarray:
    """The inverse of `gram_features`, without the constant."""
    upper = np.zeros((size, size))
    upper[np.triu_indices(size)] = coefficients
    return (upper + upper.T) / np.where(np.eye(size), 2, 2**0.5)


def _factor(coefficients: np.ndarray, size: int) -> np.ndarray:
    """Returns F such that F F' is the nearest positive semidefinite matrix."""
    values, vectors = np.linalg.eigh(_matrix(coefficients[1:], size))
    return vectors * np.sqrt(np.maximum(values, 0))


def _fit(grams: np.ndarray, errors: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Returns c >= 0, the factor of K, and the root of the coefficients' covariance."""
    size, features = grams.shape[-1], gram_features(grams, np)
    weights = np.ones(len(errors))
    for _ in range(2):
        # A squared error's spread grows with its mean, so prompts with small errors count for more.
        guess = features @ np.linalg.lstsq(features * weights[:, None], errors * weights)[0]
        weights = 1 / (np.maximum(guess, 0) + 0.5 * errors.mean() + np.finfo(np.float32).tiny)
    design, targets = features * weights[:, None], errors * weights
    normal, inverse = design.T @ design, np.linalg.pinv(design.T @ design, hermitian=True)
    free = inverse @ design.T @ targets
    influence = design @ inverse * (targets - design @ free)[:, None]

    def projected(coefficients: np.ndarray) -> np.ndarray:
        factor = _factor(coefficients, size)
        return np.append(max(coefficients[0], 0), gram_features(factor @ factor.T, np)[1:])

    # Accelerated projected gradient (Beck and Teboulle 2009), from the unconstrained fit.
    fit = ahead = projected(free)
    rate = 1 / np.linalg.norm(normal, 2)
    for step in range(0 if np.allclose(fit, free, atol=1e-12) else _FIT_STEPS):
        previous, fit = fit, projected(ahead - rate * normal @ (ahead - free))
        ahead = fit + step / (step + 3) * (fit - previous)
    return fit[0], _factor(fit, size), np.linalg.qr(influence).R


def _fitted_arrays(weights: np.ndarray, errors: np.ndarray, scale: float) -> dict[str, np.ndarray]:
    count = weights.shape[1]
    # In units of the tasks' squared norm the constant and the inner products are of one size.
    grams, rows, columns = weights @ weights.swapaxes(1, 2) / scale**2, *np.triu_indices(count)
    constants, factors = np.zeros((2, count)), np.zeros((2, count, count, count))
    error_factors = np.zeros((2, count, len(rows) + 1, len(rows) + 1))
    for metric, task in np.ndindex(2, count):
        seen = count if metric else task + 1
        constants[metric, task], factor, root = _fit(grams[:, :seen, :seen], errors[:, metric, task])
        used = np.append(True, columns < seen)
        factors[metric, task, :seen, :seen] = factor / scale
        error_factors[metric, task][np.ix_(used, used)] = root / np.append(1, np.full(len(root) - 1, scale**2))
    return {"constants": constants, "factors": factors, "error_factors": error_factors}


def miss(name: str, predicted: np.ndarray, samples: np.ndarray) -> Miss:
    """`samples` has the independent measurements along its first axis."""
    measured = max(samples.mean(axis=0).sum(), np.finfo(np.float32).tiny)
    noise = (2 / np.pi) ** 0.5 * stats.sem(samples).sum()
    return Miss(name, float(np.abs(predicted - samples.mean(axis=0)).sum() / measured), float(noise / measured))


def _checked_misses(
    kernel: Kernel, measure: Callable, generator: np.random.Generator, norm: float, repeats: int
) -> tuple[Miss, ...]:
    equal = norm * held_out_geometries(generator, len(kernel.num_examples), kernel.dims)
    gaussian = equal * np.sqrt(generator.chisquare(kernel.dims, equal.shape[:2]) / kernel.dims)[..., None]
    misses = []
    cases = {"equal norms, rotated": equal, "equal norms, fixed weights": equal, "Gaussian norms, rotated": gaussian}
    for index, (name, geometries) in enumerate(cases.items(), 1):
        weights = np.broadcast_to(geometries, (repeats, *geometries.shape))
        samples = measure(index, rotated(generator, weights) if "rotated" in name else weights)
        spans = np.einsum("mtsk,gsd->gmtkd", kernel.factors, geometries)
        predicted = kernel.constants + np.sum(spans**2, axis=(3, 4))
        for metric, label in enumerate(("generalization", "final error")):
            misses.append(miss(f"{label}, {name}", predicted[:, metric], samples[:, :, metric]))
    return tuple(misses)


def calibrate(
    learner: Learner,
    *,
    dims: int,
    num_tasks: int,
    num_examples: Numeric,
    noise_std: float = 0.0,
    past_queries: str = "labelled",
    seed: int = 0,
    norm: float | None = None,
    num_prompts: int = 8192,
) -> Kernel:
    """Measures a learner once, and returns a predictor of its errors for any task weights in that layout.

    It then checks the predictor on ten geometries that it was not fitted to, stores the outcome in `.misses`, and
    warns (`CalibrationWarning`) where a miss exceeds its sampling noise by over 15 points.

    Args:
        learner: Any causal `(xs, ys) -> predictions`. Inputs are standard normal.
        dims: d.
        num_tasks: T, up to 12.
        num_examples: M, a whole number or one for each position.
        noise_std: The label noise of every task.
        past_queries: They stay `labelled`; stay with the label `zero`; or are `dropped`.
        seed: Fixes the geometries and the prompts.
        norm: The typical norm of a task's weights; sqrt(d) by default.
        num_prompts: For the fit. The check takes about as many again.
    """
    dims, count = checks.whole_number("dims", dims), checks.whole_number("num_tasks", num_tasks, most=MAX_TASKS)
    layout = sequence_layout(count, num_examples, past_queries=past_queries)
    checks.non_negative("noise_std", noise_std)
    scale = float(checks.positive("norm", dims**0.5 if norm is None else norm))
    num_prompts = checks.whole_number("num_prompts", num_prompts, 256, 2**22)
    key, generator = seeded_key(seed, Stream.CALIBRATION), np.random.default_rng([seed, int(Stream.CALIBRATION)])
    on_layout = functools.partial(errors_on, learner, noise_std=float(noise_std), layout=layout)

    def measure(branch: int, weights: np.ndarray) -> np.ndarray:
        return on_layout(weights, key=jax.random.fold_in(key, branch))

    weights = scale * varied_weights(generator, num_prompts, count, dims)
    low, high = np.quantile(np.linalg.norm(weights, axis=-1), [0.005, 0.995])
    kernel = Kernel(
        **_fitted_arrays(weights, measure(0, weights), scale),  # type: ignore[arg-type]
        dims=dims,
        num_examples=tuple(np.broadcast_to(np.asarray(num_examples), count).astype(int).tolist()),
        noise_std=float(noise_std),
        past_queries=past_queries,
        norms=(float(low), float(high)),
        misses=(),
        fingerprint=fingerprint(learner, dims),
    )
    misses = _checked_misses(kernel, measure, generator, scale, num_prompts // 32)
    if (worst := max(misses, key=lambda one: one.value - one.noise)).value - worst.noise > _LARGE_MISS:
        message = (
            f"The kernel misses this learner by {worst.value:.0%} ({worst.geometries}), where sampling explains "
            f"{worst.noise:.0%}. Measure the layouts that matter with evaluate instead."
        )
        warnings.warn(message, CalibrationWarning, stacklevel=2)
    return dataclasses.replace(kernel, misses=misses)
