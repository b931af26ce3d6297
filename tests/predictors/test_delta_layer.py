"""The delta rule's theory against its learner, classical rates and differences; and the search over
its fields.
"""

import jax
import numpy as np
import pytest
from support import assert_within_errors, iccl_command, random_covariance

import iccl_jax as iccl
from iccl_jax._src.predictors.predictor import predict

METRICS = ("generalization", "final_error", "forgetting")


@pytest.mark.parametrize(
    ("normalized", "past_queries", "inputs"),
    [
        (True, "labelled", "own"),
        (True, "zero", "standard"),
        (False, "zero", "own"),
        (False, "dropped", "standard"),
        (True, "labelled", "random"),
    ],
)
def test_against_the_learner(rng, normalized, past_queries, inputs):
    rate = 0.8 if normalized else 0.04
    weights = rng.normal(size=(3, 6))
    options = {"decay": 0.9, "normalized": normalized}
    covariance = (
        np.stack([random_covariance(rng, 6) for _ in range(3)]) if inputs == "own" else None
    )
    tasks = (iccl.prior_tasks if inputs == "random" else iccl.linear_tasks)(
        weights, covariance=covariance, noise_std=[0.5, 0, 1]
    )
    learners = {"": iccl.delta_rule(rate, **options)}
    found = iccl.evaluate(
        learners,
        tasks,
        [7, 0, 4],
        past_queries=past_queries,
        num_prompts=2**14,
        num_probes=2,
        transfer=False,
    ).by_task
    for name in METRICS:
        exact = getattr(iccl.delta_layer(rate, past_queries=past_queries, **options), name)(
            tasks, [7, 0, 4]
        ).total
        assert_within_errors(found[name][0], found[f"{name}_se"][0], exact)


def test_the_rate_of_random_projections_at_any_length():
    task = iccl.linear_tasks(np.eye(1, 10))
    error = jax.jit(lambda layer, tasks, count: layer.generalization(tasks, count).total)
    for count in (0, 1, 33, 300):
        np.testing.assert_allclose(
            iccl.delta_layer(1.0).generalization(task, count).total, 0.9**count, rtol=1e-3
        )
    # Even where the covariance is traced, so that the shortcut must be chosen as the program runs.
    np.testing.assert_allclose(error(iccl.delta_layer(1e-8), task, 10**9), np.exp(-2), rtol=1e-3)


