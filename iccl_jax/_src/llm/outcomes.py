"""What became of each query, as a Dataset without any text. Every table and figure is made from it."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.llm.experiment import Experiment, digest
from iccl_jax._src.llm.grading import OUTCOMES
from iccl_jax._src.llm.protocol import MAIN_CONDITIONS

_DIMS = ("scoring", "task", "condition", "examples", "query")


def order_name(order: Sequence[int]) -> str:
    return ",".join(map(str, order))


def outcomes(records: Iterable[dict[str, Any]], experiment: Experiment) -> xr.Dataset:
    """An order's name follows its condition's. Where a task has fewer queries than another, values are NaN.

    `label` and `predicted` index the attribute `labels`, and are -1 for anything else. Equal prompts have the same
    number in `prompt`.
    """
    tasks = experiment.task_file.tasks
    labels = list(dict.fromkeys(label for task in tasks for label in task.words))
    codes, has_classes = (
        {label: code for code, label in enumerate(labels)},
        {t.name: t.metric == "label" for t in tasks},
    )
    prompts: dict[bytes, int] = {}
    rows = [
        {name: record[name] for name in (*_DIMS, "score", "prompt_tokens")}
        | {name: codes.get(record[name], -1) if has_classes[record["task"]] else -1 for name in ("label", "predicted")}
        | {
            "condition": record["condition"] + (f" {order_name(record['order'])}" if record["order"] else ""),
            "outcome": OUTCOMES.index(record["outcome"]),
            "other_task_wins": record.get("other_task_wins"),
            "reached_limit": record.get("cut_off"),
            "prompt": prompts.setdefault(digest(record["prompt"]), len(prompts)),
        }
        for record in records
    ]
    dataset = pd.DataFrame(rows).drop_duplicates(list(_DIMS)).set_index(list(_DIMS)).astype(np.float32).to_xarray()
    dataset = dataset.assign_coords({name: np.array(dataset[name].values, object) for name in _DIMS[:3]})
    first = [name for name in MAIN_CONDITIONS if name in dataset.condition]
    scorings = dict.fromkeys([*experiment.settings.scoring, *dataset.scoring.values])
    dataset = dataset.sel(
        scoring=[name for name in scorings if name in dataset.scoring],
        task=[task.name for task in tasks],
        condition=[*first, *(name for name in dataset.condition.values if name not in first)],
    )
    return dataset.assign_coords(
        draw=dataset["query"] % experiment.protocol.draws,
        shares_labels=("task", np.array(list(map(experiment.grader.shares_labels, range(len(tasks)))), np.int8)),
        metric=("task", np.array([task.metric for task in tasks], object)),
    ).assign_attrs(labels=json.dumps(labels), note=experiment.task_file.note)


def completed(dataset: xr.Dataset) -> xr.Dataset:
    """Adds the variables that the first release did not store. All but the score are unknown."""
    if "score" in dataset:
        return dataset
    unknown = dict.fromkeys(("label", "prompt", "prompt_tokens"), dataset.outcome * np.nan)
    dataset = dataset.assign(score=(dataset.outcome == 0).where(dataset.outcome.notnull()), **unknown)
    return dataset.assign_coords(metric=("task", np.full(dataset.sizes["task"], "label", object)))


def of_task(dataset: xr.Dataset, task: str) -> xr.Dataset:
    """Returns a task's own queries and scorings. Its verdict rests on the first of those scorings."""
    own = completed(dataset).sel(task=task)
    return own.dropna("query", how="all", subset=["outcome"]).dropna("scoring", how="all", subset=["outcome"])
