"""Every closed form under `jit(vmap(grad(...)))`, over 4,096 covariances at d = 20.

Each runs in a process of its own with a time limit, because a fault here shows as a hang.
"""

import subprocess
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp

import iccl_jax as iccl

COVARIANCES = 4096
DIMS = 20
EXAMPLES = 30
SECONDS = 300
LAYER = iccl.one_layer(train_length=40)
WEIGHTS = jax.random.normal(jax.random.key(0), (3, DIMS))


def linear(covariance: jax.Array) -> iccl.Tasks:
    return iccl.linear_tasks(WEIGHTS, covariance=covariance, noise_std=0.1)


def all_errors(predictor: iccl.Predictor, tasks: iccl.Tasks, examples: int = EXAMPLES) -> jax.Array:
    return (
        predictor.generalization(tasks, examples).total
        + predictor.final_error(tasks, examples).total
    )


def from_moments(covariance: jax.Array) -> iccl.Tasks:
    return iccl.moment_tasks(WEIGHTS, jnp.stack([covariance] * 3), 100.0, covariance=covariance)


def pretraining_loss(covariance: jax.Array) -> jax.Array:
    weights = iccl.layers.optimal_weights(covariance, train_length=40)
    return iccl.pretraining.population_loss(*weights, covariance, train_length=40)


FORMS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "one_layer": lambda c: (
        all_errors(LAYER, linear(c)) + LAYER.forgetting(linear(c), EXAMPLES).total
    ),
    "one_layer, decayed": lambda c: all_errors(
        iccl.one_layer(train_length=40, decay=0.9), linear(c)
    ),
    "one_layer, by train_covariance": lambda c: all_errors(
        iccl.one_layer(train_length=40, train_covariance=c), iccl.linear_tasks(WEIGHTS)
    ),
    "one_layer, own inputs": lambda c: all_errors(
        iccl.one_layer(train_length=40, train_covariance=c), linear(jnp.stack([c, 2 * c, 3 * c]))
    ),
    "one_layer, cues": lambda c: all_errors(LAYER, iccl.with_cues(linear(c))),
    "one_layer, random weights": lambda c: all_errors(
        LAYER, iccl.prior_tasks(WEIGHTS, covariance=c)
    ),
    "one_layer, ReLU": lambda c: all_errors(
        LAYER, iccl.relu_tasks(WEIGHTS[None], jnp.ones((1, 3)), covariance=c)
    ),
    "one_layer, moments": lambda c: all_errors(LAYER, from_moments(c)),
    "mean_final_error": lambda c: LAYER.mean_final_error(linear(c), EXAMPLES).total,
    "forgetting_sources": lambda c: LAYER.forgetting_sources(linear(c), EXAMPLES).total,
    "unmasked_error": lambda c: iccl.unmasked_error(linear(c), EXAMPLES, train_length=40).total,
    "best_token_weights": lambda c: (
        iccl.best_token_weights(linear(c), EXAMPLES, train_length=40).risk.total
    ),
    "final_error_floor": lambda c: iccl.final_error_floor(linear(c)),
    "stationary_train_lengths": lambda c: jnp.tanh(
        iccl.stationary_train_lengths(linear(c), EXAMPLES)
    ),
    "pooled_least_squares": lambda c: all_errors(iccl.pooled_least_squares(), linear(c)),
    "delta_layer, plain keys": lambda c: all_errors(
        iccl.delta_layer(0.01, normalized=False), linear(c), 4
    ),
    "delta_layer": lambda c: all_errors(iccl.delta_layer(0.5), linear(c), 1),
    "population_loss": pretraining_loss,
}


def run(name: str) -> None:
    roots = jax.random.normal(jax.random.key(1), (COVARIANCES, DIMS, DIMS))
    covariances = roots @ roots.mT / DIMS + jnp.eye(DIMS)
    start = time.perf_counter()
    gradients = jax.jit(jax.vmap(jax.grad(lambda covariance: FORMS[name](covariance).sum())))(
        covariances
    )
    print(
        f"{time.perf_counter() - start:.1f} s, {float(jnp.isfinite(gradients).mean()):.0%} finite"
    )


def main() -> int:
    failures = 0
    for name in FORMS:
        try:
            done = subprocess.run(
                [sys.executable, __file__, name], capture_output=True, text=True, timeout=SECONDS
            )
            outcome = (
                done.stdout.strip()
                if done.returncode == 0
                else f"FAILED: {done.stderr.strip()[-200:]}"
            )
        except subprocess.TimeoutExpired:
            outcome = f"FAILED: no result in {SECONDS} s"
        failures += outcome.startswith("FAILED")
        print(f"{name:<32}{outcome}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1]) if sys.argv[1:] else main())
