"""One default layout, and no learner's numbers depend on another's."""

import numpy as np
import pytest
import xarray as xr
from support import assert_within_errors

import iccl_jax as iccl

TASKS = iccl.linear_tasks([[1.0, 0.0, 1.0], [0.0, 1.0, -1.0]], noise_std=0.1)
EXAMPLES = 12


def pairs():
    layer = iccl.linear_attention(*iccl.layers.optimal_weights(np.eye(3), train_length=6))
    return {
        "layer": (layer, iccl.one_layer(train_length=6)),
        "delta": (iccl.delta_rule(0.5), iccl.delta_layer(0.5)),
        "least squares": (iccl.least_squares(), iccl.pooled_least_squares()),
    }


@pytest.fixture(scope="module")
def together():
    return iccl.evaluate(
        {name: pair[0] for name, pair in pairs().items()}, TASKS, EXAMPLES, num_prompts=8192
    ).by_task


def test_only_the_papers_layer_keeps_its_zeros(together):
    assert together.past_queries.values.tolist() == ["zero", "dropped", "dropped"]
    assert iccl.sequence_layout(2, 3).points == 2 * 3 + 1
    assert (together.forgetting.sel(learner=["delta", "least squares"], position=1) < 1e-12).all()


def test_at_their_defaults_predictors_agree_with_their_learners(together):
    table = iccl.continual_table(
        {f"{name} {side}": pair[side] for name, pair in pairs().items() for side in (0, 1)},
        TASKS,
        EXAMPLES,
        num_prompts=4096,
    ).dataset
    for name, (_, predictor) in pairs().items():
        own = together.sel(learner=name)
        sampled = table.sel(learner=f"{name} 0")
        assert_within_errors(
            own.generalization,
            own.generalization_se,
            predictor.generalization(TASKS, EXAMPLES).total,
        )
        assert_within_errors(
            own.final_error, own.final_error_se, predictor.final_error(TASKS, EXAMPLES).total
        )
        assert_within_errors(sampled.error, sampled.error_se, table.error.sel(learner=f"{name} 1"))


@pytest.mark.parametrize("name", ["layer", "delta"])
def test_a_learner_has_the_same_numbers_alone(together, name):
    alone = iccl.evaluate({name: pairs()[name][0]}, TASKS, EXAMPLES, num_prompts=8192).by_task
    xr.testing.assert_allclose(alone, together.sel(learner=[name]), rtol=1e-6)


@pytest.mark.slow
def test_a_trained_model_is_shown_no_false_label(rng):
    tasks = iccl.linear_tasks(rng.normal(size=(3, 5)), noise_std=0.1)
    model = {"model": iccl.load_model("iccl:task-sequences-d5")}
    last = iccl.evaluate(model, tasks, 12, num_prompts=512, transfer=False).by_task.isel(
        learner=0, position=-1
    )
    assert_within_errors(last.final_error, last.final_error_se, 0.059)
    assert last.forgetting < 1e-9


def test_a_sweep_shows_its_learners_zeros_only_on_request(tmp_path):
    def swept(folder, **more):
        settings = iccl.SweepSettings(
            num_tasks=2, dims=3, degrees=(90,), examples=(4,), orders="0,1", prompts=32, **more
        )
        return iccl.sweep(
            tmp_path / folder, settings, learners={"rule": iccl.delta_rule(0.5)}
        ).forgetting

    for _ in ("begun", "resumed"):
        assert swept("usual").sel(learner="rule", position=1).item() == 0
    assert swept("paper", past_queries="zero").sel(learner="rule", position=1).item() > 0.01
