"""`iccl evaluate`: trained models on the same prompts, with runs that differ only in their seed
grouped.
"""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xarray as xr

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
from iccl_jax._src.measure.datasets import as_exhibit
from iccl_jax._src.networks.architecture import NetworkFactory
from iccl_jax._src.report import style
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import grid_runs
from iccl_jax._src.storage.run_folder import RunFolder
from iccl_jax._src.tasks.own_sampler import checksums
from iccl_jax._src.tasks.samplers import SamplerFunction

PARTS = all_parts()


def _chosen_parts(testbed: Testbed, settings: EvaluateSettings) -> set[str]:
    possible = [name for name, part in PARTS.items() if part.applies(testbed)]
    for name in set(settings.only or ()) - set(possible):
        raise InputError(
            f"`only={name}` does not apply to these models and settings. They have "
            f"{', '.join(possible)}."
        )
    usual = [name for name in possible if PARTS[name].is_usual(testbed)]
    # On task sequences the other parts take long for a whole grid, and draw it as a tangle.
    chosen = set(settings.only or (["grid"] if testbed.grid and testbed.has_tasks else usual))
    for name in ("calibrate", "surrogate"):
        if getattr(settings, name):
            fits.require_fittable(testbed, name)
            chosen.add(name)
    return chosen | ({"shifts"} if settings.shifts else set())


def _page(testbed: Testbed, settings: EvaluateSettings, fingerprints: dict[str, str]) -> Page:
    subjects = [look.label for look in style.looks(testbed.groups).values()] or ["the baselines"]
    subjects = [Path(name).name for name in settings.model] if testbed.grid else subjects
    title = f"Evaluation of {', '.join(subjects)}" + (
        f" on {Path(settings.data).name}" if settings.data else ""
    )
    given = {name: value for name, value in as_json(settings).items() if value not in (None, False)}
    if testbed.has_tasks:
        given["num_tasks"] = len(testbed.tasks)
    else:
        given = {
            name: value
            for name, value in given.items()
            if name not in ("num_tasks", "examples", "num_probes")
        }
    shown = given | {"seed": settings.seed} | fingerprints
    return Page(title, [testbed.introduction, *testbed.remarks], shown)


def _keep_shifts(folder: RunFolder, shifts: list[str]) -> None:
    """They are one part, so a folder holds one choice of them."""
    if "shifts" in folder.finished_parts() and (earlier := folder.manifest()["shifts"]) != shifts:
        raise InputError(
            f"{folder.path} already has `shifts={','.join(earlier)}`. For others, use another "
            "`out`."
        )
    folder.record(shifts=shifts)


def _source_fingerprint(testbed: Testbed, settings: EvaluateSettings) -> dict[str, str]:
    if not testbed.has_tasks:
        return {
            "The sampler": " ".join(
                f"{value:.4f}" for value in checksums(testbed.sampler, testbed.points)
            )
        }
    return {
        settings.data or "The test tasks": repr(testbed.source)
        if testbed.has_family
        else digest(testbed.tasks)
    }


def compare_models(out: Path, settings: EvaluateSettings) -> Path:
    """Measures the models on the test tasks or on a user's rows, and returns the page."""
    for name in settings.only or ():
        checks.one_of("`only`", name, PARTS)
    testbed = open_testbed(settings)
    chosen = _chosen_parts(testbed, settings)
    for remark in testbed.remarks:
        note(remark)
    jobs: list[Job] = [
        Job.of(part.exhibit, functools.partial(part.measure, testbed), out)
        for part in PARTS.values()
    ]
    jobs += fits.fitting_jobs(testbed, out)
    fingerprints = {
        name: fingerprint(model, testbed.spec.dims or 0)
        for name, model in testbed.named_models.items()
    }
    folder = RunFolder(out, "evaluate")
    with folder.claimed(
        dataclasses.replace(settings, only=None),
        may_change=CHOICE_OF_PARTS,
        inputs=files.package_version() | fingerprints | _source_fingerprint(testbed, settings),
        fingerprints=fingerprints,
        groups=testbed.groups,
        notes=testbed.remarks,
    ):
        if testbed.shifts:
            _keep_shifts(folder, list(testbed.shifts))
        in_threads = not any(one.is_function for one in testbed.models)
        write_as_ready(
            folder, _page(testbed, settings, fingerprints), jobs, chosen, in_threads=in_threads
        )
    return out / "index.html"


def evaluate_grid(
    folder: str | os.PathLike,
    *,
    sampler: SamplerFunction | str | None = None,
    network: NetworkFactory | str | None = None,
    references: Sequence[str] = (),
    **settings: Any,
) -> xr.Dataset:
    """Measures every run of a grid on the same prompts, and returns what `iccl evaluate` writes as
    `grid.nc`.

    Args:
        folder: The `out` of `train_grid`.
        sampler: Your own prompts. By default task sequences from the family that the models were
            trained on.
        network: Your own network, if the models were trained with it.
        references: Further models to stand beside the grid, each as `--model` names one.
        settings: Any other flags of `iccl evaluate`, such as `points`, `num_tasks`, `examples` or
            `num_prompts`.

    Returns:
        With a sampler `error`, the mean over all points, and `last_error`; otherwise
        `generalization` and `final_error`, as means over the tasks. Each has the grid's settings as
        dimensions, and comes with `_ci95`, half the width of its 95% interval over seeds and
        prompts; `_by_seed`; and `_change_with_<setting>`, its paired difference from that setting's
        first value. `draw` draws it.

    Examples:
        >>> import iccl_jax as iccl
        >>> settings = iccl.TrainSettings(dims=2, layers=1, width=8, steps=2, recipe="garg")
        >>> _ = iccl.train_grid("grid", settings, {"learning_rate": [0.01, 0.1]})
        >>> iccl.evaluate_grid("grid", num_tasks=2, examples=1).final_error.dims
        ('learning_rate',)
    """
    if not grid_runs(os.fspath(folder)):
        raise InputError(f"{folder} holds no grid. Give the `out` of train_grid.")
    for name in settings.keys() - {field.name for field in dataclasses.fields(EvaluateSettings)}:
        raise InputError(f"iccl evaluate has no setting {name}.")
    if isinstance(settings.get("examples"), int):
        settings["examples"] = (settings["examples"],)
    models = (os.fspath(folder), *references)
    testbed = open_testbed(
        EvaluateSettings(model=models, sampler=sampler, network=network, **settings)
    )
    for remark in testbed.remarks:
        note(remark)
    return as_exhibit(PARTS["grid"].measure(testbed), "grid")
