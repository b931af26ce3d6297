"""A small model of each task's score, fitted to a few measured prompts: ridge regression on what varies."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from iccl_jax._src.base import statistics
from iccl_jax._src.llm.prompting.candidates import DRAWS, Candidate

_PENALTY = 1.0


def latin_orders(generator: np.random.Generator, num_tasks: int) -> Iterator[tuple[int, ...]]:
    """Yields the rows of one random Latin square after another, so that every task soon stands in every place."""
    while True:
        tasks, rows, columns = (generator.permutation(num_tasks) for _ in range(3))
        yield from map(tuple, tasks[(rows[:, None] + columns[None]) % num_tasks].tolist())


def _features(
    task: int, orders: np.ndarray, counts: np.ndarray, draws: np.ndarray, is_interleaved: np.ndarray
) -> np.ndarray:
    """The task's place, who follows it, who comes first and last, all counts, its own draw, and the interleaving."""
    each, places = np.eye(orders.shape[1]), orders.argsort(axis=1)
    own, logs = places[:, task], np.log(counts)
    of_order = [each[own], places > own[:, None], each[orders[:, 0]], each[orders[:, -1]]]
    # A task's own examples surely matter, so their coefficient is shrunk less.
    return np.column_stack([*of_order, logs, 2 * logs[:, task], np.eye(DRAWS)[draws[:, task]], is_interleaved])


def _arrays(candidates: Sequence[Candidate]) -> list[np.ndarray]:
    return list(map(np.array, zip(*candidates, strict=True)))


@dataclasses.dataclass(frozen=True, eq=False)
class ScoreModel:
    """For each task, an intercept and the coefficients of `_features`."""

    intercepts: np.ndarray
    coefficients: np.ndarray

    def predict(self, candidates: Sequence[Candidate]) -> np.ndarray:
        """Returns `[candidates, T]` scores."""
        return self._predict(*_arrays(candidates))

    def in_orders(self, candidate: Candidate, orders: np.ndarray) -> np.ndarray:
        """`predict` for one candidate in many orders."""
        _, *others = (np.repeat(values, len(orders), axis=0) for values in _arrays([candidate]))
        return self._predict(orders, *others)

    def _predict(self, *arrays: np.ndarray) -> np.ndarray:
        return self.intercepts + np.stack(
            [_features(task, *arrays) @ own for task, own in enumerate(self.coefficients)], axis=1
        )


def fit_scores(candidates: Sequence[Candidate], scores: np.ndarray, weights: np.ndarray | None = None) -> ScoreModel:
    """`scores` is `[candidates, T]`. `weights`, one a candidate, have the mean 1."""
    arrays, weights = _arrays(candidates), np.ones(len(scores)) if weights is None else weights
    intercepts, coefficients = [], []
    for task, own in enumerate(scores.T):
        features = _features(task, *arrays)
        centre, mean = np.average(features, axis=0, weights=weights), np.average(own, weights=weights)
        weighted = (features - centre).T * weights
        gram = weighted @ (features - centre) + _PENALTY * np.eye(len(centre))
        coefficients.append(np.linalg.solve(gram, weighted @ (own - mean)))
        intercepts.append(mean - centre @ coefficients[-1])
    return ScoreModel(np.array(intercepts), np.array(coefficients))


def interference(candidates: Sequence[Candidate], scores: np.ndarray) -> np.ndarray:
    """Returns `[T, T, 3]`: at `[t, s]`, what it does to t's score that s follows it, with the ends of a 95% interval.

    An early task is followed by all others, so each is a least-squares coefficient beside those of the other followers
    and of the task's own examples. Interleaved prompts, in which all follow all, are left out. The diagonal is NaN.
    """
    # A prompt that was drawn twice was measured only once.
    measured = dict(zip(candidates, scores, strict=True))
    orders, counts, _, is_interleaved = _arrays(list(measured))
    scores = np.array(list(measured.values()))
    places, counts, scores = orders.argsort(axis=1)[~is_interleaved], counts[~is_interleaved], scores[~is_interleaved]
    found = np.full((orders.shape[1], orders.shape[1], 3), np.nan)
    for task, other in itertools.permutations(range(orders.shape[1]), 2) if len(places) else ():
        follows = 1.0 * (places > places[:, [task]])
        beside = np.column_stack([np.ones(len(places)), np.log(counts[:, task]), np.delete(follows, other, axis=1)])
        found[task, other] = statistics.coefficient_interval(follows[:, other], beside, scores[:, task])
    return found
