"""No finite mean stands where the true one is infinite."""

import numpy as np
import pytest

import iccl_jax as iccl

LEAST_SQUARES = {"sampled": iccl.least_squares()}


@pytest.mark.parametrize(
    "tasks",
    [
        iccl.linear_tasks(np.eye(5)[:2], noise_std=0.1),
        iccl.linear_tasks(np.eye(5)[:2]),
        iccl.linear_tasks(np.ones((2, 5))),
    ],
    ids=["noisy", "different", "identical"],
)
@pytest.mark.parametrize("examples", [3, 5])
def test_least_squares_is_infinite_just_where_its_formula_is(tasks, examples):
    learners = LEAST_SQUARES | {"exact": iccl.pooled_least_squares()}
    table = iccl.continual_table(learners, tasks, examples, num_prompts=32).dataset
    sampled = table.error.sel(learner="sampled")
    exact = table.error.sel(learner="exact")
    np.testing.assert_array_equal(np.isinf(sampled), np.isinf(exact))
    assert table.error_se.sel(learner="sampled").where(np.isinf(exact)).isnull().all()
    found = iccl.evaluate(LEAST_SQUARES, tasks, examples, num_prompts=32).by_task.isel(learner=0)
    np.testing.assert_array_equal(np.isinf(found.generalization), np.isinf(np.diag(exact[1:])))


def test_an_infinite_variance_gives_no_interval_and_says_why():
    found = iccl.evaluate(
        LEAST_SQUARES, iccl.linear_tasks(np.eye(5)[:2], noise_std=0.1), 7, num_prompts=32
    ).by_task
    assert found.generalization.notnull().values.tolist() == [[False, True]]
    assert "variance is infinite" in found.attrs["notes"]


def test_tasks_in_subspaces_have_their_own_ranks():
    subspaces = iccl.input_subspaces(num_tasks=2, dims=12, overlap=0)
    tasks = iccl.linear_tasks(np.ones((2, 12)), covariance=subspaces, noise_std=0.1)
    found = iccl.evaluate(LEAST_SQUARES, tasks, [6, 40], num_prompts=32, transfer=False).by_task
    assert found.final_error.isnull().all()


def test_the_delta_rule_below_three_dimensions():
    tasks = iccl.linear_tasks(np.eye(2), noise_std=0.1)
    errors = iccl.continual_table(
        {"rule": iccl.delta_rule(0.5)}, tasks, 4, num_prompts=32
    ).dataset.error[0]
    assert np.isfinite(errors[0]).all()
    assert np.isinf(errors[1:]).all()
    with pytest.raises(iccl.InputError, match="infinite mean error"):
        iccl.continual_table({"exact": iccl.delta_layer(0.5)}, tasks, 4)
