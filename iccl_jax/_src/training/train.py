"""Training one run, or several seeds of it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.storage import checkpoints, files
from iccl_jax._src.storage.models import diverged_at, load_model, seed_runs
from iccl_jax._src.training.folders import Recording, begun_as, seed_folders
from iccl_jax._src.training.loop import train_runs
from iccl_jax._src.training.resolving import resolve
from iccl_jax._src.training.settings import TrainSettings


def divergence(folder: Path) -> str:
    """Says what became of a run that diverged."""
    saved = checkpoints.saved_steps(folder)
    kept = (
        f"The checkpoint of step {saved[-1]} is kept" if saved else "No checkpoint had been saved"
    )
    return (
        f"The loss or the weights of {folder} stopped being finite at step {diverged_at(folder)}. "
        f"{kept}."
    )


def _train(
    folders: Mapping[int, Path],
    settings: TrainSettings,
    recording: Recording | None,
    others: Sequence[Path] = (),
) -> dict[int, TrainedModel]:
    """Trains or resumes each seed in its folder. `others` are a group's earlier seeds."""
    resolved = resolve(settings, begun_as([*folders.values(), *others]))
    if resolved.init_from is not None:
        tasks = f" The tasks are {resolved.description}." if resolved.source == "family" else ""
        note(f"Starting from {resolved.init_from}.{tasks}")
    runs = {folder: dataclasses.replace(resolved, seed=seed) for seed, folder in folders.items()}
    train_runs(runs, recording or Recording())
    for folder in filter(diverged_at, runs):
        raise InputError(
            f"{divergence(folder)} Check the labels, or lower `learning_rate` in a new `out`."
        )
    return {
        seed: load_model(folder, network=resolved.own_network) for seed, folder in folders.items()
    }


def train(
    out: str | os.PathLike, settings: TrainSettings, recording: Recording | None = None
) -> TrainedModel:
    """Trains a network to learn in context, or resumes the run in `out`, and returns the model.

    It uses every device, and every host once `jax.distributed` is initialised. Ctrl-C and SIGTERM
    save first, and then raise `KeyboardInterrupt`.

    Args:
        out: The run's folder, which `load_model` opens. Other settings than it was begun with are
            refused.
        settings: The prompts, the model and the recipe. The prompts come from a `family`, from any
            `tasks`, or from your own `sampler`. `network` may be your own Flax NNX module's class.
        recording: How often to save and to evaluate.

    Examples:
        >>> import iccl_jax as iccl
        >>> settings = iccl.TrainSettings(dims=2, layers=1, width=8, steps=2, recipe="garg")
        >>> iccl.train("run", settings).dims
        2
    """
    seed = checks.whole_number("seed", settings.seed, 0, checks.MAX_SEED)
    return _train({seed: files.local_path(out)}, settings, recording)[seed]


def train_seeds(
    out: str | os.PathLike,
    settings: TrainSettings,
    seeds: Iterable[int],
    recording: Recording | None = None,
) -> dict[int, TrainedModel]:
    """`train` for several seeds at once, in one compiled program that deals them out among the
    devices.

    Each seed has the folder `out/seed_<seed>`. On one CPU device it equals that seed's run alone,
    and elsewhere it does but for rounding. Every measurement takes the result as one group.

    Args:
        out: The folder of the seeds' folders.
        settings: As in `train`, without a `seed`.
        seeds: Up to 256 different numbers.
        recording: As in `train`.

    Examples:
        >>> import iccl_jax as iccl
        >>> settings = iccl.TrainSettings(dims=2, layers=1, width=8, steps=2, recipe="garg")
        >>> list(iccl.train_seeds("runs", settings, [0, 1]))
        [0, 1]
    """
    if settings.seed != TrainSettings.seed:
        raise InputError("Give `seed` or `seeds`, not both.")
    parent = files.local_path(out)
    return _train(seed_folders(parent, seeds), settings, recording, seed_runs(parent))
