"""What a release stored opens and resumes.

Each folder of `tests/formats` was written by that release's own code.
"""

import dataclasses
import hashlib
import json
import re
import shutil
from pathlib import Path

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import ROOT, iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.base.metrics import OBJECTIVES
from iccl_jax._src.storage import files, logs
from iccl_jax._src.training.resolved_run import ResolvedRun

FORMATS = sorted((ROOT / "tests" / "formats").iterdir())
# If a test fails on these samples, mend the code. Users cannot change what they stored, so neither
# may we.
CHECKSUMS = {
    "1/expected.json": "040732fca8ce4827d4ccb1dc2f952e62",
    "1/kernel.json": "7238e8feea064246e654cd936f2dbfc3",
    "1/llm": "3453ee53d8ce521cec075b6b99a47563",
    "1/llm_of_0.2": "5c01e3df6d1e5f2f3bed0bad900485bb",
    "1/since_0.2": "c8caefed25e77e9bb04845bbbbef1a36",
    "1/stopped": "5898eb365a15403de9b90d355dacfc36",
    "1/stopping_time.nc": "0ece4ddee5ad4c13cf9ef063abe508eb",
    "1/sweep": "e2ab089a2cf3147e7a78d1cecad92288",
    "1/train": "9a12f0603dbe806669cac09414ccdbce",
}
PROMPT = np.sin(np.arange(8)).reshape(1, 4, 2), np.cos(np.arange(4))[None]


def checksum(entry):
    paths = sorted(path for path in [entry, *entry.rglob("*")] if path.is_file())
    listing = "".join(
        f"{path.relative_to(entry.parent).as_posix()} {files.checksum(path)}\n" for path in paths
    )
    return hashlib.sha256(listing.encode()).hexdigest()[:32]


def test_the_samples_are_frozen():
    assert {
        f"{folder.name}/{one.name}": checksum(one) for folder in FORMATS for one in folder.iterdir()
    } == CHECKSUMS


