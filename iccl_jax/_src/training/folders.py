"""A run's folder: where to resume from, what to log, and which checkpoints to keep."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import setting
from iccl_jax._src.storage import checkpoints, files, logs
from iccl_jax._src.storage.checkpoints import Checkpoint
from iccl_jax._src.storage.models import (
    diverged_at,
    network_record,
    require_same_network,
    seed_runs,
)
from iccl_jax._src.storage.run_folder import RunFolder
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.step import State

_MOST_SEEDS = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recording:
    """What a run records. None of it changes the weights, so it may differ when the run resumes."""

    checkpoint_every: int = setting(500, help="Steps between checkpoints. The latest two are kept.")
    keep_every: int | None = setting(
        None, help="Also keep every n-th checkpoint for good; 1 keeps them all."
    )
    evaluate_every: int = setting(500, help="Steps between evaluations on held-out prompts.")
    tensorboard: bool = setting(
        False, help="Write TensorBoard events too. Needs the tensorboard extra."
    )

    def __post_init__(self) -> None:
        checks.whole_number("checkpoint_every", self.checkpoint_every)
        checks.whole_number("evaluate_every", self.evaluate_every)
        checks.whole_number("keep_every", 1 if self.keep_every is None else self.keep_every)
        if self.tensorboard:
            optional_module("tensorboardX", "tensorboard")

    def keeps(self, step: int) -> bool:
        return self.keep_every is not None and step % (self.keep_every * self.checkpoint_every) == 0


def seed_folders(parent: Path, seeds: Iterable[int]) -> dict[int, Path]:
    """Returns each seed's folder, unless the parent is somebody else's."""
    numbers = [
        checks.whole_number("seeds", seed, 0, checks.MAX_SEED)
        for seed in itertools.islice(seeds, _MOST_SEEDS + 1)
    ]
    if not 0 < len(numbers) <= _MOST_SEEDS or len(set(numbers)) < len(numbers):
        raise InputError(f"seeds must be 1 to {_MOST_SEEDS} different numbers, such as 0:7.")
    others = sorted(
        path.name
        for path in parent.glob("[!.]*")
        if path not in seed_runs(parent, begun_only=False)
    )
    if others and (not seed_runs(parent) or files.MANIFEST in others):
        raise InputError(
            f"{parent} already holds other files, such as {others[0]}. Use a new or empty `out`."
        )
    return {seed: parent / f"seed_{seed}" for seed in numbers}


def begun_as(folders: Iterable[Path]) -> ResolvedRun | None:
    """Returns the first run that these folders hold, if any has begun."""
    stored = (RunFolder(folder, "train").settings(ResolvedRun) for folder in folders)
    return next(filter(None, stored), None)


@contextlib.contextmanager
def claimed_run(folder: Path, run: ResolvedRun, precision: str) -> Iterator[str]:
    """Locks a new run's folder or the same run's, and leaves it at its last good checkpoint.

    Yields the precision that the run began with. For a new run that is `precision`, to which `auto`
    was resolved.
    """
    run_folder = RunFolder(folder, "train")
    stored = run.without_code()
    with contextlib.ExitStack() as stack:
        with devices.together():
            if devices.is_lead_host():
                explain_changes(folder, stored)
                facts = network_record(run.architecture)
                stack.enter_context(run_folder.claimed(stored, computed_in=precision, **facts))  # type: ignore[arg-type]
                require_same_network(folder, run_folder.manifest(), run.architecture)
                if diverged_at(folder) is not None:
                    run_folder.record(diverged_at=None)
                step = _last_good_step(folder)
                if step < run.steps:
                    logs.LOSS.rewind(folder, step)
                    logs.EVALUATION.rewind(folder, step)
        yield run_folder.manifest().get("computed_in", precision)


def explain_changes(folder: Path, wanted: ResolvedRun) -> None:
    """Refuses the changes of which more can be said than that a setting differs."""
    run_folder = RunFolder(folder, "train")
    if (earlier := run_folder.settings(ResolvedRun)) is None:
        return
    changed = run_folder.changes(wanted).keys()
    if changed == {"steps"} and wanted.steps > earlier.steps:
        is_finished = earlier.steps in checkpoints.saved_steps(folder)
        first = "" if is_finished else f" Finish it with `steps={earlier.steps}` first."
        raise InputError(
            f"{folder} was begun with {earlier.steps} steps, which fix its learning rate's "
            f"schedule.{first} To train it further, start a run from its weights: "
            f"`init_from={folder}`, with another `out`."
        )
    if "checksums" in changed and changed <= {"checksums", "dims", "label_size"}:
        raise InputError(
            f"The {wanted.source} has changed since {folder} was begun: it draws other prompts "
            "from the same keys. Restore it, or use another `out`."
        )


def mark_diverged(folder: Path, step: int) -> None:
    with devices.together():
        if devices.is_lead_host():
            RunFolder(folder, "train").record(diverged_at=step)


def save(
    folder: Path, state: State, step: int, steps: int, trained_points: int, recording: Recording
) -> None:
    # Nothing resumes from the last step, so it needs no optimiser state.
    trees = {"params": state.params} if step == steps else state._asdict()
    checkpoints.save(
        Checkpoint(folder, step), trees, trained_points=trained_points, keep=recording.keeps(step)
    )
    with devices.together():
        if devices.is_lead_host():
            _prune(folder)


def _last_good_step(folder: Path) -> int:
    steps = checkpoints.saved_steps(folder)
    while steps:
        latest = Checkpoint(folder, steps.pop())
        try:
            checkpoints.verified_record(latest)
        except checkpoints.DamagedCheckpointError as error:
            then = (
                f"goes back to step {steps[-1]}"
                if steps
                else "has no other, and starts again from step 0"
            )
            note(f"{error} It is now {checkpoints.set_aside(latest).name}; the run {then}.")
        else:
            return latest.step
    return 0


def _prune(folder: Path) -> None:
    """Removes passing checkpoints. One spare always stays, in case the latest gets damaged."""
    for step in checkpoints.saved_steps(folder)[:-2]:
        checkpoint = Checkpoint(folder, step)
        if not checkpoints.is_kept(checkpoint):
            checkpoints.remove(checkpoint)
