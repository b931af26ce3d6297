import errno

import jax
import pytest
from support import refusal

from iccl_jax._src.commands.flags import parse_list
from iccl_jax._src.commands.main import run


def raising(error):
    def command():
        raise error

    return command


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (lambda: jax.numpy.ones(2**46).block_until_ready(), "Memory ran out"),
        (lambda: bytearray(2**60), "Memory ran out"),
        (raising(OSError(errno.ENOSPC, "No space left on device")), "disk is full"),
    ],
)
def test_a_shortage_gives_one_message(command, cause, capsys):
    assert run(command) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError):
        run(raising(RuntimeError("a bug")))


@pytest.mark.parametrize(
    "command", [["train"], ["sweep"], ["reproduce"], ["llm"], ["evaluate", "--model=iccl:linear"]]
)
def test_an_address_is_no_folder(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "Mount the bucket" in refusal(capsys, *command, "--out=gs://bucket/x")
    assert not any(tmp_path.iterdir())


def test_list_flags():
    assert parse_list(int, "1,3:5,0:90:45") == (1, 3, 4, 5, 0, 45, 90)
    assert parse_list(float, "0:0.3:0.1") == (0, 0.1, 0.2, 0.3)
