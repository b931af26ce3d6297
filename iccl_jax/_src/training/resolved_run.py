"""A training run with no default left open: its prompts, its network and its recipe."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.networks.architecture import CUSTOM, Architecture, NetworkFactory
from iccl_jax._src.tasks.cues import with_cues
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.losses import LOSSES, Loss
from iccl_jax._src.tasks.samplers import OneTask, Sampler, TaskStream
from iccl_jax._src.tasks.switching import Revisiting, Switching, SwitchingFamily
from iccl_jax._src.tasks.tasks import Tasks, sample_examples
from iccl_jax._src.tasks.varied_inputs import VariedInputTasks


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResolvedRun(TaskDistribution):
    """What `resolve` makes of `TrainSettings`, which describes the fields. A manifest stores it.

    Attributes:
        source: Where its prompts come from: a `family`, or a user's `sampler` or `tasks`.
        own_sampler: What draws them for the last two. No manifest holds it.
        teacher: The learner whose predictions are the targets. A manifest holds its fingerprint.
        checksums: By these a resumed run knows that sampler again.
        family_labels: A few labels of a user's family, by which a resumed run knows it again.
        init_from_weights: The fingerprint of the model that it starts from.
    """

    points: int
    margin: int
    change_rate: float = 0.0
    return_rate: float = 0.0
    cues: int = 0
    vary_scale: float = 1.0
    vary_skew: float = 0.0
    network: str | NetworkFactory = "gpt2"
    variant: str = "reference"
    tokens: str = "interleaved"
    read_out: str = "label"
    label_size: int | None = None
    state_size: int | None = None
    positions: int
    layers: int
    heads: int
    width: int
    recipe: str = "fast"
    steps: int
    batch_size: int = 64
    learning_rate: float
    query_key_gain: float = 0.3
    loss: str = "squared"
    teacher: object = None
    first_scored: int = 0
    precision: str = "auto"
    init_from: str | None = None
    seed: int = 0
    source: str = "family"
    own_sampler: object = None
    checksums: tuple[float, ...] | None = None
    family_labels: tuple[str, ...] | None = None
    init_from_weights: str | None = None

    @property
    def architecture(self) -> Architecture:
        return Architecture(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(Architecture)}
        )

    @property
    def own_network(self) -> NetworkFactory | None:
        return self.network if callable(self.network) else None

    @property
    def training_points(self) -> int:
        """The length of the longest training prompt."""
        return self.points + self.margin

    @property
    def points_per_cued_task(self) -> int:
        """The points that a cued prompt has for each task, at the least: 2 d + 1, if all its cues
        can then be used.
        """
        return max(1, min(2 * self.dims + 1, self.points // max(self.cues, 1)))

    def training_sampler(self) -> Sampler:
        if isinstance(self.own_sampler, Sampler):
            return self.own_sampler
        if self.cues:
            schedule = Revisiting(self.cues, self.points_per_cued_task)
            return TaskStream(with_cues(self._varied_tasks(self.cues)), schedule)
        if self.change_rate and self.family == "mixture":
            # Its inputs change with its labels, which a family of functions cannot express.
            return TaskStream(
                self.tasks(self.training_points), Switching(self.change_rate, self.return_rate)
            )
        tasks: Any = self._varied_tasks(1)
        if self.change_rate:
            tasks = dataclasses.replace(
                tasks, family=SwitchingFamily(tasks.family, self.change_rate, self.return_rate)
            )
        return OneTask(tasks)

    def held_out_sampler(self) -> Sampler:
        """Returns the prompts on which the run reports its error.

        For a family they hold a single task.
        """
        if isinstance(self.own_sampler, Sampler):
            return self.own_sampler
        return OneTask(with_cues(self.tasks(), np.eye(1, self.cues)) if self.cues else self.tasks())

    @property
    def loss_function(self) -> Loss:
        """Tasks with a loss of their own are trained on it, unless the settings name another."""
        if isinstance(self.own_sampler, TaskStream) and self.loss == "squared":
            return self.own_sampler.tasks.loss
        return self.architecture.label.loss(LOSSES[self.loss])

    def _varied_tasks(self, num_tasks: int) -> Tasks:
        tasks = self.tasks(num_tasks)
        if self.vary_scale == 1 and not self.vary_skew:
            return tasks
        return VariedInputTasks(**vars(tasks), most_scale=self.vary_scale, most_skew=self.vary_skew)

    def without_code(self) -> Self:
        """Returns the run as a manifest stores it, which never names code to run."""
        stored = dataclasses.replace(
            self, network=CUSTOM if self.own_network else self.network, own_sampler=None
        )
        if callable(self.teacher):
            stored = dataclasses.replace(stored, teacher=fingerprint(self.teacher, self.dims))
        if isinstance(self.family, str):
            return stored
        _, labels = sample_examples(jax.random.key(0), self.tasks(), 8)
        return dataclasses.replace(
            stored, family=CUSTOM, family_labels=tuple(f"{y:.3g}" for y in np.asarray(labels))
        )
