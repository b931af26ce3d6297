"""The recall filter against the exact sum over assignments, and savings against what
they must be.
"""

import jax
import numpy as np
import pytest
from scipy import stats
from support import assert_within_errors

import iccl_jax as iccl

CHANGE = 0.3
RETURN = 0.6
NOISE = 0.4
POINTS = 6


def assignments(points):
    """Yields every way to give points to tasks, with its chance."""
    if points == 1:
        yield (0,), 1.0
        return
    for earlier, chance in assignments(points - 1):
        others = sorted(set(earlier) - {earlier[-1]})
        yield (*earlier, earlier[-1]), chance * (1 - CHANGE)
        yield (*earlier, max(earlier) + 1), chance * CHANGE * (1 - RETURN * bool(others))
        for task in others:
            yield (*earlier, task), chance * CHANGE * RETURN / len(others)


def covariance(xs, tasks):
    return np.equal.outer(tasks, tasks) * (xs @ xs.T) + NOISE**2 * np.eye(len(xs))


def exact_prediction(xs, ys):
    """Given an assignment the labels are one Gaussian, so this needs no Kalman filter."""
    weights = []
    means = []
    for tasks, chance in assignments(len(xs)):
        joint = covariance(xs, tasks)
        weights.append(chance * stats.multivariate_normal(cov=joint[:-1, :-1]).pdf(ys[:-1]))
        means.append(joint[-1, :-1] @ np.linalg.solve(joint[:-1, :-1], ys[:-1]))
    return np.average(means, weights=weights)


@pytest.fixture
def prompt(rng):
    xs = rng.normal(size=(POINTS, 2))
    weights = rng.normal(size=(2, 2))[[0, 0, 1, 1, 0, 0]]
    return xs, np.sum(xs * weights, axis=1) + NOISE * rng.normal(size=POINTS)


def test_a_full_beam_is_the_exact_sum_and_so_is_its_belief(prompt):
    xs, ys = prompt
    every = list(assignments(POINTS))
    learner = iccl.recall_filter(CHANGE, RETURN, noise_std=NOISE, beam=len(every), slots=POINTS)
    expected = [0] + [exact_prediction(xs[:count], ys[:count]) for count in range(2, POINTS + 1)]
    np.testing.assert_allclose(learner(xs[None], ys[None])[0], expected, atol=1e-5)

    weights = [
        chance * stats.multivariate_normal(cov=covariance(xs, tasks)).pdf(ys)
        for tasks, chance in every
    ]
    same = np.average([np.equal(tasks, tasks[-1]) for tasks, _ in every], axis=0, weights=weights)
    belief = learner.belief(xs[None], ys[None])
    np.testing.assert_allclose(belief.same_task[0, -1], same, atol=1e-5)
    assert tuple(belief.task[0].tolist()) == every[np.argmax(weights)][0]


@pytest.mark.parametrize("return_rate", [0, 1e-9])
def test_without_returns_it_is_the_change_point_learner(prompt, return_rate):
    xs, ys = (values[None] for values in prompt)
    learner = iccl.recall_filter(CHANGE, return_rate, noise_std=NOISE, beam=2**POINTS)
    np.testing.assert_allclose(
        learner(xs, ys), iccl.change_point(CHANGE, noise_std=NOISE)(xs, ys), atol=1e-5
    )


def test_it_is_differentiable_in_its_rates(prompt):
    xs, ys = (values[None] for values in prompt)

    @jax.jit
    def last(rate):
        return iccl.recall_filter(CHANGE, rate, noise_std=NOISE, beam=256)(xs, ys)[0, -1]

    np.testing.assert_allclose(
        jax.grad(last)(RETURN), (last(RETURN + 0.01) - last(RETURN - 0.01)) / 0.02, rtol=0.02
    )


@pytest.mark.parametrize(
    ("changed", "word"),
    [({"return_rate": 1.5}, "return_rate"), ({"noise_std": 0}, "noise_std"), ({"beam": 0}, "beam")],
)
def test_bad_settings_are_named(changed, word):
    with pytest.raises(ValueError, match=word):
        iccl.recall_filter(**{"change_rate": 0.1, "return_rate": 0.5, "noise_std": 0.1} | changed)


@pytest.mark.optimized
def test_savings_of_the_filter_the_shipped_network_and_a_learner_without_memory():
    learners = {
        "filter": iccl.recall_filter(0.1, 0.7, noise_std=0.1),
        "network": iccl.load_model("iccl:recall"),
        "change_point": iccl.change_point(0.1, noise_std=0.1),
    }
    tasks = iccl.prior_tasks(np.zeros((4, 5)), noise_std=0.1)
    found = iccl.savings(learners, tasks, 13, num_prompts=256).sel(age=2)
    returning = found.sel(history="returning", examples=2)
    least = returning.error - 2 * returning.error_se
    assert least.sel(learner="filter") < 0.15
    assert returning.error.sel(learner="network") < returning.error.sel(learner="change_point") / 2
    learned = found.sel(history="new", examples=12)
    assert (learned.error - 2 * learned.error_se < 0.25).all()
    forgetful = found.sel(learner="change_point", examples=2)
    assert_within_errors(forgetful.savings, forgetful.savings_se, 1, slack=1e-3)
    # Before any example of it, a new task costs what two independent tasks are apart.
    unseen = found.sel(learner="change_point", history="new", examples=0)
    assert_within_errors(unseen.error, unseen.error_se, 5 + 0.9**2 * 5)


def test_a_teachers_predictions_replace_the_labels_in_the_loss(tmp_path):
    def always_three(xs, ys):
        return 0 * ys + 3

    shape = {"dims": 2, "points": 4, "layers": 1, "width": 8, "batch_size": 8, "recipe": "garg"}
    model = iccl.train(
        tmp_path, iccl.TrainSettings(**shape, steps=300, learning_rate=0.02, teacher=always_three)
    )
    np.testing.assert_allclose(model(np.ones((1, 4, 2)), np.zeros((1, 4))), 3, atol=0.2)
