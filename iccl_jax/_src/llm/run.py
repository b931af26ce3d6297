"""`iccl llm`: transfer and forgetting of a language model on text tasks."""

import dataclasses
import os
import re
from pathlib import Path

import pandas as pd
import xarray as xr

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.pytrees import short_hash
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm import accuracy, comparison, haystack, journal, orders, page, run_folder, tables
from iccl_jax._src.llm.answering import Answering
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.data.tasks import TaskFile
from iccl_jax._src.llm.experiment import Experiment, prepare
from iccl_jax._src.llm.outcomes import outcomes
from iccl_jax._src.llm.run_folder import RunFolder
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings
from iccl_jax._src.llm.verdicts import TaskVerdict, gate_sentence, verdicts
from iccl_jax._src.measure.datasets import noted, notes_of
from iccl_jax._src.report import style
from iccl_jax._src.report.page import Section, write_page
from iccl_jax._src.report.results import write_csv, write_netcdf
from iccl_jax._src.storage import files


@dataclasses.dataclass(frozen=True, eq=False)
class LLMResult:
    """What a run found. With several models, `summary` has a column `model`, and `outcomes` that dimension.

    Attributes:
        summary: The rows of `summary.csv`: each accuracy and paired difference with its 95% interval.
        outcomes: What became of each query, without its text; `outcome` is 0 where the answer was right.
        best_order: The 0-based task at each position, if one model's orders were compared.
        verdicts: One for each task, model after model. Task Haystack has its own test instead.
        headlines: The sentences with which the page opens.
    """

    summary: pd.DataFrame
    outcomes: xr.Dataset
    best_order: tuple[int, ...] | None
    verdicts: tuple[TaskVerdict, ...] = ()
    headlines: tuple[str, ...] = ()

    @property
    def fails_gate(self) -> bool:
        """Whether some task's drop is shown to exceed `max_drop`."""
        return any(verdict.fails_gate for verdict in self.verdicts)


def _result(dataset: xr.Dataset, max_drop: float | None) -> LLMResult:
    if dataset.attrs["study"] == haystack.EXHIBIT.name:
        return LLMResult(haystack.summary(dataset), dataset, None, (), tuple(haystack.headlines(dataset)))
    found, best = verdicts(dataset, max_drop), dataset.attrs.get("best_order")
    lines = [one.sentence for one in found] + ([] if max_drop is None else [gate_sentence(found, max_drop)])
    lines += [orders.conclusion(dataset)] if best else []
    order = tuple(map(int, best.split(","))) if best else None
    return LLMResult(accuracy.summary(dataset), dataset, order, tuple(found), tuple(lines))


def as_text(result: LLMResult) -> str:
    """Returns the main tables, and under them the verdicts."""
    if "model" in result.summary:
        return "\n".join([*map(tables.as_text, comparison.difference_tables(result.summary)), *result.headlines])
    if not result.verdicts:
        return "\n".join([*map(tables.as_text, haystack.EXHIBIT.tables(result.outcomes)), *result.headlines])
    warnings = page.warnings(result.outcomes, result.summary)
    return "\n".join([*map(tables.as_text, tables.accuracy_tables(result.summary)), *warnings, *result.headlines])


def _measure(experiment: Experiment, runtime: LLMRuntime, folder: Path, run: RunFolder) -> xr.Dataset:
    answering = Answering(experiment, runtime, folder, run.check_backend)
    answering.complete(experiment.groups())
    dataset = outcomes(journal.read(folder), experiment)
    if experiment.searches_orders:
        choice = orders.confirm_best(experiment, dataset, answering, folder)
        dataset = outcomes(journal.read(folder), experiment).assign_attrs(choice)
    study = haystack.EXHIBIT.name if experiment.task_file.is_haystack else "language_model"
    return noted(dataset.assign_attrs(study=study, model=run.model), *experiment.warnings(), *run.served.caveats)


