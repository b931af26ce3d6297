"""Least squares in closed form, the layer's three layouts, the exact sampler and the limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from support import assert_mean, assert_within_errors, random_covariance

import iccl_jax as iccl
from iccl_jax._src.tasks.prompts import past_queries_of

LAYOUTS = ["zero", "labelled", "dropped"]


def assert_predicts(predictor, learner, tasks, counts, metrics=("generalization", "final_error")):
    options = {
        "past_queries": past_queries_of(predictor),
        "num_prompts": 8192,
        "num_probes": 4,
        "transfer": False,
    }
    found = iccl.evaluate({"": learner}, tasks, counts, **options).by_task
    for name in metrics:
        assert_within_errors(
            found[name][0],
            found[f"{name}_se"][0],
            jax.jit(getattr(predictor, name))(tasks, np.array(counts)).total,
        )


@pytest.mark.parametrize("past_queries", LAYOUTS)
@pytest.mark.parametrize(("dims", "counts"), [(14, [2, 0, 3]), (3, [11, 2, 4]), (1, [7, 1, 1])])
def test_least_squares_against_its_learner(rng, past_queries, dims, counts):
    covariance = 2 * np.eye(dims) if dims > 3 else random_covariance(rng, dims)
    tasks = iccl.linear_tasks(
        rng.normal(size=(3, dims)), covariance=covariance, noise_std=[0.5, 0, 1.5]
    )
    assert_predicts(
        iccl.pooled_least_squares(past_queries=past_queries), iccl.least_squares(), tasks, counts
    )


@pytest.mark.parametrize(("dims", "counts"), [(12, [2, 3]), (3, [7, 4])])
def test_least_squares_against_many_numpy_fits(rng, dims, counts):
    """Opposed tasks make the spread between them most of the variance, so that its coefficients are
    pinned.
    """
    weights = np.outer([1, -1], np.ones(dims)) + 0.1 * rng.normal(size=(2, dims))
    noise = np.array([0.5, 0.2])
    task = np.repeat([0, 1], counts)
    xs = rng.normal(size=(100_000, sum(counts), dims))
    ys = np.einsum("npd,pd->np", xs, weights[task]) + noise[task] * rng.normal(size=xs.shape[:2])
    fits = np.einsum("ndp,np->nd", np.linalg.pinv(xs), ys)
    exact = iccl.pooled_least_squares(past_queries="dropped").final_error(
        iccl.linear_tasks(weights, noise_std=noise), counts
    )
    assert_mean(np.sum((fits - fits.mean(axis=0)) ** 2, axis=1), exact.variance[0])
    assert_mean(np.sum((fits[:, None] - weights) ** 2, axis=2) + noise**2, exact.total)


def test_least_squares_over_a_prior(rng):
    tasks = iccl.prior_tasks(
        rng.normal(size=(3, 3)),
        task_covariance=random_covariance(rng, 3),
        covariance=random_covariance(rng, 3),
    )
    assert_predicts(
        iccl.pooled_least_squares(past_queries="zero"), iccl.least_squares(), tasks, [11, 2, 4]
    )


@pytest.mark.parametrize("past_queries", LAYOUTS[1:])
def test_the_layer_in_the_other_layouts(rng, past_queries):
    learner = iccl.linear_attention(
        *iccl.layers.optimal_weights(np.eye(2), train_length=30), decay=0.8
    )
    predictor = iccl.one_layer(train_length=30, decay=0.8, past_queries=past_queries)
    tasks = iccl.linear_tasks(rng.normal(size=(3, 2)), noise_std=0.5)
    assert_predicts(
        predictor, learner, tasks, [2, 0, 3], ("generalization", "forgetting", "final_error")
    )


def test_infinity_only_where_tasks_differ_near_d_points():
    predictor = iccl.pooled_least_squares(past_queries="dropped")

    @jax.jit
    @jax.vmap
    def second(degrees, count):
        weights = iccl.task_weights(
            jax.random.key(0), "drift", num_tasks=2, dims=6, degrees=degrees
        )
        return predictor.generalization(iccl.linear_tasks(weights), count).total[1]

    counts = np.array([2, 2.5, 3, 3.5, 4])
    assert np.isinf(second(np.full(5, 1.0), counts)).tolist() == [False, True, True, True, False]
    np.testing.assert_allclose(second(np.full(5, 360.0), counts), [2, 1, 0, 0, 0], atol=1e-4)


def test_gradients_on_every_branch(x64, rng):
    weights = rng.normal(size=(3, 6))

    @jax.jit
    def total(counts):
        errors = (
            iccl.pooled_least_squares(past_queries="dropped")
            .generalization(iccl.linear_tasks(weights, noise_std=0.3), counts)
            .total
        )
        return jnp.where(jnp.isinf(errors), 0, errors).sum()

    for counts in np.array([[0.0, 0, 0], [2, 4, 9], [0, 3, 1]]):
        forward = [(total(counts + 1e-7 * step) - total(counts)) / 1e-7 for step in np.eye(3)]
        np.testing.assert_allclose(jax.grad(total)(counts), forward, rtol=1e-4, atol=1e-5)


def test_least_squares_refuses_what_has_no_formula():
    predictor = iccl.pooled_least_squares()
    skewed = iccl.linear_tasks(np.ones((2, 4)), covariance=np.diag([1.0, 2, 3, 4]))
    with pytest.raises(ValueError, match="multiple of the identity"):
        predictor.generalization(skewed, 2)
    assert np.isnan(jax.jit(predictor.generalization)(skewed, 2).total[0])
    with pytest.raises(ValueError, match="linear tasks"):
        predictor.generalization(iccl.relu_tasks(np.ones((1, 2, 3)), np.ones((1, 2))), 9)


def test_the_sampler_has_the_literal_layers_distribution(rng):
    covariance = random_covariance(rng, 3)
    counts = [3, 0, 2]
    tasks = iccl.linear_tasks(rng.normal(size=(3, 3)), covariance=covariance, noise_std=[0, 1, 0.5])
    drawn = jax.jit(
        lambda key: iccl.sample_errors(key, tasks, counts, train_length=8, num_samples=40_000)
    )(jax.random.key(0))
    learner = iccl.linear_attention(*iccl.layers.optimal_weights(covariance, train_length=8))
    layout = iccl.sequence_layout(3, counts, past_queries="zero")
    literal = jax.jit(
        lambda key: iccl.prompt_errors(
            learner, iccl.sample_prompts(key, tasks, layout, num_prompts=40_000), transfer=False
        )
    )(jax.random.key(1))
    for name, samples in vars(drawn).items():
        assert (
            stats.ks_2samp(np.asarray(samples), np.asarray(getattr(literal, name))).pvalue.min()
            > 1e-4
        )
        assert_mean(samples, getattr(iccl, name)(tasks, counts, train_length=8).total)


@pytest.mark.parametrize("is_random", [False, True])
def test_the_best_token_weights_are_a_minimum(x64, rng, is_random):
    counts = np.array([3.0, 0, 7])
    make = iccl.prior_tasks if is_random else iccl.linear_tasks
    tasks = make(rng.normal(size=(3, 4)), covariance=random_covariance(rng, 4), noise_std=0.4)
    slope = jax.jit(
        jax.grad(
            lambda each: iccl.risk(
                tasks, each * counts, each**2 * counts, train_length=9
            ).total.sum()
        )
    )
    for query, seen in (("own", np.tri(3)), ("final", 1)):
        best = jax.jit(
            lambda query=query: iccl.best_token_weights(tasks, counts, train_length=9, query=query)
        )()
        np.testing.assert_allclose(slope(best.weights) * seen, 0, atol=1e-10)
        np.testing.assert_allclose(best.weights * (1 - seen), 0)


def test_the_floor_is_met_by_a_learner_that_knows_the_tasks_centre(rng):
    weights = rng.normal(size=(3, 4))
    tasks = iccl.linear_tasks(weights, covariance=random_covariance(rng, 4), noise_std=0.5)
    found = iccl.evaluate(
        {"": lambda xs, _: xs @ weights.mean(axis=0)}, tasks, 1, num_prompts=8192, transfer=False
    ).averaged
    assert_within_errors(found.final_error, found.final_error_se, iccl.final_error_floor(tasks))
