"""A sweep makes again whatever is lost, and stores no overflow."""

import itertools
import shutil

import numpy as np
import pytest
import xarray as xr
from support import iccl_command, refusal

from iccl_jax._src.sweeps import chunks
from iccl_jax._src.sweeps.store import Store

FLAGS = ["sweep", "--num_tasks=4", "--dims=3", "--degrees=0,40", "--examples=1,7", "--chunk_size=5"]
CHUNK = "sweep.zarr/generalization/0.0.0.0"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert iccl_command(*FLAGS, f"--out={folder}") == 0
    return folder


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Store, "finish", stop)
        patch.setattr("iccl_jax._src.sweeps.run._publish", lambda *_: None)
        assert iccl_command(*FLAGS, f"--out={tmp_path}") == 130
    return tmp_path


def assert_mended(folder, whole):
    assert iccl_command(*FLAGS, f"--out={folder}") == 0
    for name in ("sweep.zarr", "summary.nc"):
        xr.testing.assert_identical(xr.load_dataset(folder / name), xr.load_dataset(whole / name))
    assert (folder / "sweep.png").stat().st_size


def test_lost_empty_and_zeroed_chunks_and_a_cut_marker(stopped, whole, capsys):
    cells = stopped / ".unfinished" / "sweep.zarr" / "generalization"
    (cells / "0.0.0.0").unlink()
    (cells / "1.0.0.0").write_bytes(b"")
    (cells / "2.0.0.0").write_bytes(bytes((cells / "2.0.0.0").stat().st_size))
    marker = stopped / ".unfinished" / "done" / "0-0-0-0-15.npz"
    marker.write_bytes(marker.read_bytes()[:100])
    assert_mended(stopped, whole)
    assert "4 saved parts" in capsys.readouterr().err


@pytest.mark.parametrize("lost", [["sweep.png"], ["sweep.png", "summary.nc"], [CHUNK]])
def test_a_finished_sweep_makes_again_what_it_lacks(tmp_path, whole, lost):
    folder = shutil.copytree(whole, tmp_path / "copy")
    for name in lost:
        (folder / name).unlink()
    assert_mended(folder, whole)


def test_chunks_are_saved_before_their_marker(tmp_path, monkeypatch):
    events = []
    write = chunks.write
    mark_done = Store.mark_done
    monkeypatch.setattr(chunks, "write", lambda *given: (write(*given), events.append("chunk")))
    monkeypatch.setattr(
        Store, "mark_done", lambda *given: (events.append("marker"), mark_done(*given))
    )
    assert iccl_command(*FLAGS, f"--out={tmp_path}") == 0
    assert events == list(itertools.chain(*[["chunk"] * 3 + ["marker"]] * 5))


def test_weights_whose_errors_overflow_are_refused(tmp_path, capsys):
    np.save(tmp_path / "w.npy", 1e19 * np.array([[1.0, 2.0], [3.0, -1.0]]))
    assert "Rescale" in refusal(
        capsys, "sweep", f"--out={tmp_path / 'out'}", f"--weights={tmp_path / 'w.npy'}"
    )
    assert not (tmp_path / "out").exists()


def test_a_sweep_keeps_the_tasks_that_it_read(tmp_path, capsys):
    table = tmp_path / "w.csv"
    table.write_text("1.5,0.5\n-1.0,0.25\n")
    flags = ["sweep", f"--out={tmp_path / 'out'}", f"--weights={table}", "--examples=5"]
    assert iccl_command(*flags) == 0
    table.write_text("1.5,0.5\n-1.0,0.75\n")
    assert "table was" in refusal(capsys, *flags)
    table.unlink()
    assert iccl_command(*flags) == 0
    assert "Using the 2 tasks" in capsys.readouterr().err
