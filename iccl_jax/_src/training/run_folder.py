"""A run's folder: where to resume from, what to log, and which checkpoints to keep."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import setting
from iccl_jax._src.storage import checkpoints, files, logs
from iccl_jax._src.storage.checkpoints import Checkpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recording:
    """What a run records. None of it changes the weights, so it may differ when the run resumes."""

    checkpoint_every: int = setting(500, help="Steps between checkpoints. The latest two are kept.")
    keep_every: int | None = setting(None, help="Also keep every n-th checkpoint for good; 1 keeps them all.")
    evaluate_every: int = setting(500, help="Steps between evaluations on held-out prompts.")
    tensorboard: bool = setting(False, help="Write TensorBoard events too. Needs the tensorboard extra.")

    def __post_init__(self) -> None:
        checks.whole_number("checkpoint_every", self.checkpoint_every)
        checks.whole_number("evaluate_every", self.evaluate_every)
        checks.whole_number("keep_every", 1 if self.keep_every is None else self.keep_every)

    def keeps(self, step: int) -> bool:
        return self.keep_every is not None and step % (self.keep_every * self.checkpoint_every) == 0


@contextlib.contextmanager
def claimed_run(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    """Locks a new run's folder or the same run's, and leaves it at its last good checkpoint."""
    with contextlib.ExitStack() as stack:
        with devices.together():
            if devices.is_lead_host():
                manifest = stack.enter_context(files.owned_folder(folder, "train"))
                if manifest is None:
                    files.write_manifest(folder, "train", settings)
                else:
                    files.require_same_settings(folder, manifest["settings"], settings)
                step = _last_good_step(folder)
                logs.LOSS.rewind(folder, step)
                logs.EVALUATION.rewind(folder, step)
        yield


def _last_good_step(folder: Path) -> int:
    for step in reversed(checkpoints.saved_steps(folder)):
        try:
            checkpoints.verified_record(Checkpoint(folder, step))
        except checkpoints.DamagedCheckpointError as error:
            note(
                f"{error} It is now {checkpoints.set_aside(Checkpoint(folder, step)).name}; the run goes back past it."
            )
        else:
            return step
    return 0


def prune(folder: Path, *, finished: bool) -> None:
    """Removes passing checkpoints. Until the end one spare stays, in case the latest gets damaged."""
    for step in checkpoints.saved_steps(folder)[: -1 if finished else -2]:
        checkpoint = Checkpoint(folder, step)
        if not checkpoints.is_kept(checkpoint):
            checkpoints.remove(checkpoint)
