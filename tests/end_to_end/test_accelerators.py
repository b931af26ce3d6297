"""What can be known of GPUs, TPUs and clusters from a CPU."""

import json
import signal
import subprocess
import sys
import time

import pytest
import xarray as xr
from support import ROOT, finish, free_address, iccl_command, start

# Every float32 product gets the 10 bits that TF32 keeps, as on a GPU that ignores the precision
# that was asked for.
WITH_TF32 = """
import sys
import jax
from iccl_jax._src.commands.main import main

product = jax.lax.dot_general_p.bind


def rounded(*factors, **options):
    coarse = (jax.lax.reduce_precision(x, 8, 10) if x.dtype == "float32" else x for x in factors)
    return product(*coarse, **options)


jax.lax.dot_general_p.bind = rounded
sys.exit(main(["doctor", "--json"]))
"""


@pytest.mark.long
def test_the_doctor_passes_a_sound_machine(capsys):
    assert iccl_command("doctor") == 0
    out = capsys.readouterr().out
    assert out.count("a second") >= 5
    assert "jaxlib" in out


@pytest.mark.long
def test_the_doctor_finds_a_planted_loss_of_precision():
    done = subprocess.run([sys.executable, "-c", WITH_TF32], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    checks = json.loads(done.stdout)["checks"]
    assert not any(check["error"] for check in checks)
    assert [check["name"] for check in checks if check["passed"]] == ["checkpoint"]


def test_a_language_model_run_leaves_the_devices_to_torch(server, tmp_path):
    script = (
        "import sys; from iccl_jax._src.commands.main import main; sys.exit(main(sys.argv[1:]))"
    )
    flags = [
        "llm",
        f"--server={server.address}",
        "--model=m",
        f"--out={tmp_path}",
        "--examples=1",
        "--queries=2",
    ]
    # Starting JAX's back end would fail, as there is no such platform.
    script = "import os; os.environ['JAX_PLATFORMS'] = 'absent'; " + script
    done = subprocess.run(
        [sys.executable, "-c", script, *flags, "--orders=sample:2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.long
def test_a_sweep_on_two_hosts_stops_when_one_gets_sigterm(tmp_path):
    flags = [
        "sweep",
        f"--out={tmp_path}",
        "--num_tasks=6",
        "--dims=3",
        "--degrees=0",
        "--examples=1",
        "--chunk_size=1",
    ]
    joining = [f"--coordinator={free_address()}", "--num_processes=2", "--local_device_ids=0"]
    hosts = [start(*flags, *joining, f"--process_id={number}", quickly=True) for number in range(2)]
    try:
        while hosts[1].poll() is None and not any(tmp_path.glob(".unfinished/done/[!.]*")):
            time.sleep(0.01)
        hosts[1].send_signal(signal.SIGTERM)
        assert all(
            "run the same command again" in finish(host, 128 + signal.SIGTERM)[1] for host in hosts
        )
    finally:
        for host in hosts:
            host.kill()
    assert not (tmp_path / "sweep.zarr").exists()
    assert iccl_command(*flags) == 0
    assert xr.load_dataset(tmp_path / "sweep.zarr").generalization.notnull().all()


@pytest.mark.long
def test_the_command_for_a_first_gpu_runs_at_a_tiny_size(tmp_path):
    out = tmp_path / "out"
    script = ROOT / "benchmarks" / "accelerator.py"
    subprocess.run([sys.executable, script, "--tiny", f"--out={out}"], check=True)
    table = (out / "benchmarks.md").read_text()
    assert "times faster" in table
    assert "not reached" in table
    assert (out / "model" / "training.png").is_file()
    assert (out / "figure_5" / "forgetting.png").is_file()
