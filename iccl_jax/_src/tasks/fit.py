"""Linear tasks fitted to a user's samples, in float64."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import DataWarning, InputError
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.rows import checked_rows
from iccl_jax._src.tasks.tasks import FittedTasks, Tasks, shared_fields, task_matrix

_SINGULAR = 1e12
_ILL_CONDITIONED = 1e4


def _checked_samples(
    name: str, xs: Numeric, ys: Numeric, intercept: bool
) -> tuple[np.ndarray, np.ndarray]:
    inputs, labels = checked_rows(name, xs, ys)
    rows, dims = inputs.shape
    if rows <= dims + intercept:
        unknowns = f"{dims} weights{', an intercept' if intercept else ''} and a noise level"
        raise InputError(
            f"{name} has {rows} rows, but {unknowns} need at least {dims + intercept + 1}."
        )
    if intercept:
        # Rounding must not leave a constant feature a little off 0, where it would get a weight.
        return np.where(
            np.ptp(inputs, axis=0) > 0, inputs - inputs.mean(axis=0), 0
        ), labels - labels.mean()
    return inputs, labels


def _column_norms(rows: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(rows, axis=0)
    return np.where(norms > 0, norms, 1)


def _needs_intercept(inputs: np.ndarray, labels: np.ndarray, residuals: np.ndarray) -> bool:
    """Whether an intercept would shrink the residuals by a tenth, and by far more than chance (p of
    about 1e-5).
    """
    design = np.column_stack([inputs, np.ones(len(inputs))])
    design /= _column_norms(design)
    without = np.linalg.norm(residuals)
    freedom = len(design) - design.shape[1]
    if freedom == 0 or without <= 1e-6 * np.linalg.norm(labels):
        return False
    remaining = np.linalg.norm(residuals - design @ np.linalg.lstsq(design, residuals)[0])
    return bool(remaining < without * min(0.9, 1e-5 ** (1 / freedom)))


def has_offset(inputs: np.ndarray, labels: np.ndarray) -> bool:
    scaled = inputs / _column_norms(inputs)
    is_fittable = len(inputs) > inputs.shape[1]
    return is_fittable and _needs_intercept(
        inputs, labels, labels - scaled @ np.linalg.lstsq(scaled, labels)[0]
    )


def _check_conditioning(name: str, inputs: np.ndarray, features: Sequence[str]) -> None:
    _, values, vectors = np.linalg.svd(inputs / _column_norms(inputs), full_matrices=False)
    if values[0] ** 2 < _ILL_CONDITIONED * values[-1] ** 2:
        return
    involved = ", ".join(
        features[int(index)]
        for index in np.flatnonzero(abs(vectors[-1]) > 0.1 * abs(vectors[-1]).max())
    )
    if values[0] ** 2 >= _SINGULAR * values[-1] ** 2:
        raise InputError(
            f"The inputs of {name} are singular: a combination of {involved} is 0 in every row, "
            "so its weights cannot be fitted. Drop a feature that is all zeros, a copy, or a sum "
            "of others."
        )
    message = (
        f"The inputs of {name} are ill-conditioned (condition number "
        f"{(values[0] / values[-1]) ** 2:.1e}): {involved} nearly determine each other, so their "
        "weights are unreliable. Drop one, centre the features, or add rows."
    )
    warnings.warn(message, DataWarning, stacklevel=3)


def _inputs_differ(inputs: Sequence[np.ndarray]) -> bool:
    """Whether the tasks' second moments plainly differ: far beyond chance, and by more than mildly
    heavy tails give.

    This is Box's (1949) likelihood ratio, against its exact mean and variance for Gaussian inputs.
    """
    from scipy import special  # Slow to import, and a plan from weights does without it.

    dims = inputs[0].shape[1]
    counts = np.array([len(rows) for rows in inputs], float)

    def log_det_moments(count: float) -> tuple[float, float]:
        halves = (count - np.arange(dims)) / 2
        return special.digamma(halves).sum() + dims * np.log(2 / count), special.polygamma(
            1, halves
        ).sum()

    moments = np.stack([rows.T @ rows / len(rows) for rows in inputs])
    means, variances = np.transpose([log_det_moments(count) for count in counts])
    pooled_mean, pooled_variance = log_det_moments(counts.sum())
    pooled = np.average(moments, axis=0, weights=counts)
    with np.errstate(invalid="ignore"):
        gaps = np.linalg.slogdet(pooled)[1] - pooled_mean - (np.linalg.slogdet(moments)[1] - means)
    excess = counts @ gaps
    spread = np.sqrt(max(counts**2 @ variances - counts.sum() ** 2 * pooled_variance, 0))
    return bool(excess > 5 * spread and excess > 0.1 * counts.sum())


def _fitted_weights(
    inputs: np.ndarray, labels: np.ndarray, intercept: bool
) -> tuple[np.ndarray, float]:
    """Returns the weights, and the noise's standard deviation."""
    norms = _column_norms(inputs)
    solution, _, rank, _ = np.linalg.lstsq(inputs / norms, labels)
    residuals = labels - inputs @ (solution / norms)
    return solution / norms, float(
        np.linalg.norm(residuals) / np.sqrt(len(inputs) - rank - intercept)
    )


