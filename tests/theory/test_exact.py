"""Every closed form against the literal layers, by Gaussian quadrature that is exact for these
polynomials.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal_quadrature, random_covariance

import iccl_jax as iccl
from iccl_jax import layers

pytestmark = pytest.mark.usefixtures("x64")


def literal_predictions(weights, covariance, noise, counts, attend):
    """Returns each task's prediction at its own query and at the end, the targets, and the nodes'
    weights.

    Every query is the same vector, as Theorem 4.4 has it.
    """
    dims = weights.shape[1]
    task = np.repeat(np.arange(len(counts)), counts)
    nodes, mass = normal_quadrature((len(task) + 1) * dims + len(task) * bool(noise.any()))
    inputs = (
        nodes[:, : (len(task) + 1) * dims].reshape(len(nodes), -1, dims)
        @ np.linalg.cholesky(covariance).T
    )
    xs = inputs[:, :-1]
    query = inputs[:, -1]
    ys = np.einsum("npd,pd->np", xs, weights[task]) + (
        noise[task] * nodes[:, -len(task) :] if noise.any() else 0
    )
    is_query = np.concatenate([[False] * count + [True] for count in counts] + [[True]])
    all_xs = np.repeat(query[:, None], len(is_query), axis=1)
    all_ys = np.zeros((len(nodes), len(is_query)))
    all_xs[:, ~is_query] = xs
    all_ys[:, ~is_query] = ys
    outputs = np.asarray(
        jax.jit(jax.vmap(lambda x, y: attend(layers.prompt_matrix(x, y))[-1]))(all_xs, all_ys)
    )
    return outputs[:, is_query][:, :-1], outputs[:, -1:], query @ weights.T, mass


@pytest.mark.parametrize(
    ("dims", "counts", "noise", "decay", "shifted"),
    [
        (2, [1, 1, 1], [0, 0, 0], 1.0, False),
        (2, [2, 0, 1], [0, 0, 0], 0.7, True),
        (2, [1, 1], [0.5, 0.2], 1.0, True),
        (1, [2, 2], [0.3, 1.0], 0.9, False),
    ],
)
def test_masked_layer(rng, dims, counts, noise, decay, shifted):
    weights = rng.normal(size=(len(counts), dims))
    covariance = random_covariance(rng, dims)
    noise = np.array(noise, float)
    trained_on = random_covariance(rng, dims) if shifted else None
    optimum = layers.optimal_weights(
        covariance if trained_on is None else trained_on, train_length=7
    )
    own, final, targets, mass = literal_predictions(
        weights,
        covariance,
        noise,
        counts,
        lambda p: layers.masked_linear_self_attention(p, *optimum, decay=decay),
    )
    tasks = iccl.linear_tasks(weights, covariance=covariance, noise_std=noise)
    options = {"train_length": 7, "decay": decay, "train_covariance": trained_on}
    for closed_form, errors, extra in [
        (iccl.generalization, own - targets, noise**2),
        (iccl.final_error, final - targets, noise**2),
        (iccl.forgetting, final - own, 0),
    ]:
        np.testing.assert_allclose(
            closed_form(tasks, counts, **options).total, mass @ errors**2 + extra, rtol=1e-10
        )


def test_named_parts_are_the_mean_and_the_spread_of_the_prediction(rng):
    weights = rng.normal(size=(3, 1))
    covariance = np.array([[1.7]])
    optimum = layers.optimal_weights(covariance, train_length=5)
    own, final, targets, mass = literal_predictions(
        weights,
        covariance,
        np.zeros(3),
        [2, 1, 2],
        lambda p: layers.masked_linear_self_attention(p, *optimum),
    )
    tasks = iccl.linear_tasks(weights, covariance=covariance)
    layer = iccl.one_layer(train_length=5)

    def squared_mean(errors):  # In one dimension an error is a slope times the query.
        return (mass @ (errors * targets)) ** 2 / (mass @ targets**2)

    np.testing.assert_allclose(
        layer.generalization(tasks, [2, 1, 2]).bias, squared_mean(own - targets), rtol=1e-10
    )
    forgetting = layer.forgetting(tasks, [2, 1, 2])
    np.testing.assert_allclose(
        forgetting.intra_task + forgetting.inter_task, squared_mean(final - own), rtol=1e-10
    )
    increase = mass @ ((final - targets) ** 2 - (own - targets) ** 2)
    np.testing.assert_allclose(layer.error_increase(tasks, [2, 1, 2]).total, increase, rtol=1e-10)


def test_unmasked_layer(rng):
    weights = rng.normal(size=(3, 2))
    covariance = random_covariance(rng, 2)
    optimum = layers.optimal_weights(covariance, train_length=9)
    own, _, targets, mass = literal_predictions(
        weights,
        covariance,
        np.zeros(3),
        [1, 1, 1],
        lambda p: layers.linear_self_attention(p, *optimum, normalizer=1),
    )
    closed_form = iccl.unmasked_error(
        iccl.linear_tasks(weights, covariance=covariance), 1, train_length=9
    )
    np.testing.assert_allclose(closed_form.total, mass @ (own - targets) ** 2, rtol=1e-10)


def test_corollaries_follow_the_printed_sums(rng):
    count = 4
    examples = 3
    weights = rng.normal(size=(4, 3))
    covariance = random_covariance(rng, 3)
    inverse = np.linalg.inv((1 + 1 / 6) * covariance + np.trace(covariance) / 6 * np.eye(3))
    means = weights @ covariance
    gram = examples**2 * means @ inverse @ covariance @ inverse @ means.T
    tasks = iccl.linear_tasks(weights, covariance=covariance)
    layer = iccl.one_layer(train_length=6)
    sources = layer.forgetting_sources(tasks, examples)
    forgetting = layer.forgetting(tasks, examples)
    for t in range(count):
        past = np.arange(count) <= t
        c = 1 / (count * (examples + 1) + 1) - past / ((t + 1) * (examples + 1))
        np.testing.assert_allclose(forgetting.intra_task[t], c**2 @ np.diag(gram), rtol=1e-10)
        np.testing.assert_allclose(
            sources.cross[t], 2 * (c * past) @ gram @ (c * ~past), atol=1e-10
        )
    split = layer.mean_final_error(tasks, examples)
    centred = weights - weights.mean(axis=0)
    np.testing.assert_allclose(
        split.spread, np.trace(centred @ covariance @ centred.T) / count, rtol=1e-10
    )
    np.testing.assert_allclose(
        split.variance + split.offset + split.spread,
        layer.final_error(tasks, examples).total.mean(),
    )
    np.testing.assert_allclose(forgetting.mean().total, forgetting.total.mean())


def test_limits(rng):
    weights = rng.normal(size=(4, 3))
    tasks = iccl.linear_tasks(weights)
    layer = iccl.one_layer(train_length=np.inf)
    running = np.cumsum(weights, axis=0) / np.arange(1, 5)[:, None]
    np.testing.assert_allclose(
        layer.generalization(tasks, np.inf).total, ((running - weights) ** 2).sum(1), atol=1e-10
    )
    np.testing.assert_allclose(
        layer.forgetting(tasks, np.inf).total, ((running - running[-1]) ** 2).sum(1), atol=1e-10
    )
    np.testing.assert_allclose(layer.generalization(tasks, 0).total, (weights**2).sum(1))


def test_transfer_compares_with_a_prompt_of_one_task(rng):
    tasks = iccl.linear_tasks(rng.normal(size=(3, 2)), noise_std=[0.1, 0.5, 0])
    counts = [2, 5, 3]
    options = {"train_length": 4, "decay": 0.8}
    alone = [
        iccl.generalization(task, count, **options).total[0]
        for task, count in zip(tasks, counts, strict=True)
    ]
    expected = np.array(alone) - iccl.generalization(tasks, counts, **options).total
    np.testing.assert_allclose(iccl.transfer(tasks, counts, **options).total, expected, atol=1e-12)


def test_gamma_is_the_best_preconditioner_for_noisy_pretraining(rng):
    covariance = random_covariance(rng, 2)
    (nodes, mass) = normal_quadrature(10)
    inputs = nodes[:, :6].reshape(-1, 3, 2) @ np.linalg.cholesky(covariance).T
    weights = nodes[:, 6:8]
    labels = np.einsum("npd,nd->np", inputs, weights)
    summary = np.einsum("npd,np->nd", inputs[:, :2], labels[:, :2] + 0.7 * nodes[:, 8:]) / 2
    features = np.einsum("ni,nj->nij", inputs[:, 2], summary).reshape(-1, 4)
    best = np.linalg.solve(features.T * mass @ features, features.T * mass @ labels[:, 2]).reshape(
        2, 2
    )
    gamma = iccl.regularized_covariance(covariance, train_length=2, train_noise_std=0.7)
    np.testing.assert_allclose(gamma, np.linalg.inv(best), rtol=1e-10)

    tasks = iccl.linear_tasks(rng.normal(size=(1, 2)), covariance=covariance)
    sums = np.array([3 / 4])
    given = iccl.risk(
        tasks, sums, sums / 4, train_length=np.inf, train_covariance=np.linalg.inv(best)
    )
    layer = iccl.one_layer(train_length=2, train_noise_std=0.7)
    np.testing.assert_allclose(layer.generalization(tasks, 3).total, given.total, rtol=1e-10)


def test_stationary_length_removes_the_bias():
    tasks = iccl.linear_tasks([[3.0], [1.0]], covariance=[[2.0]])
    length = iccl.stationary_train_lengths(tasks, 9)[1, 0]
    assert length > 0
    assert iccl.generalization(tasks, 9, train_length=length).bias[1] < 1e-20


@pytest.mark.parametrize("closed_form", [iccl.generalization, iccl.final_error, iccl.forgetting])
def test_prior_is_the_mean_over_its_draws(rng, closed_form):
    mean = rng.normal(size=(2, 2))
    (between, within, covariance) = (random_covariance(rng, 2) for _ in range(3))
    nodes, mass = normal_quadrature(4, order=2)
    draws = (
        mean + np.linalg.cholesky(between) @ nodes.reshape(-1, 2, 2) @ np.linalg.cholesky(within).T
    )
    shared = {"covariance": covariance, "noise_std": 0.3}

    def errors(tasks):
        return closed_form(tasks, jnp.array([3, 5]), train_length=6, decay=0.9).total

    each = jax.jit(jax.vmap(lambda weights: errors(iccl.linear_tasks(weights, **shared))))(draws)
    prior = iccl.prior_tasks(mean, task_covariance=between, weight_covariance=within, **shared)
    np.testing.assert_allclose(errors(prior), mass @ each, rtol=1e-10)


def test_moments_of_a_linear_task_give_its_errors(rng):
    weights = rng.normal(size=(2, 3))
    covariance = random_covariance(rng, 3)
    means = weights @ covariance
    power = (means * weights).sum(axis=1) + 0.25
    spreads = power[:, None, None] * covariance + means[:, :, None] * means[:, None]
    pair = (
        iccl.moment_tasks(means, spreads, power, covariance=covariance),
        iccl.linear_tasks(weights, covariance=covariance, noise_std=0.5),
    )
    np.testing.assert_allclose(
        *(iccl.final_error(tasks, 4, train_length=9).total for tasks in pair), rtol=1e-10
    )
