"""The main job: run studies, and write their files, `claims.json` and one page."""

import dataclasses
import json
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import xarray as xr

from iccl_jax._src.base import checks
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.commands.catalog import STUDIES
from iccl_jax._src.harness.settings import ReportSettings
from iccl_jax._src.harness.study import Context, Study, recorded
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.report.exhibit import noted
from iccl_jax._src.report.page import Section, write_page
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import open_model

_STUDIES_FOR_TWO = 6


def _dataset(study: Study, context: Context) -> xr.Dataset:
    if study.run is None or (study.is_recorded and not context.settings.rerun_recorded):
        return noted(
            recorded(study.name),
            f"Recorded: these results ship with the package, and this run's settings play no part in them. "
            f"experiments/{study.name}.py makes them anew.",
        )
    settings = {name: value for name, value in as_json(context.settings).items() if name in study.flags}
    return study.run(context).assign_attrs(settings=json.dumps(settings))


def _section(name: str, context: Context) -> Section:
    note(f"{name}: {STUDIES[name].title}")
    return STUDIES[name].publish(_dataset(STUDIES[name], context), context.folder)


def _sections(names: Sequence[str], context: Context) -> list[Section]:
    """One process keeps only one CPU core busy, so a second takes the studies that do not measure `--model`."""
    is_worth_it = (
        jax.default_backend() == "cpu" and len(names) >= _STUDIES_FOR_TWO and not context.settings.rerun_recorded
    )
    apart = [name for name in names if is_worth_it and "model" not in STUDIES[name].flags]
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    try:
        started = {name: pool.submit(_section, name, Context(context.settings, context.folder)) for name in apart}
        done = {name: _section(name, context) for name in names if name not in started}
        done |= {name: _section(name, context) for name in reversed(apart) if started[name].cancel()}
        return [done[name] if name in done else started[name].result() for name in names]
    finally:
        pool.shutdown(cancel_futures=True)


def _introduction(context: Context) -> list[str]:
    setup = context.setup
    return [
        "A prompt that holds several tasks makes a transformer learn continually without changing a weight. This page "
        "tests what Li, Ding and Hu (2026) and Lee (2025) claim about that. Sources without an author are Li et al.'s.",
        "Lines are closed forms for one layer of masked linear attention. Points are measurements on shared prompts, "
        f"with bars of one standard error: of that layer, of the model {context.settings.model} "
        f"({setup.stored.description}), and of least squares on all earlier points. The theory makes no promise for "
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
    context = Context(settings, folder)
    # Every mistake in the settings should show before any work is done.
    introduction, largest = _introduction(context), max(context.setup.examples)
    context.setup.tasks(context.setup.angle_geometry, settings.degrees[-1])
    if settings.standard_model is not None:
        open_model(settings.standard_model)
    for remark in context.setup.notes():
        note(remark)
    stored = as_json(settings) | {"only": chosen}
    used: dict[str, object] = {
        "dims": context.setup.dims,
        "train_length": context.setup.train_length,
        "largest_examples": largest,
    }
    used |= {
        "fixed_examples": context.setup.fixed_examples,
        "model_fingerprint": fingerprint(context.setup.stored.model, context.setup.dims),
    }
    with files.owned_folder(folder, "reproduce"):
        # An earlier run's verdicts must not outlive its manifest.
        for name in ("index.html", "claims.json"):
            (folder / name).unlink(missing_ok=True)
        files.write_manifest(folder, "reproduce", stored, used=used, notes=context.setup.notes())
        sections = _sections([name for name in STUDIES if name in chosen], context)
        claims = [dataclasses.asdict(claim) for section in sections for claim in section.claims]
        files.write_json(folder / "claims.json", claims)
        shown = stored | used | files.read_manifest(folder, "reproduce")["versions"]
        return write_page(folder, "In-context continual learning: which claims hold", introduction, sections, shown)
