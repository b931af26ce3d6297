"""Accuracies and their paired differences, with intervals that count both the queries and the draws."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.statistics import Interval, grouped_interval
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
Cell = dict[str, np.ndarray]


def differences(conditions: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Returns the differences that these conditions allow."""
    present = list(conditions)
    counts = [name.removeprefix("reminded_") for name in present if name.startswith("reminded_")]
    memory = {f"memory_{count}": (f"reminded_{count}", f"unseen_{count}") for count in counts}
    return {name: pair for name, pair in (_DIFFERENCES | memory).items() if set(pair) <= set(present)}


def cells(own: xr.Dataset, scoring: str, examples: int) -> dict[str, Cell]:
    """Returns one task's conditions that were measured at this M."""
    part = own.sel(scoring=scoring, examples=examples).transpose("condition", "query")
    arrays = {str(name): values.values for name, values in part.data_vars.items()}
    return {
        condition: {name: values[index][asked] for name, values in arrays.items()} | {"draw": part.draw.values[asked]}
        for index, condition in enumerate(part.condition.values)
        if (asked := ~np.isnan(arrays["outcome"][index])).any()
    }


def difference(first: Cell, second: Cell) -> Callable[..., Interval]:
    """Returns the paired interval of `first` minus `second`, as a function of its `level`."""
    if np.array_equal(first["prompt"], second["prompt"]):
        return lambda level=None: Interval(0.0, 0.0, 0.0)
    return functools.partial(grouped_interval, first["score"] - second["score"], first["draw"])


def baselines(cell: Cell) -> dict[str, float]:
    """What always giving the most common label would score, and the mean of the classes' accuracies."""
    classes = [cell["label"] == label for label in np.unique(cell["label"]) if label >= 0]
    if not classes:
        return {"majority": np.nan, "balanced": np.nan}
    return {
        "majority": max(own.mean() for own in classes),
        "balanced": float(np.mean([cell["score"][own].mean() for own in classes])),
    }


def _accuracy_row(cell: Cell) -> dict[str, Any]:
    counts = {outcome: int((cell["outcome"] == index).sum()) for index, outcome in enumerate(OUTCOMES)}
    flags = {name: float(cell[name].sum()) for name in ("other_task_wins", "reached_limit")}
    by_draw = [cell["predicted"][cell["draw"] == draw] for draw in np.unique(cell["draw"])]
    constant = sum(len(own) > 1 and own.min() == own.max() >= 0 for own in by_draw)
    more = {"constant_draws": constant, **baselines(cell), "prompt_tokens": float(cell["prompt_tokens"].mean())}
    return grouped_interval(cell["score"], cell["draw"], (0, 1))._asdict() | counts | flags | more


def _rows(found: dict[str, Cell]) -> Iterator[dict[str, Any]]:
    for name, cell in found.items():
        yield {"queries": len(cell["score"]), "quantity": "accuracy", "condition": name} | _accuracy_row(cell)
    for name, (first, second) in differences(found).items():
        where = {"queries": len(found[first]["score"]), "quantity": name, "condition": f"{first} minus {second}"}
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
        for row in _rows(cells(own, scoring, examples))
    )


def order_interval(dataset: xr.Dataset, condition: str, rival: str | None = None) -> Callable[..., Interval]:
    """Returns the interval of the accuracy under an order, or of its lead, averaged over the tasks and the grid of M.

    Every task weighs the same, so the queries of a larger one are first averaged in groups.
    """
    scores = []
    for task in dataset.task.values:
        own = of_task(dataset, task).score.isel(scoring=0).mean("examples")
        gap = own.sel(condition=condition) - (0 if rival is None else own.sel(condition=rival))
        scores.append(gap.dropna("query").values)
    count, draws = min(map(len, scores)), int(dataset.draw.max()) + 1
    if count < max(map(len, scores)):
        count = count // draws * draws or count
    folded = [np.bincount(np.arange(len(own)) % count, own) * count / len(own) for own in scores]
    return functools.partial(grouped_interval, np.mean(folded, axis=0), np.arange(count) % draws, (-bool(rival), 1))
