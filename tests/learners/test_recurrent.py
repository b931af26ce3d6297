import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats
from support import assert_mean, assert_within_errors

import iccl_jax as iccl
from iccl_jax._src.tasks.switching import SwitchingFamily
from iccl_jax._src.training.resolving import resolve


def enumerated(xs, ys, rate, noise):
    """The posterior mean at the last point, summed over every way to cut the prompt."""
    logs = []
    means = []
    for cuts in itertools.product([0, 1], repeat=len(xs) - 1):
        task = np.cumsum([0, *cuts])
        kernel = xs @ xs.T * (task[:, None] == task)
        seen = kernel[:-1, :-1] + noise**2 * np.eye(len(xs) - 1)
        logs.append(
            stats.multivariate_normal(cov=seen).logpdf(ys[:-1])
            + stats.bernoulli(rate).logpmf(cuts).sum()
        )
        means.append(kernel[-1, :-1] @ np.linalg.solve(seen, ys[:-1]))
    return special.softmax(logs) @ means


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_change_point_against_every_segmentation(x64, rng, rate):
    xs = rng.normal(size=(7, 2))
    ys = rng.normal(size=7)
    expected = [enumerated(xs[:n], ys[:n], rate, 0.4) for n in range(2, 8)]
    np.testing.assert_allclose(
        iccl.change_point(rate, noise_std=0.4)(xs[None], ys[None])[0], [0, *expected], atol=1e-10
    )


def test_the_other_learners_against_plain_loops(rng):
    xs = rng.normal(size=(9, 3))
    ys = rng.normal(size=9)
    delta = np.zeros(3)
    descent = np.zeros(3)
    ages = 0.8 ** np.arange(8)[::-1]
    for x, y in zip(xs[:-1], ys[:-1], strict=True):
        delta += 0.7 * (y - delta @ x) * x / (x @ x)
    for _ in range(3):
        descent -= 0.4 * xs[:-1].T @ (xs[:-1] @ descent - ys[:-1]) / 8
    weighted = np.linalg.solve(
        xs[:-1].T * ages @ xs[:-1] + 0.5 * np.eye(3), xs[:-1].T * ages @ ys[:-1]
    )
    learners = (
        iccl.delta_rule(0.7),
        iccl.gradient_descent(3, 0.4),
        iccl.recursive_least_squares(0.8, penalty=0.5),
    )
    for learner, weights in zip(learners, (delta, descent, weighted), strict=True):
        np.testing.assert_allclose(learner(xs[None], ys[None])[0, -1], weights @ xs[-1], atol=1e-5)


def test_the_oracle_is_ridge_on_the_asked_task_alone(rng):
    tasks = iccl.linear_tasks(rng.normal(size=(2, 3)), noise_std=0.3)
    layout = iccl.schedule_layout([0, 1, 0], [2, 4, 3])
    prompts = iccl.sample_prompts(jax.random.key(0), tasks, layout, num_prompts=4, num_probes=2)
    alone = iccl.prompt_errors(iccl.ridge(0.09), prompts).error_alone
    np.testing.assert_allclose(
        iccl.oracle_errors(prompts, penalty=0.09), [alone, alone], rtol=1e-3, atol=1e-5
    )


def test_the_forgetting_curve_against_the_closed_form(rng):
    tasks = iccl.linear_tasks(rng.normal(size=(3, 2)))
    schedule = [0, 1, 0]
    counts = [3, 4, 2]
    layer = iccl.linear_attention(
        *iccl.layers.optimal_weights(np.eye(2), train_length=9), decay=0.8
    )
    curve = iccl.forgetting_curve(
        {"": layer}, tasks, schedule, counts, past_queries="dropped", num_prompts=8192
    ).isel(learner=0)
    predictor = iccl.one_layer(train_length=9, decay=0.8, past_queries="dropped")
    for block in range(3):
        shown = [count * (index <= block) for index, count in enumerate(counts)]
        exact = predictor.final_error(tasks[[*schedule, 0, 1, 2]], [*shown, 0, 0, 0]).total[3:]
        assert_within_errors(curve.error[block], curve.error_se[block], exact)


def test_training_prompts_change_and_return_at_their_rates():
    family = SwitchingFamily(iccl.LinearFamily(), 0.2, 0.3)
    keys = jax.random.split(jax.random.key(0), 2000)
    numbers = np.asarray(jax.vmap(lambda key: family.task_numbers(key, 30))(keys))
    changes = np.diff(numbers) != 0
    highest = np.maximum.accumulate(numbers, axis=1)[:, :-1]
    assert_mean(changes.ravel(), 0.2)
    assert_mean((numbers[:, 1:] <= highest)[changes & (highest > 0)], 0.3)
    labels = family(keys[0], np.ones((30, 1), np.float32))
    tasks = family.task_numbers(jax.random.split(keys[0])[0], 30)
    np.testing.assert_array_equal(labels[:, None] == labels, tasks[:, None] == tasks)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("rate", lambda: iccl.delta_rule(2)),
        ("factor", lambda: iccl.recursive_least_squares(0)),
        ("change_rate", lambda: iccl.change_point(1.5, noise_std=1)),
        ("noise_std", lambda: iccl.change_point(0.5, noise_std=0)),
        ("steps", lambda: iccl.gradient_descent(0, 1)),
        ("schedule", lambda: iccl.schedule_layout([0, 2], 1)),
        ("num_examples", lambda: iccl.schedule_layout([0, 1], [1, -1])),
        ("change_rate", lambda: resolve(iccl.TrainSettings(change_rate=-0.1))),
    ],
)
def test_values_out_of_range(name, call):
    with pytest.raises(ValueError, match=name):
        call()


@pytest.mark.parametrize("points", [40, 200])
def test_recursive_least_squares_keeps_its_digits_on_years(rng, points):
    xs = rng.integers(2015, 2021, size=(32, points, 2)).astype(float)
    ys = xs @ [1.0, 2.0] + 0.1 * rng.normal(size=(32, points))
    plain = [
        x[-1] @ np.linalg.solve(x[:-1].T @ x[:-1] + 0.01 * np.eye(2), y[:-1] @ x[:-1])
        for x, y in zip(xs, ys, strict=True)
    ]
    np.testing.assert_allclose(iccl.recursive_least_squares(1.0)(xs, ys)[:, -1], plain, atol=0.01)
