import jax
import numpy as np
import pytest
from support import assert_within_errors, normal_quadrature, random_covariance

import iccl_jax as iccl
from iccl_jax import layers, pretraining


def test_the_population_loss_by_exact_quadrature(x64, rng):
    covariance = random_covariance(rng, 2)
    (w, v) = rng.normal(size=(2, 3, 3))
    nodes, weights = normal_quadrature(8, order=4)

    def error(node):
        xs = node[:6].reshape(3, 2) @ np.linalg.cholesky(covariance).T
        ys = xs @ node[6:]
        return (
            layers.linear_self_attention(
                layers.prompt_matrix(xs, ys.at[-1].set(0)), w, v, normalizer=2
            )[-1, -1]
            - ys[-1]
        )

    expected = weights @ jax.jit(jax.vmap(error))(nodes) ** 2 / 2
    np.testing.assert_allclose(
        pretraining.population_loss(w, v, covariance, train_length=2), expected, rtol=1e-10
    )


def test_the_flow_reaches_the_theorems_limits(x64, rng):
    covariance = random_covariance(rng, 4)
    start = pretraining.initial_weights(rng.normal(size=(4, 4)), scale=0.3)
    path = pretraining.gradient_flow([0.0, 200.0], *start, covariance, train_length=10)
    for reached, first, limit in zip(
        path, start, layers.optimal_weights(covariance, train_length=10), strict=True
    ):
        np.testing.assert_allclose(reached, [first, limit], atol=1e-6)


@pytest.mark.slow
def test_optax_closes_the_chain_from_pretraining_to_forgetting(rng):
    covariance = random_covariance(rng, 3)
    start = pretraining.initial_weights(np.eye(3), scale=0.3)
    w, v = pretraining.train_layer(jax.random.key(0), *start, covariance, train_length=10)
    inverse = np.linalg.inv(iccl.regularized_covariance(covariance, train_length=10))
    assert np.linalg.norm(w[-1, -1] * v[:-1, :-1] - inverse) < 0.02 * np.linalg.norm(inverse)
    tasks = iccl.linear_tasks(rng.normal(size=(3, 3)), covariance=covariance)
    found = iccl.evaluate(
        {"": iccl.linear_attention(w, v)}, tasks, 6, num_prompts=4096, transfer=False
    ).by_task
    for name in ("generalization", "forgetting"):
        exact = getattr(iccl, name)(tasks, 6, train_length=10).total
        assert_within_errors(found[name][0], found[f"{name}_se"][0], exact)
