"""Each task's change from the run that a folder held before, on the queries that both asked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.llm import accuracy, tables
from iccl_jax._src.llm.accuracy import QueryOutcomes
from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.report.tables import Table

_COMPARED = ("alone", "final")


def _paired(now: QueryOutcomes, then: QueryOutcomes) -> dict[str, Any] | None:
    _, here, there = np.intersect1d(now["text"], then["text"], return_indices=True)
    if not len(here):
        return None
    now = {name: values[here] for name, values in now.items()}
    then = {name: values[there] for name, values in then.items()}
    # The runs may group their queries into other draws, and either grouping may be what matters.
    intervals = (accuracy.difference(now | {"draw": one["draw"]}, then)() for one in (now, then))
    change = max(intervals, key=lambda interval: interval.high - interval.low)
    return {
        "queries": len(here),
        "before": then["score"].mean(),
        "now": now["score"].mean(),
        **change._asdict(),
    }


def _rows(now: xr.Dataset, then: xr.Dataset) -> Iterator[dict[str, Any]]:
    scoring = now.scoring.values[0]
    for examples in np.intersect1d(now.examples, then.examples) if scoring in then.scoring else ():
        new = accuracy.by_condition(now, examples, scoring)
        old = accuracy.by_condition(then, examples, scoring)
        for condition in _COMPARED:
            if condition in old and (row := _paired(new[condition], old[condition])):
                yield {"task": now.task.item(), "examples": examples, "condition": condition} | row


def changes(now: xr.Dataset, then: xr.Dataset | None) -> pd.DataFrame:
    """Returns a row for each task, M and condition that both runs have. None, if they are equal."""
    if (
        then is None
        or "text" not in then.coords
        or (now.score.equals(then.score) and now.prompt.equals(then.prompt))
    ):
        return pd.DataFrame()
    shared = [task for task in now.task.values if task in then.task]
    return pd.DataFrame(
        row for task in shared for row in _rows(of_task(now, task), of_task(then, task))
    )


def change_tables(found: pd.DataFrame) -> list[Table]:
    header = ["Task", "M", "Asked", "Queries", "Before", "Now", "Change"]
    rows = [
        [
            f"{row['model']}: {row['task']}" if "model" in row else row["task"],
            str(row["examples"]),
            row["condition"],
            f"{row['queries']:,}",
            f"{row['before']:.3f}",
            f"{row['now']:.3f}",
            tables.with_interval(row["value"], row["low"], row["high"], is_change=True),
        ]
        for row in found.to_dict("records")
    ]
    return [Table("Change from the last run, on the queries of both", header, rows)] if rows else []
