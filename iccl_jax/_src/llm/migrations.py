"""What versions 0.1 and 0.2 stored of language models, read as they meant it."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.pytrees import short_hash
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm import journal
from iccl_jax._src.llm.data.tasks import TaskFile, data_fingerprint
from iccl_jax._src.llm.experiment import Experiment
from iccl_jax._src.llm.settings import DEFAULT_DRAWS, LLMSettings
from iccl_jax._src.storage import files

# A manifest's `sampling` says how queries were chosen. Version 0.1 had no such key.
_SAMPLING_OF_0_2 = 2
_NESTED_SAMPLING = 3
_DRAWS_OF_0_1 = 3


def _is_of_earlier_release(manifest: Mapping[str, Any]) -> bool:
    return bool(manifest) and "kept_defaults" not in manifest


def kept_defaults(
    folder: Path, manifest: Mapping[str, Any], settings: LLMSettings
) -> dict[str, Any]:
    """Returns the defaults of the release that began a folder, for the settings that are left open.

    The gate takes today's, under which alone its promise holds.
    """
    defaults = dict(manifest.get("kept_defaults", {}))
    if _is_of_earlier_release(manifest):
        draws = manifest.get("default_draws", _DRAWS_OF_0_1)
        if manifest["settings"].get("draws") == draws:
            defaults["draws"] = draws
        if "likelihood" in manifest.get("search", manifest["settings"])["scoring"]:
            defaults["rank_among"] = "own"
    kept = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    if not kept or settings.max_drop is not None:
        return {}
    named = " and ".join(f"{name} = {value}" for name, value in kept.items())
    note(f"{folder} was begun by an earlier release, and keeps its default {named}.")
    return kept


def is_nested(manifest: Mapping[str, Any], settings: LLMSettings) -> bool:
    """A run of 0.2 keeps its queries and demonstrations, while it asks for the same ones."""
    wanted = {
        "queries": settings.queries,
        "draws": settings.draws or DEFAULT_DRAWS,
        "seed": settings.seed,
    }
    return not (
        manifest.get("sampling") == _SAMPLING_OF_0_2
        and wanted.items() <= manifest["settings"].items()
    )


def sampling_version(*, is_nested: bool) -> int:
    return _NESTED_SAMPLING if is_nested else _SAMPLING_OF_0_2


def _had_stray_tokens(experiment: Experiment) -> bool:
    """Whether earlier releases, which took a tokenizer's own special tokens, did otherwise."""
    prompt_format = experiment.model.format
    then = prompt_format.tokenizer("a", add_special_tokens=True)["input_ids"]
    return not prompt_format.is_chat and then != prompt_format.tokens(["a"])[0]


def upgrade_answers(folder: Path, manifest: Mapping[str, Any], experiment: Experiment) -> None:
    """Adds to each generated text what ended it, which only the manifest said."""
    path = folder / journal.NAME
    if not (_is_of_earlier_release(manifest) and path.exists()):
        return
    stored = manifest["settings"]
    if stored["server"] is None and _had_stray_tokens(experiment):
        kept = files.set_aside(path, "misread_predictions_{}.jsonl")
        note(
            "An earlier release gave this model a wrong first or last token. Its answers move to "
            f"{kept}."
        )
        return
    has_same_data = stored["data_fingerprint"] == data_fingerprint(experiment.task_file)
    stops = {}
    for task, now in zip(experiment.tasks, experiment.grader.stops, strict=True):
        was_one_line = not task.words and (now.at_line_break or not has_same_data)
        stops[task.name] = dataclasses.replace(
            now,
            max_new_tokens=stored["max_new_tokens"],
            at_line_break=stored["stop_at_line_break"] or was_one_line,
        )

    def upgraded(record: journal.Record) -> journal.Record:
        is_known = "output" in record and record["task"] in stops
        return {"stops": vars(stops[record["task"]])} | record if is_known else record

    journal.write(path, map(upgraded, journal.read(path)))


def _first_data_fingerprint(task_file: TaskFile) -> str:
    """The recipe of 0.1, which must never change."""
    template = {
        name: value for name, value in vars(task_file.template).items() if name != "between_tasks"
    }
    tasks = [
        {
            "name": task.name,
            "words": task.words,
            "train": [row[:2] for row in task.train.examples],
            "test": task.test and [row[:2] for row in task.test.examples],
            "instruction": task.instruction,
            "examples": task.examples,
        }
        for task in task_file.tasks
    ]
    return short_hash(json.dumps([template, *tasks]).encode())


def _is_finished_by_first_release(folder: Path, manifest: Mapping[str, Any]) -> bool:
    has_results = all((folder / name).exists() for name in ("outcomes.nc", "summary.csv"))
    return bool(manifest) and "sampling" not in manifest and has_results


def first_release_outcomes(
    folder: Path, manifest: Mapping[str, Any], settings: LLMSettings, task_file: TaskFile
) -> xr.Dataset | None:
    """Returns a finished run of 0.1, which had other queries, if it is asked for again."""
    if not _is_finished_by_first_release(folder, manifest) or settings.max_drop is not None:
        return None
    wanted = as_json(settings) | {"data_fingerprint": _first_data_fingerprint(task_file)}
    stored = manifest["settings"] | {
        "rank_among": "own" if "likelihood" in settings.scoring else None
    }
    if settings.dtype == "auto":
        del wanted["dtype"]
    if any(wanted[name] != value for name, value in stored.items() if name in wanted):
        return None
    note(f"{folder} is a finished run of version 0.1, and stays as it is.")
    return xr.load_dataset(folder / "outcomes.nc", engine="scipy")


def upgraded_outcomes(dataset: xr.Dataset) -> xr.Dataset:
    """Adds what earlier releases did not store. They ranked a label among its own task's."""
    if "majority_score" in dataset:
        return dataset
    if "score" not in dataset:
        unknown = dict.fromkeys(("label", "prompt", "prompt_tokens"), dataset.outcome * np.nan)
        dataset = dataset.assign(
            score=(dataset.outcome == 0).where(dataset.outcome.notnull()), **unknown
        )
        dataset = dataset.assign_coords(
            metric=("task", np.full(dataset.sizes["task"], "label", object))
        )
    labels = dataset.label.where(dataset.label >= 0)
    codes = xr.DataArray(np.arange(max(1, int(labels.fillna(0).max()) + 1)), dims="code")
    commonest = (labels == codes).sum("query").argmax("code")
    dataset = dataset.assign(
        majority_score=(labels == commonest).where(labels.notnull()),
        right_among_own=dataset.score.where(dataset.other_task_wins.notnull()),
    )
    return dataset.assign_attrs(rank_among="own")
