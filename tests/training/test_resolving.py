"""Defaults that depend on other settings, on a parent model, or on the run that is resumed."""

import dataclasses
import shutil

import pytest

import iccl_jax as iccl
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolving import resolve


def resolved(**settings):
    return resolve(iccl.TrainSettings(**settings))


def test_learned_positions_are_trained_past_the_longest_prompt():
    run = resolved(dims=5, points=52)
    assert (run.points, run.positions) == (52, 59)
    assert make_recipe(run).curriculum.stage(run.steps - 1).points == 59
    assert resolved(dims=5, network="llama").margin == resolved(dims=5, recipe="garg").margin == 0


def test_init_from_goes_on_with_the_parents_tasks():
    run = resolved(init_from="iccl:task-sequences-d5")
    assert (run.noise_std, run.change_rate, run.return_rate, run.points, run.margin) == (
        0.1,
        0.077,
        0.25,
        49,
        3,
    )
    assert resolved(init_from="iccl:sparse").family == "sparse"


def test_a_setting_given_at_its_default_overrides_the_parents():
    assert resolved(init_from="iccl:sparse", family="linear").family == "linear"
    run = resolved(init_from="iccl:task-sequences-d5", noise_std=0.0, change_rate=0.0)
    assert (run.noise_std, run.change_rate, run.return_rate) == (0, 0, 0)
    with pytest.raises(iccl.InputError, match="network=llama"):
        resolved(init_from="iccl:cued-d5", network="gpt2")


def test_a_stored_run_keeps_what_were_the_defaults_when_it_began():
    settings = iccl.TrainSettings(init_from="iccl:sparse-41")
    then = dataclasses.replace(resolve(settings), family="linear", points=41, margin=0)
    assert resolve(settings, then) == then


@pytest.mark.slow
def test_seeds_that_were_killed_between_two_saves_resume_bit_for_bit(tmp_path):
    settings = iccl.TrainSettings(dims=2, points=7, layers=1, width=16, steps=6, batch_size=8)

    def weights():
        models = iccl.train_seeds(
            tmp_path, settings, range(3), iccl.Recording(checkpoint_every=2, keep_every=1)
        )
        assert {model.trained_points for model in models.values()} == {7}
        return [digest(model.params) for model in models.values()]

    unbroken = weights()
    for seed, step in ((0, 6), (1, 6), (1, 4), (2, 6), (2, 4)):
        shutil.rmtree(tmp_path / f"seed_{seed}" / "checkpoints" / f"step_{step}")
    assert weights() == unbroken
