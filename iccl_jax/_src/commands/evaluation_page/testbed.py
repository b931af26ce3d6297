"""What `iccl evaluate` measures on: the models, their tasks, the baselines that suit those, and the
theory.
"""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from iccl_jax._src.base.devices import float64_on_host
from iccl_jax._src.learners import baselines
from iccl_jax._src.learners.cue_adapters import tasks_for
from iccl_jax._src.learners.interface import Learner, Model, spec_of
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.beside_theory import solvable_like
from iccl_jax._src.measure.grids import GridRuns
from iccl_jax._src.measure.groups import Groups
from iccl_jax._src.measure.lengths import Lengths
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.measure.single_task import class_baselines
from iccl_jax._src.predictors.one_layer import OneLayer, one_layer
from iccl_jax._src.report import style
from iccl_jax._src.storage.models import StoredModel
from iccl_jax._src.tables.rows import TaskRows
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.prompts import USUAL_PAST_QUERIES
from iccl_jax._src.tasks.rows import row_moments
from iccl_jax._src.tasks.samplers import Sampler
from iccl_jax._src.tasks.spec import Spec
from iccl_jax._src.tasks.tasks import Tasks, pretraining_covariance

_LEAST_PENALTY = 1e-3


def label(name: str) -> str:
    """Keeps a folder named like one of our learners apart from it."""
    return f"./{name}" if name in style.LEARNERS else name


@dataclasses.dataclass(frozen=True)
class Testbed:
    """Everything that a part of the page measures with.

    Attributes:
        groups: The models that differ only in their seed.
        source: Where the test tasks come from: a family, a user's rows, or a user's sampler.
        test_tasks: The test tasks, without cues. A sampler has none.
        examples: The grid of M. For a sampler, the examples before its last point.
        shifts: The names of the shifts that were asked for.
        remarks: Where this departs from what was asked for.
        grid: The runs of a grid, if one is among the models.
        asked_examples: The grid of M before it was cut to the models' lengths.
    """

    models: Sequence[StoredModel]
    groups: Groups
    source: TaskDistribution | TaskRows | Sampler
    test_tasks: Tasks | None
    examples: Sequence[int]
    counts: PromptCounts
    shifts: Sequence[str]
    remarks: Sequence[str]
    grid: GridRuns | None = None
    asked_examples: Sequence[int] = ()

    @property
    def has_tasks(self) -> bool:
        return self.test_tasks is not None

    @property
    def tasks(self) -> Tasks:
        assert self.test_tasks is not None
        return self.test_tasks

    @property
    def sampler(self) -> Sampler:
        assert isinstance(self.source, Sampler)
        return self.source

    @property
    def points(self) -> int:
        """The length of a sampler's prompts."""
        return self.examples[-1] + 1

    @property
    def spec(self) -> Spec:
        return self.tasks.spec if self.has_tasks else self.sampler.spec

    @property
    def has_family(self) -> bool:
        """Whether a part can draw further tasks of its own."""
        return isinstance(self.source, TaskDistribution)

    @property
    def distribution(self) -> TaskDistribution:
        assert isinstance(self.source, TaskDistribution)
        return self.source

    @property
    def task_names(self) -> tuple[str, ...] | None:
        return self.source.names if isinstance(self.source, TaskRows) else None

    @property
    def named_models(self) -> dict[str, Model]:
        return {label(one.name): one.model for one in self.models}

    @property
    def networks(self) -> dict[str, TrainedModel]:
        """The models that have insides."""
        return {
            name: model
            for name, model in self.named_models.items()
            if isinstance(model, TrainedModel)
        }

    def groups_among(self, runs: Collection[str]) -> Groups:
        return {name: members for name, members in self.groups.items() if members[0] in runs}

    @property
    def cue_dims(self) -> int:
        return max((spec_of(one.model).cue_dims for one in self.models), default=0)

    @property
    def classes(self) -> int | None:
        return self.spec.classes

    @property
    def loss_name(self) -> str:
        return "log-loss" if self.classes else "MSE"

    @property
    def lengths(self) -> Lengths:
        return Lengths(len(self.tasks), [one.model for one in self.models], USUAL_PAST_QUERIES)

    @property
    def train_length(self) -> int:
        """N of the one-layer theory, which no model on the page may sway."""
        return 2 * self.tasks.dims

    def by_cues(self, learners: dict[str, Learner]) -> Iterator[tuple[dict[str, Learner], Tasks]]:
        """Yields the learners that take each size of cue, with their tasks.

        All get the same examples.
        """
        for size in dict.fromkeys(spec_of(one).cue_dims for one in learners.values()):
            own = {name: one for name, one in learners.items() if spec_of(one).cue_dims == size}
            yield own, tasks_for(next(iter(own.values())), self.tasks)

    def baselines(self) -> dict[str, Learner]:
        if self.classes:
            return class_baselines(self.classes)
        if self.has_family:
            found = {"least_squares": baselines.least_squares()}
            by_cue = "cued_ridge"
            penalty = max(self.distribution.noise_std**2, _LEAST_PENALTY)
        else:
            # Real rows are noisy, so least squares is wild near d points, and no fit of one task
            # alone is a limit.
            weights = optimal_weights(
                pretraining_covariance(self.tasks), train_length=self.train_length
            )
            found = {"ridge": baselines.ridge(1.0), "attention": linear_attention(*weights)}
            by_cue = "ridge_by_cue"
            penalty = 1.0
        if self.cue_dims:
            found[by_cue] = baselines.cued_ridge(penalty, cue_dims=self.cue_dims)
        return found

    def theory(self, past_queries: str) -> tuple[OneLayer, Tasks] | None:
        """The one-layer theory without cues, and tasks for it: for the paper's layout, and for real
        rows in any.
        """
        if self.classes:
            return None
        if self.has_family:
            tasks = (
                solvable_like(self.distribution, len(self.tasks))
                if past_queries == "zero"
                else None
            )
            return None if tasks is None else (one_layer(train_length=self.train_length), tasks)
        covariance = pretraining_covariance(self.tasks)
        layer = one_layer(
            train_length=self.train_length, train_covariance=covariance, past_queries=past_queries
        )
        with float64_on_host():
            return layer, row_moments(self.tasks)  # type: ignore[arg-type]

    @property
    def introduction(self) -> str:
        intervals = "Every bar and ± is a 95% interval, over the prompts and over a group's seeds."
        if not self.has_tasks:
            return (
                f"All learners get the same prompts of {self.points} points from your sampler. "
                f"{intervals}"
            )
        if self.has_family:
            sentences = [
                "All learners get the same prompts. The test tasks are "
                f"{self.distribution.description}."
            ]
        else:
            sentences = [
                "All learners get the same prompts of your own rows, none of which comes twice in "
                "a prompt."
            ]
        sentences.append(
            "Past queries are dropped unless a part says otherwise, so M examples are M points."
        )
        if self.cue_dims:
            sentences.append(
                "Each task has a one-hot cue, which only the learners that take cues can see."
            )
        if not self.classes:
            sentences.append("Errors are not divided by d.")
            sentences.append(
                f"The theory is for one layer, pretrained with N = {self.train_length}."
            )
        if not (self.has_family or self.classes):
            sentences.append(
                "It was pretrained on your features' second moment, and is exact for rows drawn "
                "with replacement."
            )
        sentences.append(intervals)
        return " ".join(sentences)
