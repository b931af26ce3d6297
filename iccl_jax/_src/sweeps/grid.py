"""A sweep's checked grid, and its division into units of work."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.interface import Learner, spec_of
from iccl_jax._src.predictors.predictor import Predictor, metrics_of, scope_of
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.tasks.cues import task_cues, with_cues
from iccl_jax._src.tasks.geometry import input_subspaces, task_weights
from iccl_jax._src.tasks.linear import linear_tasks
from iccl_jax._src.tasks.orders import Orders
from iccl_jax._src.tasks.prompts import past_queries_of
from iccl_jax._src.tasks.tasks import Tasks

# A grid has the first three always, and the others where they apply. Stored units are named by
# these, in this order.
OUTER_AXES = ("noise_std", "train_length", "decay", "rate", "input_overlap", "cue_overlap")
TUNED_AXES = ("train_length", "decay", "rate")
THEORY = "theory"
MAX_TASKS = 256

_NUMBERS_A_CHUNK = 2**21
_MAX_SPANS = 256


class TaskPoint(NamedTuple):
    """The values of the axes that change the tasks."""

    degrees: float
    noise_std: float
    input_overlap: float | None = None
    cue_overlap: float | None = None


class Unit(NamedTuple):
    """The least work that a resumed sweep skips: one point of the outer axes, some angles, and a
    span of orders.
    """

    outer: tuple[int, ...]
    degrees: range
    orders: range

    @property
    def name(self) -> str:
        return "-".join(map(str, (*self.outer, self.degrees.start, self.orders.start)))


@dataclasses.dataclass(frozen=True, eq=False)
class SweepGrid:
    """`axes` holds the values of the outer axes, `degrees` and `examples`.

    `own_tasks` come from a user's table.
    """

    settings: SweepSettings
    num_tasks: int
    dims: int
    orders: Orders
    axes: Mapping[str, tuple]
    predictor: Predictor
    own_tasks: Tasks | None
    learners: Mapping[str, Learner]

    @property
    def outer_axes(self) -> list[str]:
        return [*(name for name in OUTER_AXES if name in self.axes), *self.own_axes]

    @property
    def own_axes(self) -> list[str]:
        """The further fields of the predictor that the user has named."""
        return sorted(self.settings.grid or ())

    @property
    def tuned_axes(self) -> list[str]:
        """The axes that change the predictor, and not the tasks."""
        return [name for name in (*TUNED_AXES, *self.own_axes) if name in self.axes]

    @property
    def metrics(self) -> tuple[str, ...]:
        return metrics_of(self.predictor)

    @property
    def variables(self) -> list[str]:
        return [
            metric + end
            for metric in self.metrics
            for end in (("", "_se") if self.learners else ("",))
        ]

    @property
    def cells(self) -> int:
        return self.orders.count * math.prod(map(len, self.axes.values()))

    def past_queries_for(self, name: str) -> str:
        """A learner is measured in the predictor's layout, but is shown the paper's zeros only on
        request.
        """
        own = past_queries_of(self.learners[name], self.settings.past_queries)
        is_papers_layer = (
            past_queries_of(self.predictor) == "zero" and scope_of(self.predictor).learner is None
        )
        return own if is_papers_layer or own == "zero" else past_queries_of(self.predictor)

    @property
    def learner_names(self) -> list[str]:
        return [THEORY, *self.learners]

    @property
    def _row(self) -> int:
        return len(self.axes["examples"]) * self.num_tasks

    @property
    def default_chunk_size(self) -> int:
        """Orders at a time. Measuring is slow, so it is saved often."""
        numbers = _NUMBERS_A_CHUNK * jax.local_device_count()
        return 1 if self.learners else 1 << (max(1, numbers // self._row).bit_length() - 1)

    def chunk_shape(self, chunk_size: int) -> tuple[int, int]:
        """Returns the orders and the angles of one chunk."""
        orders = min(chunk_size, self.orders.count)
        angles = 1 if self.learners else _NUMBERS_A_CHUNK // (orders * self._row)
        return orders, min(max(angles, 1), len(self.axes["degrees"]))

    def units(self, chunk_size: int) -> Iterator[Unit]:
        orders, angles = self.chunk_shape(chunk_size)
        count = self.orders.count
        degrees = range(len(self.axes["degrees"]))
        span = orders * math.ceil(count / (orders * _MAX_SPANS))
        # The outer axes vary fastest, so that a measurement, which N and decay do not change, is
        # still at hand.
        for start, first in itertools.product(range(0, count, span), degrees[::angles]):
            for outer in np.ndindex(*(len(self.axes[name]) for name in self.outer_axes)):
                yield Unit(
                    outer,
                    degrees[first : first + angles],
                    range(start, min(start + span, count), orders),
                )

    def tuned_values(self, outer: tuple[int, ...]) -> dict[str, np.float64]:
        """Returns the predictor's fields that the sweep varies, at one point of the outer axes."""
        varied = [name for name in self.tuned_axes if len(self.axes[name]) > 1]
        return {
            name: np.float64(value)
            for name, value in self._values_at(outer).items()
            if name in varied
        }

    def _values_at(self, outer: tuple[int, ...]) -> dict[str, float]:
        return {
            name: self.axes[name][index] for name, index in zip(self.outer_axes, outer, strict=True)
        }

    def task_point(self, degrees: float, outer: tuple[int, ...] | None = None) -> TaskPoint:
        """By default at the first value of every outer axis."""
        values = self._values_at(outer or (0,) * len(self.outer_axes))
        return TaskPoint(
            degrees,
            **{name: value for name, value in values.items() if name not in self.tuned_axes},
        )

    def tasks_at(self, point: TaskPoint) -> Tasks:
        tasks = self._uncued_tasks(point)
        if point.cue_overlap is None:
            return tasks
        size = max([self.num_tasks, *(spec_of(one).cue_dims for one in self.learners.values())])
        return with_cues(tasks, task_cues(self.num_tasks, size=size, overlap=point.cue_overlap))

    def _uncued_tasks(self, point: TaskPoint) -> Tasks:
        if self.settings.data and self.own_tasks is not None:
            return self.own_tasks
        shape = {"num_tasks": self.num_tasks, "dims": self.dims}
        if self.own_tasks is None:
            key = seeded_key(self.settings.seed, Stream.TASKS)
            weights = task_weights(key, self.settings.geometry, **shape, degrees=point.degrees)
        else:
            weights = self.own_tasks.linear_part()
        overlap = point.input_overlap
        covariance = None if overlap is None else input_subspaces(**shape, overlap=overlap)
        return linear_tasks(weights, noise_std=point.noise_std, covariance=covariance)
