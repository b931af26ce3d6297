"""Checkpoints, and all use of Orbax.

A checkpoint is `<run>/checkpoints/step_<n>/`: Orbax's `arrays/`, and `checkpoint.json` with a
checksum of each of its files, as Orbax would load a flipped bit silently. It is built under another
name and renamed when complete.
"""

import contextlib
import dataclasses
import os
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from iccl_jax._src.base import devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.storage import files

_RECORD = "checkpoint.json"


class DamagedCheckpointError(InputError):
    """A checkpoint whose files are not those that were saved."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One saved step of a run."""

    run: Path
    step: int

    @property
    def path(self) -> Path:
        return self.run.resolve() / "checkpoints" / f"step_{self.step}"


def saved_steps(run: Path) -> list[int]:
    names = (
        re.fullmatch(r"step_(\d+)", path.name) for path in (run / "checkpoints").glob("step_*")
    )
    return sorted(int(name[1]) for name in names if name)


def _this_host_only() -> ocp.Context:
    # Every host holds the whole model, so each can load without waiting for the others.
    context = ocp.Context()
    if jax.process_count() > 1:
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
        context.multiprocessing.barrier_sync_key_prefix = f"host{jax.process_index()}"
    return context


def _checksums(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): files.checksum(path) for path in paths}


def _write_arrays(path: Path, trees: dict[str, Any]) -> None:
    try:
        ocp.save_checkpointables(path, jax.tree.map(np.asarray, trees))
    except ValueError as error:
        # TensorStore, which writes Orbax's arrays, reports a full disk as a ValueError with an OS
        # error code.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        if code is None:
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from error


def save(
    checkpoint: Checkpoint, trees: dict[str, Any], *, trained_points: int, keep: bool = False
) -> None:
    """Saves named pytrees, whole or not at all. `keep` marks them as not to be pruned.

    Only the lead host writes, but Orbax waits for every host to make the same call.
    """
    scratch = checkpoint.path.with_name(".saving")
    with contextlib.ExitStack() as cleanup:
        with devices.together(), files.writing_to(checkpoint.path):
            if devices.is_lead_host():
                cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir(parents=True)
        with files.writing_to(checkpoint.path):
            _write_arrays(scratch / "arrays", trees)
        with devices.together(), files.writing_to(checkpoint.path):
            if devices.is_lead_host():
                # Orbax needs only this file's existence, and what it wrote there is the path on
                # this machine.
                for marker in scratch.rglob("commit_success.txt"):
                    marker.write_text("saved\n")
                checksums = _checksums(scratch / "arrays")
                for name in checksums:
                    files.flush(scratch / "arrays" / name)
                record = {
                    "step": checkpoint.step,
                    "trained_points": trained_points,
                    "keep": keep,
                    "sha256": checksums,
                }
                files.write_json(scratch / _RECORD, record)
                scratch.rename(checkpoint.path)


def verified_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns `checkpoint.json`, once every file matches it."""
    try:
        record = files.read_json(checkpoint.path / _RECORD)
        wrong = [
            name
            for name, digest in record["sha256"].items()
            if files.checksum(checkpoint.path / "arrays" / name) != digest
        ]
        if not wrong and record["step"] == checkpoint.step and record["trained_points"] > 0:
            return record
        cause = f"{wrong[0] if wrong else _RECORD} has changed since it was saved"
    except (InputError, FileNotFoundError, KeyError, TypeError) as error:
        cause = str(error).rstrip(".")
    raise DamagedCheckpointError(f"The checkpoint {checkpoint.path} is damaged: {cause}.")


def load(checkpoint: Checkpoint, abstract: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Returns the named pytrees as NumPy arrays, and the longest prompt that they were
    trained on.
    """
    record = verified_record(checkpoint)
    targets = jax.tree.map(
        lambda leaf: np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape), abstract
    )
    mismatch = (
        f"{checkpoint.path} does not fit the settings in {checkpoint.run / files.MANIFEST}. "
        "Restore that file."
    )
    try:
        with _this_host_only():
            trees = ocp.load_checkpointables(checkpoint.path / "arrays", targets)
    except (ValueError, KeyError, ocp.errors.NoEntryError) as error:
        raise InputError(mismatch) from error
    # Orbax ignores the shape of a NumPy target.
    if jax.tree.map(np.shape, trees) != jax.tree.map(np.shape, targets):
        raise InputError(mismatch)
    return trees, record["trained_points"]


def is_kept(checkpoint: Checkpoint) -> bool:
    try:
        return bool(files.read_json(checkpoint.path / _RECORD)["keep"])
    except (InputError, KeyError, TypeError):
        return True  # When in doubt, delete nothing.


def remove(checkpoint: Checkpoint) -> None:
    # Renamed first, so that a kill never leaves half a checkpoint under a good name.
    doomed = checkpoint.path.with_name(".removing")
    with files.writing_to(checkpoint.path):
        shutil.rmtree(doomed, ignore_errors=True)
        checkpoint.path.rename(doomed)
        shutil.rmtree(doomed)


def set_aside(checkpoint: Checkpoint) -> Path:
    """Renames a damaged checkpoint, so that nothing loads it and nothing is lost."""
    return files.set_aside(checkpoint.path, f"damaged_{checkpoint.step}_{{}}")
