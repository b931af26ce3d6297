"""Accuracies and their paired differences, with intervals that count both the queries and the draws."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.statistics import grouped_interval
from iccl_jax._src.llm.grading import OUTCOMES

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
_DIMS = ("scoring", "task", "condition", "examples", "query")


def order_name(order: Sequence[int]) -> str:
    return ",".join(map(str, order))


def outcomes(records: Iterable[dict[str, Any]], tasks: Sequence[str]) -> xr.Dataset:
    """Returns what became of each query, without any text. An order's name follows its condition's."""
    rows = [
        {name: record[name] for name in (*_DIMS, "predicted")}
        | {
            "condition": record["condition"] + (f" {order_name(record['order'])}" if record["order"] else ""),
            "outcome": OUTCOMES.index(record["outcome"]),
            "other_task_wins": float(record.get("other_task_wins", np.nan)),
            "reached_limit": float(record.get("cut_off", np.nan)),
        }
        for record in records
    ]
    table = pd.DataFrame(rows).drop_duplicates(list(_DIMS)).set_index(list(_DIMS))
    table["predicted"] = pd.factorize(table["predicted"], sort=True)[0]
    dataset = table.astype(np.float32).to_xarray()
    coords = {name: np.array(dataset[name].values, object) for name in ("scoring", "task", "condition")}
    conditions = list(dict.fromkeys(row["condition"] for row in rows))
    return dataset.assign_coords(coords).sel(task=list(tasks), condition=conditions)


def is_correct(dataset: xr.Dataset) -> xr.DataArray:
    return (dataset.outcome == 0).where(dataset.outcome.notnull())


def differences(conditions: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Returns the differences that these conditions allow."""
    present = list(conditions)
    counts = [name.removeprefix("reminded_") for name in present if name.startswith("reminded_")]
    memory = {f"memory_{count}": (f"reminded_{count}", f"unseen_{count}") for count in counts}
    return {name: pair for name, pair in (_DIFFERENCES | memory).items() if set(pair) <= set(present)}


def _accuracy_row(cell: xr.Dataset) -> dict[str, Any]:
    counts = {outcome: int((cell.outcome == index).sum()) for index, outcome in enumerate(OUTCOMES)}
    flags = {name: float(cell[name].sum(min_count=1)) for name in ("other_task_wins", "reached_limit")}
    by_draw = pd.Series(cell.predicted.values).groupby(cell.draw.values)
    constant = int(((by_draw.nunique() == 1) & (by_draw.size() > 1) & (by_draw.min() >= 0)).sum())
    return (
        grouped_interval(is_correct(cell), cell.draw, (0, 1))._asdict() | counts | flags | {"constant_draws": constant}
    )


def summary(dataset: xr.Dataset) -> pd.DataFrame:
    """Returns one row for each accuracy, with its diagnosis, and for each paired difference."""
    rows = []
    for scoring, task, examples in pd.MultiIndex.from_product(
        [dataset[n].values for n in ("scoring", "task", "examples")]
    ):
        cells = dataset.sel(scoring=scoring, task=task, examples=examples).dropna("condition", subset=["outcome"])
        where = {"scoring": scoring, "task": task, "examples": examples, "queries": cells.sizes["query"]}
        for name in cells.condition.values:
            rows.append(where | {"quantity": "accuracy", "condition": name} | _accuracy_row(cells.sel(condition=name)))
        correct = is_correct(cells)
        for name, (first, second) in differences(cells.condition.values).items():
            gap = grouped_interval(correct.sel(condition=first) - correct.sel(condition=second), cells.draw)
            rows.append(where | {"quantity": name, "condition": f"{first} minus {second}"} | gap._asdict())
    return pd.DataFrame(rows)


def order_scores(dataset: xr.Dataset, stage: str, order: str) -> xr.DataArray:
    """Returns one value a query: its correctness under an order, averaged over the tasks and the grid of M."""
    return is_correct(dataset.sel(condition=f"{stage} {order}")).mean(["task", "examples"])
