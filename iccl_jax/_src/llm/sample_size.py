"""How many queries and draws a verdict needs."""

import math
from typing import NamedTuple

import numpy as np

from iccl_jax._src.base import statistics

# The chance that a gate misses a drop of twice its limit, however that is spread over the draws.
_MISS_RATE = 0.01
# The next run's mean will differ from this one's, so only this share of the room is counted on.
_SAFETY = 0.8
_LEAST_ROOM = 0.01


class SampleSize(NamedTuple):
    queries: int
    draws: int


def least_draws(drop: float, margin: float) -> int:
    """Returns the draws that rule out a drop of twice the margin, where they show only `drop`.

    A few sets of demonstrations may lose a task altogether. No interval over the draws knows of
    those until one is drawn, so there must be so many that one would have been.
    """
    ruinous_share = max(2 * margin - drop, margin, 1e-3) / (1 - min(drop, margin))
    return math.ceil(math.log(_MISS_RATE) / math.log(1 - ruinous_share)) if ruinous_share < 1 else 1


def _variance_of_draws(gaps: np.ndarray, draws: np.ndarray) -> float:
    """Returns the variance between the draws that the queries' own noise cannot explain."""
    means = [gaps[draws == draw].mean() for draw in np.unique(draws)]
    if len(means) < 2:
        return 0.0
    noise = gaps.var() * len(means) / len(gaps)
    return max(
        0.0, float(np.var(means, ddof=1) - noise * (1 + 2 * math.sqrt(2 / (len(means) - 1))))
    )


def rounded_up(count: float) -> int:
    step = 10 ** max(len(str(int(count))) - 2, 1)
    return math.ceil(count / step) * step


def enough_for(gaps: np.ndarray, draws: np.ndarray, room: float, fewest_draws: int) -> SampleSize:
    """Returns a size at which a verdict's interval for `gaps` reaches less far than `room`.

    More draws move some queries to other demonstrations, so they grow only if they must.
    """
    room = _SAFETY * max(room, _LEAST_ROOM)
    between = _variance_of_draws(gaps, draws)
    num_draws = len(np.unique(draws))
    if num_draws < fewest_draws:
        num_draws = rounded_up(fewest_draws)

    def fits(variance: float) -> bool:
        return bool(statistics.is_clearly_positive(room, math.sqrt(variance), num_draws))

    # The draws may take half of the variance that fits.
    while not fits(2 * between / num_draws):
        num_draws = rounded_up(1.5 * num_draws)
    queries = max(len(gaps), num_draws)
    # The interval adds two made-up queries, so that it never has width 0.
    while not fits(between / num_draws + (gaps.var() + 2 / queries) / queries):
        queries = rounded_up(1.05 * queries)
    return SampleSize(queries, num_draws)
