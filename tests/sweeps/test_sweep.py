import dataclasses
import itertools

import filelock
import jax
import numpy as np
import pytest
import xarray as xr
from support import assert_within_errors, finish, iccl_command, refusal, run_on_two_hosts, start

import iccl_jax as iccl
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.sweeps.store import Store

SETTINGS = iccl.SweepSettings(num_tasks=4, dims=3, degrees=(0, 40), examples=(0, 1, 7, 10**6))
FLAGS = ["sweep", "--num_tasks=4", "--dims=3", "--degrees=0,40", "--examples=0,1,7,1000000"]
METRICS = ["generalization", "forgetting", "final_error"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return iccl.sweep(tmp_path_factory.mktemp("sweep"), SETTINGS).load()


@pytest.mark.parametrize(
    "more", [{}, {"decay": (0.9, 1), "noise_std": (0, 0.5), "train_length": (6, np.inf)}]
)
def test_cells_equal_the_public_functions_in_float64(tmp_path, more):
    iccl.sweep(tmp_path, dataclasses.replace(SETTINGS, **more))
    found = xr.open_dataset(tmp_path / "sweep.zarr")
    assert set(found.forgetting.dims) == {"order", "degrees", "examples", "position", *more}
    assert found.task.values.tolist() == [list(order) for order in itertools.permutations(range(4))]
    assert (tmp_path / "sweep.png").exists()

    @jax.jit
    def exact(weights, noise_std=0.0, train_length=6.0, decay=1.0):
        def cell(order, count):
            tasks = iccl.linear_tasks(weights, noise_std=noise_std)[order]
            return [
                getattr(iccl, name)(tasks, count, train_length=train_length, decay=decay).total
                for name in METRICS
            ]

        return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(
            found.task.values, found.examples.values
        )

    for degrees, *values in itertools.product((0, 40), *more.values()):
        point = dict(zip(more, map(float, values), strict=True))
        weights = iccl.task_weights(
            seeded_key(0, Stream.TASKS), "drift", num_tasks=4, dims=3, degrees=degrees
        )
        with jax.enable_x64(True):
            expected = np.array(exact(np.asarray(weights, float), **point))
        np.testing.assert_allclose(
            found[METRICS].sel(degrees=degrees, **point).to_dataarray(),
            expected,
            rtol=2e-4,
            atol=1e-9,
        )


@pytest.mark.long
def test_values_depend_on_neither_chunks_nor_devices_nor_hosts(tmp_path):
    flags = [*FLAGS, "--num_tasks=7"]
    finish(start(*flags, f"--out={tmp_path / 'one'}"))
    reference = xr.load_dataset(tmp_path / "one" / "sweep.zarr")
    finish(start(*flags, f"--out={tmp_path / 'devices'}", devices=3))
    run_on_two_hosts(*flags, f"--out={tmp_path / 'hosts'}", "--chunk_size=777")
    for name in ("devices", "hosts"):
        xr.testing.assert_identical(xr.load_dataset(tmp_path / name / "sweep.zarr"), reference)


def test_the_summary_equals_reductions_of_the_cells(tmp_path, reference):
    found = iccl.sweep(tmp_path, dataclasses.replace(SETTINGS, summary=True), chunk_size=5)
    for name, reduction in {"mean": "mean", "std": "std", "best": "min", "worst": "max"}.items():
        for kind, cells in (
            ("", reference.forgetting),
            ("total_", reference.forgetting.sum("position")),
        ):
            np.testing.assert_allclose(
                found[f"forgetting_{kind}{name}"], getattr(cells, reduction)("order"), atol=1e-5
            )
    totals = reference.generalization.sel(degrees=40, examples=7).sum("position")
    is_chosen = (reference.task == found.generalization_best_order.sel(degrees=40, examples=7)).all(
        "position"
    )
    np.testing.assert_allclose(totals[is_chosen.values], totals.min(), rtol=1e-6)


def test_a_stopped_sweep_is_no_result_and_resumes(tmp_path, reference, monkeypatch, capsys):
    mark_done = Store.mark_done
    calls = itertools.count()

    def stop_at_the_third(*arguments):
        if next(calls) >= 2:
            raise KeyboardInterrupt
        mark_done(*arguments)

    monkeypatch.setattr(Store, "mark_done", stop_at_the_third)
    assert iccl_command(*FLAGS, f"--out={tmp_path}", "--chunk_size=5") == 130
    monkeypatch.undo()
    assert not (tmp_path / "sweep.zarr").exists()
    assert "seed was 0" in refusal(capsys, *FLAGS, f"--out={tmp_path}", "--seed=1")
    with filelock.FileLock(tmp_path / ".iccl.lock"):
        assert "Another process" in refusal(capsys, *FLAGS, f"--out={tmp_path}")
    assert iccl_command(*FLAGS, f"--out={tmp_path}") == 0
    assert "2 of 5 parts" in capsys.readouterr().err
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "sweep.zarr"), reference)


def test_learners_stand_beside_the_theory(tmp_path, small_runs, capsys):
    layer = iccl.linear_attention(*iccl.layers.optimal_weights(np.eye(3), train_length=6))
    settings = iccl.SweepSettings(
        num_tasks=2, degrees=(60,), examples=(3, 9), model=(str(small_runs[0]),)
    )
    found = iccl.sweep(tmp_path, settings, learners={"layer": layer})
    measured = found.sel(learner="layer")
    assert_within_errors(
        measured.forgetting, measured.forgetting_se, found.forgetting.sel(learner="theory")
    )
    assert found.generalization.isel(learner=1).isnull().all(
        ["order", "degrees", "position"]
    ).values.tolist() == [
        False,
        True,
    ]
    assert "2 of" in capsys.readouterr().err


def test_least_squares_has_infinities_and_no_forgetting(tmp_path):
    found = iccl.sweep(
        tmp_path, dataclasses.replace(SETTINGS, predictor="least_squares", orders="sample:5")
    )
    assert "forgetting" not in found
    assert np.isinf(found.generalization).any()
    assert not found.generalization.isnull().any()
    assert len(np.unique(found.task, axis=0)) == 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--num_tasks=20"], "sample:N"),
        (["--num_tasks=200", "--summary"], "days"),
        (["--orders=0,1,1,2,3"], "orders"),
        (["--decay=0.5,1.5"], "decay"),
        (["--geometry=equiangular", "--degrees=0,170"], "degrees"),
        (["--predictor=least_squares", "--train_length=4"], "no numeric field"),
    ],
)
def test_refusals_come_before_anything_is_written(tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, "sweep", f"--out={tmp_path / 'out'}", *flags)
    assert not (tmp_path / "out").exists()
