"""What became of each query, as a Dataset without text, from which all else is made."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.llm import journal
from iccl_jax._src.llm.experiment import Experiment, digest
from iccl_jax._src.llm.grading import OUTCOMES
from iccl_jax._src.llm.migrations import upgraded_outcomes
from iccl_jax._src.llm.protocol import MAIN_CONDITIONS

_DIMS = ("scoring", "task", "condition", "examples", "query")
# Digests of this many bytes are whole numbers that a float32, and a float64, holds exactly.
_PROMPT_BYTES = 3
_TEXT_BYTES = 6


def order_name(order: Sequence[int]) -> str:
    return ",".join(map(str, order))


def _row(record: journal.Record, codes: dict[str, int]) -> dict[str, Any]:
    order = f" {order_name(record['order'])}" if record["order"] else ""
    return {name: record[name] for name in (*_DIMS, "score", "majority_score", "prompt_tokens")} | {
        "condition": record["condition"] + order,
        "label": codes.get(record["label"], -1),
        "predicted": codes.get(record["predicted"], -1),
        "outcome": OUTCOMES.index(record["outcome"]),
        "right_among_own": record.get("right_among_own"),
        "other_task_wins": record.get("other_task_wins"),
        "reached_limit": record.get("cut_off"),
        "prompt": int.from_bytes(digest(record["prompt"])[:_PROMPT_BYTES]),
        "text": int.from_bytes(digest(record["text"])[:_TEXT_BYTES]),
    }


def outcomes(records: Iterable[journal.Record], experiment: Experiment) -> xr.Dataset:
    """An order's name follows its condition's. Where a task lacks a query's number, values are NaN.

    `label` and `predicted` index the attribute `labels`, and are -1 for anything else. `prompt` and
    `text` are digests, by which equal prompts and equal queries are known.
    """
    tasks = experiment.tasks
    labels = list(dict.fromkeys(label for task in tasks for label in task.words))
    codes = {label: code for code, label in enumerate(labels)}
    codes_by_task = {task.name: codes if task.metric == "label" else {} for task in tasks}
    table = pd.DataFrame(_row(record, codes_by_task[record["task"]]) for record in records)
    texts = table[table.condition == "alone"].groupby(["task", "query"]).text.first().astype(float)
    dataset = table.drop(columns="text").set_index(list(_DIMS)).astype(np.float32).to_xarray()
    dataset = dataset.assign_coords(text=texts.to_xarray().reindex_like(dataset))
    dataset = dataset.assign_coords(
        {name: np.array(dataset[name].values, object) for name in _DIMS[:3]}
    )
    first = [name for name in MAIN_CONDITIONS if name in dataset.condition]
    scorings = dict.fromkeys([*experiment.settings.scoring, *dataset.scoring.values])
    dataset = dataset.sel(
        scoring=[name for name in scorings if name in dataset.scoring],
        task=[task.name for task in tasks],
        condition=[*first, *sorted(name for name in dataset.condition.values if name not in first)],
    )
    shares_labels = [experiment.grader.shares_labels(task) for task in range(len(tasks))]
    dataset = dataset.assign_coords(
        draw=dataset["query"] % experiment.protocol.draws,
        shares_labels=("task", np.array(shares_labels, np.int8)),
        metric=("task", np.array([task.metric for task in tasks], object)),
        most_queries=(
            "task",
            np.array([sample.most_queries for sample in experiment.protocol.samples], np.int32),
        ),
    )
    return dataset.assign_attrs(
        study=experiment.task_file.protocol,
        labels=json.dumps(labels),
        note=experiment.task_file.note,
        rank_among=experiment.settings.rank_among,
    )


def of_task(dataset: xr.Dataset, task: str) -> xr.Dataset:
    """Returns a task's own queries and scorings. Its verdict rests on the first scoring."""
    own = upgraded_outcomes(dataset).sel(task=task)
    return own.dropna("query", how="all", subset=["outcome"]).dropna(
        "scoring", how="all", subset=["outcome"]
    )
