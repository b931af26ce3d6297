"""Curricula: how many dimensions are live, and how many points a prompt has, at each step."""

import dataclasses
import math
from typing import NamedTuple

FIRST_DIMS = 5
_MAX_FAST_STAGES = 8
_FULL_LENGTH_EVERY = 6


class Stage(NamedTuple):
    """One step's prompts.

    They are drawn with `padded_points`, so that only a few shapes are compiled.
    """

    live_dims: int
    points: int
    padded_points: int


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """No curriculum: every step has all dimensions and all points."""

    dims: int
    points: int

    def stage(self, step: int) -> Stage:
        """Returns the stage of the step that follows `step` finished ones."""
        return Stage(self.dims, self.points, self.points)

    def padded_lengths(self, steps: int) -> tuple[int, ...]:
        """Returns every length at which a run of so many steps draws prompts."""
        return tuple(sorted({self.stage(step).padded_points for step in range(steps)}))


@dataclasses.dataclass(frozen=True)
class GargCurriculum(Curriculum):
    """Every 2,000 steps one more dimension and `increment` more points (Garg et al. 2022)."""

    first_points: int
    increment: int

    def stage(self, step: int) -> Stage:
        level = step // 2000
        points = min(self.points, self.first_points + self.increment * level)
        quarter = math.ceil(self.points / 4)
        return Stage(
            min(self.dims, FIRST_DIMS + level),
            points,
            min(self.points, math.ceil(points / quarter) * quarter),
        )


@dataclasses.dataclass(frozen=True)
class FastCurriculum(Curriculum):
    """A few stages of growing dimension, and then short prompts with every sixth at full length.

    The length jumps rather than grows: a model whose prompts grow slowly can learn to ignore the
    late points.
    """

    steps: int
    short_points: int

    def stage(self, step: int) -> Stage:
        stride = max(FIRST_DIMS, math.ceil((self.dims - FIRST_DIMS) / _MAX_FAST_STAGES))
        early_dims = range(FIRST_DIMS, self.dims, stride)
        # The first stage lasts 500 steps and the others 400, shrunk where they would take over half
        # the run.
        shrink = min(1.0, (self.steps // 2) / (100 + 400 * len(early_dims)))
        for level, live_dims in enumerate(early_dims):
            if step < int((500 + 400 * level) * shrink):
                return self._stage(live_dims, 2 * live_dims + 1)
        short = self.short_points
        is_full = self.points < 2 * short or (self.steps - 1 - step) % _FULL_LENGTH_EVERY == 0
        return self._stage(self.dims, self.points if is_full else short)

    def _stage(self, live_dims: int, points: int) -> Stage:
        return Stage(live_dims, min(points, self.points), min(points, self.points))


@dataclasses.dataclass(frozen=True)
class CuedCurriculum(FastCurriculum):
    """A sixth of the steps on one task's points and a sixth on two tasks'. Then four tasks', and
    some at full length.

    `short_points` is one task's share. The dimensions come alive during the first third.
    """

    def stage(self, step: int) -> Stage:
        sixth = 6 * step // self.steps
        if sixth < 2 and step < self.steps - 1:
            live_dims = min(self.dims, FIRST_DIMS + 3 * step * self.dims // self.steps)
            return self._stage(live_dims, (sixth + 1) * self.short_points)
        is_full = self.points < 6 * self.short_points or (self.steps - 1 - step) % 2 == 0
        return self._stage(self.dims, self.points if is_full else 4 * self.short_points)
