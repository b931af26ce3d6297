"""The mean, spread, best and worst over orders, gathered chunk by chunk."""

from typing import NamedTuple

import numpy as np

from iccl_jax._src.base.statistics import Moments

STATISTICS = ("mean", "std", "best", "worst")


class Tally(NamedTuple):
    """Each field but `count` is `[metrics, learners, degrees, M, columns]`; the last column sums
    the positions.
    """

    count: int  # type: ignore[assignment]
    mean: np.ndarray
    squares: np.ndarray
    best: np.ndarray
    worst: np.ndarray
    best_order: np.ndarray
    worst_order: np.ndarray


def tally(chunk: list[np.ndarray], first_order: int, *, by_position: bool) -> Tally:
    """`chunk` has one `[learners, orders, degrees, M, T]` array a metric."""
    totals = np.stack([np.einsum("...t->...", values, dtype=float) for values in chunk])[..., None]
    values = np.concatenate([np.stack(chunk), totals], axis=-1) if by_position else totals
    moments = Moments.of(values, axis=2)
    ranks = (first_order + totals.argmin(axis=2), first_order + totals.argmax(axis=2))
    return Tally(
        moments.count, moments.mean, moments.squares, values.min(axis=2), values.max(axis=2), *ranks
    )


def merged(first: Tally | None, second: Tally) -> Tally:
    """A tie goes to `first`, which holds the earlier orders."""
    if first is None:
        return second
    moments = Moments(*first[:3]).merged(Moments(*second[:3]))
    return Tally(
        moments.count,
        moments.mean,
        moments.squares,
        np.minimum(first.best, second.best),
        np.maximum(first.worst, second.worst),
        np.where(second.best[..., -1:] < first.best[..., -1:], second.best_order, first.best_order),
        np.where(
            second.worst[..., -1:] > first.worst[..., -1:], second.worst_order, first.worst_order
        ),
    )


def statistics(found: Tally) -> dict[str, np.ndarray]:
    spread = np.where(np.isinf(found.mean), np.inf, np.sqrt(found.squares / found.count))
    return dict(zip(STATISTICS, (found.mean, spread, found.best, found.worst), strict=True))
