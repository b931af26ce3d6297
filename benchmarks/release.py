"""Whole processes of this checkout beside those of the last release, with the same interpreter and
libraries.
"""

import contextlib
import io
import statistics
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import Process, whole_process

RELEASE = "8f2c9b2"
CHECKOUT = Path(__file__).parents[1]


@contextlib.contextmanager
def released_checkout() -> Iterator[Path]:
    """Unpacks the release from the git history."""
    archive = subprocess.run(
        ["git", "archive", RELEASE], cwd=CHECKOUT, check=True, stdout=subprocess.PIPE
    ).stdout
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=io.BytesIO(archive)) as packed,
    ):
        packed.extractall(folder, filter="data")
        # As after an installation, neither side pays for compiling Python.
        for root in (CHECKOUT, Path(folder)):
            whole_process("-m", "compileall", "-q", root / "iccl_jax")
        yield Path(folder)


def in_checkout(root: Path, *arguments: object) -> Process:
    """Runs Python on the package under `root`. `{out}` in an argument stands for a new folder."""
    with tempfile.TemporaryDirectory() as folder:
        return whole_process(
            *(str(part).replace("{out}", folder) for part in arguments), checkout=root
        )


def show(name: str, ours: list[Process], released: list[Process]) -> float:
    """Prints the median times of both sides, and returns ours."""
    now, then = (statistics.median(run.seconds for run in runs) for runs in (ours, released))
    memory = ours[0].peak_gigabytes
    print(
        f"{name}: {now:.1f} s, {memory:.2f} GB; release {then:.1f} s; {then / now:.2f} times "
        "faster",
        flush=True,
    )
    return now


def compare(name: str, released: Path, *arguments: object, repeats: int = 1) -> float:
    """Runs both sides in turn, and returns our time."""
    runs = [in_checkout(root, *arguments) for _ in range(repeats) for root in (CHECKOUT, released)]
    return show(name, runs[::2], runs[1::2])
