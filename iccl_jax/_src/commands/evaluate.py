"""`iccl evaluate`: trained models on the same prompts, with runs that differ only in their seed grouped."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import xarray as xr

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import as_json, setting
from iccl_jax._src.commands import context_use
from iccl_jax._src.commands import error_exhibits as errors
from iccl_jax._src.commands.publishing import Job, Page, write_as_ready
from iccl_jax._src.commands.testbed import Testbed, TestbedSettings, label, testbed
from iccl_jax._src.evaluation import resemblance, shifts
from iccl_jax._src.evaluation.calibration import MAX_TASKS
from iccl_jax._src.evaluation.continual_exhibit import CONTINUAL
from iccl_jax._src.evaluation.groups import grouped
from iccl_jax._src.learners.cue_adapters import under_one_cue
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.report import style
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import StoredModel
from iccl_jax._src.tasks.shifts import TITLES

EXHIBITS = {
    exhibit.name: exhibit
    for exhibit in (
        CONTINUAL,
        errors.CONTROLS,
        shifts.SHIFTS,
        errors.SINGLE_TASK,
        *errors.SEQUENCES.values(),
        context_use.INFLUENCE,
        context_use.NEAREST_LEARNER,
    )
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(TestbedSettings):
    shifts: tuple[str, ...] | None = setting(
        None, help=f"Also measure under shifts: all, or some of {', '.join(TITLES)}."
    )
    calibrate: bool = setting(False, help="Also save the model's kernel, at the largest M and with true labels.")
    surrogate: bool = setting(
        False, help="Also save the model's surrogate, for up to --num_tasks tasks of any lengths."
    )
    only: tuple[str, ...] | None = setting(None, help=f"Some of the page's parts: {', '.join(EXHIBITS)}.")


def _on_own_family(bed: Testbed, host: StoredModel, settings: EvaluateSettings) -> dict[str, Callable[[], xr.Dataset]]:
    """The measurements that draw tasks of their own, and so have no place for a user's rows."""

    def nearest_learner() -> xr.Dataset:
        layout = bed.lengths.standard_layout(bed.examples[-1], "labelled", largest=bed.examples[-1])
        models = {one.name: one.model for one in bed.models}
        return resemblance.distances(models, bed.plain, layout, num_prompts=settings.num_prompts, seed=settings.seed)

    def under_shifts(names: Sequence[str]) -> xr.Dataset:
        models = {label(one.name): under_one_cue(one.model) for one in bed.models}
        limits = {"most_examples": bed.lengths.usable_points - 1, "train_length": host.train_length}
        return grouped(
            shifts.shift_errors(models, host.measured_on, names, **limits, counts=settings.counts), bed.groups
        )

    found: dict[str, Callable[[], xr.Dataset]] = {
        errors.SINGLE_TASK.name: functools.partial(errors.one_task_errors, bed, settings)
    }
    if settings.shifts:
        found[shifts.SHIFTS.name] = functools.partial(
            under_shifts, shifts.checked_shifts(settings.shifts, host.measured_on)
        )
    if not bed.classes:
        found[context_use.INFLUENCE.name] = functools.partial(
            context_use.influences, bed.models, host.measured_on, settings
        )
    if not (bed.classes or bed.cue_dims):
        found[context_use.NEAREST_LEARNER.name] = nearest_learner
    return found


def _measurements(bed: Testbed, settings: EvaluateSettings) -> dict[str, Callable[[], xr.Dataset]]:
    """Returns, for each exhibit that applies, the function that measures its Dataset."""
    found: dict[str, Callable[[], xr.Dataset]] = {CONTINUAL.name: functools.partial(errors.table_errors, bed, settings)}
    for layout, exhibit in errors.SEQUENCES.items():
        # The paper's layout is about the one-layer theory, which real rows have beside their true labels already.
        if layout == "labelled" or not (bed.classes or bed.rows):
            found[exhibit.name] = functools.partial(errors.sequence_errors, bed, settings, layout)
    if bed.cue_dims:
        found[errors.CONTROLS.name] = functools.partial(errors.control_errors, bed, settings)
    if bed.host and not bed.rows:
        return found | _on_own_family(bed, bed.host, settings)
    if settings.shifts:
        raise InputError("--shifts changes how inputs are drawn, so it takes no --data.")
    return found


def _fitting_jobs(bed: Testbed, settings: EvaluateSettings, folder: Path) -> list[Job]:
    sections = {"calibrate": context_use.calibration_section, "surrogate": context_use.surrogate_section}
    wanted = {flag: section for flag, section in sections.items() if getattr(settings, flag)}
    if wanted and (len(bed.models) != 1 or len(bed.plain) > MAX_TASKS or bed.rows or bed.classes):
        raise InputError(
            f"--{min(wanted)} takes one --model for regression, with at most {MAX_TASKS} tasks and no --data."
        )
    return [
        Job(flag, functools.partial(section, bed, settings, folder), lambda same: same)
        for flag, section in wanted.items()
    ]


def compare_models(folder: Path, settings: EvaluateSettings) -> Path:
    """Measures the models on a user's rows, or on the tasks of the first whose training is known. Returns the page."""
    for name in settings.only or ():
        checks.one_of("--only", name, EXHIBITS)
    bed = testbed(settings)
    measure = _measurements(bed, settings)
    for name in set(settings.only or ()) - measure.keys():
        raise InputError(f"--only={name} does not apply to these models and flags. They have {', '.join(measure)}.")
    chosen = set(settings.only or measure)
    if settings.shifts:
        chosen.add(shifts.SHIFTS.name)
    jobs: list[Job] = [Job.of(exhibit, measure[name], folder) for name, exhibit in EXHIBITS.items() if name in chosen]
    jobs += _fitting_jobs(bed, settings, folder)
    for remark in bed.remarks:
        note(remark)
    fingerprints = {label(one.name): fingerprint(one.model, one.dims) for one in bed.models}
    subjects = [look.label for look in style.looks(bed.groups).values()] or ["the baselines"]
    title = f"Evaluation of {', '.join(subjects)}" + (f" on {Path(settings.data).name}" if settings.data else "")
    given = {name: value for name, value in as_json(settings).items() if value not in (None, False)}
    page = Page(
        title,
        [bed.introduction, *bed.remarks],
        given | {"num_tasks": len(bed.plain), "seed": settings.seed} | fingerprints,
    )
    with files.owned_folder(folder, "evaluate"):
        (folder / "index.html").unlink(missing_ok=True)
        more = {"fingerprints": fingerprints, "groups": bed.groups, "notes": bed.remarks}
        files.write_manifest(folder, "evaluate", as_json(settings), **more)
        write_as_ready(folder, page, jobs, in_threads=not any(one.is_function for one in bed.models))
    return folder / "index.html"
