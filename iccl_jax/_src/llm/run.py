"""`iccl llm`: transfer and forgetting of a language model on text tasks."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm import accuracy, journal
from iccl_jax._src.llm.answering import Answering, digest
from iccl_jax._src.llm.experiment import Experiment, prepare
from iccl_jax._src.llm.page import publish
from iccl_jax._src.llm.protocol import Order
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings
from iccl_jax._src.storage import files


def preview_llm(settings: LLMSettings) -> str:
    """Returns a run's totals, and then the first prompt of each task, condition and M. No model is loaded."""
    experiment = prepare(settings)
    lengths: dict[bytes, int] = {}
    shown: dict[str, tuple[int, str]] = {}
    confirmation = experiment.protocol.order_groups(experiment.orders[:2], confirm=True)
    for group, prompts, sizes in experiment.measured([*experiment.groups(), *confirmation]):
        lengths |= dict(zip(map(digest, prompts), sizes, strict=True))
        if group.condition != "confirmation" and group.order in ((), *experiment.orders[:6]):
            title = (
                f"{experiment.task_file.tasks[group.task].name}, {group.condition} {accuracy.order_name(group.order)}"
            )
            shown.setdefault(f"{title.strip()}, M = {group.examples}", (sizes[0], prompts[0]))
    unit = experiment.encoder.unit
    each = len(experiment.candidates) + ("generation" in settings.scoring) if settings.server else 1
    totals = (
        f"{len(lengths):,} different prompts make {each * len(lengths):,} requests, of "
        f"{each * sum(lengths.values()):,} {unit} in all before any prefix is shared. The longest has "
        f"{max(lengths.values()):,} {unit}." + (" Give --tokenizer to count tokens." if unit != "tokens" else "")
    )
    return "\n\n".join(
        [totals, *(f"===== {title}: {size:,} {unit} =====\n{text}" for title, (size, text) in shown.items())]
    )


def _outcomes(experiment: Experiment, folder: Path) -> xr.Dataset:
    settings, tasks = experiment.settings, experiment.task_file.tasks
    dataset = accuracy.outcomes(journal.read(folder), [task.name for task in tasks]).sel(scoring=list(settings.scoring))
    return dataset.assign_coords(
        draw=dataset["query"] % experiment.protocol.draws,
        shares_labels=(
            "task",
            np.array([experiment.grader.shares_labels(task) for task in range(len(tasks))], np.int8),
        ),
    ).assign_attrs(study="language_model", model=settings.model, note=experiment.task_file.note)


def _write_prompts(experiment: Experiment, folder: Path, order: Order) -> None:
    """Writes the winner's prompt for each task, at the largest M, with `{text}` in the query's place."""
    groups = experiment.protocol.order_groups([order], confirm=True)
    first = [g for g in groups if (g.draw, g.examples) == (experiment.protocol.draws, experiment.settings.examples[-1])]
    for group in first:
        prompt = experiment.encoder.prompt(experiment.protocol.messages(group, "{text}"))
        files.write_text(folder / f"best_prompt_{group.task}.txt", prompt)


def _confirm_best_order(experiment: Experiment, answering: Answering, folder: Path) -> dict[str, str]:
    """Picks the best order by the first scoring, and pits it against the given one, or else the runner-up."""
    dataset, given = _outcomes(experiment, folder).isel(scoring=0), experiment.orders[0]
    ranked = sorted(
        experiment.orders,
        key=lambda o: -round(float(accuracy.order_scores(dataset, "ordered", accuracy.order_name(o)).mean()), 9),
    )
    winner, rival = ranked[0], ranked[1] if ranked[0] == given else given
    groups = list(experiment.protocol.order_groups([winner, rival], confirm=True))
    answering.complete(group for group, *_ in experiment.measured(groups))
    _write_prompts(experiment, folder, winner)
    return {"best_order": accuracy.order_name(winner), "rival_order": accuracy.order_name(rival)}


@dataclasses.dataclass(frozen=True, eq=False)
class LLMResult:
    """What a run found.

    Attributes:
        summary: The rows of `summary.csv`: each accuracy and paired difference with its 95% interval.
        outcomes: What became of each query, without its text; `outcome` is 0 where the answer was right.
        best_order: The 0-based task at each position, if orders were compared.
    """

    summary: pd.DataFrame
    outcomes: xr.Dataset
    best_order: tuple[int, ...] | None


def evaluate_llm(out: str | os.PathLike, settings: LLMSettings, runtime: LLMRuntime | None = None) -> LLMResult:
    """Measures a language model's transfer and forgetting on text tasks, or resumes the run in `out`.

    Args:
        out: Gets `index.html`, `summary.csv` and `predictions.jsonl`. Other settings, data or weights than it was
            begun with are refused.
        settings: The model, the tasks and the conditions.
        runtime: The device and the batch size, or how a server is asked.
    """
    folder, experiment, runtime = files.local_path(out), prepare(settings), runtime or LLMRuntime()
    groups = [*experiment.groups(), *experiment.protocol.order_groups(experiment.orders[:1], confirm=True)]
    sized = (pair for _, prompts, sizes in experiment.measured(groups) for pair in zip(sizes, prompts, strict=True))
    longest, identity = max(sized)[1], experiment.identity(runtime)
    if experiment.protocol.draws < settings.draws:
        note(f"Each draw needs a query of its own, so there are only {experiment.protocol.draws} draws.")
    if experiment.context_tokens is None:
        note(
            "The model's context is unknown, so no prompt is checked against it. Give --tokenizer or --context_tokens."
        )
    shown = {name: value for name, value in as_json(identity).items() if name != "tasks"}
    with files.owned_folder(folder, "llm") as manifest:
        if manifest is not None and any(journal.read(folder)):
            files.require_same_settings(folder, manifest, identity)
        else:
            files.write_manifest(folder, "llm", shown, tasks=settings.tasks)
        answering = Answering(experiment, runtime, folder)
        if settings.server:
            answering.try_first(longest)
        answering.complete(experiment.groups())
        choice = _confirm_best_order(experiment, answering, folder) if experiment.orders else {}
        dataset = _outcomes(experiment, folder).assign_attrs(choice)
        table = publish(dataset, folder, shown)
    return LLMResult(table, dataset, tuple(map(int, choice["best_order"].split(","))) if choice else None)
