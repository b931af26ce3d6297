"""Pretraining one linear attention layer: by its exact gradient flow, and by Optax on sampled
prompts.
"""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.learners.layers import (
    LayerWeights,
    block_weights,
    linear_self_attention,
    prompt_matrix,
)
from iccl_jax._src.tasks.families import LinearFamily
from iccl_jax._src.tasks.from_family import family_tasks
from iccl_jax._src.tasks.tasks import sample_examples
from iccl_jax._src.theory.pretraining import population_loss

_MAX_SOLVER_STEPS = 2**18


def initial_weights(theta: Numeric, *, scale: Numeric) -> LayerWeights:
    """Returns W(0) and V(0) of Assumption A.1. The theorem needs scale^2 |Gamma|_op sqrt(d) < 2.

    `theta`, `[d, d]`, is scaled so that Theta Theta' has the Frobenius norm 1. The paper asks that
    of Theta itself, and then W and V miss their limits, though their product does not.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> weights = iccl.pretraining.initial_weights(np.eye(2), scale=0.3)
        >>> weights.v.shape
        (3, 3)
    """
    matrix = checks.checked("theta", theta, ndim=(2,))
    outer = matmul(matrix, matrix.T)
    scale = checks.positive("scale", scale, dtype=matrix.dtype)
    return block_weights(
        scale, scale * outer / checks.positive("The norm of theta", jnp.linalg.norm(outer))
    )


def gradient_flow(
    times: Numeric, w: Numeric, v: Numeric, covariance: Numeric, *, train_length: Numeric
) -> LayerWeights:
    """Integrates the gradient flow of `population_loss` from W and V, and returns both at each of
    `times`.

    `times` is a rising vector. In float64 the result is good to about 1e-9, and in float32 to 1e-4.

    Args:
        times: When to read the flow.
        w: W, `[d + 1, d + 1]`.
        v: V, likewise.
        covariance: The inputs' covariance.
        train_length: N, the examples in a pretraining prompt.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> weights = iccl.pretraining.initial_weights(np.eye(2), scale=0.3)
        >>> path = iccl.pretraining.gradient_flow([0, 50], *weights, np.eye(2), train_length=3)
        >>> round(float(path.w[-1, -1, -1] * path.v[-1, 0, 0]), 2)  # 1 / Gamma
        0.5
    """
    start = LayerWeights(*checks.layer_matrices(w=w, v=v))
    times = checks.non_negative("times", times, ndim=(1,), dtype=start.w.dtype)
    if not len(times) or (not checks.is_traced(times) and (jnp.diff(times) < 0).any()):
        raise InputError("times must hold at least one time, in rising order.")
    matrix = checks.symmetric_matrix("covariance", covariance, len(start.w) - 1, start.w.dtype)
    path, succeeded = _integrate(
        times, start, matrix, checks.checked_train_length(train_length, matrix.dtype)
    )
    if not checks.is_traced(succeeded) and not succeeded:
        raise InputError(
            f"The flow needs over {_MAX_SOLVER_STEPS:,} steps. Shorten times, or rescale the "
            "covariance."
        )
    return jax.tree.map(lambda leaf: checks.nan_unless(succeeded, leaf), path)


@light_jit
def _integrate(
    times: Array, start: LayerWeights, covariance: Array, length: Array
) -> tuple[LayerWeights, Array]:
    descent = jax.grad(
        lambda weights: -population_loss(weights.w, weights.v, covariance, train_length=length)
    )
    tolerance = 1e-11 if start.w.dtype == jnp.float64 else 1e-6
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda _time, weights, _args: descent(weights)),
        diffrax.Tsit5(),
        t0=jnp.zeros_like(times[0]),
        t1=times[-1],
        dt0=None,
        y0=start,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
        max_steps=_MAX_SOLVER_STEPS,
        throw=False,
    )
    return solution.ys, solution.result == diffrax.RESULTS.successful


def descend(
    key: PRNGKeyArray,
    loss: Callable[[Any, PRNGKeyArray], Array],
    start: Any,
    optimizer: optax.GradientTransformation,
    steps: int,
) -> tuple[Any, Any]:
    """Minimises `loss(parameters, key)`.

    Returns the last parameters, and those from before every step.
    """

    def step(state: tuple[Any, Any], key: PRNGKeyArray) -> tuple[Any, Any]:
        parameters, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(parameters, key), moments)
        return (optax.apply_updates(parameters, updates), moments), parameters

    (end, _), path = jax.lax.scan(
        step, (start, optimizer.init(start)), jax.random.split(key, steps)
    )
    return end, path


def train_layer(
    key: PRNGKeyArray,
    w: Numeric,
    v: Numeric,
    covariance: Numeric,
    *,
    train_length: int,
    steps: int = 2000,
    batch_size: int = 256,
    learning_rate: Numeric = 0.02,
) -> LayerWeights:
    """Trains every entry of the literal layer from W and V on sampled prompts, by SGD with
    momentum.

    The rate falls linearly to 0. Its default suits a covariance with eigenvalues near 1.

    Args:
        key: The source of all randomness.
        w: W, `[d + 1, d + 1]`.
        v: V, likewise.
        covariance: The inputs' covariance.
        train_length: N, the examples in a pretraining prompt.
        steps: The number of steps.
        batch_size: Prompts in a step.
        learning_rate: The first rate.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> weights = iccl.pretraining.initial_weights(np.eye(2), scale=0.3)
        >>> trained = iccl.pretraining.train_layer(
        ...     jax.random.key(0), *weights, np.eye(2), train_length=3, steps=10
        ... )
        >>> trained.v.shape
        (3, 3)
    """
    start = LayerWeights(*checks.layer_matrices(w=w, v=v))
    matrix = checks.symmetric_matrix("covariance", covariance, len(start.w) - 1, start.w.dtype)
    sizes = {"train_length": train_length, "steps": steps, "batch_size": batch_size}
    rate = checks.positive("learning_rate", learning_rate, dtype=matrix.dtype)
    return _train(
        key, start, matrix, rate, *(checks.whole_number(name, size) for name, size in sizes.items())
    )


@functools.partial(light_jit, static_argnames=("length", "steps", "batch"))
def _train(
    key: PRNGKeyArray,
    start: LayerWeights,
    covariance: Array,
    rate: Array,
    length: int,
    steps: int,
    batch: int,
) -> LayerWeights:
    tasks = family_tasks(LinearFamily(), num_tasks=1, dims=len(covariance), covariance=covariance)

    def loss(weights: LayerWeights, key: PRNGKeyArray) -> Array:
        def error(key: PRNGKeyArray) -> Array:
            xs, ys = sample_examples(key, tasks, length + 1)
            return (
                linear_self_attention(
                    prompt_matrix(xs, ys.at[-1].set(0)), *weights, normalizer=length
                )[-1, -1]
                - ys[-1]
            )

        return jnp.mean(jax.vmap(error)(jax.random.split(key, batch)) ** 2) / 2

    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.sgd(lambda step: rate * (1 - step / steps), momentum=0.5),
    )
    return descend(key, loss, start, optimizer, steps)[0]