def fit_tasks(
    xs: Sequence[Numeric],
    ys: Sequence[Numeric],
    *,
    task_names: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
    intercept: bool | None = None,
    own_inputs: bool | None = None,
) -> Tasks:
    """Returns linear tasks whose weights and noise are least-squares fits to samples.

    It cannot be traced.

    The tasks' inputs are Gaussian: `data_tasks` has the rows themselves.

    Args:
        xs: One `[rows, d]` array for each task, with more rows than d.
        ys: One `[rows]` array for each task.
        task_names: Used in messages.
        feature_names: Used in messages.
        intercept: Centre each task's xs and ys first, which gives the weights and noise of a fit
            with an intercept. The tasks then describe the centred data. By default, where some
            target plainly has an offset.
        own_inputs: Give each task the mean and the covariance of its own inputs, which may then be
            singular. Otherwise they share the second moment of all inputs together. By default,
            where they plainly differ.

    Examples:
        >>> tasks = fit_tasks([[[1.0], [2.0]], [[2.0], [1.0]]], [[2.0, 4.0], [-2.0, -1.0]])
        >>> len(tasks), tasks.dims
        (2, 1)
    """
    if len(xs) != len(ys) or len(xs) == 0:
        raise InputError(
            f"xs and ys must each hold one array a task, but hold {len(xs)} and {len(ys)}."
        )
    given = [] if task_names is None else list(task_names)
    if 0 < len(given) < len(xs):
        raise InputError(
            f"task_names must name each of {len(xs)} tasks, but has {len(given)} names."
        )
    names = [f"task {name}" for name in given[: len(xs)] or range(len(xs))]
    if intercept is None:
        intercept = any(has_offset(*rows) for rows in map(checked_rows, names, xs, ys))
    inputs, labels = zip(*map(_checked_samples, names, xs, ys, [intercept] * len(xs)), strict=True)
    dims = inputs[0].shape[1]
    for name, rows in zip(names, inputs, strict=True):
        if rows.shape[1] != dims:
            raise InputError(
                f"xs of {name} has {rows.shape[1]} features, but that of {names[0]} has {dims}."
            )
    fits = [
        _fitted_weights(rows, targets, intercept)
        for rows, targets in zip(inputs, labels, strict=True)
    ]
    weights, noise = map(np.array, zip(*fits, strict=True))
    if _inputs_differ(inputs) if own_inputs is None else own_inputs:
        # On a task's own inputs, weights that its rows leave open change no label.
        covariances = np.stack([np.atleast_2d(np.cov(rows.T, bias=True)) for rows in inputs])
        means = np.stack([rows.mean(axis=0) * (not intercept) for rows in inputs])
        own: Any = linear_tasks(weights, covariance=covariances, noise_std=noise, input_mean=means)
        return dataclasses.replace(own, is_fitted=True)
    features = (
        [f"feature {index}" for index in range(dims)]
        if feature_names is None
        else list(feature_names)
    )
    for name, rows in zip(names, inputs, strict=True):
        _check_conditioning(name, rows, features)
    pooled = np.sum([rows.T @ rows for rows in inputs], axis=0) / sum(map(len, inputs))
    matrix = task_matrix("weights", weights)
    return FittedTasks(weights=matrix, **shared_fields(pooled, noise, matrix.shape, matrix.dtype))
