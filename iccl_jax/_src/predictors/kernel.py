"""A measured kernel: a learner's error as a linear function of the tasks' inner products.

    error at query t = c_t + sum_sr K_t[s, r] (w_s . w_r)

That is exact for a learner that is linear in the labels and blind to rotations. For any other it
approximates the error averaged over rotations, within the norms that the calibration saw. Where the
measurements clearly depart from it, two kinds of corrections are added: a step for each pair of
tasks, as a learner that detects changes has, and each task's norm to the fourth power.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.predictors.fitted import (
    agrees,
    has_measured_inputs,
    has_measured_norms,
    require_fixed_weights,
)
from iccl_jax._src.predictors.predictor import Estimate, HeldOutError, Predictor, Scope
from iccl_jax._src.tasks.tasks import Tasks

ARRAYS = ("constants", "factors", "corrections", "error_factors")
_STATIC = {"static": True}
# A step is half way up where two tasks of the typical norm are 18 degrees apart.
_STEP_WIDTH = 0.1


def gram_features(gram: Any, xp: Any = jnp) -> Any:
    """Returns 1 and the Gram matrix's upper triangle, scaled so that inner products of matrices are
    kept.
    """
    rows, columns = np.triu_indices(gram.shape[-1])
    entries = gram[..., rows, columns] * xp.broadcast_to(
        xp.where(rows == columns, 1, 2**0.5), (*gram.shape[:-2], len(rows))
    )
    return xp.concatenate([xp.ones_like(entries[..., :1]), entries], axis=-1).astype(gram.dtype)


def correction_features(gram: Any, xp: Any = jnp) -> Any:
    """Returns the steps and the fourth powers, none of them negative.

    `gram` is in units of the typical norm.
    """
    rows, columns = np.triu_indices(gram.shape[-1], 1)
    squares = xp.einsum("...ii->...i", gram)
    distances = xp.abs(squares[..., rows] + squares[..., columns] - 2 * gram[..., rows, columns])
    return xp.concatenate([distances / (distances + _STEP_WIDTH), squares**2], axis=-1)


@formula_jit
def _estimate(
    weights: Array,
    norm: float,
    valid: Array,
    constants: Array,
    factors: Array,
    corrections: Array,
    error_factors: Array,
) -> Estimate:
    weights = weights / norm
    gram = matmul(weights, weights.T)
    quadratic = jnp.sum(einsum("tsk,sd->tkd", factors, weights) ** 2, axis=(1, 2))
    extra = correction_features(gram)
    total = constants + quadratic + matmul(corrections, extra)
    variance = jnp.sum(matmul(error_factors, jnp.append(gram_features(gram), extra)) ** 2, axis=-1)
    error = jnp.sqrt(variance + jnp.finfo(variance.dtype).tiny)
    return Estimate(checks.nan_unless(valid, total), checks.nan_unless(valid, error))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Kernel(Predictor):
    """Predicts one learner's errors in one layout. Make it with `calibrate`, or `load_kernel`.

    Attributes:
        constants: c, for generalization and for the final error.
        factors: F with K = F F', so that no prediction is negative.
        corrections: The weights of the corrections, which are 0 where the measurements do not call
            for them.
        error_factors: The root of the covariance of the fitted coefficients.
        norm: The typical norm of a task, which is the unit of the weights in all these.
        norms: The least and the greatest typical norm of a task in the calibration.
        misses: Its own check, on rotated and on fixed weights.
        fingerprint: A digest of the learner.
    """

    constants: Float[Array, "2 T"]
    factors: Float[Array, "2 T T T"]
    corrections: Float[Array, "2 T corrections"]
    error_factors: Float[Array, "2 T features features"]
    dims: int = dataclasses.field(metadata=_STATIC)
    num_examples: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    noise_std: float = dataclasses.field(metadata=_STATIC)
    past_queries: str = dataclasses.field(metadata=_STATIC)
    norm: float = dataclasses.field(metadata=_STATIC)
    norms: tuple[float, float] = dataclasses.field(metadata=_STATIC)
    misses: tuple[HeldOutError, ...] = dataclasses.field(metadata=_STATIC)
    fingerprint: str = dataclasses.field(metadata=_STATIC)

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns the error at each task's own query."""
        return self._predict(0, tasks, num_examples)

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns the error on each task at a query after all tasks."""
        return self._predict(1, tasks, num_examples)

    @property
    def description(self) -> str:
        return f"the calibrated kernel of the learner {self.fingerprint}"

    @property
    def scope(self) -> Scope:
        return Scope(
            dims=self.dims,
            num_examples=self.num_examples,
            noise_std=self.noise_std,
            learner=self.fingerprint,
            held_out_errors=self.misses,
        )

    def _applies(self, tasks: Tasks, num_examples: Numeric) -> Array:
        """Refuses what the calibration did not measure, or under a trace returns False for it."""
        require_fixed_weights("kernel", tasks)
        if (len(tasks), tasks.dims) != (len(self.num_examples), self.dims):
            raise InputError(
                f"The kernel was calibrated for {len(self.num_examples)} tasks at d={self.dims}, "
                f"but these are {len(tasks)} at d={tasks.dims}. Calibrate again."
            )
        counts = checks.real_array("num_examples", num_examples)
        checks.per_task("num_examples", counts, len(tasks))
        own = np.array(self.num_examples), ",".join(map(str, self.num_examples))
        return agrees("kernel", "num_examples", counts, *own) & has_measured_inputs(
            "kernel", tasks, self.noise_std
        )

    def _predict(self, metric: int, tasks: Tasks, num_examples: Numeric) -> Estimate:
        valid = self._applies(tasks, num_examples)
        weights = tasks.linear_part()
        valid &= has_measured_norms("kernel", tasks, self.norms)
        xp = checks.array_module(self.constants)
        arrays = [xp.asarray(getattr(self, name), weights.dtype)[metric] for name in ARRAYS]
        return _estimate(weights, self.norm, valid, *arrays)