def _publish(experiment: Experiment, result: LLMResult, folder: Path, run: RunFolder) -> None:
    write_csv(folder / "summary.csv", result.summary)
    write_netcdf(folder / "outcomes.nc", result.outcomes)
    dataset, lines, accounts = result.outcomes, result.headlines, experiment.accounts
    if experiment.task_file.is_haystack:
        exhibit = haystack.EXHIBIT
        style.save_figure(exhibit.figure(dataset), folder / exhibit.name)
        section = Section(exhibit.name, "Which cells pass", exhibit.caption, notes_of(dataset), exhibit.tables(dataset))
        sections = [section, page.data_section([*accounts, dataset.attrs["note"]])]
        write_page(folder, f"{run.model} on Task Haystack", lines, sections, run.shown_settings)
    else:
        page.write(
            folder,
            dataset,
            result.summary,
            result.verdicts,
            headlines=lines,
            accounts=accounts,
            settings=run.shown_settings,
        )


def _prepared(folder: Path, settings: LLMSettings, task_file: TaskFile) -> Experiment:
    """Whatever is wrong with the settings or the prompts shows here, before anything is written."""
    experiment = prepare(run_folder.with_stored_defaults(folder, settings), task_file)
    if not run_folder.is_finished_by_first_release(folder):
        for _ in experiment.measured([*experiment.groups(), *experiment.confirmation(experiment.orders[:1])]):
            pass
    return experiment


def _evaluate_one(folder: Path, experiment: Experiment, runtime: LLMRuntime, task_file: TaskFile) -> LLMResult:
    settings = experiment.settings
    with files.owned_folder(folder, run_folder.KIND):
        run = RunFolder(folder, settings, runtime, task_file)
        if run_folder.is_finished_by_first_release(folder):
            note(f"{folder} is a finished run of an earlier release, and stays as it is. A new one needs a new --out.")
            return _result(xr.load_dataset(folder / "outcomes.nc", engine="scipy"), settings.max_drop)
        result = _result(_measure(experiment, runtime, folder, run), settings.max_drop)
        _publish(experiment, result, folder, run)
    return result


def _subfolder(model: str) -> str:
    return f"{re.sub(r'[^A-Za-z0-9.-]+', '_', Path(model).name).strip('.'):.60}_{short_hash(model.encode())[:6]}"


def _compare(folder: Path, settings: LLMSettings, runtime: LLMRuntime, task_file: TaskFile) -> LLMResult:
    if task_file.is_haystack:
        raise InputError("Task Haystack takes one --model at a time. Give each its own --out.")
    places = {model: folder / _subfolder(model) for model in settings.models}
    experiments = {
        m: _prepared(place, dataclasses.replace(settings, model=m), task_file) for m, place in places.items()
    }
    with files.owned_folder(folder, "llm_comparison"):
        files.write_manifest(folder, "llm_comparison", as_json(settings))
        results = {model: _evaluate_one(places[model], one, runtime, task_file) for model, one in experiments.items()}
        datasets = {model: result.outcomes for model, result in results.items()}
        if len({dataset.attrs["model"] for dataset in datasets.values()}) < len(datasets):
            raise InputError(
                "The server answered with the same model under two of these names, so nothing is compared."
            )
        parts = [result.summary.assign(model=model) for model, result in results.items()]
        summary = pd.concat([*parts, comparison.differences(datasets)], ignore_index=True)
        lines = tuple(f"{model}: {line}" for model, result in results.items() for line in result.headlines)
        write_csv(folder / "summary.csv", summary)
        pages = {model: f"{place.name}/index.html" for model, place in places.items()}
        comparison.write(folder, summary, lines, pages, as_json(settings))
    joined = xr.concat(
        list(datasets.values()), pd.Index(list(datasets), name="model"), join="outer", combine_attrs="drop_conflicts"
    )
    return LLMResult(summary, joined, None, tuple(one for r in results.values() for one in r.verdicts), lines)


def evaluate_llm(out: str | os.PathLike, settings: LLMSettings, runtime: LLMRuntime | None = None) -> LLMResult:
    """Measures a language model's transfer and forgetting on text tasks, or resumes the run in `out`.

    Args:
        out: Gets `index.html`, `summary.csv` and `predictions.jsonl`; with several models, a folder for each. Other
            settings, data or weights than it was begun with are refused.
        settings: The model, the tasks and the conditions.
        runtime: The device and the batch size, or how a server is asked.
    """
    folder, runtime, task_file = files.local_path(out), runtime or LLMRuntime(), read_task_file(settings.tasks)
    if len(settings.models) > 1:
        return _compare(folder, settings, runtime, task_file)
    return _evaluate_one(folder, _prepared(folder, settings, task_file), runtime, task_file)
