"""The model, the tasks and the prompts on which the report tests Li et al. (2026)."""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.interface import Learner, spec_of
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.lengths import Lengths
from iccl_jax._src.predictors.one_layer import OneLayer, one_layer
from iccl_jax._src.storage.models import StoredModel, open_model
from iccl_jax._src.studies.settings import ReportSettings
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.geometry import task_weights
from iccl_jax._src.tasks.labels import Number
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.prompts import Layout
from iccl_jax._src.tasks.tasks import Tasks


@dataclasses.dataclass(frozen=True)
class Setup:
    """What the report's settings come to, once the model has had its say on d and on
    the lengths.
    """

    settings: ReportSettings

    @functools.cached_property
    def stored(self) -> StoredModel:
        settings = self.settings
        stored = open_model(
            settings.model,
            allow_longer=settings.allow_longer,
            dims=settings.dims,
            network=settings.network,
        )
        spec = spec_of(stored.model)
        if spec.cue_dims or spec.label not in (None, Number()):
            raise InputError(
                f"The papers' prompts have no cues, classes or vectors. Measure {settings.model} "
                "with `iccl evaluate`."
            )
        return stored

    @property
    def dims(self) -> int:
        return self.stored.dims

    @property
    def train_length(self) -> float:
        return self.settings.train_length or 2.0 * self.dims

    @property
    def layer_theory(self) -> OneLayer:
        return one_layer(train_length=self.train_length)

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.settings.num_tasks, [self.stored.model], "zero")

    @property
    def examples(self) -> list[int]:
        return self.lengths.fitting(self.settings.examples)

    @property
    def fixed_examples(self) -> int:
        return min(self.settings.fixed_examples, self.lengths.most_examples)

    @property
    def angle_geometry(self) -> str:
        """Equal angles between all pairs need a dimension for each task."""
        return "equiangular" if self.dims >= self.settings.num_tasks else "from_first"

    def attention(self, train_length: float | None = None) -> Learner:
        return linear_attention(
            *optimal_weights(np.eye(self.dims), train_length=train_length or self.train_length)
        )

    def tasks(self, geometry: str, degrees: Numeric = 90.0) -> Tasks:
        """Independent tasks are drawn anew for each prompt; the others have fixed weights of norm
        sqrt(d).
        """
        shape = {"num_tasks": self.settings.num_tasks, "dims": self.dims}
        if geometry == "independent":
            return prior_tasks(np.zeros(tuple(shape.values()), np.float32))
        return linear_tasks(
            task_weights(
                seeded_key(self.settings.seed, Stream.TASKS), geometry, **shape, degrees=degrees
            )
        )

    def layout(self, examples: int, past_queries: str) -> Layout:
        lengths = dataclasses.replace(self.lengths, past_queries=past_queries)
        return lengths.layout(examples, largest=max(*self.examples, self.fixed_examples))

    def described(self, dataset: xr.Dataset) -> xr.Dataset:
        """Adds what a figure must know of the run."""
        return dataset.assign_attrs(
            dims=self.dims,
            train_length=self.train_length,
            fixed_examples=self.fixed_examples,
            most_trained_examples=self.lengths.most_trained_examples,
        )

    def notes(self) -> list[str]:
        """Says where this run departs from what was asked for."""
        notes = self.lengths.notes(self.settings.examples)
        if self.fixed_examples != self.settings.fixed_examples:
            notes.append(
                f"The fixed M is {self.fixed_examples}, the largest that fits, not "
                f"{self.settings.fixed_examples}."
            )
        if self.fixed_examples > self.lengths.most_trained_examples:
            notes.append(
                f"The fixed M = {self.fixed_examples} is past the length that the model was "
                "trained on."
            )
        if self.angle_geometry != "equiangular":
            notes.append(
                "With fewer dimensions than tasks, an angle lies between the first task and all "
                "later ones."
            )
        model = self.stored.model
        if not (isinstance(model, TrainedModel) and model.architecture.is_gpt2):
            notes.append(
                f"The figures label {self.settings.model}, {self.stored.model.description}, as "
                "GPT-2."
            )
        if self.stored.distribution not in (None, TaskDistribution(dims=self.dims)):
            notes.append(
                "The model was not trained on the noiseless, standard linear tasks that it is "
                "measured on here."
            )
        return notes
