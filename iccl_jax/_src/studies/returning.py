"""Small networks trained on streams whose tasks return unannounced. Two studies share them."""

import dataclasses

import numpy as np

from iccl_jax._src.learners.recall import RecallFilter, recall_filter
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.studies.study import Context
from iccl_jax._src.studies.trained import trained
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.tasks import Tasks
from iccl_jax._src.training.settings import TrainSettings

DIMS = 3
NOISE = 0.1
CHANGE_RATE = 0.15
RETURN_RATE = 0.6
_NETWORKS: dict[str, dict] = {
    "llama": {"network": "llama"},
    "gated_deltanet": {"network": "gated_deltanet", "state_size": 16},
}


@dataclasses.dataclass(frozen=True)
class StreamDesign:
    training: TrainSettings
    seeds: int
    examples: int
    num_prompts: int


_TRAINING = TrainSettings(
    dims=DIMS,
    noise_std=NOISE,
    tokens="paired",
    read_out="weights",
    layers=4,
    points=32,
    change_rate=CHANGE_RATE,
    return_rate=RETURN_RATE,
    steps=5000,
    batch_size=32,
)
FULL = StreamDesign(_TRAINING, seeds=5, examples=8, num_prompts=512)
TINY = StreamDesign(
    dataclasses.replace(
        _TRAINING, layers=2, width=8, points=8, steps=1, batch_size=2, recipe="garg"
    ),
    seeds=1,
    examples=2,
    num_prompts=32,
)
DESCRIPTION = (
    f"Both networks have {_TRAINING.layers} layers and five seeds. Each learned for "
    f"{_TRAINING.steps:,} steps to imitate the recall filter, on streams at d = {DIMS} whose "
    "tasks change and return with no cue."
)


def the_filter() -> RecallFilter:
    return recall_filter(CHANGE_RATE, RETURN_RATE, noise_std=NOISE)


def tasks_of(count: int) -> Tasks:
    return prior_tasks(np.zeros((count, DIMS), np.float32), noise_std=NOISE)


def models_of(context: Context, design: StreamDesign) -> dict[str, list[TrainedModel]]:
    training = dataclasses.replace(design.training, teacher=the_filter())
    return {
        name: trained(
            context, f"returning_{name}", dataclasses.replace(training, **own), design.seeds
        )
        for name, own in _NETWORKS.items()
    }
