import shutil

import jax
import pytest
import xarray as xr
from support import iccl_command, refusal

FUNCTIONS = """
import numpy as np

def averaging(xs, ys):
    products = xs * ys[..., None]
    totals = np.sum((np.cumsum(products, axis=1) - products) * xs, axis=-1)
    return totals / np.maximum(np.arange(xs.shape[1]), 1)
"""


@pytest.mark.slow
def test_nothing_is_claimed_of_a_function_and_it_takes_d_from_the_others(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    flags = [
        "evaluate",
        "--model=mine.py:averaging,iccl:single-task-d5",
        "--num_prompts=32",
        "--out=out",
    ]
    assert iccl_command(*flags, "--only=single_task") == 0
    page = (tmp_path / "out" / "index.html").read_text()
    assert "dims=5" in page
    said = page + capsys.readouterr().err
    assert not any(claim in said for claim in ("other tasks", "GPT-2", "not complete"))
    assert [path.name for path in (tmp_path / "out").glob("*.nc")] == ["single_task.nc"]
    assert "1 of 1: single_task" in (tmp_path / "out" / "progress.log").read_text()
    assert "--only must be one of" in refusal(capsys, *flags, "--only=other")


@pytest.mark.slow
def test_a_nearby_number_of_examples_compiles_nothing(tmp_path, small_runs):
    flags = [
        "evaluate",
        f"--model={small_runs[0]}",
        "--num_tasks=2",
        "--num_prompts=32",
        "--only=sequences_zero",
    ]
    assert iccl_command(*flags, "--examples=3", f"--out={tmp_path / 'first'}") == 0
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert iccl_command(*flags, "--examples=4", f"--out={tmp_path / 'second'}") == 0
        assert not compiled
        jax.jit(lambda x: x + 1)(1)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.slow
def test_a_folder_gains_parts_under_the_same_settings_and_refuses_others(
    tmp_path, small_runs, capsys
):
    flags = [
        "evaluate",
        f"--model={small_runs[0]}",
        "--num_tasks=2",
        "--num_prompts=32",
        f"--out={tmp_path}",
    ]
    assert iccl_command(*flags, "--only=continual_table") == 0
    first = (tmp_path / "continual_table.csv").read_text()
    assert iccl_command(*flags, "--only=sequences_labelled") == 0
    page = (tmp_path / "index.html").read_text()
    assert all(f'id="{name}"' in page for name in ("continual_table", "sequences_labelled"))
    assert "seed was 0 and is now 1" in refusal(
        capsys, *flags, "--only=continual_table", "--seed=1"
    )
    assert (tmp_path / "continual_table.csv").read_text() == first
    assert (tmp_path / "index.html").read_text() == page


@pytest.mark.slow
def test_no_model_chooses_the_test_tasks_by_its_place(tmp_path, small_runs, capsys):
    # The same weights would be left out as a repeat, so the other seed stands for a model of other
    # tasks.
    noisy = shutil.copytree(small_runs[1], tmp_path / "noisy")
    manifest = noisy / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"noise_std": 0.0', '"noise_std": 1.0'))
    flags = ["evaluate", "--num_tasks=2", "--num_prompts=32", "--only=continual_table"]
    plain = str(small_runs[0])
    assert "--test_tasks=" in refusal(
        capsys, *flags, f"--model={plain},{noisy}", f"--out={tmp_path / 'none'}"
    )

    def errors(*models):
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        assert (
            iccl_command(
                *flags,
                f"--model={','.join(map(str, models))}",
                f"--test_tasks={noisy}",
                f"--out={out}",
            )
            == 0
        )
        assert "noise_std=1.0" in (out / "index.html").read_text()
        return xr.load_dataset(out / "continual_table.nc").error.sel(learner=plain).values.tolist()

    assert errors(plain, noisy) == errors(noisy, plain) == errors(plain)
