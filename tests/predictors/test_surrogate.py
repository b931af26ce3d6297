"""A surrogate of a learner whose errors are known exactly."""

import dataclasses

import jax
import numpy as np
import pytest
from support import iccl_command, refusal

import iccl_jax as iccl

pytestmark = [pytest.mark.long, pytest.mark.optimized]
EXACT = iccl.delta_layer(0.6, decay=0.95, past_queries="zero")


@pytest.fixture(scope="module")
def fitted():
    ranges = {"dims": 5, "max_tasks": 3, "max_points": 25, "noise_std": 0.2, "past_queries": "zero"}
    return iccl.surrogate(iccl.delta_rule(0.6, decay=0.95), **ranges, num_prompts=2**15)


def test_it_recovers_the_closed_form_and_knows_its_miss(fitted, rng):
    for counts in ([3, 9, 5], [12, 2], [1, 4, 16], [1, 1, 2]):
        batch = jax.vmap(lambda weights: iccl.linear_tasks(weights, noise_std=0.2))(
            rng.normal(size=(16, len(counts), 5))
        )
        for name in ("generalization", "final_error"):
            found, exact = (
                jax.vmap(lambda t: getattr(one, name)(t, counts).total)(batch)  # noqa: B023
                for one in (fitted, EXACT)
            )
            assert np.abs(found - exact).sum() / exact.sum() < 0.08
    assert all(miss.value < 0.05 + 1.5 * miss.noise for miss in fitted.misses)


def test_it_keeps_to_its_ranges_and_has_gradients(fitted):
    def errors(weights, counts, noise_std=0.2):
        return fitted.generalization(iccl.linear_tasks(weights, noise_std=noise_std), counts).total

    ones = np.ones((2, 5))
    for arguments, cause in [
        ((ones, 12), "27 points"),
        ((np.ones((4, 5)), 1), "up to 3 tasks"),
        ((ones, 3, 0.0), "noise_std"),
        ((9 * ones, 3), "norms"),
    ]:
        with pytest.raises(iccl.InputError, match=cause):
            errors(*arguments)
    assert np.isnan(jax.jit(errors)(ones, 12.0)).all()
    by_weights, by_counts = jax.grad(lambda *both: errors(*both)[0], (0, 1))(
        ones, np.array([3.5, 3.0])
    )
    assert by_weights[0].sum() > 0 > by_counts[0]
    assert by_counts[1] == 0


def test_a_cued_one_takes_only_one_hot_cues(fitted):
    cued = dataclasses.replace(fitted, cue_dims=2)
    tasks = iccl.linear_tasks(np.ones((2, 5)), noise_std=0.2)
    swapped = iccl.with_cues(tasks, np.eye(2)[::-1])
    each = np.eye(2)
    np.testing.assert_array_equal(
        cued.final_error(swapped, 3).total, cued.final_error(tasks, 3).total
    )
    for cues, asked in [
        (-each, -each),
        (2 * each, each / 2),
        (each, each[::-1]),
        (np.eye(2, 3), np.eye(2, 3)),
    ]:
        with pytest.raises(iccl.InputError, match="cues"):
            cued.final_error(iccl.with_cues(tasks, cues, probe_cues=asked), 3)


def test_a_saved_one_plans_and_sweeps(fitted, tmp_path, rng, capsys):
    iccl.save_surrogate(fitted, path := tmp_path / "surrogate.json")
    assert iccl.load_surrogate(path).misses == fitted.misses
    np.save(tmp_path / "weights.npy", rng.normal(size=(3, 5)))
    plan = ["plan", f"--weights={tmp_path / 'weights.npy'}", f"--predictor={path}"]
    assert iccl_command(*plan, "--budget=20") == 0
    assert "up to 25" in refusal(capsys, *plan, "--budget=40")
    assert (
        iccl.sweep(tmp_path / "sweep", iccl.SweepSettings(predictor=str(path))).examples.max() == 7
    )
    saved = path.read_text()
    for edited in (
        saved.replace("0.0", "0.1", 9),
        saved.replace('"noise_std": 0.2', '"noise_std": null'),
    ):
        path.write_text(edited)
        assert "damaged" in refusal(capsys, *plan)


def test_a_plan_for_a_model_of_sparse_tasks_says_that_the_surrogate_knows_no_directions(
    tmp_path, capsys
):
    np.save(tmp_path / "weights.npy", np.eye(2, 20))
    plan = ["plan", f"--weights={tmp_path / 'weights.npy'}", "--examples=2", "--prompts=32"]
    assert iccl_command(*plan, "--model=iccl:sparse-41") == 0
    assert "favour some directions" in capsys.readouterr().err
