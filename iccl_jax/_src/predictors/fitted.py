"""What the predictors that are fitted to a learner share: they hold only where they
were measured.
"""

from typing import Any

import jax
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tasks.tasks import Tasks, has_fixed_weights

_NORM_SLACK = 1.25


class CalibrationWarning(UserWarning):
    """A kernel or a surrogate is far off on the cases that it was checked on."""


class NormOutOfRangeError(InputError):
    """A task's weights are far longer or shorter than any that a predictor was fitted to."""


def direction_remark(kind: str, model: str) -> str:
    """For a model whose training tasks favour some directions, as sparse ones do."""
    return (
        f"{model} was trained on tasks that favour some directions, while a {kind} knows only the "
        "tasks' norms and angles. It predicts for tasks that are turned at random, and may be far "
        "off on those that the model knows."
    )


def agrees(kind: str, name: str, given: Any, own: Any, shown: str) -> Any:
    """Refuses a value that differs from the measured one, or under a trace returns False for it."""
    is_same = checks.array_module(given).allclose(given, own, atol=1e-6, rtol=1e-6)
    if not checks.is_traced(is_same) and not is_same:
        raise InputError(
            f"The {kind} was calibrated with {name} {shown}, and holds for no other. Calibrate "
            "again."
        )
    return is_same


def require_fixed_weights(kind: str, tasks: Tasks) -> None:
    if not has_fixed_weights(tasks):
        raise InputError(
            f"A {kind} predicts only linear tasks with fixed weights and shared inputs. Measure "
            "others with evaluate."
        )


def has_measured_inputs(kind: str, tasks: Tasks, noise_std: float) -> Any:
    same_noise = agrees(kind, "noise_std", tasks.noise_std, noise_std, f"{noise_std:g}")
    return same_noise & agrees(
        kind, "covariance", tasks.covariance, np.eye(tasks.dims), "the identity"
    )


def has_measured_norms(kind: str, tasks: Tasks, seen: tuple[float, float]) -> Any:
    """A trained model is not linear, so nothing is known of it outside the norms that were seen."""
    xp = checks.array_module(weights := tasks.linear_part())
    norms = xp.linalg.norm(
        jax.lax.stop_gradient(weights) if xp is not np else np.asarray(weights), axis=1
    )
    is_within = (norms.min() >= seen[0] / _NORM_SLACK) & (norms.max() <= seen[1] * _NORM_SLACK)
    if not checks.is_traced(is_within) and not is_within:
        raise NormOutOfRangeError(
            f"These tasks have norms from {norms.min():.3g} to {norms.max():.3g}, but the {kind} "
            f"saw {seen[0]:.3g} to {seen[1]:.3g}, and a trained model is not linear. Fit it again "
            "with another norm, or measure the model."
        )
    return is_within
