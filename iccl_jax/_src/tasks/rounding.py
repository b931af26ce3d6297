"""Tasks that float32 cannot hold, such as an end year minus a start year.

Where labels are small differences of large features, a label's power w' E[x x'] w is a sum of terms
that cancel.
"""

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tasks.tasks import Tasks

_TOLERATED = 1e-3


def require_digits(tasks: Tasks) -> None:
    """Refuses tasks whose closed forms rounding may move by over a thousandth.

    Traced ones cannot be checked.
    """
    own = tasks.own_moments
    arrays = tasks.linear_part(), tasks.covariance if own is None else own, tasks.noise_std
    if any(map(checks.is_traced, arrays)) or (own is None and checks.is_diagonal(tasks.covariance)):
        return
    weights, moments, noise = (np.asarray(array, float) for array in arrays)
    rows = weights[:, None, :]
    columns = weights[:, :, None]
    power = np.max(abs(rows @ moments @ columns).ravel() + noise**2)
    rounding = np.finfo(tasks.covariance.dtype).eps * np.max(
        abs(rows) @ abs(moments) @ abs(columns)
    )
    if rounding > _TOLERATED * power:
        raise InputError(
            "These tasks' labels are small differences of large features, so "
            f"{tasks.covariance.dtype} loses their digits in any closed form. Centre the features "
            "with `intercept`, or in Python enable JAX's float64."
        )
