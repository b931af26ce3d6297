"""`iccl evaluate`: trained models on the same prompts, with runs that differ only in their seed grouped."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import as_json, setting
from iccl_jax._src.commands import context_use
from iccl_jax._src.evaluation import single_task
from iccl_jax._src.evaluation.beside_theory import replicates, theory_like, without_heavy_tails
from iccl_jax._src.evaluation.calibration import MAX_TASKS
from iccl_jax._src.evaluation.lengths import Lengths
from iccl_jax._src.evaluation.sampling import Sampling
from iccl_jax._src.learners.baselines import least_squares
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit, noted
from iccl_jax._src.report.page import Table, with_error, write_page
from iccl_jax._src.report.results import along, summarized
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import StoredModel, open_model
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.tasks import Tasks

_METRICS = ("generalization", "forgetting", "final_error", "error_increase")
_MAX_PANELS = 5
_SPREADS = "Bars are one standard error over prompts. A band is one standard deviation over a group's seeds."
Groups = dict[str, list[str]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Sampling):
    model: tuple[str, ...] = setting(help="One or more models: shipped names, runs' folders, or file.py:function.")
    calibrate: bool = setting(False, help="Also save the model's kernel, at the largest M and with true labels.")


def _label(name: str) -> str:
    """Keeps a folder named like one of our learners apart from it."""
    return f"./{name}" if name in style.LEARNERS else name


def _groups(models: Sequence[StoredModel]) -> Groups:
    by_recipe: dict[str, dict[Any, str]] = {}
    for stored in models:
        recipe = json.dumps([stored.step, {k: v for k, v in stored.settings.items() if k != "seed"}], sort_keys=True)
        by_recipe.setdefault(recipe, {}).setdefault(fingerprint(stored.model, stored.model.dims), _label(stored.name))
    groups = [list(members.values()) for members in by_recipe.values()]
    return {names[0] if len(names) == 1 else f"{', '.join(names)} ({len(names)} seeds)": names for names in groups}


def _grouped(measured: xr.Dataset, groups: Groups) -> xr.Dataset:
    """Adds `_seed_std`, the spread over a group's runs, and `_by_run`, each run's own mean."""
    runs = [name for members in groups.values() for name in members]
    everyone = groups | {name: [name] for name in measured.learner.values if name not in runs}
    members = [measured.sel(learner=names) for names in everyone.values()]
    dataset = summarized(along("learner", list(everyone), (group.mean("learner") for group in members)))
    means = [group.mean("replicate") for group in members]
    spreads = (m.std("learner", ddof=1) if m.sizes["learner"] > 1 else m.mean("learner") * np.nan for m in means)
    by_run = measured.sel(learner=runs).mean("replicate").rename(learner="run")
    extras = {"seed_std": along("learner", list(everyone), spreads), "by_run": by_run}
    return dataset.assign({f"{name}_{end}": part[name] for end, part in extras.items() for name in measured.data_vars})


def _solvable(distribution: TaskDistribution, num_tasks: int) -> Tasks | None:
    """Returns Gaussian tasks with the same first two moments, which have the same mean errors under the layer."""
    if not distribution.is_linear or distribution.pool_size is not None:
        return None
    dims = distribution.dims or 0
    variance = distribution.sparsity / dims if distribution.family == "sparse" else distribution.task_std**2
    return prior_tasks(
        np.broadcast_to(np.array(distribution.task_mean, np.float32), (num_tasks, dims)),
        weight_covariance=variance * np.eye(dims),
        covariance=distribution.input_covariance(),
        noise_std=distribution.noise_std or 0.0,
    )


def _sequences(models: dict[str, Any], first: StoredModel, settings: EvaluateSettings, past_queries: str) -> xr.Dataset:
    lengths, distribution = Lengths(settings.num_tasks, list(models.values())), first.distribution
    counts, tasks = lengths.fitting(settings.examples), distribution.tasks(settings.num_tasks)
    solvable = _solvable(distribution, settings.num_tasks) if past_queries == "zero" else None
    learners = models | ({"least_squares": least_squares()} if past_queries == "labelled" else {})
    layer = one_layer(train_length=first.train_length)

    def at(count: int) -> xr.Dataset:
        measured = replicates(learners, tasks, lengths.layout(count, past_queries, largest=counts[-1]), settings)
        if solvable is not None:
            measured = xr.concat([measured, theory_like(measured, layer, solvable, count)], "learner")
        return without_heavy_tails(measured, count, first.model.dims)

    return along("examples", counts, map(at, counts))


def _shown_positions(dataset: xr.Dataset) -> np.ndarray:
    return np.unique(np.linspace(0, dataset.sizes["position"] - 1, _MAX_PANELS).round().astype(int))


def _draw_sequences(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, metric in zip(axes, _METRICS, strict=True):
        plots.by_position(row, dataset.sel(position=_shown_positions(dataset)), metric, "examples")


def _sequence_tables(dataset: xr.Dataset) -> list[Table]:
    largest, rows = dataset.isel(examples=-1), []
    for name in largest.learner.values:
        for position in largest.position.values:
            cell = largest.sel(learner=name, position=position)
            values = (
                with_error(cell[m], cell[f"{m}_se"])
                + ("" if np.isnan(s := float(cell[f"{m}_seed_std"])) else f" [{s:.3f}]")
                for m in _METRICS
            )
            rows.append([style.look(str(name)).label, str(position + 1), *values])
    caption = f"At M = {largest.examples.item()}: mean ± standard error over prompts [standard deviation over seeds]"
    return [Table(caption, ["Learner", "Task", *(metric.replace("_", " ").capitalize() for metric in _METRICS)], rows)]


def _sequence_study(name: str, title: str, caption: str) -> Exhibit:
    return Exhibit(
        name=name,
        title=title,
        caption=f"{caption} {_SPREADS}",
        draw=_draw_sequences,
        panels=lambda dataset: (len(_METRICS), len(_shown_positions(dataset))),
        tables=_sequence_tables,
    )


SEQUENCE_STUDIES = {
    "labelled": _sequence_study(
        "sequences_labelled",
        "Task sequences, with true labels",
        "Every prompt draws unrelated tasks. Least squares is left out within three points of d, where its error has "
        "tails too heavy for a mean.",
    ),
    "zero": _sequence_study(
        "sequences_zero",
        "Task sequences, with past queries labelled 0",
        "The layout of Li et al. (2026); GPT-2 reads each 0 as data. For linear tasks the line is their one-layer "
        "theory, at the first model's training length.",
    ),
}
SINGLE_TASK_STUDY = Exhibit(
    name="single_task",
    title="One task",
    caption=f"The error after some examples of one task, beside classical estimators. {_SPREADS}",
    draw=lambda dataset, axes: plots.single_task_curves(axes[0, 0], dataset, ""),
    panels=lambda _: (1, 1),
    tables=lambda dataset: [plots.single_task_table(dataset, "MSE ± standard error over prompts")],
)


def _opened(settings: EvaluateSettings) -> list[StoredModel]:
    models = [
        open_model(name, allow_longer=settings.allow_longer, dims=settings.dims)
        for name in dict.fromkeys(settings.model)
    ]
    for other in models[1:]:
        if other.model.dims != models[0].model.dims:
            raise InputError(
                f"--model: {other.name} has d={other.model.dims}, but {models[0].name} has d={models[0].model.dims}. "
                "Models share their prompts, so evaluate each d apart."
            )
    return models


def compare_models(folder: Path, settings: EvaluateSettings) -> Path:
    """Measures the models on the first one's tasks, and returns the page's path."""
    stored = _opened(settings)
    first, groups = stored[0], _groups(stored)
    runs = [name for members in groups.values() for name in members]
    models = {_label(one.name): one.model for one in stored if _label(one.name) in runs}
    lengths = Lengths(settings.num_tasks, list(models.values()))
    lengths.fitting(settings.examples)
    first.distribution.tasks()
    if settings.calibrate and (len(stored) > 1 or settings.num_tasks > MAX_TASKS):
        raise InputError(f"--calibrate takes one --model at a time, and at most {MAX_TASKS} tasks.")
    remarks = [
        *lengths.notes(settings.examples),
        *(
            f"{one.name} was trained on other tasks than these."
            for one in stored
            if one.distribution != first.distribution
        ),
        *(
            f"{one.name} repeats another model's weights, and is left out."
            for one in stored
            if _label(one.name) not in runs
        ),
    ]
    for remark in remarks:
        note(remark)
    with files.owned_folder(folder, "evaluate"):
        (folder / "index.html").unlink(missing_ok=True)
        prints = {name: fingerprint(model, model.dims) for name, model in models.items()}
        files.write_manifest(folder, "evaluate", as_json(settings), fingerprints=prints, groups=groups, notes=remarks)
        errors = single_task.single_task_errors(models, first.distribution, settings)
        sections = [SINGLE_TASK_STUDY.publish(_grouped(errors.to_dataset(), groups), folder)]
        for past_queries, study in SEQUENCE_STUDIES.items():
            dataset = _grouped(_sequences(models, first, settings, past_queries), groups)
            dataset = dataset.assign_attrs(most_trained_examples=lengths.most_trained_examples)
            sections.append(study.publish(noted(dataset, *lengths.notes(settings.examples)), folder))
        largest = lengths.fitting(settings.examples)[-1]
        sections += context_use.sections([one for one in stored if _label(one.name) in runs], settings, largest, folder)
        if settings.calibrate:
            sections.append(context_use.calibration_section(first, settings, largest, folder))
        introduction = [
            f"All models get the same prompts, drawn from the tasks that {first.name} was trained on: the family "
            f"{first.distribution.family}, at d = {first.model.dims}. Errors are not divided by d.",
            *remarks,
        ]
        return write_page(
            folder, f"Evaluation of {', '.join(groups)}", introduction, sections, as_json(settings) | prints
        )
