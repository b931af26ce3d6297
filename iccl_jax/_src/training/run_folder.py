"""A run's folder: where to resume from, what to log, and which checkpoints to keep."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import as_json, setting
from iccl_jax._src.storage import checkpoints, files, logs
from iccl_jax._src.storage.checkpoints import Checkpoint
from iccl_jax._src.storage.models import network_record, require_same_network, seed_runs
from iccl_jax._src.training.resolved_run import ResolvedRun

_MOST_SEEDS = 256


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


def seed_folders(parent: Path, seeds: Iterable[int]) -> dict[int, Path]:
    """Returns each seed's folder, unless the parent is somebody else's."""
    numbers = [
        checks.whole_number("seeds", seed, 0, checks.MAX_SEED) for seed in itertools.islice(seeds, _MOST_SEEDS + 1)
    ]
    if not 0 < len(numbers) <= _MOST_SEEDS or len(set(numbers)) < len(numbers):
        raise InputError(f"seeds must be 1 to {_MOST_SEEDS} different numbers, such as 0:7.")
    others = sorted(path.name for path in parent.glob("[!.]*") if path not in seed_runs(parent, begun_only=False))
    if others and (not seed_runs(parent) or files.MANIFEST in others):
        raise InputError(f"{parent} already holds other files, such as {others[0]}. Use a new or empty `out`.")
    return {seed: parent / f"seed_{seed}" for seed in numbers}


def begun_as(folders: Iterable[Path]) -> ResolvedRun | None:
    """Returns the first run that these folders hold, if any has begun."""
    for folder in folders:
        if (folder / files.MANIFEST).exists():
            return files.stored_settings(folder, files.read_manifest(folder, "train"), ResolvedRun)
    return None


@contextlib.contextmanager
def claimed_run(folder: Path, run: ResolvedRun, precision: str) -> Iterator[str]:
    """Locks a new run's folder or the same run's, and leaves it at its last good checkpoint.

    Yields the precision that the run began with. For a new run that is `precision`, to which `auto` was resolved.
    """
    stored, shape = run.without_code(), run.architecture
    with contextlib.ExitStack() as stack:
        with devices.together():
            if devices.is_lead_host():
                manifest = stack.enter_context(files.owned_folder(folder, "train"))
                if manifest is None:
                    files.write_manifest(
                        folder, "train", as_json(stored), computed_in=precision, **network_record(shape)
                    )
                else:
                    _require_same_run(folder, manifest, stored)
                    require_same_network(folder, manifest, shape)
                step = _last_good_step(folder)
                if step < run.steps:
                    logs.LOSS.rewind(folder, step)
                    logs.EVALUATION.rewind(folder, step)
        yield files.read_manifest(folder, "train").get("computed_in", precision)


def _require_same_run(folder: Path, manifest: dict[str, Any], wanted: ResolvedRun) -> None:
    planned = files.stored_settings(folder, manifest, ResolvedRun).steps
    is_longer = files.changed_settings(folder, manifest, wanted).keys() == {"steps"} and wanted.steps > planned
    if is_longer:
        first = "" if planned in checkpoints.saved_steps(folder) else f" Finish it with `steps={planned}` first."
        raise InputError(
            f"{folder} was begun with {planned} steps, which fix its learning rate's schedule.{first} To train it "
            f"further, start a run from its weights: `init_from={folder}`, with another `out`."
        )
    files.require_same_settings(folder, manifest, wanted)


def _last_good_step(folder: Path) -> int:
    steps = checkpoints.saved_steps(folder)
    while steps:
        latest = Checkpoint(folder, steps.pop())
        try:
            checkpoints.verified_record(latest)
        except checkpoints.DamagedCheckpointError as error:
            then = f"goes back to step {steps[-1]}" if steps else "has no other, and starts again from step 0"
            note(f"{error} It is now {checkpoints.set_aside(latest).name}; the run {then}.")
        else:
            return latest.step
    return 0


def prune(folder: Path) -> None:
    """Removes passing checkpoints. One spare always stays, in case the latest gets damaged."""
    for step in checkpoints.saved_steps(folder)[:-2]:
        checkpoint = Checkpoint(folder, step)
        if not checkpoints.is_kept(checkpoint):
            checkpoints.remove(checkpoint)
