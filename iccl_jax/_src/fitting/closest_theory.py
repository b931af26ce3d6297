"""The values of a predictor's fields at which it comes nearest to a learner's measured errors."""

import itertools
from collections.abc import Mapping

import jax
import numpy as np

from iccl_jax._src.fitting.calibration import predicted_errors
from iccl_jax._src.predictors.predictor import Predictor
from iccl_jax._src.predictors.tunable import with_values

DELTA_GRID = {
    "rate": np.geomspace(0.02, 1.9, 40),
    "decay": 1 - np.append(0, np.geomspace(1e-3, 0.3, 19)),
}


def closest(
    predictor: Predictor,
    grid: Mapping[str, np.ndarray],
    weights: np.ndarray,
    noise_std: float,
    examples: int,
    measured: np.ndarray,
) -> Predictor:
    """`measured` is the generalization of `[sequences, T, d]` weights.

    The summed absolute error decides.
    """

    def miss(values: jax.Array) -> jax.Array:
        varied = with_values(predictor, **dict(zip(grid, values, strict=True)))
        return abs(predicted_errors(varied, weights, noise_std, examples)[:, 0] - measured).sum()

    points = np.array(list(itertools.product(*grid.values())))
    best = points[np.nanargmin(jax.jit(lambda points: jax.lax.map(miss, points))(points))]
    return with_values(predictor, **dict(zip(grid, best, strict=True)))
