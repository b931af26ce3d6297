"""`iccl llm`: transfer and forgetting of a language model on text tasks."""

import dataclasses
import gc
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import short_hash
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm import comparison, haystack, migrations, orders, page, tables
from iccl_jax._src.llm.answering import Answering
from iccl_jax._src.llm.data import haystack_folder
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.data.tasks import TaskFile
from iccl_jax._src.llm.experiment import Experiment, prepare
from iccl_jax._src.llm.folder import (
    PREVIOUS,
    AnswerFolder,
    answer_folder,
    earlier_manifest,
    retire_results,
)
from iccl_jax._src.llm.outcomes import outcomes
from iccl_jax._src.llm.result import LLMResult
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings, compared_models
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.report.page import Section, write_page
from iccl_jax._src.report.results import write_csv, write_netcdf
from iccl_jax._src.report.tables import Table
from iccl_jax._src.storage import files

KIND = "llm"
_COMPARISON_KIND = "llm_comparison"
_OUTCOMES = "outcomes.nc"


class ProtocolReport(NamedTuple):
    """How the outcomes of one protocol are judged and shown."""

    subject: str
    result_of: Callable[[xr.Dataset, LLMSettings, xr.Dataset | None], LLMResult]
    main_tables: Callable[[LLMResult], list[Table]]
    sections: Callable[[LLMResult, Path], list[Section]]
    remarks: Callable[[LLMResult], list[str]] = lambda _: []
    compares_models: bool = False


_REPORTS = {
    TaskFile.protocol: ProtocolReport(
        "a sequence of tasks",
        page.result_of,
        page.main_tables,
        page.sections,
        page.remarks,
        compares_models=True,
    ),
    haystack_folder.PROTOCOL: ProtocolReport(
        "Task Haystack", haystack.result_of, haystack.main_tables, haystack.sections
    ),
}


class _PreparedRun(NamedTuple):
    """`more` is what its manifest holds beside the settings."""

    path: Path
    experiment: Experiment
    more: Mapping[str, Any]
    stored_outcomes: xr.Dataset | None


def as_text(result: LLMResult) -> str:
    """Returns the main tables, and under them the verdicts."""
    if "model" in result.summary:
        return "\n".join([*map(tables.as_text, comparison.main_tables(result)), *result.headlines])
    report = _REPORTS[result.outcomes.attrs["study"]]
    return "\n".join(
        [
            *map(tables.as_text, report.main_tables(result)),
            *report.remarks(result),
            *result.headlines,
        ]
    )


def _prepared(
    path: Path, settings: LLMSettings, runtime: LLMRuntime, task_file: TaskFile
) -> _PreparedRun:
    """Whatever is wrong with the settings or the prompts shows here, before anything is written."""
    manifest = earlier_manifest(path, KIND)
    kept = migrations.kept_defaults(path, manifest, settings)
    settings = dataclasses.replace(settings, **kept)
    is_nested = migrations.is_nested(manifest, settings)
    experiment = prepare(settings, runtime, task_file, is_nested=is_nested)
    protocol = experiment.protocol
    for _ in experiment.measured([*protocol.groups(), *protocol.confirmation(protocol.orders[:1])]):
        pass
    more = {"sampling": migrations.sampling_version(is_nested=is_nested), "kept_defaults": kept}
    return _PreparedRun(
        path,
        experiment,
        more,
        migrations.first_release_outcomes(path, manifest, settings, task_file),
    )


def _measure(experiment: Experiment, folder: AnswerFolder) -> xr.Dataset:
    answering = Answering(experiment, folder.path, folder.cache)
    answering.complete(experiment.protocol.groups())
    dataset = outcomes(answering.records(), experiment)
    if experiment.protocol.seeks_best_order:
        choice = orders.confirm_best(experiment, dataset, answering, folder.path)
        dataset = outcomes(answering.records(), experiment).assign_attrs(choice)
    warnings = [*experiment.protocol.warnings_of_grid(), *experiment.warnings(), *folder.caveats]
    return noted(dataset.assign_attrs(model=folder.model_name), *warnings)


