"""The main job: run studies, and write their files, `claims.json` and one page."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from iccl_jax._src.base import checks
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.commands.catalog import EMPHASIS, STUDIES
from iccl_jax._src.commands.publishing import Job, Page, write_as_ready
from iccl_jax._src.harness.settings import ReportSettings
from iccl_jax._src.harness.setup import Setup
from iccl_jax._src.harness.study import Context, Study
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.report.page import Section
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import load_model


def _introduction(setup: Setup) -> list[str]:
    return [
        "A transformer can learn a task from the examples in its prompt, without changing a weight. Give it several "
        "tasks in a row, and it forgets. This page measures that, and tests what Li, Ding and Hu (2026) and Lee (2025) "
        "claim about it. Generalization is a task's error right after its own examples, and the final error is its "
        "error at the end of the prompt. A cue is a tag on each input that says which task it belongs to.",
        "Black lines are closed forms for one layer of masked linear attention. Markers are measurements on shared "
        f"prompts, with bars of one standard error: of that layer, of the model {setup.settings.model} "
        f"({setup.stored.model.description}), and of least squares on all earlier points. The theory makes no "
        "promise for the last two.",
        "The paper leaves each past query in the prompt with the label 0. The layer ignores such a point, but GPT-2 "
        "reads it as data, so GPT-2 is shown both in that layout and with true labels. Least squares is left out "
        "within three points of d, where its error has tails too heavy for a mean.",
        f"The paper gives neither d nor N. The values d = {setup.dims} and N = {setup.train_length:g} are ours. Errors "
        f"are not divided by d: predicting 0 costs {setup.dims}.",
        *setup.notes(),
    ]


def _finished_before(earlier: Mapping[str, Any] | None, manifest: Mapping[str, Any]) -> list[str]:
    """Returns the studies that a stopped run of the same settings, models and libraries had finished."""
    same = {**manifest, "versions": files.versions()}
    if earlier is None or any(earlier.get(name) != value for name, value in same.items()):
        return []
    finished = earlier.get("finished", [])
    return finished if set(finished) != set(manifest["settings"]["only"]) else []


def _job(study: Study, context: Context, finished: Collection[str]) -> Job:
    path = context.folder / f"{study.name}.nc"
    if study.name in finished and path.exists():
        return Job.of(study, functools.partial(xr.load_dataset, path, engine="scipy"), context.folder, is_at_hand=True)
    is_at_hand = study.is_read(context.settings)
    return Job.of(study, functools.partial(study.dataset, context), context.folder, is_at_hand)


def reproduce(folder: Path, settings: ReportSettings, only: Sequence[str] | None = None) -> Path:
    """Runs the studies named in `only`, or all, and returns the page's path. A stopped run goes on where it was."""
    chosen = [checks.one_of("--only", name, STUDIES) for name in only or STUDIES]
    context = Context.of(settings, folder)
    setup = context.setup
    # Every mistake in the settings should show before any work is done.
    introduction, largest = _introduction(setup), max(setup.examples)
    setup.tasks(setup.angle_geometry, settings.degrees[-1])
    used: dict[str, object] = {
        "dims": setup.dims,
        "train_length": setup.train_length,
        "largest_examples": largest,
        "fixed_examples": setup.fixed_examples,
        "model_fingerprint": fingerprint(setup.stored.model, setup.dims),
    }
    if settings.standard_model is not None:
        used["standard_model_fingerprint"] = digest(load_model(settings.standard_model).params)
    for remark in setup.notes():
        note(remark)

    stored = as_json(settings) | {"only": chosen}
    manifest = {"settings": stored, "used": used, "notes": setup.notes()}
    page = Page("When a prompt holds several tasks", introduction, stored | used | files.versions(), EMPHASIS)
    with files.owned_folder(folder, "reproduce") as earlier:
        if finished := _finished_before(earlier, manifest):
            note(f"Resuming {folder}: {len(finished)} of {len(set(chosen))} studies are done.")
        # An earlier run's verdicts must not outlive its manifest.
        for name in ("index.html", "claims.json"):
            (folder / name).unlink(missing_ok=True)

        def record(sections: Sequence[Section]) -> None:
            names = sorted({*finished, *(section.name for section in sections)})
            files.write_manifest(folder, "reproduce", stored, used=used, notes=setup.notes(), finished=names)
            claims = [dataclasses.asdict(claim) for section in sections for claim in section.claims]
            files.write_json(folder / "claims.json", claims)

        jobs = [_job(study, context, finished) for name, study in STUDIES.items() if name in chosen]
        # Training and language models take every core, and must hear a Ctrl-C.
        in_threads = not (settings.rerun_recorded or setup.stored.is_function)
        write_as_ready(folder, page, jobs, in_threads=in_threads, record=record)
    return folder / "index.html"
