"""The main job: run studies, and write their files, `claims.json` and one page."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from iccl_jax._src.base import checks
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.commands.catalog import STUDIES
from iccl_jax._src.commands.publishing import Job, Page, write_as_ready
from iccl_jax._src.harness.settings import ReportSettings
from iccl_jax._src.harness.setup import Setup
from iccl_jax._src.harness.study import Context
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import open_model


def _introduction(setup: Setup) -> list[str]:
    return [
        "A prompt that holds several tasks makes a transformer learn continually without changing a weight. This page "
        "tests what Li, Ding and Hu (2026) and Lee (2025) claim about that. Sources without an author are Li et al.'s.",
        "Lines are closed forms for one layer of masked linear attention. Points are measurements on shared prompts, "
        f"with bars of one standard error: of that layer, of the model {setup.settings.model} "
        f"({setup.stored.model.description}), and of least squares on all earlier points. The theory makes no promise for "
        "the last two.",
        "The paper leaves each past query in the prompt with the label 0. The layer ignores such a point, but GPT-2 "
        "reads it as data, so GPT-2 is shown both in that layout and with true labels. Least squares is left out "
        "within three points of d, where its error has tails too heavy for a mean.",
        f"The paper gives neither d nor N. The values d = {setup.dims} and N = {setup.train_length:g} are ours. Errors "
        f"are not divided by d: predicting 0 costs {setup.dims}.",
        *setup.notes(),
    ]


def reproduce(folder: Path, settings: ReportSettings, only: Sequence[str] | None = None) -> Path:
    """Runs the studies named in `only`, or all, and returns the page's path."""
    chosen = [checks.one_of("--only", name, STUDIES) for name in only or STUDIES]
    context = Context.of(settings, folder)
    setup = context.setup
    # Every mistake in the settings should show before any work is done.
    introduction, largest = _introduction(setup), max(setup.examples)
    setup.tasks(setup.angle_geometry, settings.degrees[-1])
    if settings.standard_model is not None:
        open_model(settings.standard_model)
    for remark in setup.notes():
        note(remark)
    stored = as_json(settings) | {"only": chosen}
    used: dict[str, object] = {
        "dims": setup.dims,
        "train_length": setup.train_length,
        "largest_examples": largest,
    }
    used |= {
        "fixed_examples": setup.fixed_examples,
        "model_fingerprint": fingerprint(setup.stored.model, setup.dims),
    }
    with files.owned_folder(folder, "reproduce"):
        # An earlier run's verdicts must not outlive its manifest.
        for name in ("index.html", "claims.json"):
            (folder / name).unlink(missing_ok=True)
        files.write_manifest(folder, "reproduce", stored, used=used, notes=setup.notes())
        page = Page("In-context continual learning: which claims hold", introduction, stored | used | files.versions())
        studies = [study for name, study in STUDIES.items() if name in chosen]
        jobs = [Job.of(study, functools.partial(study.dataset, context), folder) for study in studies]
        sections = write_as_ready(folder, page, jobs)
        files.write_json(
            folder / "claims.json", [dataclasses.asdict(claim) for one in sections for claim in one.claims]
        )
    return folder / "index.html"