@pytest.fixture(params=FORMATS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.slow
def test_a_stored_run_predicts_as_it_did_and_resumes(stored):
    expected = json.loads((stored / "expected.json").read_text())
    np.testing.assert_allclose(
        iccl.load_model(stored / "train")(*PROMPT), expected["halfway"], atol=1e-5
    )
    assert iccl_command("train", f"--out={stored / 'train'}", *expected["train_flags"]) == 0
    np.testing.assert_allclose(
        iccl.load_model(stored / "train")(*PROMPT), expected["finished"], atol=1e-3
    )
    tasks = iccl.linear_tasks([[1.0, 1.0], [1.0, -1.0]])
    np.testing.assert_allclose(
        iccl.load_kernel(stored / "kernel.json").generalization(tasks, 3).total,
        expected["kernel"],
        rtol=1e-5,
    )


def test_a_stored_sweep_and_language_model_run_open_without_new_work(stored, monkeypatch):
    expected = json.loads((stored / "expected.json").read_text())
    swept = iccl.sweep(
        stored / "sweep", iccl.SweepSettings(num_tasks=2, dims=2, degrees=(30,), examples=(3,))
    )
    np.testing.assert_allclose(swept.generalization.values.ravel(), expected["sweep"])
    monkeypatch.setattr("iccl_jax._src.llm.backends.server.ServerModel.answer", None)
    settings = iccl.LLMSettings(**expected["llm_settings"])
    before = {path: path.read_bytes() for path in (stored / "llm").iterdir()}
    assert iccl.evaluate_llm(stored / "llm", settings).summary.value.tolist() == expected["llm"]
    assert {path: path.read_bytes() for path in before} == before


def test_stored_results_are_drawn_again_on_a_users_axes(stored):
    for path, shape in (
        (stored / "stopping_time.nc", 3),
        (stored / "sweep" / "summary.nc", 3),
        (stored / "llm" / "outcomes.nc", 2),
    ):
        axes = matplotlib.figure.Figure().subplots(shape)
        assert iccl.draw(xr.load_dataset(path), axes) is axes[0].figure
        assert all(panel.lines and panel.get_xlabel() and panel.get_ylabel() for panel in axes)


def test_files_of_a_newer_version_are_refused(stored, capsys):
    for path in [*stored.glob("*/manifest.json"), stored / "kernel.json"]:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    for open_it in (
        lambda: iccl.load_model(stored / "train"),
        lambda: iccl.load_kernel(stored / "kernel.json"),
    ):
        with pytest.raises(ValueError, match="Upgrade"):
            open_it()
    assert "Upgrade" in refusal(capsys, "sweep", f"--out={stored / 'sweep'}")
    with pytest.raises(ValueError, match="Upgrade"):
        iccl.draw(xr.load_dataset(stored / "stopping_time.nc").assign_attrs(format_version=99))


@pytest.fixture
def stopped(stored, monkeypatch):
    """Half-finished work, and what the release gave when it was not stopped."""
    monkeypatch.chdir(stored / "stopped")
    return json.loads((stored / "stopped" / "expected.json").read_text())


@pytest.mark.slow
def test_a_stopped_training_resumes(stopped, stored, capsys):
    expected = stopped["train"]
    assert iccl_command(*expected["command"], "--out=train") == 0
    assert "after step 10" in capsys.readouterr().err
    np.testing.assert_allclose(
        iccl.load_model("train")(*PROMPT), expected["predictions"], atol=1e-3
    )
    np.testing.assert_allclose(
        logs.LOSS.read(stored / "stopped" / "train").loss, expected["losses"], rtol=1e-3
    )


@pytest.mark.parametrize("name", ["sweep", "sweep_of_ids"])
def test_a_stopped_sweep_resumes_with_the_tasks_that_it_read(stopped, name, capsys):
    assert iccl_command(*stopped[name]["command"], f"--out={name}") == 0
    assert "2 of 3 parts" in capsys.readouterr().err
    cells = xr.load_dataset(f"{name}/sweep.zarr")
    for metric in OBJECTIVES:
        np.testing.assert_allclose(cells[metric].values.ravel(), stopped[name][metric], rtol=1e-4)


def test_a_stopped_language_model_run_goes_on_and_loses_no_answer(stopped, stored, server, capsys):
    expected = stopped["llm"]
    manifest = stored / "stopped" / "llm" / "manifest.json"
    # The copy is told the port at which this test's server listens.
    manifest.write_text(manifest.read_text().replace("http://127.0.0.1:8766/v1", server.address))

    def prompts(pattern):
        lines = (
            line
            for path in manifest.parent.glob(pattern)
            for line in path.read_text().splitlines(keepends=True)
        )
        return {json.loads(line)["prompt"] for line in lines if line.endswith("\n")}

    command = [*expected["command"], f"--server={server.address}", "--out=llm"]
    before = prompts("predictions.jsonl")
    assert iccl_command(*command) == 0
    reused = before & prompts("predictions.jsonl")
    unused = prompts("unused_*.jsonl")
    assert reused | unused == before
    assert not before & {request["prompt"] for request in server.requests}
    assert f"answers to {len(reused)} prompts that still occur" in capsys.readouterr().err
    assert set(pd.read_csv("llm/summary.csv").queries) == {4}
    server.requests.clear()
    assert iccl_command(*command) == 0
    assert not server.requests
    assert files.read_manifest(manifest.parent, "llm")["settings"]["draws"] == 3


def test_a_language_model_run_of_0_2_keeps_its_prompts_and_its_ranking(stored, server):
    folder = stored / "llm_of_0.2"
    manifest = folder / "manifest.json"
    manifest.write_text(re.sub(r"http://127\.0\.0\.1:\d+/v1", server.address, manifest.read_text()))
    then = pd.read_csv(folder / "summary.csv")
    settings = iccl.LLMSettings(
        model="scripted",
        server=server.address,
        examples=(1,),
        queries=6,
        scoring=("generation", "likelihood"),
    )
    now = iccl.evaluate_llm(folder, settings).summary
    assert not server.requests
    # The scripted server gives all labels one score, and a tie is now lost.
    rows = then.scoring == "generation"
    pd.testing.assert_frame_equal(now[then.columns][rows], then[rows], check_dtype=False, atol=1e-6)
    pd.testing.assert_frame_equal(pd.read_csv(folder / "previous" / "summary.csv"), then)
    assert {"draws": 10, "rank_among": "own"}.items() <= files.read_manifest(folder, "llm")[
        "settings"
    ].items()
    assert (
        iccl.evaluate_llm(folder, dataclasses.replace(settings, max_drop=0.05)).outcomes.rank_among
        == "all"
    )


def test_a_setting_that_is_newer_than_a_run_has_its_default(stored):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class NextRelease(ResolvedRun):
        dropout: float = 0.0

    folder = stored / "stopped" / "train"
    manifest = files.read_manifest(folder, "train")
    same = files.stored_settings(folder, manifest, NextRelease)
    assert files.changed_settings(folder, manifest, same) == {}
    changes = files.changed_settings(folder, manifest, dataclasses.replace(same, dropout=0.5))
    assert "was 0.0 and is now 0.5" in changes["dropout"]
    manifest["settings"]["dropout"] = 0.5
    with pytest.raises(iccl.InputError, match=r"dropout.*Upgrade"):
        files.changed_settings(
            folder, manifest, files.stored_settings(folder, manifest, ResolvedRun)
        )


@pytest.fixture
def newer(stored, monkeypatch):
    """The kinds of files that version 0.2 added, and what it gave for them."""
    monkeypatch.chdir(stored / "since_0.2")
    return json.loads((stored / "since_0.2" / "expected.json").read_text())


@pytest.mark.slow
def test_other_networks_a_surrogate_and_a_table_open(newer):
    xs = np.sin(np.arange(16)).reshape(1, 4, 4)
    tasks = iccl.linear_tasks([[1.0, 1.0], [1.0, -1.0]])
    found = {
        "seeds": iccl.load_model("seeds/seed_1")(xs, PROMPT[1]),
        "own_classifier": iccl.load_model("own_classifier", network="network.py:Sums")(
            xs[..., :2], [[0, 2, 1, 0]]
        ),
        "surrogate": iccl.load_surrogate("surrogate.json").generalization(tasks, 3).total,
    }
    for name, values in found.items():
        np.testing.assert_allclose(values, newer[name], atol=1e-5)
    for path in ("continual_table.nc", "prompt/accuracy.nc"):
        assert any(panel.images for panel in iccl.draw(xr.load_dataset(path)).axes)


def test_a_stored_search_for_a_prompt_asks_nothing_again(newer, server):
    manifest = Path("prompt/manifest.json")
    answers = Path("prompt/predictions.jsonl")
    manifest.write_text(re.sub(r"http://127\.0\.0\.1:\d+/v1", server.address, manifest.read_text()))
    known = {json.loads(line)["prompt"] for line in answers.read_text().splitlines()}
    assert iccl_command(*newer["prompt_command"], f"--server={server.address}", "--out=prompt") == 0
    assert known <= {json.loads(line)["prompt"] for line in answers.read_text().splitlines()}
    assert not known & {request["prompt"] for request in server.requests}
