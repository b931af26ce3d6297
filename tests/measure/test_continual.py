"""The continual-learning table, and the controls of cues."""

import jax
import numpy as np
import pandas as pd
import pytest
from support import assert_within_errors

import iccl_jax as iccl

TASKS = iccl.linear_tasks([[1.0, 0, 2], [-1, 1, 0], [0.5, 1, 1]], noise_std=0.3)
SUMMARIES = ("average", "backward_transfer", "forward_transfer", "largest_drop")


@pytest.mark.parametrize("past_queries", ["zero", "labelled", "dropped"])
def test_a_closed_form_gives_the_sampled_matrix(past_queries):
    pair = {
        "sampled": iccl.linear_attention(
            *iccl.layers.optimal_weights(np.eye(3), train_length=6), decay=0.9
        ),
        "exact": iccl.one_layer(train_length=6, decay=0.9, past_queries=past_queries),
    }
    found = iccl.continual_table(
        pair, TASKS, [4, 2, 3], past_queries=past_queries, num_prompts=8192
    ).dataset
    for name in ("error", *SUMMARIES):
        assert_within_errors(found[name][0], found[f"{name}_se"][0], found[name][1])
    np.testing.assert_allclose(
        found.error[1, -1], pair["exact"].final_error(TASKS, [4, 2, 3]).total, rtol=1e-5
    )


def test_the_summaries_follow_their_definitions_and_seeds_stand_apart(tmp_path):
    seeds = [iccl.delta_rule(rate) for rate in (0.2, 0.9)]
    table = iccl.continual_table(
        {"=50%_[a]": seeds, "first": seeds[0], "second": seeds[1]}, TASKS, 3, task_names="xyz"
    )
    group, first, second = (table.dataset.isel(learner=index) for index in range(3))
    e = first.error.values
    drops = [e[3, 0] - e[1, 0], e[3, 1] - e[2, 1]]
    expected = [
        e[3].mean(),
        -np.mean(drops),
        np.mean([e[0, 1] - e[1, 1], e[0, 2] - e[2, 2]]),
        max(drops),
    ]
    np.testing.assert_allclose([first[name] for name in SUMMARIES], expected, rtol=1e-6)
    np.testing.assert_allclose(
        group.average_seed_std, np.std([first.average, second.average], ddof=1)
    )
    assert np.isnan(first.average_seed_std)
    assert r"=50\%\_{[}a{]} &" in table.to_latex()
    assert table.to_latex("first").count(r"$\pm$") == 4 * 3
    table.to_csv(tmp_path / "table.csv")
    assert "'=50%_[a]" in set(pd.read_csv(tmp_path / "table.csv").learner)
    assert len(table.figure().axes) == 4


def test_cued_ridge_is_the_oracle_and_the_controls_tell_its_cues_apart():
    tasks = iccl.with_cues(TASKS, iccl.task_cues(3, size=4))
    learners = {
        "cued": iccl.cued_ridge(0.09, cue_dims=4),
        "blind": iccl.ignoring_cues(iccl.ridge(0.09), 4),
    }
    found = iccl.cue_controls(learners, tasks, 20, num_prompts=512)
    errors, noise = (found[name].sel(learner="cued") for name in ("final_error", "final_error_se"))
    weights = np.asarray(TASKS.weights)
    # Least squares on 21 points has the excess 3 / 17 of the noise, and this penalty is too small
    # to change that.
    fitted = 0.09 * (1 + 3 / 17)
    expected = [
        [fitted] * 3,
        fitted + np.sum((weights - np.roll(weights, 1, axis=0)) ** 2, axis=1),
        *[0.09 + np.sum(weights**2, axis=1)] * 2,
    ]
    assert_within_errors(errors, noise, expected)
    assert not np.ptp(found.final_error.sel(learner="blind").values, axis=0).any()


def test_the_oracle_takes_no_cue_for_a_feature():
    layout = iccl.sequence_layout(3, 4, past_queries="labelled")
    prompts = iccl.sample_prompts(jax.random.key(0), iccl.with_cues(TASKS), layout, num_prompts=8)
    expected = iccl.prompt_errors(iccl.cued_ridge(0.09, cue_dims=3), prompts, transfer=False)
    np.testing.assert_allclose(
        iccl.oracle_errors(prompts, penalty=0.09)[1], expected.final_error, rtol=1e-2, atol=1e-4
    )


def test_least_squares_has_a_matrix_under_any_covariance():
    tasks = iccl.linear_tasks(TASKS.weights, covariance=np.diag([1.0, 2, 3]))
    predictor = iccl.pooled_least_squares()
    errors = iccl.continual_table({"a": predictor}, tasks, 20).dataset.error.values[0]
    np.testing.assert_allclose(errors[-1], predictor.final_error(tasks, 20).total, rtol=1e-5)


def test_bad_names_are_refused():
    layer = iccl.delta_layer(1.0)
    with pytest.raises(iccl.InputError, match="a string"):
        iccl.continual_table({1: layer}, TASKS, 2)
    with pytest.raises(iccl.InputError, match="3 different names"):
        iccl.continual_table({"a": layer}, TASKS, 2, task_names=list("aabc"))


def test_a_learner_of_cues_never_takes_features_for_them():
    learners = {"": iccl.cued_ridge(0.1, cue_dims=2)}
    with pytest.raises(iccl.InputError, match="cues of 2 coordinates, but these tasks' have 0"):
        iccl.evaluate(learners, TASKS, 2, num_prompts=2)
    with pytest.raises(iccl.InputError, match="these tasks' have 3"):
        iccl.continual_table(learners, iccl.with_cues(TASKS), 2, num_prompts=2)


def test_equal_seeds_have_the_interval_of_their_shared_prompts():
    rule = iccl.delta_rule(0.5)
    table = iccl.continual_table(
        {"five": [rule] * 5, "one": rule}, iccl.linear_tasks(np.eye(3)), 4, num_prompts=64
    )
    five, one = table.dataset.average_ci95.values
    assert five == pytest.approx(one)
    assert one == pytest.approx(2.04 * table.dataset.average_se[1].item(), rel=0.001)
    assert table.to_latex().count("begin{table}") == 1
