"""Nothing is lost: kills, signals, damage, full disks, and other numbers of devices and hosts."""

import errno
import os
import shutil
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import finish, iccl_command, refusal, run_on_two_hosts, start

import iccl_jax as iccl
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.storage import checkpoints, files, logs

STEPS = 120
FLAGS = [
    "--dims=3",
    "--layers=1",
    "--width=16",
    "--batch_size=8",
    f"--steps={STEPS}",
    "--checkpoint_every=10",
]


def training(folder, *more):
    return ["train", f"--out={folder}", *FLAGS, *more]


def stopped(folder, number, is_due, status):
    process = start(*training(folder))
    while process.poll() is None and not is_due():
        time.sleep(0.002)
    process.send_signal(number)
    return finish(process, status)[1]


def weights(folder):
    model = iccl.load_model(folder)
    return fingerprint(model, model.dims)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    finish(start(*training(folder)))
    return folder


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interrupted")
    message = stopped(
        folder,
        signal.SIGTERM,
        lambda: len(checkpoints.saved_steps(folder)) > 1,
        128 + signal.SIGTERM,
    )
    assert f"Saved step {checkpoints.saved_steps(folder)[-1]} " in message
    return folder


@pytest.fixture
def halfway(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "run")


def assert_same_run(folder, unbroken):
    assert weights(folder) == weights(unbroken)
    assert (folder / "loss.csv").read_text() == (unbroken / "loss.csv").read_text()


def assert_same_losses(folder, unbroken):
    np.testing.assert_allclose(
        logs.LOSS.read(folder).loss, logs.LOSS.read(unbroken).loss, rtol=5e-3
    )


def test_a_kill_during_a_save_and_a_ctrl_c_change_no_bit(tmp_path, unbroken):
    saving = tmp_path / "checkpoints" / ".saving"
    stopped(
        tmp_path,
        signal.SIGKILL,
        lambda: checkpoints.saved_steps(tmp_path) and saving.exists(),
        -signal.SIGKILL,
    )
    last = checkpoints.saved_steps(tmp_path)[-1]
    is_further = lambda: checkpoints.saved_steps(tmp_path)[-1] > last  # noqa: E731
    assert "Saved step" in stopped(tmp_path, signal.SIGINT, is_further, 128 + signal.SIGINT)
    finish(start(*training(tmp_path)))
    assert_same_run(tmp_path, unbroken)


def test_the_manifest_says_what_auto_became(unbroken):
    assert files.read_manifest(unbroken, "train")["computed_in"] == "float32"


def test_a_damaged_checkpoint_is_named_and_passed_over(halfway, unbroken):
    latest = checkpoints.Checkpoint(halfway, checkpoints.saved_steps(halfway)[-1]).path
    victim = max(
        (path for path in latest.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        iccl.load_model(halfway)
    assert "damaged" in finish(start(*training(halfway)))[1]
    assert_same_run(halfway, unbroken)


def test_a_full_disk_keeps_the_last_checkpoint(halfway, monkeypatch, capsys):
    before = weights(halfway)
    flush = files.flush

    def full(path):
        if "checkpoints" in path.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(path)

    monkeypatch.setattr(files, "flush", full)
    assert "No space left" in refusal(capsys, *training(halfway))
    assert weights(halfway) == before


def test_other_settings_and_a_second_writer_are_refused(halfway, capsys):
    assert "seed was 0 and is now 1" in refusal(capsys, *training(halfway, "--seed=1"))
    with files.owned_folder(halfway, "train"):
        assert "Another process" in finish(start(*training(halfway)), 2)[1]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_left_as_it_is_even_with_logs_from_a_spreadsheet(
    unbroken, tmp_path, capsys
):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    for log in folder.glob("*.csv"):
        log.write_text(log.read_text().replace(",", ";").replace(".", ","))
    before = contents(folder)
    assert iccl_command(*training(folder)) == 0
    assert "already trained" in capsys.readouterr().err
    assert contents(folder) == before
    assert checkpoints.saved_steps(folder) == [STEPS - 10, STEPS]
    assert f"--init_from={folder}" in refusal(capsys, *training(folder, f"--steps={2 * STEPS}"))


def test_a_finished_run_makes_again_what_it_lacks(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    for name in ("training.png", "evaluation.csv"):
        (folder / name).unlink()
    assert iccl_command(*training(folder)) == 0
    assert (folder / "training.png").exists()
    np.testing.assert_allclose(
        logs.EVALUATION.read(folder), logs.EVALUATION.read(unbroken), rtol=1e-3
    )


def test_going_back_to_step_0_is_said_and_edited_logs_are_kept(halfway, unbroken, capsys):
    for record in halfway.glob("checkpoints/*/checkpoint.json"):
        record.write_text("{")
    (halfway / "loss.csv").write_text("step;loss\n1;0,5\n")
    assert iccl_command(*training(halfway)) == 0
    assert "again from step 0" in capsys.readouterr().err
    assert (halfway / "loss_edited_1.csv").read_text() == "step;loss\n1;0,5\n"
    assert_same_losses(halfway, unbroken)


def test_a_non_finite_loss_keeps_the_last_checkpoint(tmp_path):
    def rarely_nan(key, xs):
        return xs[:, 0] * jnp.where(jax.random.uniform(key) < 0.02, jnp.nan, 1)

    settings = iccl.TrainSettings(
        family=rarely_nan, dims=2, layers=1, width=8, batch_size=2, steps=1000
    )
    with pytest.raises(ValueError, match=r"stopped being finite.*is kept"):
        iccl.train(tmp_path, settings, iccl.Recording(checkpoint_every=1))
    assert np.isfinite(iccl.load_model(tmp_path)(np.ones((1, 2, 2)), np.ones((1, 2)))).all()


@pytest.mark.parametrize("devices", [3, 4])
@pytest.mark.long
def test_a_run_resumes_on_another_number_of_devices(halfway, unbroken, devices):
    finish(start(*training(halfway), devices=devices, quickly=True))
    assert_same_losses(halfway, unbroken)


@pytest.mark.long
def test_two_hosts(halfway, unbroken):
    run_on_two_hosts(*training(halfway), quickly=True)
    assert_same_losses(halfway, unbroken)
    assert iccl.load_model(halfway).dims == 3
