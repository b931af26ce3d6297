import jax
import pytest
from support import refusal

from iccl_jax._src.base.devices import Hosts

MANUAL = {"coordinator": "node0:9911", "num_processes": 2, "process_id": 1}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (MANUAL, {"coordinator_bind_address": "node0:9911", "local_device_ids": None}),
        (MANUAL | {"local_device_ids": (0, 3)}, {"local_device_ids": [0, 3], "process_id": 1}),
        (
            MANUAL | {"coordinator_bind_address": "10.0.0.5:9911"},
            {"coordinator_bind_address": "10.0.0.5:9911"},
        ),
        ({"distributed": True, "local_device_ids": (2,)}, {"local_device_ids": [2]}),
    ],
)
def test_what_jax_is_told(monkeypatch, given, expected):
    monkeypatch.delenv("SLURM_LOCALID", raising=False)
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    Hosts(**given).join()
    assert expected.items() <= calls[0].items()


@pytest.mark.parametrize(("visible", "expected"), [("0,1,2,3", [2]), ("", [2]), ("2", [0])])
def test_under_slurm_each_process_takes_one_gpu(monkeypatch, visible, expected):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    monkeypatch.setenv("SLURM_LOCALID", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    Hosts(**MANUAL).join()
    assert calls[0]["local_device_ids"] == expected


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--local_device_ids=0", "CUDA_VISIBLE_DEVICES"),
        ("--coordinator_bind_address=eth0", "host:port"),
    ],
)
def test_mistakes(capsys, flag, cause):
    assert cause in refusal(capsys, "sweep", flag)
