"""Means and standard errors over a stream of chunks, in float64 and constant memory."""

import dataclasses
from typing import Any, Self

import numpy as np


@dataclasses.dataclass(frozen=True)
class Moments:
    """The count, the mean and the summed squared deviations of the samples so far (Chan et al. 1979)."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0

    def add(self, samples: np.ndarray) -> Self:
        """Returns the moments with the samples along the first axis added."""
        samples = np.asarray(samples, float)
        count, mean = self.count + len(samples), samples.mean(axis=0)
        shift, share = mean - self.mean, len(samples) / count
        squares = self.squares + ((samples - mean) ** 2).sum(axis=0) + shift**2 * self.count * share
        return type(self)(count, self.mean + shift * share, squares)

    @property
    def standard_error(self) -> Any:
        return np.sqrt(self.squares / (self.count - 1) / self.count)
