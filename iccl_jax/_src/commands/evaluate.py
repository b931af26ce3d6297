"""`iccl evaluate`: trained models on the same prompts, with runs that differ only in their seed grouped."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import as_json, setting
from iccl_jax._src.commands import context_use
from iccl_jax._src.commands.error_exhibits import SEQUENCES, SINGLE_TASK, Groups, grouped, sequence_errors
from iccl_jax._src.commands.publishing import Job, Page, write_as_ready
from iccl_jax._src.evaluation import resemblance, single_task
from iccl_jax._src.evaluation.calibration import MAX_TASKS
from iccl_jax._src.evaluation.lengths import Lengths
from iccl_jax._src.evaluation.sampling import Sampling
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import noted
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import StoredModel, open_models

EXHIBITS = {
    exhibit.name: exhibit
    for exhibit in (SINGLE_TASK, *SEQUENCES.values(), context_use.INFLUENCE, context_use.NEAREST_LEARNER)
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Sampling):
    model: tuple[str, ...] = setting(help="One or more models: shipped names, runs' folders, or file.py:function.")
    calibrate: bool = setting(False, help="Also save the model's kernel, at the largest M and with true labels.")
    only: tuple[str, ...] | None = setting(None, help=f"Some of the page's parts: {', '.join(EXHIBITS)}.")


def _label(name: str) -> str:
    """Keeps a folder named like one of our learners apart from it."""
    return f"./{name}" if name in style.LEARNERS else name


def _groups(models: Sequence[StoredModel]) -> Groups:
    by_recipe: dict[str, dict[Any, str]] = {}
    for stored in models:
        shared = {name: value for name, value in (stored.settings or {"name": stored.name}).items() if name != "seed"}
        recipe = json.dumps([stored.step, shared], sort_keys=True)
        by_recipe.setdefault(recipe, {}).setdefault(fingerprint(stored.model, stored.dims), _label(stored.name))
    groups = [list(members.values()) for members in by_recipe.values()]
    return {names[0] if len(names) == 1 else f"{', '.join(names)} ({len(names)} seeds)": names for names in groups}


def _remarks(everyone: Sequence[StoredModel], kept: Sequence[StoredModel], host: StoredModel) -> Iterator[str]:
    for one in everyone:
        if one.name not in {other.name for other in kept}:
            yield f"{one.name} repeats another model's weights, and is left out."
        elif one.distribution not in (None, host.measured_on):
            yield f"{one.name} was trained on other tasks than these."


def _introduction(host: StoredModel) -> str:
    tasks = "standard tasks" if host.distribution is None else f"the tasks that {host.name} was trained on"
    return (
        f"All models get the same prompts, drawn from {tasks}: the family {host.measured_on.family}, at d = "
        f"{host.dims}. The theory is for N = {host.train_length}. Errors are not divided by d."
    )


def _measurements(
    kept: Sequence[StoredModel], host: StoredModel, groups: Groups, settings: EvaluateSettings
) -> dict[str, Callable[[], xr.Dataset]]:
    """Returns, for each exhibit, the function that measures its Dataset."""
    models = {_label(one.name): one.model for one in kept}
    lengths = Lengths(settings.num_tasks, list(models.values()))

    def one_task() -> xr.Dataset:
        return grouped(single_task.single_task_errors(models, host.measured_on, settings).to_dataset(), groups)

    def sequences(past_queries: str) -> xr.Dataset:
        dataset = grouped(sequence_errors(models, host, settings, past_queries), groups)
        dataset = dataset.assign_attrs(most_trained_examples=lengths.most_trained_examples)
        return noted(dataset, *lengths.notes(settings.examples))

    def nearest_learner() -> xr.Dataset:
        largest = lengths.fitting(settings.examples)[-1]
        return resemblance.distances(
            {one.name: one.model for one in kept},
            host.measured_on.tasks(settings.num_tasks),
            lengths.standard_layout(largest, "labelled", largest=largest),
            num_prompts=settings.num_prompts,
            seed=settings.seed,
        )

    return {
        SINGLE_TASK.name: one_task,
        **{exhibit.name: functools.partial(sequences, layout) for layout, exhibit in SEQUENCES.items()},
        context_use.INFLUENCE.name: functools.partial(context_use.influences, kept, host.measured_on, settings),
        context_use.NEAREST_LEARNER.name: nearest_learner,
    }


def compare_models(folder: Path, settings: EvaluateSettings) -> Path:
    """Measures the models on the tasks of the first whose training is known, and returns the page's path."""
    chosen = [checks.one_of("--only", name, EXHIBITS) for name in settings.only or EXHIBITS]
    everyone = open_models(settings.model, allow_longer=settings.allow_longer, dims=settings.dims)
    host = next((one for one in everyone if one.distribution is not None), everyone[0])
    groups = _groups(everyone)
    kept = [one for one in everyone if any(_label(one.name) in members for members in groups.values())]
    # Every mistake in the settings should show before any work is done.
    lengths = Lengths(settings.num_tasks, [one.model for one in kept])
    largest = lengths.fitting(settings.examples)[-1]
    host.measured_on.tasks()
    if settings.calibrate and (len(everyone) > 1 or settings.num_tasks > MAX_TASKS):
        raise InputError(f"--calibrate takes one --model at a time, and at most {MAX_TASKS} tasks.")
    remarks = [*lengths.notes(settings.examples), *_remarks(everyone, kept, host)]
    for remark in remarks:
        note(remark)
    measure = _measurements(kept, host, groups, settings)
    jobs: list[Job] = [Job.of(exhibit, measure[name], folder) for name, exhibit in EXHIBITS.items() if name in chosen]
    if settings.calibrate:
        calibrate = functools.partial(context_use.calibration_section, host, settings, largest, folder)
        jobs.append(Job("kernel", calibrate, lambda section: section))
    fingerprints = {_label(one.name): fingerprint(one.model, one.dims) for one in kept}
    page = Page(f"Evaluation of {', '.join(groups)}", [_introduction(host), *remarks], as_json(settings) | fingerprints)
    with files.owned_folder(folder, "evaluate"):
        (folder / "index.html").unlink(missing_ok=True)
        more = {"fingerprints": fingerprints, "groups": groups, "notes": remarks}
        files.write_manifest(folder, "evaluate", as_json(settings), **more)
        write_as_ready(folder, page, jobs, in_threads=not any(one.is_function for one in kept))
    return folder / "index.html"
