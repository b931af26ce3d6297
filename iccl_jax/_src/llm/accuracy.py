"""Accuracies and their paired differences, with intervals that count the queries and the draws."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.statistics import SHOWN_LEVEL, Interval, grouped_interval
from iccl_jax._src.llm.grading import OUTCOMES
from iccl_jax._src.llm.outcomes import of_task

# A difference is its first condition's accuracy minus its second's.
_DIFFERENCES = {
    "transfer": ("in_sequence", "alone"),
    "retention": ("final", "in_sequence"),
    "final_vs_alone": ("final", "alone"),
    "interference": ("final", "same_length"),
    "length": ("same_length", "alone"),
    "header": ("final", "no_header"),
    "demonstrations": ("alone", "no_demonstrations"),
    "true_labels": ("alone", "shuffled_labels"),
}
# Each variable's values over the queries, in one condition.
QueryOutcomes = dict[str, np.ndarray]
IntervalAt = Callable[..., Interval]


def _differences(conditions: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Returns the differences that these conditions allow."""
    present = list(conditions)
    counts = [name.removeprefix("reminded_") for name in present if name.startswith("reminded_")]
    memory = {f"memory_{count}": (f"reminded_{count}", f"unseen_{count}") for count in counts}
    return {
        name: pair for name, pair in (_DIFFERENCES | memory).items() if set(pair) <= set(present)
    }


def by_condition(
    own: xr.Dataset, examples: int, scoring: str | None = None
) -> dict[str, QueryOutcomes]:
    """Returns one task's conditions at this M; by default, by its first scoring."""
    part = own.sel(scoring=scoring or own.scoring.values[0], examples=examples).transpose(
        "condition", "query"
    )
    variables = {str(name): values.values for name, values in part.data_vars.items()}
    of_queries = {name: part[name].values for name in ("draw", "text") if name in part.coords}
    found = {}
    for index, condition in enumerate(part.condition.values):
        asked = ~np.isnan(variables["outcome"][index])
        if asked.any():
            found[condition] = {name: values[index][asked] for name, values in variables.items()}
            found[condition] |= {name: values[asked] for name, values in of_queries.items()}
    return found


def have_same_prompts(first: QueryOutcomes, second: QueryOutcomes) -> bool:
    return np.array_equal(first["prompt"], second["prompt"])


def difference(first: QueryOutcomes, second: QueryOutcomes) -> IntervalAt:
    """Returns the paired interval of `first` minus `second`, as a function of its `level`."""
    if have_same_prompts(first, second) and np.array_equal(first["score"], second["score"]):
        return lambda level=None: Interval(0.0, 0.0, 0.0)
    return functools.partial(grouped_interval, first["score"] - second["score"], first["draw"])


def ranked_among(outcomes: QueryOutcomes, rank_among: str) -> QueryOutcomes:
    """Returns likelihood's outcomes with the scores of this ranking, whatever the run's was."""
    is_lost = outcomes["other_task_wins"] if rank_among == "all" else 0
    return outcomes | {"score": outcomes["right_among_own"] * (1 - is_lost)}


def _balanced_accuracy(outcomes: QueryOutcomes) -> float:
    classes = [outcomes["label"] == label for label in np.unique(outcomes["label"]) if label >= 0]
    return float(np.mean([outcomes["score"][own].mean() for own in classes])) if classes else np.nan


def _constant_draws(outcomes: QueryOutcomes) -> int:
    """Counts the draws in which queries of different classes all got the same label."""
    count = 0
    for draw in np.unique(outcomes["draw"]):
        predicted = outcomes["predicted"][outcomes["draw"] == draw]
        labels = outcomes["label"][outcomes["draw"] == draw]
        count += bool(np.ptp(labels) > 0 and predicted.min() == predicted.max() >= 0)
    return count


def _accuracy_row(outcomes: QueryOutcomes) -> dict[str, Any]:
    return {
        **grouped_interval(outcomes["score"], outcomes["draw"], (0, 1))._asdict(),
        **{
            outcome: int((outcomes["outcome"] == index).sum())
            for index, outcome in enumerate(OUTCOMES)
        },
        **{name: float(outcomes[name].sum()) for name in ("other_task_wins", "reached_limit")},
        "constant_draws": _constant_draws(outcomes),
        "majority": float(outcomes["majority_score"].mean()),
        "balanced": _balanced_accuracy(outcomes),
        "prompt_tokens": float(outcomes["prompt_tokens"].mean()),
        **{
            f"among_{name}": float(ranked_among(outcomes, name)["score"].mean())
            for name in ("all", "own")
        },
    }


def _rows(found: dict[str, QueryOutcomes]) -> Iterator[dict[str, Any]]:
    for name, outcomes in found.items():
        yield {
            "queries": len(outcomes["score"]),
            "quantity": "accuracy",
            "condition": name,
        } | _accuracy_row(outcomes)
    for name, (first, second) in _differences(found).items():
        where = {
            "queries": len(found[first]["score"]),
            "quantity": name,
            "condition": f"{first} minus {second}",
        }
        yield where | difference(found[first], found[second])()._asdict()


def summary(dataset: xr.Dataset) -> pd.DataFrame:
    """Returns one row for each accuracy, with its diagnosis, and for each paired difference."""
    tasks = {task: of_task(dataset, task) for task in dataset.task.values}
    return pd.DataFrame(
        {"scoring": scoring, "task": task, "examples": examples} | row
        for scoring in dataset.scoring.values
        for task, own in tasks.items()
        if scoring in own.scoring
        for examples in dataset.examples.values
        for row in _rows(by_condition(own, examples, scoring))
    )


def mean_over_tasks(
    values: Sequence[np.ndarray],
    groups: np.ndarray,
    weights: np.ndarray,
    least: float,
    level: float = SHOWN_LEVEL,
) -> Interval:
    """Returns the interval for the weighted mean of the tasks' means, of values from `least` to 1.

    `groups` says, task after task, which values are not independent of each other.
    """
    sizes = np.array([len(own) for own in values])
    scales = weights * sizes.sum() / sizes
    scaled = np.concatenate([scale * own for scale, own in zip(scales, values, strict=True)])
    value, low, high = grouped_interval(scaled, groups, (least * scales.max(), scales.max()), level)
    return Interval(value, max(low, least), min(high, 1.0))


def order_interval(dataset: xr.Dataset, condition: str, rival: str | None = None) -> IntervalAt:
    """Returns the interval of an order's accuracy, or of its lead, over the tasks and M."""
    gaps = []
    for task in dataset.task.values:
        own = of_task(dataset, task).score.isel(scoring=0).mean("examples")
        gap = own.sel(condition=condition) - (0 if rival is None else own.sel(condition=rival))
        gaps.append(gap.dropna("query"))
    draws = np.concatenate([gap.draw.values for gap in gaps])
    weights = np.full(len(gaps), 1 / len(gaps))
    return functools.partial(
        mean_over_tasks, [gap.values for gap in gaps], draws, weights, -1 if rival else 0
    )