def _evaluate(run: _PreparedRun) -> LLMResult:
    experiment = run.experiment
    report = _REPORTS[experiment.task_file.protocol]
    if run.stored_outcomes is not None:
        return report.result_of(run.stored_outcomes, experiment.settings, None)
    with answer_folder(
        run.path, KIND, experiment, as_json(experiment.settings), **run.more
    ) as folder:
        last = run.path / PREVIOUS / _OUTCOMES
        before = xr.load_dataset(last, engine="scipy") if last.exists() else None
        result = report.result_of(_measure(experiment, folder), experiment.settings, before)
        write_csv(run.path / "summary.csv", result.summary)
        write_netcdf(run.path / _OUTCOMES, result.outcomes)
        accounts = page.data_section(
            [*experiment.accounts, *filter(None, [experiment.task_file.note])]
        )
        sections = [*report.sections(result, run.path), accounts]
        title = f"{folder.model_name} on {report.subject}"
        write_page(run.path, title, result.headlines, sections, folder.shown_settings)
    return result


def _subfolder(model: str) -> str:
    name = re.sub(r"[^A-Za-z0-9.-]+", "_", Path(model).name).strip(".")
    return f"{name:.60}_{short_hash(model.encode())[:6]}"


def _compare(
    path: Path, settings: LLMSettings, runtime: LLMRuntime, task_file: TaskFile
) -> LLMResult:
    report = _REPORTS[task_file.protocol]
    if not report.compares_models:
        raise InputError(f"{report.subject} takes one `model` at a time. Give each its own `out`.")
    runs = {
        model: _prepared(
            path / _subfolder(model), dataclasses.replace(settings, model=model), runtime, task_file
        )
        for model in compared_models(settings)
    }
    if len({repr(run.more) for run in runs.values()}) > 1:
        raise InputError(
            f"Some models in {path} keep the defaults of an earlier release. Use another `out`."
        )
    with files.owned_folder(path, _COMPARISON_KIND):
        retire_results(path)
        files.write_manifest(path, _COMPARISON_KIND, as_json(settings), labels=task_file.labels)
        results = {}
        for model in list(runs):
            results[model] = _evaluate(runs.pop(model))
            gc.collect()  # The next model may need the memory of this one's weights.
        pages = {
            result.outcomes.attrs["model"]: f"{_subfolder(model)}/index.html"
            for model, result in results.items()
        }
        if len(pages) < len(results):
            raise InputError(
                "The server answered with the same model under two of these names, so nothing is "
                "compared."
            )
        files.write_manifest(
            path,
            _COMPARISON_KIND,
            as_json(settings),
            labels=task_file.labels,
            served_models=[*pages],
        )
        result = comparison.joined(settings, results)
        write_csv(path / "summary.csv", result.summary)
        comparison.write(path, result, pages, as_json(settings) | {"labels": task_file.labels})
    return result


def evaluate_llm(
    out: str | os.PathLike, settings: LLMSettings, runtime: LLMRuntime | None = None
) -> LLMResult:
    """Measures a language model's transfer and forgetting on text tasks.

    Args:
        out: Gets `index.html`, `summary.csv` and `predictions.jsonl`; with several models, a folder
            for each. The answers that it already holds are reused, so it is bound to one model.
        settings: The model, the tasks and the conditions.
        runtime: The device and the batch size, or how a server is asked.

    Examples:
        >>> import iccl_jax as iccl
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> settings = iccl.LLMSettings(model=model, tasks="iccl:demo", examples=(1,), queries=4)
        >>> iccl.evaluate_llm("run", settings).outcomes.sizes["task"]
        2
    """
    path = files.local_path(out)
    runtime = runtime or LLMRuntime()
    task_file = read_task_file(settings.tasks)
    if len(compared_models(settings)) > 1:
        return _compare(path, settings, runtime, task_file)
    return _evaluate(_prepared(path, settings, runtime, task_file))
