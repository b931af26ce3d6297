"""Where a learner's error has no finite mean, or none that sampling can find.

A sample's mean and standard error are always finite, so they would pass for a result there.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.learners.baselines import LeastSquares
from iccl_jax._src.learners.cue_adapters import without_adapters
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.recurrent import DeltaRule
from iccl_jax._src.tasks.prompts import Layout, Prompts, Role, prompts_from_keys, sequence_layout
from iccl_jax._src.tasks.tasks import Tasks

EXPLANATION = (
    "Within one point of d, least squares has an infinite mean error, unless one noiseless linear "
    "task gave all its points. Within three its variance is infinite, so no interval would hold, "
    "and the value is left out. Below d = 3 the delta rule's normalised keys have an infinite "
    "error under noise."
)
_INFINITE_MEAN = 1
_INFINITE_VARIANCE = 3
_PROMPTS = 4
_ROUNDING = 1e-4


class Points(NamedTuple):
    """What a set of points is like: their inputs' rank, and whether one linear function gives all
    their labels.
    """

    rank: int
    is_exact: bool


def least_squares_tail(count: int, points: Points, *, is_gaussian: bool = True) -> float:
    """Returns what to add to the errors of a fit to `count` such points: 0, infinity or NaN."""
    distance = abs(count - points.rank)
    if not count or points.is_exact or distance > _INFINITE_VARIANCE:
        return 0.0
    return np.inf if distance <= _INFINITE_MEAN and is_gaussian else np.nan


def has_heavy_tails(learner: Learner) -> bool:
    plain = without_adapters(learner)
    return isinstance(plain, LeastSquares) or (isinstance(plain, DeltaRule) and plain.normalized)


@formula_jit
def _few_prompts(tasks: Tasks, layout: Layout) -> Prompts:
    return prompts_from_keys(jax.random.split(jax.random.key(0), _PROMPTS), tasks, layout, 1)


class Tails:
    """Says for queries in one layout what to add to a learner's errors: 0, infinity or NaN."""

    def __init__(self, learner: Learner, tasks: Tasks, layout: Layout) -> None:
        self._learner = without_adapters(learner)
        self._tasks = tasks
        self._task = np.asarray(layout.task)
        self._role = np.asarray(layout.role)
        self._points_of = functools.cache(self._sampled_points)

    def at(self, positions: jax.Array | np.ndarray) -> np.ndarray:
        index = np.arange(len(self._task))
        return np.array([self._after(index < position) for position in np.ravel(positions)])

    def alone(self) -> np.ndarray:
        """For each task in a prompt of its own examples."""
        is_example = self._role == Role.EXAMPLE
        return np.array(
            [self._after(is_example & (self._task == task)) for task in range(len(self._tasks))]
        )

    def _after(self, is_seen: np.ndarray) -> float:
        if not (has_heavy_tails(self._learner) and is_seen.any()):
            return 0.0
        seen = tuple(np.unique(self._task[is_seen]).tolist())
        if isinstance(self._learner, DeltaRule):
            is_noisy = np.asarray(self._tasks.noise_std)[list(seen)].any()
            is_labelled = (self._role[is_seen] != Role.ZERO_QUERY).any()
            return np.inf if is_noisy and is_labelled and self._tasks.dims < 3 else 0.0
        counts = np.bincount(self._task[is_seen])[list(seen)]
        return self._least_squares(seen, counts, has_zeros=Role.ZERO_QUERY in self._role[is_seen])

    def _least_squares(
        self, seen: tuple[int, ...], counts: np.ndarray, *, has_zeros: bool
    ) -> float:
        shares_inputs = not self._tasks.inputs_differ
        if (
            counts.sum() if shares_inputs else counts.min()
        ) > self._tasks.dims + _INFINITE_VARIANCE:
            return 0.0
        pooled = self._points_of(seen)
        if pooled.rank == 1 and all(self._points_of((task,)).is_exact for task in seen):
            return 0.0  # In one dimension, the fit lies between the tasks' weights.
        groups = [(counts.sum(), pooled)]
        if not shares_inputs and sum(self._points_of((task,)).rank for task in seen) == pooled.rank:
            # Tasks in subspaces of their own are fitted apart.
            groups = [
                (count, self._points_of((task,))) for task, count in zip(seen, counts, strict=True)
            ]
        return sum(
            least_squares_tail(
                count, Points(rank, is_exact and not has_zeros), is_gaussian=shares_inputs
            )
            for count, (rank, is_exact) in groups
        )

    def _sampled_points(self, seen: tuple[int, ...]) -> Points:
        """Draws a few long prompts of these tasks in turn, which tells for tasks of any kind."""
        count = len(self._tasks)
        layout = sequence_layout(count, 2 * self._tasks.dims // count + 4)
        turns = np.resize(np.array(seen, np.int32), layout.points)
        layout = Layout(
            jax.device_put(turns), layout.role, layout.query_position, layout.final_position, 1
        )
        prompts = _few_prompts(self._tasks, layout)
        xs = np.asarray(prompts.xs)[:, :-1, : self._tasks.dims]
        ys = np.asarray(prompts.ys)[:, :-1]
        found = _points_like(xs, ys)
        is_noisy = np.asarray(self._tasks.noise_std)[list(seen)].any()
        return Points(found.rank, found.is_exact and not is_noisy)


def _points_like(all_xs: np.ndarray, all_ys: np.ndarray) -> Points:
    """From a few prompts."""
    rank = 0
    is_exact = True
    for xs, ys in zip(all_xs.astype(float), all_ys.astype(float), strict=True):
        is_drawn = np.isfinite(xs).all(axis=1)  # Real rows may run out.
        xs = xs[is_drawn]
        ys = ys[is_drawn]
        sizes = np.linalg.norm(xs, axis=0)
        scaled = xs / np.where(sizes > 0, sizes, 1)
        weights, _, rank, _ = np.linalg.lstsq(scaled, ys, rcond=_ROUNDING / 10)
        is_exact &= len(ys) > rank and np.linalg.norm(
            scaled @ weights - ys
        ) <= _ROUNDING * np.linalg.norm(ys)
    return Points(int(rank), bool(is_exact))


def along_prompts(learner: Learner, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Returns what to add to a learner's error at each point of prompts like these: 0 or NaN."""
    counts = np.arange(xs.shape[1])
    # Inputs that take few values, as one-hot ones do, have no nearly singular sets, and so no heavy
    # tails.
    if not has_heavy_tails(learner) or 2 * len(np.unique(xs)) < xs.shape[0] * xs.shape[1]:
        return np.zeros(len(counts))
    first = 2 * xs.shape[-1] + 4
    points = _points_like(xs[:_PROMPTS, :first], ys[:_PROMPTS, :first])
    if isinstance(without_adapters(learner), DeltaRule):
        return np.where((counts > 0) & (points.rank < 3) & (not points.is_exact), np.nan, 0)
    rank = points.rank if points.rank < xs.shape[1] else xs.shape[-1]
    return np.array(
        [least_squares_tail(int(n), points._replace(rank=rank), is_gaussian=False) for n in counts]
    )
