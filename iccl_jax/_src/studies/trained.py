"""Models that a recorded study trains.

Their runs are kept under the report's folder, and resume.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.storage import logs
from iccl_jax._src.studies.study import Context
from iccl_jax._src.training.folders import Recording
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.train import train_seeds


def seeds_for(context: Context, count: int) -> list[int]:
    return [derived_seed(context.settings.seed, Stream.RUNS, index) for index in range(count)]


def trained(context: Context, name: str, settings: TrainSettings, count: int) -> list[TrainedModel]:
    recording = Recording(evaluate_every=settings.steps or 1, checkpoint_every=1000)
    return list(
        train_seeds(
            context.folder / "runs" / name, settings, seeds_for(context, count), recording
        ).values()
    )


def late_improvement(context: Context, name: str, count: int) -> list[float]:
    """Returns for each seed the share by which the loss on full prompts fell from the ninth tenth
    to the last.
    """
    found = []
    for seed in seeds_for(context, count):
        log = logs.LOSS.read(context.folder / "runs" / name / f"seed_{seed}")
        full = log[log.points == log.points.max()]
        tenth = np.ceil(10 * log.step / log.step.max())
        found.append(1 - full.loss[tenth == 10].mean() / full.loss[tenth == 9].mean())
    return found


def fingerprints(models: Mapping[str, Sequence[TrainedModel]]) -> dict[str, str]:
    return {
        f"{name}, seed {n}": digest(one.params)
        for name, seeds in models.items()
        for n, one in enumerate(seeds)
    }


def group_fingerprints(groups: Mapping[str, Mapping[int, TrainedModel]]) -> dict[str, str]:
    return fingerprints({name: list(seeds.values()) for name, seeds in groups.items()})
