"""The one home of means, standard errors, intervals and verdicts.

All of it runs on the host, in float64.
"""

import dataclasses
import enum
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

# The groups of prompts whose means are a measurement's replicates.
REPLICATES = 32
# The intervals that pages show are the usual 95% ones.
SHOWN_LEVEL = 0.95
# Every verdict is a test at 0.135% on one side. That is three standard errors where samples are
# many, and more, by Student's t, where they are few.
VERDICT_LEVEL = 2 * NormalDist().cdf(3) - 1
# A difference this small is rounding, however small its standard error.
_ROUNDING = 1e-4

Values: TypeAlias = np.ndarray | float


@dataclasses.dataclass(frozen=True)
class Moments:
    """The count, the mean and the summed squared deviations of the samples so far (Chan et al.
    1979).
    """

    count: int = 0
    mean: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))
    squares: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(()))

    @classmethod
    def of(cls, samples: ArrayLike, axis: int = 0) -> Self:
        values = np.asarray(samples, float)
        with np.errstate(invalid="ignore"):
            mean = values.mean(axis=axis, keepdims=True)
            return cls(
                values.shape[axis], mean.squeeze(axis), np.sum((values - mean) ** 2, axis=axis)
            )

    def merged(self, other: Self) -> Self:
        """Returns the moments of both sets of samples together."""
        if not self.count:
            return other
        count = self.count + other.count
        share = other.count / count
        with np.errstate(invalid="ignore"):
            squares = (
                self.squares + other.squares + (other.mean - self.mean) ** 2 * self.count * share
            )
            # Weighted, not shifted: an infinite mean then stays infinite.
            return type(self)(count, self.mean * (1 - share) + other.mean * share, squares)

    def add(self, samples: ArrayLike) -> Self:
        """Returns the moments with the samples along the first axis added."""
        return self.merged(self.of(samples))

    @property
    def standard_error(self) -> np.ndarray:
        """NaN for a single sample."""
        with np.errstate(invalid="ignore"):
            return np.sqrt(self.squares / (self.count - 1) / self.count)


@dataclasses.dataclass(frozen=True)
class Replicates:
    """The means of disjoint groups of samples: sample i goes to group i modulo `groups`."""

    groups: int
    count: int = 0
    sums: Values = 0.0

    def add(self, samples: np.ndarray) -> Self:
        sums = self.sums + np.zeros((self.groups, *samples.shape[1:]))
        np.add.at(sums, (self.count + np.arange(len(samples))) % self.groups, samples)
        return type(self)(self.groups, self.count + len(samples), sums)

    @property
    def means(self) -> np.ndarray:
        sizes = (
            np.bincount(np.arange(self.count % self.groups), minlength=self.groups)
            + self.count // self.groups
        )
        return (np.transpose(self.sums) / sizes).T


def standard_error(samples: ArrayLike, axis: int = 0) -> np.ndarray:
    """Returns the standard error of the mean.

    It is exactly 0 where all samples are equal, as a closed form's are.
    """
    values = np.asarray(samples, float)
    is_exact = (values.max(axis=axis) == values.min(axis=axis)) & np.isfinite(values).all(axis=axis)
    return np.where(is_exact, 0.0, Moments.of(values, axis).standard_error)


class Interval(NamedTuple):
    """A mean and the ends of its confidence interval."""

    value: float
    low: float
    high: float


def half_width(error: Values, count: float, level: float = SHOWN_LEVEL) -> Values:
    """Returns half of Student's interval round a mean of `count` samples with this
    standard error.
    """
    # Imported here, because SciPy takes longer to load than a plan takes to compute.
    from scipy.special import stdtrit

    return error * stdtrit(max(count - 1, 1), (1 + level) / 2)


def interval(samples: ArrayLike, level: float = SHOWN_LEVEL) -> Interval:
    """Returns Student's interval for the mean of independent samples.

    Paired samples go in as their differences.
    """
    values = np.ravel(samples).astype(float)
    mean = float(values.mean())
    half = float(half_width(standard_error(values), len(values), level))
    return Interval(mean, mean - half, mean + half)


