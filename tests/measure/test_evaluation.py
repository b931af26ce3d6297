import jax
import numpy as np
import pytest
from support import assert_within_errors, random_covariance

import iccl_jax as iccl
from iccl_jax._src.base.metrics import METRICS


def assert_matches_theory(tasks, counts, covariance, decay=1.0, train_length=40):
    layer = iccl.linear_attention(
        *iccl.layers.optimal_weights(covariance, train_length=train_length), decay=decay
    )
    measured = iccl.evaluate(
        {"layer": layer}, tasks, counts, num_prompts=4096, num_probes=8
    ).by_task.sel(learner="layer")
    predictor = iccl.one_layer(train_length=train_length, decay=decay)
    for name in METRICS:
        assert_within_errors(
            measured[name], measured[f"{name}_se"], getattr(predictor, name)(tasks, counts).total
        )


def test_theory_by_sampling_at_the_reports_sizes(rng):
    covariance = random_covariance(rng, 20)
    assert_matches_theory(
        iccl.linear_tasks(rng.normal(size=(5, 20)), covariance=covariance), 20, covariance
    )


def test_theory_for_a_prior_with_noise_decay_and_unequal_counts(rng):
    covariance = random_covariance(rng, 4)
    tasks = iccl.prior_tasks(
        rng.normal(size=(3, 4)),
        task_covariance=random_covariance(rng, 3),
        covariance=covariance,
        noise_std=[0, 1, 2],
    )
    assert_matches_theory(tasks, [6, 0, 3], covariance, decay=0.8, train_length=5)


def test_theory_for_relu_tasks(rng):
    covariance = random_covariance(rng, 3)
    tasks = iccl.relu_tasks(
        rng.normal(size=(2, 4, 3)), rng.normal(size=(2, 4)), covariance=covariance, noise_std=0.2
    )
    assert_matches_theory(tasks, 3, covariance)
    assert (iccl.generalization(tasks, 3, train_length=40).irreducible > 0.05).all()


def test_learners_share_prompts_and_differences_are_paired():
    learners = {
        "zero": lambda xs, ys: 0 * ys,
        "again": lambda xs, ys: 0 * ys,
        "averaging": iccl.averaging(),
    }
    result = iccl.evaluate(
        learners, iccl.linear_tasks([[3.0], [4.0]]), 2, num_prompts=5000, transfer=False
    )
    same = result.differences.sel(learner="zero", baseline="again")
    assert not same.generalization.any()
    assert not same.generalization_se.any()
    zero = result.by_task.sel(learner="zero")
    assert_within_errors(zero.generalization, zero.generalization_se, [9, 16])
    np.testing.assert_allclose(
        zero.generalization_se, np.array([9, 16]) * (2 / 5000) ** 0.5, rtol=0.15
    )
    np.testing.assert_allclose(
        result.averaged.final_error, result.by_task.final_error.mean("position")
    )


def test_a_probe_cannot_be_looked_up():
    tasks = iccl.linear_tasks(np.ones((2, 8)))
    result = iccl.evaluate(
        {"nearest": iccl.nearest_neighbors(1)}, tasks, 1, past_queries="labelled", transfer=False
    )
    assert (result.by_task.final_error > 4).all()


def test_the_core_is_differentiable():
    tasks = iccl.linear_tasks(np.eye(2))
    prompts = iccl.sample_prompts(
        jax.random.key(0), tasks, iccl.sequence_layout(2, 3), num_prompts=8
    )

    @jax.jit
    def error(gain):
        return iccl.prompt_errors(lambda xs, ys: gain * xs[..., 0], prompts).generalization.mean()

    np.testing.assert_allclose(jax.grad(error)(1.0), (error(2.0) - error(0.0)) / 2, rtol=1e-4)


@pytest.mark.parametrize("examples", [2, 12])
def test_influence_of_least_squares(examples):
    shares = iccl.influence(iccl.least_squares(), dims=4, num_examples=examples)
    assert_within_errors(shares.influence, shares.influence_se, 1 / max(examples, 4))


def test_a_nan_is_counted_and_named():
    learners = {"fine": iccl.averaging(), "broken": lambda xs, ys: jax.numpy.log(xs[..., 0])}
    with pytest.warns(
        iccl.NonFiniteWarning, match=r"^broken gave NaN or infinity on \d+ of 64 prompts"
    ):
        iccl.evaluate(learners, iccl.linear_tasks([[1.0]]), 1, num_prompts=64, transfer=False)
