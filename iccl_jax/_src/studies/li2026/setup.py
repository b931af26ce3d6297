"""The theory and every learner of the report on the same tasks, with each measurement made once a run."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.evaluation.errors import METRICS
from iccl_jax._src.evaluation.evaluate import evaluate
from iccl_jax._src.evaluation.lengths import Lengths
from iccl_jax._src.learners.baselines import least_squares
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.predictors.one_layer import OneLayer, one_layer
from iccl_jax._src.report.settings import ReportSettings, Sampling
from iccl_jax._src.storage.models import open_model
from iccl_jax._src.tasks.geometry import task_weights
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.prompts import Layout
from iccl_jax._src.tasks.tasks import Tasks, linear_tasks

MEASURING_FLAGS = ("model", "dims", "allow_longer", "num_tasks", "train_length", "num_prompts", "num_probes", "seed")
# Within this many points of d, the error of least squares has no finite variance, so a standard error would mislead.
_HEAVY_TAILS = 3


def along(dim: str, values: Sequence[Any], parts: Iterable[xr.Dataset]) -> xr.Dataset:
    return xr.concat(list(parts), dim, join="outer").assign_coords({dim: list(values)})


def replicates(
    learners: dict[str, Learner], tasks: Tasks, layout: Layout, sampling: Sampling, *, transfer: bool = False
) -> xr.Dataset:
    return evaluate(learners, tasks, layout, **sampling.counts, transfer=transfer).replicates


@jax.jit
def _closed_forms(predictor: OneLayer, tasks: Tasks, examples: float) -> dict[str, Array]:
    return {name: getattr(predictor, name)(tasks, examples).total for name in METRICS}


def theory_like(measured: xr.Dataset, predictor: OneLayer, tasks: Tasks, examples: int) -> xr.Dataset:
    """Returns the closed forms as a learner named `theory`, whose replicates are all equal."""
    exact = _closed_forms(predictor, tasks, float(examples))
    template = measured.isel(learner=[0]).assign_coords(learner=["theory"])
    return template.map(lambda values: values.copy(data=np.broadcast_to(exact[values.name], values.shape)))


def without_heavy_tails(measured: xr.Dataset, examples: int, dims: int) -> xr.Dataset:
    """Blanks least squares wherever it fits about d points."""
    own = (measured.position + 1) * (examples + 1) - 1
    at_own, at_end, alone = (abs(n - dims) <= _HEAVY_TAILS for n in (own, own.max() + 1, xr.DataArray(examples)))
    unsafe = {"generalization": at_own, "final_error": at_end, "error_alone": alone, "transfer": at_own | alone}
    is_fitted = measured.learner == "least_squares"
    return measured.map(lambda values: values.where(~(is_fitted & unsafe.get(values.name, at_own | at_end))))


@dataclasses.dataclass(frozen=True)
class Bench:
    """One run of the report. `folder` is its output, under which studies that train models keep their runs."""

    settings: ReportSettings
    folder: Path
    _measured: dict[Any, xr.Dataset] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def stored(self) -> Any:
        return open_model(self.settings.model, allow_longer=self.settings.allow_longer, dims=self.settings.dims)

    @property
    def dims(self) -> int:
        return self.stored.model.dims

    @property
    def train_length(self) -> float:
        return self.settings.train_length or 2.0 * self.dims

    @property
    def predictor(self) -> OneLayer:
        return one_layer(train_length=self.train_length)

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.settings.num_tasks, [self.stored.model])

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
        return linear_attention(*optimal_weights(np.eye(self.dims), train_length=train_length or self.train_length))

    def tasks(self, geometry: str, degrees: Any = 90.0) -> Tasks:
        """Independent tasks are drawn anew for each prompt; the others have fixed weights of norm sqrt(d)."""
        shape = {"num_tasks": self.settings.num_tasks, "dims": self.dims}
        if geometry == "independent":
            return prior_tasks(np.zeros(tuple(shape.values()), np.float32))
        return linear_tasks(
            task_weights(seeded_key(self.settings.seed, Stream.TASKS), geometry, **shape, degrees=degrees)
        )

    def layout(self, examples: int, past_queries: str) -> Layout:
        return self.lengths.layout(examples, past_queries, largest=max(*self.examples, self.fixed_examples))

    def measure(self, tasks: Tasks, examples: int, *, transfer: bool = False) -> xr.Dataset:
        """Returns replicates of every error, over (`replicate`, `learner`, `position`)."""
        key = (examples, *(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tasks)))
        if key not in self._measured or (transfer and "transfer" not in self._measured[key]):
            by_layout = {
                "zero": {"attention": self.attention(), "gpt2": self.stored.model},
                "labelled": {"gpt2_labelled": self.stored.model, "least_squares": least_squares()},
            }
            parts = [
                replicates(learners, tasks, self.layout(examples, name), self.settings, transfer=transfer)
                for name, learners in by_layout.items()
            ]
            joined = xr.concat([theory_like(parts[0], self.predictor, tasks, examples), *parts], "learner")
            self._measured[key] = without_heavy_tails(joined, examples, self.dims)
        return self._measured[key][list(METRICS if transfer else METRICS[:4])]

    def at_angle(self, degrees: float, examples: int, *, transfer: bool = True) -> xr.Dataset:
        return self.measure(self.tasks(self.angle_geometry, degrees), examples, transfer=transfer)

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
                f"The fixed M is {self.fixed_examples}, the largest that fits, not {self.settings.fixed_examples}."
            )
        if self.fixed_examples > self.lengths.most_trained_examples:
            notes.append(f"The fixed M = {self.fixed_examples} is past the length that the model was trained on.")
        if self.angle_geometry != "equiangular":
            notes.append("With fewer dimensions than tasks, an angle lies between the first task and all later ones.")
        trained_on = self.stored.distribution
        if trained_on != dataclasses.replace(type(trained_on)(), dims=self.dims, noise_std=0.0):
            notes.append(
                "The model was not trained on the noiseless, standard linear tasks that it is measured on here."
            )
        return notes