def test_both_routes_agree_and_gradients_equal_differences_at_the_identity(x64, rng):
    weights = rng.normal(size=(2, 4))
    direction = random_covariance(rng, 4)

    def total(rate, decay, covariance, counts=(5, 3)):
        layer = iccl.delta_layer(rate, decay=decay)
        tasks = iccl.linear_tasks(weights, covariance=covariance, noise_std=0.4)
        return sum(predict(layer, name, tasks, counts).total.sum() for name in METRICS)

    stepped = jax.jit(jax.value_and_grad(total, (0, 1, 2)))
    value, slopes = stepped(0.7, 1.0, np.eye(4), np.array([5, 3]))
    scalar, scalar_slopes = jax.value_and_grad(total, (0, 1))(0.7, 1.0, None)
    np.testing.assert_allclose([value, *slopes[:2]], [scalar, *scalar_slopes], rtol=1e-6)
    ahead, behind = (
        stepped(0.7, 1.0, np.eye(4) + step * direction, np.array([5, 3]))[0]
        for step in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(np.sum(slopes[2] * direction), (ahead - behind) / 2e-5, rtol=1e-6)


def test_divergence_is_infinite_and_what_has_no_formula_is_refused():
    weights = np.ones((2, 3))
    layer = iccl.delta_layer(0.5)
    for covariance in (None, np.diag([1.0, 2, 3])):
        tasks = iccl.linear_tasks(weights, covariance=covariance)
        assert np.isposinf(
            iccl.delta_layer(1.0, normalized=False).forgetting(tasks, 500).total
        ).all()
    assert np.isnan(
        jax.jit(lambda count: layer.generalization(iccl.linear_tasks(weights), count).total)(2.5)
    ).all()
    for tasks, count, cause in [
        (iccl.linear_tasks(weights, input_mean=np.ones(3)), 2, "mean 0"),
        (iccl.linear_tasks(weights, covariance=np.ones((3, 3))), 2, "singular"),
        (iccl.linear_tasks(weights), 2.5, "whole"),
        (iccl.linear_tasks(weights[:, :2], noise_std=0.1), 3, "infinite mean error"),
        (iccl.family_tasks(iccl.ReluFamily(), num_tasks=2, dims=3), 2, "linear"),
    ]:
        with pytest.raises(iccl.InputError, match=cause):
            layer.generalization(tasks, count)


def test_the_search_beats_a_fine_grid(rng):
    tasks = iccl.linear_tasks(rng.normal(size=(3, 5)), noise_std=1.0)
    found = iccl.best_values(tasks, 10, predictor=iccl.delta_layer(1.0))
    cost = jax.vmap(
        jax.vmap(
            lambda r, g: iccl.delta_layer(r, decay=g).generalization(tasks, 10).total.sum(),
            (0, None),
        ),
        (None, 0),
    )
    assert found.cost <= jax.jit(cost)(
        np.linspace(0.01, 1.9, 100), np.linspace(0.5, 1, 100)
    ).min() * (1 + 1e-5)
    assert found.predictor.generalization(tasks, 10).total.sum() == pytest.approx(
        found.cost, rel=1e-5
    )


@pytest.mark.slow
def test_the_commands_take_it(tmp_path, capsys):
    np.save(path := tmp_path / "weights.npy", weights := np.array([[1.0, 0, 2], [-1, 1, 0]]))
    settings = iccl.SweepSettings(
        weights=str(path), predictor="delta_layer", rate=(0.3, 0.9), examples=(2, 6)
    )
    cell = (
        iccl.sweep(tmp_path / "sweep", settings)
        .forgetting.sel(rate=0.9, examples=6, order=1)
        .squeeze()
    )
    np.testing.assert_allclose(
        cell, iccl.delta_layer(0.9).forgetting(iccl.linear_tasks(weights[::-1]), 6).total, rtol=1e-5
    )
    assert (
        iccl_command(
            "plan", f"--weights={path}", "--predictor=delta_layer", "--rate=0.5", "--budget=9"
        )
        == 0
    )
    assert "Best split" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("start", [1e-9, 1e3])
def test_the_best_rate_is_found_far_from_the_start(start):
    """Plain keys shrink the error by 1 - 2 r + (d + 2) r^2 an example, which is least at r = 1 / (d
    + 2).
    """
    tasks = iccl.linear_tasks([[1.0, 0, 0]])
    predictor = iccl.delta_layer(start, normalized=False)
    assert iccl.best_values(tasks, 2, predictor=predictor, fields="rate").values[
        "rate"
    ] == pytest.approx(0.2, rel=0.01)


def test_a_gradient_by_the_counts_is_refused():
    def error(counts):
        return (
            iccl.delta_layer(0.5).final_error(iccl.linear_tasks(np.eye(5)[:2]), counts).total.sum()
        )

    for gradient in (jax.grad(error), jax.grad(jax.jit(error))):
        with pytest.raises(iccl.InputError, match="whole steps"):
            gradient(np.array([4.0, 4.0]))


def test_a_gradient_by_the_covariance_keeps_few_matrices_for_each_node():
    def error(covariance):
        tasks = iccl.linear_tasks(np.ones((3, 20)), covariance=covariance)
        return iccl.delta_layer(0.5).final_error(tasks, 1).total.sum()

    compiled = jax.jit(jax.grad(error)).lower(np.eye(20)).compile()
    bytes_of_all_nodes = 121 * 20 * 20 * 4
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * bytes_of_all_nodes
