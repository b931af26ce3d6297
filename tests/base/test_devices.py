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
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    Hosts(**given).join()
    assert expected.items() <= calls[0].items()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--local_device_ids=0", "CUDA_VISIBLE_DEVICES"),
        ("--coordinator_bind_address=eth0", "host:port"),
    ],
)
def test_mistakes(capsys, flag, cause):
    assert cause in refusal(capsys, "sweep", flag)