class SeedErrors(NamedTuple):
    """The two independent errors of a mean over seeds that were all measured on the
    same prompts.
    """

    of_seeds: np.ndarray
    of_prompts: np.ndarray
    seeds: int
    replicates: int

    @classmethod
    def of(cls, samples: ArrayLike) -> Self:
        """`samples` is `[seeds, replicates, ...]`. One seed stands for itself alone."""
        values = np.asarray(samples, float)
        with np.errstate(invalid="ignore"):
            by_seed = values.mean(axis=1)
            by_replicate = values.mean(axis=0)
        return cls(standard_error(by_seed), standard_error(by_replicate), *values.shape[:2])

    @property
    def standard_error(self) -> np.ndarray:
        return np.hypot(self.of_seeds, self.of_prompts)

    def half_width(self, level: float = SHOWN_LEVEL) -> np.ndarray:
        """Each error keeps its own Student's t (Banerjee 1961), which holds the level from two
        seeds up.
        """
        return np.hypot(
            half_width(self.of_seeds, self.seeds, level),
            half_width(self.of_prompts, self.replicates, level),
        )

    def interval(self, mean: float, level: float = SHOWN_LEVEL) -> Interval:
        half = float(self.half_width(level))
        return Interval(mean, mean - half, mean + half)


def interval_over_seeds(samples: ArrayLike, level: float = SHOWN_LEVEL) -> Interval:
    """Returns the interval for the mean of `[seeds, replicates]` samples."""
    mean = float(np.asarray(samples, float).mean())
    return SeedErrors.of(samples).interval(mean, level)


def grouped_interval(
    samples: ArrayLike,
    groups: ArrayLike,
    bounds: tuple[float, float] = (-1, 1),
    level: float = SHOWN_LEVEL,
) -> Interval:
    """Returns the interval for bounded samples that are independent only between groups.

    The spread of the groups' means holds both kinds of noise, and gives a t interval. Few groups
    can agree by chance, so the interval also covers that over the samples alone, which adds made-up
    samples at each bound and therefore never has width 0: two for a share (Agresti and Coull 1998),
    and one for a difference (Bonett and Price 2012).
    """
    values = np.asarray(samples, float)
    groups = np.asarray(groups)
    if np.isnan(values).any():
        return Interval(np.nan, np.nan, np.nan)
    padded = Moments.of(np.concatenate([values, np.repeat(bounds, 2 if bounds[0] == 0 else 1)]))
    within = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(padded.squares) / padded.count
    by_group = interval([values[groups == group].mean() for group in np.unique(groups)], level)
    mean = float(values.mean())
    between = by_group.high - by_group.value
    low = min(padded.mean - within, mean - between)
    high = max(padded.mean + within, mean + between)
    return Interval(mean, float(max(bounds[0], low)), float(min(bounds[1], high)))


def difference_of(first: Interval, second: Interval) -> Interval:
    """Returns the interval for the difference of two independent quantities (Newcombe 1998)."""
    value = first.value - second.value
    below = np.hypot(first.value - first.low, second.high - second.value)
    return Interval(
        value,
        float(value - below),
        float(value + np.hypot(first.high - first.value, second.value - second.low)),
    )


def coefficient_interval(column: np.ndarray, others: np.ndarray, values: np.ndarray) -> Interval:
    """Returns the least-squares coefficient of `column`, beside `others`.

    NaN if it cannot be told from them.
    """
    own, rest = (part - others @ np.linalg.lstsq(others, part)[0] for part in (column, values))
    freedom = len(values) - np.linalg.matrix_rank(others) - 1
    if own @ own < 1e-9 or freedom < 1:
        return Interval(np.nan, np.nan, np.nan)
    value = float(own @ rest / (own @ own))
    error = np.linalg.norm(rest - value * own) / np.sqrt(freedom * (own @ own))
    half = float(half_width(float(error), freedom + 1, SHOWN_LEVEL))
    return Interval(value, value - half, value + half)


class Verdict(enum.IntEnum):
    """What a measurement says of the claim that a quantity is positive.

    The least of several decides for all.
    """

    FAILS = -1
    INCONCLUSIVE = 0
    HOLDS = 1


def verdict(interval_at: Callable[..., Interval]) -> Verdict:
    """The one standard for "this is positive". `interval_at(level=...)` gives the quantity's
    interval.

    It holds if the interval at `VERDICT_LEVEL` lies above 0, and fails if it lies below 0 or is
    exactly 0.
    """
    value, low, high = interval_at(level=VERDICT_LEVEL)
    if low > 0 and value > _ROUNDING:
        return Verdict.HOLDS
    is_exact = high - value <= _ROUNDING
    return Verdict.FAILS if high < 0 or is_exact else Verdict.INCONCLUSIVE


def is_clearly_positive(mean: Values, error: Values, count: int) -> np.ndarray:
    """The same standard, for means of `count` samples of which only the standard errors are at
    hand.
    """
    return np.asarray(mean > half_width(error, count, VERDICT_LEVEL))
