"""`iccl evaluate`: trained models on the same prompts, with runs that differ only in their seed grouped."""

import dataclasses
import functools
from pathlib import Path

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.commands.evaluation_page import fits
from iccl_jax._src.commands.evaluation_page.opening import open_testbed
from iccl_jax._src.commands.evaluation_page.part import all_parts
from iccl_jax._src.commands.evaluation_page.settings import CHOICE_OF_PARTS, EvaluateSettings
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.commands.publishing import Job, Page, write_as_ready
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.report import style
from iccl_jax._src.storage import files
from iccl_jax._src.storage.run_folder import RunFolder

PARTS = all_parts()


def _chosen_parts(testbed: Testbed, settings: EvaluateSettings) -> set[str]:
    possible = [name for name, part in PARTS.items() if part.applies(testbed)]
    for name in set(settings.only or ()) - set(possible):
        raise InputError(f"`only={name}` does not apply to these models and settings. They have {', '.join(possible)}.")
    chosen = set(settings.only or (name for name in possible if PARTS[name].is_usual))
    for name in ("calibrate", "surrogate"):
        if getattr(settings, name):
            fits.require_fittable(testbed, name)
            chosen.add(name)
    return chosen | ({"shifts"} if settings.shifts else set())


def _page(testbed: Testbed, settings: EvaluateSettings, fingerprints: dict[str, str]) -> Page:
    subjects = [look.label for look in style.looks(testbed.groups).values()] or ["the baselines"]
    title = f"Evaluation of {', '.join(subjects)}" + (f" on {Path(settings.data).name}" if settings.data else "")
    given = {name: value for name, value in as_json(settings).items() if value not in (None, False)}
    shown = given | {"num_tasks": len(testbed.tasks), "seed": settings.seed} | fingerprints
    return Page(title, [testbed.introduction, *testbed.remarks], shown)


def _keep_shifts(folder: RunFolder, shifts: list[str]) -> None:
    """They are one part, so a folder holds one choice of them."""
    if "shifts" in folder.finished_parts() and (earlier := folder.manifest()["shifts"]) != shifts:
        raise InputError(f"{folder.path} already has `shifts={','.join(earlier)}`. For others, use another `out`.")
    folder.record(shifts=shifts)


def compare_models(out: Path, settings: EvaluateSettings) -> Path:
    """Measures the models on the test tasks or on a user's rows, and returns the page."""
    for name in settings.only or ():
        checks.one_of("`only`", name, PARTS)
    testbed = open_testbed(settings)
    chosen = _chosen_parts(testbed, settings)
    for remark in testbed.remarks:
        note(remark)
    jobs: list[Job] = [Job.of(part.exhibit, functools.partial(part.measure, testbed), out) for part in PARTS.values()]
    jobs += fits.fitting_jobs(testbed, out)
    fingerprints = {name: fingerprint(model, testbed.tasks.dims) for name, model in testbed.named_models.items()}
    source = repr(testbed.source) if testbed.has_family else digest(testbed.tasks)
    folder = RunFolder(out, "evaluate")
    with folder.claimed(
        dataclasses.replace(settings, only=None),
        may_change=CHOICE_OF_PARTS,
        inputs=files.package_version() | fingerprints | {settings.data or "The test tasks": source},
        fingerprints=fingerprints,
        groups=testbed.groups,
        notes=testbed.remarks,
    ):
        if testbed.shifts:
            _keep_shifts(folder, list(testbed.shifts))
        in_threads = not any(one.is_function for one in testbed.models)
        write_as_ready(folder, _page(testbed, settings, fingerprints), jobs, chosen, in_threads=in_threads)
    return out / "index.html"
