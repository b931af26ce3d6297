"""Regressing measured errors on the tasks' inner products, so that no prediction can
be negative.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from iccl_jax._src.predictors.kernel import correction_features, gram_features

_STEPS = 4000
_SIGNIFICANCE = 1e-6


class _Regression(NamedTuple):
    """The unconstrained coefficients, the normal matrix, and a root of the coefficients' sandwich
    covariance.
    """

    free: np.ndarray
    normal: np.ndarray
    root: np.ndarray


def _regress(features: np.ndarray, errors: np.ndarray) -> _Regression:
    weights = np.ones(len(errors))
    for _ in range(2):
        # A squared error's spread grows with its mean, so prompts with small errors count for more.
        guess = features @ np.linalg.lstsq(features * weights[:, None], errors * weights)[0]
        weights = 1 / (np.maximum(guess, 0) + 0.5 * errors.mean() + np.finfo(np.float32).tiny)
    design = features * weights[:, None]
    targets = errors * weights
    solver = design @ np.linalg.pinv(design.T @ design, hermitian=True)
    free = targets @ solver
    return _Regression(
        free, design.T @ design, np.linalg.qr(solver * (targets - design @ free)[:, None]).R
    )


def _chosen_regression(grams: np.ndarray, errors: np.ndarray) -> _Regression:
    """Keeps the corrections only if Wald's test clearly finds them."""
    plain = gram_features(grams, np)
    extra = correction_features(grams, np)
    corrected = _regress(np.hstack([plain, extra]), errors)
    count = extra.shape[1]
    root = corrected.root[:, -count:]
    values = corrected.free[-count:]
    is_needed = (
        special.chdtrc(
            count, max(values @ np.linalg.pinv(root.T @ root, hermitian=True) @ values, 0)
        )
        < _SIGNIFICANCE
    )
    return corrected if is_needed else _regress(plain, errors)


def _factor(triangle: np.ndarray, size: int) -> np.ndarray:
    """Returns F such that F F' is the positive semidefinite matrix nearest to a triangle of
    `gram_features`.
    """
    upper = np.zeros((size, size))
    upper[np.triu_indices(size)] = triangle
    values, vectors = np.linalg.eigh((upper + upper.T) / np.where(np.eye(size), 2, 2**0.5))
    return vectors * np.sqrt(np.maximum(values, 0))


def _constrained(regression: _Regression, size: int, triangle: slice) -> np.ndarray:
    """Accelerated projected gradient (Beck and Teboulle 2009), from the unconstrained fit."""

    def projected(coefficients: np.ndarray) -> np.ndarray:
        result = np.maximum(coefficients, 0)
        factor = _factor(coefficients[triangle], size)
        result[triangle] = gram_features(factor @ factor.T, np)[1:]
        return result

    fit = ahead = projected(regression.free)
    descent = regression.normal / np.linalg.norm(regression.normal, 2)
    for step in range(0 if np.allclose(fit, regression.free, atol=1e-12) else _STEPS):
        previous = fit
        fit = projected(ahead - descent @ (ahead - regression.free))
        ahead = fit + step / (step + 3) * (fit - previous)
    return fit


def fitted_arrays(weights: np.ndarray, errors: np.ndarray) -> dict[str, np.ndarray]:
    """Returns a kernel's arrays, from `[prompts, T, d]` weights of about unit norm and
    `[prompts, 2, T]` errors.
    """
    grams = weights @ weights.swapaxes(1, 2)
    count = weights.shape[1]
    # The last task that each feature involves: a task's own query sees no later one.
    last = np.concatenate(
        [[0], np.triu_indices(count)[1], np.triu_indices(count, 1)[1], np.arange(count)]
    )
    plain = (len(last) + 1) // 2
    coefficients = np.zeros((2, count, len(last)))
    factors = np.zeros((2, count, count, count))
    error_factors = np.zeros((2, count, len(last), len(last)))
    for metric, task in np.ndindex(2, count):
        seen = count if metric else task + 1
        regression = _chosen_regression(grams[:, :seen, :seen], errors[:, metric, task])
        used = np.flatnonzero(last < seen)[: len(regression.free)]
        triangle = slice(1, 1 + seen * (seen + 1) // 2)
        coefficients[metric, task, used] = fit = _constrained(regression, seen, triangle)
        factors[metric, task, :seen, :seen] = _factor(fit[triangle], seen)
        error_factors[metric, task][np.ix_(used, used)] = regression.root
    return {
        "constants": coefficients[..., 0],
        "factors": factors,
        "corrections": coefficients[..., plain:],
        "error_factors": error_factors,
    }
