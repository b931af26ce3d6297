"""What is known of one linear task's weights, and how a point changes that."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from iccl_jax._src.base.linalg import matmul


class Posterior(NamedTuple):
    """A Gaussian with the covariance `root root'`.

    That form stays positive in float32 at small noise.
    """

    mean: Array
    root: Array


def log_likelihood(task: Posterior, x: Array, y: Array, noise_std: Array) -> Array:
    """Up to a constant."""
    variance = jnp.sum(matmul(x, task.root) ** 2) + noise_std**2
    return -(jnp.log(variance) + (y - matmul(task.mean, x)) ** 2 / variance) / 2


def updated(task: Posterior, x: Array, y: Array, noise_std: Array) -> Posterior:
    """Potter's square-root form of the Kalman update."""
    projected = matmul(x, task.root)
    variance = jnp.sum(projected**2) + noise_std**2
    gain = matmul(task.root, projected) / variance
    damping = 1 / (1 + noise_std / jnp.sqrt(variance))
    return Posterior(
        task.mean + gain * (y - matmul(task.mean, x)),
        task.root - damping * jnp.outer(gain, projected),
    )
