"""What a prompt is to maximise, and the interval for its gain over another on the same queries."""

import dataclasses

import numpy as np

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import SHOWN_LEVEL, Interval
from iccl_jax._src.llm.accuracy import mean_over_tasks
from iccl_jax._src.llm.prompting.scoring import Scores


def means(scores: Scores) -> np.ndarray:
    return np.array([own.mean() for own in scores])


def bounded_interval(
    values: np.ndarray, bounds: tuple[float, float], level: float = SHOWN_LEVEL
) -> Interval:
    """For one prompt, queries are independent of each other."""
    return statistics.grouped_interval(values, np.arange(len(values)), bounds, level)


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The mean of the tasks' scores under `weights`, which sum to 1, or without those the least."""

    weights: np.ndarray | None

    def __call__(self, by_task: np.ndarray) -> np.ndarray:
        return by_task.min(axis=-1) if self.weights is None else by_task @ self.weights

    @property
    def name(self) -> str:
        if self.weights is None:
            return "worst task's accuracy"
        return "weighted mean accuracy" if np.ptp(self.weights) else "mean accuracy"

    def gain(
        self, new: Scores, old: Scores, suspects: tuple[int, int], level: float = SHOWN_LEVEL
    ) -> Interval:
        """`suspects` are the tasks that were worst under `new` and under `old` on other queries."""
        value = float(self(means(new)) - self(means(old)))
        if self.weights is not None:
            changes = [after - before for after, before in zip(new, old, strict=True)]
            return mean_over_tasks(
                changes, np.arange(sum(map(len, new))), self.weights, -1, level
            )._replace(value=value)

        def gap(task: int, other: int) -> Interval:
            if task == other:
                return bounded_interval(new[task] - old[task], (-1, 1), level)
            return statistics.difference_of(
                *(bounded_interval(own, (0, 1), level) for own in (new[task], old[other]))
            )

        # Whichever task is the worst, the gain lies between the gaps to the suspects.
        low = min(gap(task, suspects[1]).low for task in range(len(new)))
        return Interval(
            value,
            min(low, value),
            max(value, *(gap(suspects[0], task).high for task in range(len(new)))),
        )
