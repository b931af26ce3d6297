"""A sweep's checked grid, and its division into units of work."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.predictors.predictor import Predictor
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.tasks.geometry import task_weights
from iccl_jax._src.tasks.orders import Orders
from iccl_jax._src.tasks.tasks import Tasks, linear_tasks

OUTER_AXES = ("noise_std", "train_length", "decay")
TUNED_AXES = OUTER_AXES[1:]
THEORY = "theory"
MAX_TASKS = 256

_NUMBERS_A_CHUNK, _MAX_SPANS = 2**21, 256


class Unit(NamedTuple):
    """The least work that a resumed sweep skips: one point of the outer axes, some angles, and a span of orders."""

    outer: tuple[int, ...]
    degrees: range
    orders: range

    @property
    def name(self) -> str:
        return "-".join(map(str, (*self.outer, self.degrees.start, self.orders.start)))


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """`axes` holds the values of the outer axes, `degrees` and `examples`. `own_tasks` come from a user's table."""

    settings: SweepSettings
    num_tasks: int
    dims: int
    orders: Orders
    axes: Mapping[str, tuple]
    predictor: Predictor
    own_tasks: Tasks | None
    learners: Mapping[str, Learner]

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.predictor.metrics

    @property
    def variables(self) -> list[str]:
        return [metric + end for metric in self.metrics for end in (("", "_se") if self.learners else ("",))]

    @property
    def cells(self) -> int:
        return self.orders.count * math.prod(map(len, self.axes.values()))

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
        count, degrees = self.orders.count, range(len(self.axes["degrees"]))
        span = orders * math.ceil(count / (orders * _MAX_SPANS))
        # The outer axes vary fastest, so that a measurement, which N and decay do not change, is still at hand.
        for start, first in itertools.product(range(0, count, span), degrees[::angles]):
            for outer in np.ndindex(*(len(self.axes[name]) for name in OUTER_AXES)):
                yield Unit(outer, degrees[first : first + angles], range(start, min(start + span, count), orders))

    def tuned_values(self, outer: tuple[int, ...]) -> dict[str, np.float64]:
        """Returns the predictor's fields that the sweep varies, at one point of the outer axes."""
        indices = dict(zip(OUTER_AXES, outer, strict=True))
        return {name: np.float64(self.axes[name][indices[name]]) for name in TUNED_AXES if len(self.axes[name]) > 1}

    def tasks_at(self, noise_std: Numeric, degrees: Numeric) -> Tasks:
        if self.own_tasks is None:
            key = seeded_key(self.settings.seed, Stream.TASKS)
            weights = task_weights(
                key, self.settings.geometry, num_tasks=self.num_tasks, dims=self.dims, degrees=degrees
            )
            return linear_tasks(weights, noise_std=noise_std)
        if self.settings.data:
            return self.own_tasks
        noise = checks.non_negative("noise_std", noise_std, dtype=self.own_tasks.noise_std.dtype)
        return dataclasses.replace(self.own_tasks, noise_std=checks.per_task("noise_std", noise, self.num_tasks))
