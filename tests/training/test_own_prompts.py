"""Training on a user's sampler or tasks."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from support import assert_mean, assert_within_errors, finish, iccl_command, refusal, start

import iccl_jax as iccl
from iccl_jax._src.tasks.samplers import sample_batch
from iccl_jax._src.training.resolving import resolve
from iccl_jax.examples import markov, sine

SMALL = iccl.TrainSettings(
    points=6, layers=1, width=16, batch_size=16, steps=150, tokens="paired", network="llama"
)


def signs(key, points):
    xs = jax.random.normal(key, (points, 2))
    return xs, (xs[:, 0] > 0).astype(int)


def swapped(key, points, scale=1.0):
    xs = jax.random.normal(key, (points, 2))
    return xs, scale * xs[:, ::-1]


def drawn(settings, count=512):
    run = resolve(settings)
    return map(
        np.asarray, sample_batch(jax.random.key(0), run.training_sampler(), 0, count, run.points)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "classes", "start"), [(signs, 2, np.log(2)), (swapped, None, 1.0)]
)
def test_classes_and_vectors_are_learned_and_open_without_the_sampler(
    tmp_path, sampler, classes, start
):
    iccl.train(tmp_path, dataclasses.replace(SMALL, sampler=sampler, classes=classes))
    model = iccl.load_model(tmp_path)
    xs, ys = jax.vmap(lambda key: sampler(key, 6))(jax.random.split(jax.random.key(1), 2048))
    predictions = np.asarray(model(xs, ys), float)
    assert predictions.shape == (2048, 6, 2)
    if classes:
        losses = (
            np.logaddexp(*predictions.T).T
            - np.take_along_axis(predictions, np.asarray(ys)[..., None], -1)[..., 0]
        )
    else:
        losses = np.mean((predictions - ys) ** 2, axis=-1)
    found = iccl.errors_by_position({"model": model}, sampler, 6).sel(learner="model")
    assert_within_errors(found.error, 1.5 * found.error_se, losses.mean(axis=0))
    assert found.error.max() < 0.3 * start
    assert sampler.__name__ not in (tmp_path / "manifest.json").read_text()


@pytest.mark.slow
def test_a_changed_sampler_is_noticed_even_under_the_same_name(tmp_path):
    scale = [1.0]

    def sampler(key, points):
        return swapped(key, points, scale[0])

    settings = dataclasses.replace(SMALL, sampler=sampler, steps=1)
    first = iccl.train(tmp_path, settings)
    again = iccl.train(tmp_path, dataclasses.replace(settings, sampler=swapped))
    jax.tree.map(np.testing.assert_array_equal, first.params, again.params)
    scale[0] = 1.01
    with pytest.raises(iccl.InputError, match="The sampler has changed"):
        iccl.train(tmp_path, settings)


def partly_numpy(key, points):
    xs = jax.random.normal(key, (points, 2))
    return xs, xs @ np.random.default_rng().normal(size=2)


@pytest.mark.parametrize(
    ("sampler", "more", "cause"),
    [
        (
            lambda key, n: swapped(key, n) if jax.random.bernoulli(key) else None,
            {},
            "cannot be traced",
        ),
        (lambda key: None, {}, "cannot be traced"),
        (lambda key, n: swapped(key, n)[0], {}, "the pair"),
        (lambda key, n: swapped(key, 5), {}, "Asked for 6 points"),
        (lambda key, n: swapped(key, n, jnp.nan), {}, "ys hold NaN"),
        (lambda key, n: swapped(jax.random.key(0), n), {}, "ignores its key"),
        (partly_numpy, {}, "numpy.random"),
        (signs, {}, "give their number as `classes`"),
        (lambda key, n: (signs(key, n)[0], signs(key, n)[1] + 1), {"classes": 2}, "the label 2"),
        (swapped, {"dims": 3}, "has dims=2"),
        (swapped, {"noise_std": 0.1}, "`noise_std` would change nothing"),
        (swapped, {"read_out": "weights"}, "vectors"),
    ],
)
def test_a_bad_sampler_is_refused_before_anything_is_written(tmp_path, sampler, more, cause):
    with pytest.raises(iccl.InputError, match=cause):
        iccl.train(tmp_path / "run", dataclasses.replace(SMALL, sampler=sampler, **more))
    assert not (tmp_path / "run").exists()


def test_any_tasks_come_equally_often_each_with_its_own_noise():
    tasks = iccl.linear_tasks([[1.0], [-1.0]], noise_std=[0.0, 0.5], input_mean=[[10.0], [-10.0]])
    xs, ys = drawn(dataclasses.replace(SMALL, tasks=tasks))
    is_first = xs[..., 0] > 0
    assert (is_first == is_first[:, :1]).all()
    assert_mean(is_first[:, 0], 0.5)
    np.testing.assert_allclose(ys[is_first], xs[is_first, 0], rtol=1e-6)
    assert_mean((ys + xs[..., 0])[~is_first] ** 2, 0.25)
    xs, _ = drawn(dataclasses.replace(SMALL, tasks=tasks, change_rate=0.3))
    assert_mean(np.diff(xs[..., 0] > 0, axis=1).mean(axis=1), 0.3)


@pytest.mark.slow
def test_real_rows_with_cues(tmp_path, rng):
    rows = rng.normal(size=(2, 40, 2))

    def settings(labels, **more):
        return dataclasses.replace(
            SMALL, tasks=iccl.with_cues(iccl.data_tasks(rows, labels)), **({"steps": 2} | more)
        )

    model = iccl.train(tmp_path, settings(rows[..., 0]))
    assert (model.dims, model.cue_dims) == (2, 2)
    with pytest.raises(iccl.InputError, match="has changed"):
        iccl.train(tmp_path, settings(rows[..., 0] + (np.arange(40) == 7)))
    with pytest.raises(iccl.InputError, match="has 40 rows"):
        resolve(settings(rows[..., 0], points=41))


def test_the_bayes_learner_of_a_chain_beats_its_rivals_and_a_cheat_is_caught():
    learners = {"bayes": markov.bayes, "flatter": lambda xs, ys: 0.7 * markov.bayes(xs, ys)}
    found = iccl.errors_by_position(learners, markov.one_chain, 12, num_prompts=2048)
    np.testing.assert_allclose(found.error.sel(position=0), np.log(3), rtol=1e-6)
    excess = found.error_replicates.diff("learner").mean(["learner", "position"])
    assert excess.mean() > 3 * excess.std() / 32**0.5
    assert len(iccl.draw(found).axes) == 2
    with pytest.raises(iccl.InputError, match="cheat is not causal"):
        iccl.errors_by_position(
            {"cheat": lambda xs, ys: jax.nn.one_hot(ys, 3)}, markov.one_chain, 12
        )


def test_least_squares_shows_no_mean_near_d_points_of_a_noisy_sampler():
    def noisy(key, points):
        values = jax.random.normal(key, (points, 6))
        return values[:, :5], values.sum(axis=1)

    found = iccl.errors_by_position({"ols": iccl.least_squares()}, noisy, 12, num_prompts=256).sel(
        learner="ols"
    )
    assert np.flatnonzero(found.error.isnull()).tolist() == list(range(2, 9))
    assert_within_errors(found.error[11], found.error_se[11], 1 + 5 / (11 - 5 - 1))


def test_the_sine_references_and_an_estimator_on_vectors():
    learners = {
        "nearest": sine.nearest_neighbor,
        "near Bayes": sine.near_bayes,
        "three": iccl.nearest_neighbors(),
    }
    found = iccl.errors_by_position(
        learners, lambda key, n: sine.stream(key, n, tasks=2), 11, num_prompts=128
    )
    assert_within_errors(
        found.error.sel(position=0), found.error_se.sel(position=0), 13 / 24
    )  # E a^2 / 2
    nearest, near_bayes, three = found.error.sel(position=10).values
    assert near_bayes < nearest < three < 0.1


@pytest.mark.slow
def test_a_models_pool_is_what_it_was_trained_on(tmp_path):
    settings = dataclasses.replace(SMALL, dims=2, pool_size=3, pool_seed=5, steps=1)
    iccl.train(tmp_path, settings)
    pool = np.asarray(iccl.task_pool(tmp_path))
    xs, ys = drawn(settings, 64)
    gaps = abs(np.einsum("bpd,td->btp", xs, pool) - ys[:, None]).max(axis=-1)
    assert gaps.min(axis=1).max() < 1e-5
    assert set(gaps.argmin(axis=1)) == {0, 1, 2}
    odds = np.exp(-np.sum((xs[0, :2] @ pool.T - ys[0, :2, None]) ** 2, axis=0) / (2 * 0.7**2))
    expected = odds @ pool @ xs[0, 2] / odds.sum()
    assert iccl.discrete_bayes(pool, noise_std=0.7)(xs[:1], ys[:1])[0, 2] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.slow
def test_from_a_sampler_to_a_grids_figure_in_two_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sampler = f"--sampler={markov.__file__}:one_chain"
    flags = [
        "train",
        "--out=grid",
        sampler,
        "--classes=3",
        "--points=6",
        "--layers=1",
        "--width=8",
        "--steps=12",
    ]
    assert (
        iccl_command(
            *flags, "--grid=learning_rate=0.01,1e30", "--grid=heads=2", "--seeds=0:1", "--share=0/2"
        )
        == 0
    )
    assert [path.name for path in (tmp_path / "grid").iterdir()] == ["learning_rate=0.01,heads=2"]
    assert (
        iccl_command(*flags, "--grid=learning_rate=0.01,0.1,1e30", "--grid=heads=2", "--seeds=0:1")
        == 0
    )
    assert "marked as diverged" in capsys.readouterr().err
    assert json.loads(
        (tmp_path / "grid/learning_rate=1e+30,heads=2/seed_1/manifest.json").read_text()
    )["diverged_at"]
    assert "steps was 12" in refusal(
        capsys, *flags, "--steps=9", "--grid=learning_rate=0.2", "--grid=heads=2"
    )
    assert "in that order" in refusal(capsys, *flags, "--grid=heads=2", "--grid=learning_rate=0.2")

    # Checkpoints end dispatches, so this run takes its steps in other portions.
    assert (
        iccl_command(
            *flags, "--out=alone", "--learning_rate=0.1", "--seed=1", "--checkpoint_every=7"
        )
        == 0
    )
    cell = "grid/learning_rate=0.1,heads=2/seed_1"
    jax.tree.map(
        np.testing.assert_array_equal, iccl.load_model("alone").params, iccl.load_model(cell).params
    )

    models = f"--model=grid,{markov.__file__}:bayes"
    assert iccl_command("evaluate", models, sampler, "--out=page", "--num_prompts=32") == 0
    found = xr.load_dataset("page/grid.nc")
    assert found.error_by_seed.dims == ("learning_rate", "heads", "seed")
    assert found.error.isnull().values.ravel().tolist() == [False, False, True]
    alone = iccl.errors_by_position(
        {"": iccl.load_model("alone")}, markov.one_chain, 6, num_prompts=32
    )
    assert found.error_by_seed.sel(learning_rate=0.1, seed=1).item() == pytest.approx(
        alone.error.mean().item()
    )
    np.testing.assert_allclose(
        found.error_change_with_learning_rate[1], found.error[1] - found.error[0], atol=1e-6
    )
    from_python = iccl.evaluate_grid("grid", sampler=markov.one_chain, num_prompts=32)
    np.testing.assert_allclose(from_python.error_ci95, found.error_ci95)
    assert (
        iccl_command("evaluate", f"--model={cell}", sampler, "--out=one", "--num_prompts=32") == 0
    )
    assert "--sampler" in refusal(capsys, "evaluate", "--model=alone", "--out=none")


@pytest.mark.long
def test_a_grid_on_three_devices_equals_one_on_one(tmp_path):
    flags = ["train", "--dims=2", "--layers=1", "--width=8", "--steps=5", "--recipe=garg"]
    flags += ["--grid=learning_rate=0.001,0.01", "--seeds=0:1"]
    for count in (1, 3):
        finish(start(*flags, f"--out={tmp_path / str(count)}", devices=count, quickly=True))
    for run in ("learning_rate=0.001/seed_0", "learning_rate=0.01/seed_1"):
        alone, dealt_out = (iccl.load_model(tmp_path / count / run).params for count in "13")
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-3), alone, dealt_out)
