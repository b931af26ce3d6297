"""Every measurement takes a group of seeds."""

import numpy as np
import pytest
from scipy import stats

import iccl_jax as iccl

SEEDS = [iccl.ridge(penalty) for penalty in (0.5, 2.0, 8.0)]
TASKS = iccl.prior_tasks(np.zeros((2, 3)))
COUNTS = {"num_prompts": 64}


def evaluated(learner):
    return iccl.evaluate(
        {"mine": learner}, TASKS, 4, transfer=False, **COUNTS
    ).averaged, "final_error"


def curve(learner):
    return iccl.forgetting_curve({"mine": learner}, TASKS, [0, 1], 4, **COUNTS), "error"


def influence(learner):
    return iccl.influence(learner, dims=3, num_examples=4, **COUNTS), "influence"


def strengths(learner):
    return iccl.strengths(learner, np.ones(3), 1.0, num_examples=4, **COUNTS), "context"


def cue_controls(learner):
    return iccl.cue_controls({"mine": learner}, iccl.with_cues(TASKS), 4, **COUNTS), "final_error"


@pytest.mark.parametrize("measure", [evaluated, curve, influence, strengths, cue_controls])
def test_a_groups_interval_holds_its_seeds_and_its_prompts(measure):
    group, name = measure(SEEDS)
    alone = np.stack([measure(one)[0][name].transpose(*group[name].dims).values for one in SEEDS])
    np.testing.assert_allclose(group[name], alone.mean(axis=0), rtol=1e-5)
    of_seeds = stats.t.ppf(0.975, 2) * stats.sem(alone)
    assert (group[f"{name}_ci95"] > of_seeds).all()
    copies, _ = measure([SEEDS[0]] * 3)
    np.testing.assert_allclose(
        copies[f"{name}_se"] / measure(SEEDS[0])[0][f"{name}_se"], 1, rtol=1e-5
    )


def test_a_difference_from_a_group_has_its_seeds_error():
    found = iccl.evaluate({"group": SEEDS, "one": SEEDS[0]}, TASKS, 4, transfer=False, **COUNTS)
    alone = iccl.evaluate(
        dict(zip("abc", SEEDS, strict=True)), TASKS, 4, transfer=False, **COUNTS
    ).by_task
    differences = found.differences.final_error_se.sel(learner="group")
    assert (differences.sel(baseline="one") > stats.sem(alone.final_error)).all()
    assert (differences.sel(baseline="group") == 0).all()
