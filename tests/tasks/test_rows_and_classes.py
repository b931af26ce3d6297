"""Real rows, classes and shifts."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn import linear_model, neighbors
from support import assert_mean, assert_within_errors, iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.measure.shifts import shift_errors
from iccl_jax._src.tables.preparation import Preparation, prepared, without_padding
from iccl_jax._src.tables.rows import TaskRows
from iccl_jax._src.tables.sources import TaskSource
from iccl_jax._src.tables.task_tables import fitted
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.rows import row_moments
from iccl_jax._src.tasks.shifts import shifted_prompt, shifts
from iccl_jax._src.training.resolving import resolve


def numbered(*sizes):
    ids = [100.0 * task + np.arange(size) for task, size in enumerate(sizes)]
    return iccl.data_tasks(
        [own[:, None] for own in ids], [-own for own in ids], task_names="abc"[: len(sizes)]
    )


def test_rows_are_drawn_evenly_and_none_twice():
    layout = iccl.schedule_layout([0, 1, 0], [2, 3, 1], past_queries="labelled").padded(30)
    prompts = iccl.sample_prompts(
        jax.random.key(0), numbered(8, 11), layout, num_prompts=4096, num_probes=2
    )
    shown = np.asarray(prompts.xs[:, :10, 0])
    probes = np.asarray(prompts.probes[..., 0])
    assert (np.diff(np.sort(np.hstack([shown, probes.reshape(4096, -1)]))) > 0).all()
    assert (shown // 100 == np.asarray(layout.task[:10])).all()
    np.testing.assert_array_equal(prompts.ys[:, :9], -shown[:, :9])
    np.testing.assert_array_equal(prompts.targets, -probes)
    assert np.isfinite(prompts.xs).all()
    for picks in (shown[:, 0], shown[:, 9], probes[:, 0, 1]):
        assert_mean(picks[:, None] == np.arange(8), 1 / 8)


def test_the_theory_of_rows_is_that_of_their_own_moments(rng):
    xs = [rng.exponential(size=(20_000, 2)), rng.uniform(-1, 2, size=(30_000, 2))]
    tasks = iccl.data_tasks(xs, [np.sin(xs[0][:, 0]), xs[1].prod(axis=1)])
    learner = iccl.linear_attention(*iccl.layers.optimal_weights(tasks.covariance, train_length=6))
    found = iccl.evaluate(
        {"": learner}, tasks, 4, num_prompts=2**14, transfer=False
    ).by_task.squeeze("learner")
    exact = iccl.final_error(
        row_moments(tasks), 4, train_length=6, train_covariance=tasks.covariance
    )
    assert_within_errors(found.final_error, found.final_error_se, exact.total)


def test_bad_rows_name_their_task():
    good = np.eye(3)
    labels = np.array([0, 1, 1])
    for refused, cause in [
        (
            lambda: iccl.evaluate({"": iccl.averaging()}, numbered(9, 5)[[1, 0]], 5),
            "Task b has 5 rows",
        ),
        (lambda: iccl.data_tasks([good, good], [labels, labels[:2]]), "task 1 needs"),
        (lambda: iccl.data_tasks([good, good * np.nan], [labels, labels]), "task 1 must be finite"),
        (
            lambda: iccl.data_tasks([good, good], [labels, 0 * labels], classes=2),
            "Task 1 has only the class 0",
        ),
        (
            lambda: iccl.data_tasks([good, good], [labels, 2 * labels], classes=2),
            "Task 1 has the label 2",
        ),
        (
            lambda: iccl.evaluate(
                {"": iccl.averaging()}, iccl.class_tasks("mixture", num_tasks=1, dims=2), 2
            ),
            "2 numbers",
        ),
    ]:
        with pytest.raises(iccl.InputError, match=cause):
            refused()


def test_fitted_tasks_say_that_they_are_gaussian(rng):
    xs = [rng.normal(size=(50, 2)), 3 + rng.normal(size=(50, 2))]
    tasks = iccl.fit_tasks(xs, [own[:, 0] for own in xs], own_inputs=True)
    np.testing.assert_allclose(tasks.own_moments[1], xs[1].T @ xs[1] / 50, rtol=1e-5)
    with pytest.warns(iccl.DataWarning, match="Gaussian"):
        iccl.evaluate({"": iccl.averaging()}, tasks, 2, num_prompts=2, transfer=False)


def test_classifiers_equal_scikit_learn(rng):
    ys = np.arange(40) % 3
    xs = (rng.normal(size=(40, 2)) + rng.normal(size=(3, 2))[ys]).astype(np.float32)
    logits = [
        one(xs[None], ys[None])[0]
        for one in (iccl.logistic_regression(3), iccl.nearest_mean(3), iccl.neighbor_votes(3))
    ]
    assert not np.ptp([own[0] for own in logits], axis=1).any()
    ones = np.column_stack([xs, np.ones(40)])
    for n in range(30, 40):
        logistic = linear_model.LogisticRegression(fit_intercept=False, tol=1e-8).fit(
            ones[:n], ys[:n]
        )
        np.testing.assert_allclose(
            jax.nn.softmax(logits[0][n]), logistic.predict_proba(ones[n, None])[0], atol=1e-3
        )
        assert logits[1][n].argmax() == neighbors.NearestCentroid().fit(xs[:n], ys[:n]).predict(
            xs[n, None]
        )
        votes = neighbors.KNeighborsClassifier(3).fit(xs[:n], ys[:n]).predict_proba(xs[n, None])[0]
        np.testing.assert_allclose(np.exp(logits[2][n]), (3 * votes + 1 / 3) / 4, atol=1e-6)


@pytest.mark.parametrize("family", ["linear_classes", "mixture"])
def test_a_guess_has_the_log_loss_and_accuracy_of_chance(family):
    learners = {"guess": lambda xs, ys: 0 * xs[..., :1] * np.ones(4), "mean": iccl.nearest_mean(4)}
    found = iccl.evaluate(
        learners,
        iccl.class_tasks(family, num_tasks=2, dims=3, classes=4),
        15,
        num_prompts=256,
        transfer=False,
    ).by_task
    np.testing.assert_allclose(found.generalization[0], np.log(4), rtol=1e-5)
    np.testing.assert_allclose(found.final_accuracy[0], 0.25)
    assert found.accuracy[1, 0] - 5 * found.accuracy_se[1, 0] > 0.4


def test_the_two_streams(rng):
    labels = np.array(["ant", "bee", "cat", "dog"] * 10)
    xs = np.arange(40.0)[:, None] + [0, 100, 200]
    split = iccl.split_classes(xs, labels)
    permuted = iccl.permuted_features(xs, labels, num_tasks=2)
    assert split.names == ("ant/bee", "cat/dog")
    assert (
        set(split.ys[20:].tolist()),
        set(iccl.split_classes(xs, labels, relabel=True).ys.tolist()),
    ) == (
        {2, 3},
        {0, 1},
    )
    rows = np.asarray(permuted.xs)
    assert sorted(rows.min(axis=1)) == list(range(40))
    assert len({tuple(order) for order in rows.argsort(axis=1)}) == 2
    np.testing.assert_array_equal(permuted.ys, rows.min(axis=1) % 4)


def test_projecting_adds_no_offset_and_its_padding_is_not_fitted(rng):
    xs = rng.normal(2, 1, size=(40, 3))
    rows = prepared(
        TaskRows([xs], [xs.sum(axis=1)], ("a",), ("u", "v", "w"), ""),
        Preparation(data="rows.csv", project=True),
        5,
    )
    assert rows.xs[0].shape == (40, 5)
    assert fitted(without_padding(rows), TaskSource()).tasks.noise_std < 1e-6


def test_each_shift_is_what_it_says():
    tasks = TaskDistribution(dims=6).tasks()
    counts = np.array([2, 4], np.int32)
    draw = jax.jit(lambda shift: shifted_prompt(jax.random.key(0), tasks, shift, counts, 9, 3))
    found = {name: jax.tree.map(np.asarray, draw(shift)) for name, shift in shifts(6).items()}
    assert len(found) == 15
    assert not np.ptp(np.sign(found["orthant"][0]), axis=0).any()
    assert np.linalg.matrix_rank(found["half_subspace"][0], tol=1e-4) == 3
    xs, _, probes, _ = found["orthogonal_query"]
    np.testing.assert_allclose(probes[1] @ xs[:4].T, 0, atol=1e-4)
    assert {tuple(probe) for probe in found["repeated_query"][2][0]} <= set(map(tuple, xs[:2]))
    np.testing.assert_allclose(found["weights_triple"][1], 3 * found["standard"][1], rtol=1e-5)


@pytest.mark.slow
def test_the_theory_under_shifts_is_the_simulated_layers():
    layer = iccl.linear_attention(*iccl.layers.optimal_weights(np.eye(4), train_length=9))
    names = ["half_subspace", "skewed", "noisy_labels", "inputs_double", "weights_third"]
    counts = {"num_prompts": 2048, "num_probes": 2, "seed": 0}
    errors = shift_errors(
        {"layer": layer},
        TaskDistribution(dims=4),
        names,
        most_examples=8,
        train_length=9,
        counts=counts,
    ).error
    assert_mean(
        (errors.sel(learner="layer") - errors.sel(learner="theory")).transpose("replicate", ...), 0
    )


def test_training_varies_the_inputs_and_deals_out_the_cues():
    sampler = resolve(
        iccl.TrainSettings(dims=2, cues=3, points=15, vary_scale=3.0, vary_skew=2.0)
    ).training_sampler()
    xs, ys = jax.jit(jax.vmap(lambda key: sampler.draw(key, 15)))(
        jax.random.split(jax.random.key(0), 2048)
    )
    xs = np.asarray(xs, float)
    ys = np.asarray(ys)
    assert_mean(xs[:, 0, 2:], 1 / 3)
    # E s^2 for s log-uniform on [1/3, 3].
    assert_mean((xs[..., :2] ** 2).mean(axis=(1, 2)), (9 - 1 / 9) / (4 * np.log(3)))
    for prompt, labels in zip(xs[:20], ys, strict=False):
        by_cue = np.einsum("pc,pd->pcd", prompt[:, 2:], prompt[:, :2]).reshape(15, -1)
        np.testing.assert_allclose(by_cue @ np.linalg.lstsq(by_cue, labels)[0], labels, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("has_classes", [False, True])
def test_from_a_table_to_a_page(tmp_path, rng, capsys, has_classes):
    xs = rng.normal(50, 10, size=(90, 3))
    targets = np.where(xs[:, 0] > 50, "high", "=low") if has_classes else xs[:, 0] - xs[:, 1]
    rows = [
        f"{'a_b&c'[n % 2 :]},{x[0]:.3f},{x[1]:.3f},{x[2]:.3f},{y}"
        for n, (x, y) in enumerate(zip(xs, targets, strict=True))
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["task,u,v,w,label", *rows]))
    flags = [
        "evaluate",
        f"--data={tmp_path / 'rows.csv'}",
        f"--out={tmp_path / 'out'}",
        "--num_prompts=64",
        "--examples=10,60",
    ]
    if not has_classes:
        assert "--project" in refusal(capsys, *flags, "--model=iccl:cued-d5")
    more = (
        ["--classify"]
        if has_classes
        else ["--model=iccl:cued-d5", "--project", "--only=continual_table"]
    )
    assert iccl_command(*flags, "--standardize", *more) == 0
    table = xr.load_dataset(tmp_path / "out" / "continual_table.nc")
    assert (
        table.error.isel(learner=0, blocks_seen=-1)
        < 0.5 * table.error.isel(learner=0, blocks_seen=0)
    ).all()
    assert r"a\_b\&c" in (tmp_path / "out" / "continual_table.tex").read_text()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (["a", "b", float("nan"), "a"], "row 2 is missing"),
        (pd.array([0, 1, None, 0], "Int64"), "row 2 is missing"),
        ([0, "b", 0, "b"], "mix numbers and texts"),
        ([0.0, 1.5, 0.0, 1.0], "1.5 is no class"),
        ([3, 3, 3, 3], "fewer than two classes"),
    ],
)
def test_labels_that_are_no_classes_are_refused(labels, cause):
    with pytest.raises(iccl.InputError, match=cause):
        iccl.permuted_features(np.eye(4), labels, num_tasks=1)


def test_fitting_drops_no_task_for_want_of_a_name(rng):
    xs = rng.normal(size=(3, 9, 2))
    ys = rng.normal(size=(3, 9))
    assert len(iccl.fit_tasks(xs, ys, task_names=np.array(["a", "b", "c"]))) == 3
    with pytest.raises(iccl.InputError, match="each of 3 tasks"):
        iccl.fit_tasks(xs, ys, task_names=["a", "b"])


def write_rows(path, xs, ys):
    table = pd.DataFrame(xs).add_prefix("x").assign(y=ys)
    table.insert(0, "task", np.repeat(["a", "b"], len(ys) // 2))
    table.to_csv(path, index=False)
    return f"--data={path}"


@pytest.mark.slow
def test_the_theory_of_a_start_year_and_an_end_year_is_the_layers(tmp_path, rng, capsys):
    xs = 2011 + rng.normal(size=(4000, 2))
    data = write_rows(
        tmp_path / "years.csv", xs, (xs[:, 1] - xs[:, 0]) * np.repeat([1, -0.5], 2000)
    )
    flags = ["--examples=6", "--num_prompts=2048", "--only=continual_table,sequences_labelled"]
    assert iccl_command("evaluate", data, f"--out={tmp_path / 'page'}", *flags) == 0
    for name, metric in (("continual_table", "error"), ("sequences_labelled", "final_error")):
        found = xr.load_dataset(tmp_path / "page" / f"{name}.nc")
        layer = found.sel(learner="attention")
        assert_within_errors(
            layer[metric], layer[f"{metric}_se"], found[metric].sel(learner="theory")
        )
    assert "float32" in refusal(
        capsys, "sweep", data, "--own_inputs", f"--out={tmp_path / 'sweep'}"
    )


@pytest.mark.slow
def test_a_plan_is_tried_on_the_given_shares_and_on_no_more_rows_than_there_are(
    tmp_path, rng, capsys
):
    xs = rng.normal(size=(40, 5))
    data = write_rows(tmp_path / "rows.csv", xs, xs.sum(axis=1) * np.repeat([1, 0.01], 20))
    flags = [
        "--model=iccl:single-task-d5",
        "--examples=9,7",
        "--budget=12",
        "--prompts=32",
        "--json",
    ]
    assert iccl_command("plan", data, *flags) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["measured"]["layouts"][0]["examples"] == [9, 7]
    assert "too few rows for it" in output.err


@pytest.mark.parametrize(("mean", "spread"), [(50_000, 15_000), (2000, 10)])
def test_logistic_regression_bears_features_of_any_size(rng, mean, spread):
    ys = np.arange(41) % 2
    xs = np.column_stack([rng.normal(size=41) + 2 * ys, rng.normal(mean, spread, 41)]).astype(
        np.float32
    )
    ones = np.column_stack([xs, np.ones(41)]).astype(float)
    # Two classes under one penalty each are one logit under half that penalty.
    newton = linear_model.LogisticRegression(
        C=2, fit_intercept=False, solver="newton-cholesky", tol=1e-10
    )
    expected = newton.fit(ones[:-1], ys[:-1]).predict_proba(ones[-1:])[0]
    logits = iccl.logistic_regression(2)(xs[None], ys[None])[0]
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(jax.nn.softmax(logits[-1]), expected, atol=2e-3)


def test_both_ridges_keep_their_digits_on_features_with_a_large_mean(rng):
    xs = (1000 + rng.normal(size=(41, 3))).astype(np.float32)
    ys = xs @ np.float32([1, -2, 1])
    past = xs[:-1].astype(float)
    expected = xs[-1] @ np.linalg.solve(past.T @ past + np.eye(3), past.T @ ys[:-1])
    cued = iccl.cued_ridge(1.0, cue_dims=1)(
        np.column_stack([xs, np.ones(41, np.float32)])[None], ys[None]
    )
    np.testing.assert_allclose(
        [cued[0, -1], iccl.ridge(1.0)(xs[None], ys[None])[0, -1]], expected, atol=2e-3
    )
