"""`iccl reproduce`, and the binary of a single study."""

import argparse
import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from iccl_jax._src.base import checks
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.commands.flags import (
    Parser,
    add_flags,
    add_out,
    from_flags,
    parse_list,
    run_with_flags,
)
from iccl_jax._src.commands.publishing import Job, Page, write_as_ready
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.storage import files
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.storage.run_folder import RunFolder
from iccl_jax._src.studies.catalog import EMPHASIS, STUDIES
from iccl_jax._src.studies.settings import ReportSettings
from iccl_jax._src.studies.setup import Setup
from iccl_jax._src.studies.study import Context

EXAMPLE = "iccl reproduce --out=results/report --only=context_length,order"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/report")
    names = functools.partial(parse_list, str)
    parser.add_argument(
        "--only", type=names, metavar="", help=f"Some of the studies: {', '.join(STUDIES)}."
    )
    add_flags(parser, ReportSettings)


def _introduction(setup: Setup) -> list[str]:
    return [
        "A transformer can learn a task from the examples in its prompt, without changing a "
        "weight. Give it several tasks in a row, and it forgets. This page measures that, and "
        "tests what Li, Ding and Hu (2026) and Lee (2025) claim about it. Generalization is a "
        "task's error right after its own examples, and the final error is its error at the end "
        "of the prompt. A cue is a tag on each input that says which task it belongs to.",
        "Black lines are closed forms for one layer of masked linear attention. Markers are "
        "measurements on shared prompts, with bars of their 95% intervals: of that layer, of the "
        f"model {setup.settings.model} ({setup.stored.model.description}), and of least squares "
        "on all earlier points. The theory makes no promise for the last two.",
        "The paper leaves each past query in the prompt with the label 0. The layer ignores such "
        "a point, but GPT-2 reads it as data, so GPT-2 is shown both in that layout and with true "
        "labels. Least squares is left out within three points of d, where its error has tails "
        "too heavy for a mean.",
        f"The paper gives neither d nor N. The values d = {setup.dims} and N = "
        f"{setup.train_length:g} are ours. Errors are not divided by d: predicting 0 costs "
        f"{setup.dims}.",
        *setup.notes(),
    ]


def reproduce(folder: Path, settings: ReportSettings, only: Sequence[str] | None = None) -> Path:
    """Runs the studies named in `only`, or all, and returns the page's path.

    The page keeps what earlier runs made.
    """
    chosen = [checks.one_of("`only`", name, STUDIES) for name in only or STUDIES]
    context = Context.of(settings, folder)
    setup = context.setup
    # Every mistake in the settings should show before any work is done.
    introduction = _introduction(setup)
    largest = max(setup.examples)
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

    shown = as_json(settings) | used | files.versions()
    page = Page("When a prompt holds several tasks", introduction, shown, EMPHASIS, has_claims=True)
    jobs = [
        Job.of(
            study,
            functools.partial(study.dataset, context),
            folder,
            is_at_hand=study.is_read(settings),
        )
        for study in STUDIES.values()
    ]
    inputs = {name: str(value) for name, value in used.items() if name.endswith("fingerprint")}
    run_folder = RunFolder(folder, "reproduce")
    with run_folder.claimed(
        settings, inputs=files.package_version() | inputs, used=used, notes=setup.notes()
    ):
        # Training and language models take every core, and must hear a Ctrl-C.
        in_threads = not (settings.rerun_recorded or setup.stored.is_function)
        write_as_ready(run_folder, page, jobs, chosen, in_threads=in_threads)
    return folder / "index.html"


def _report(out: str, settings: ReportSettings, only: Sequence[str] | None) -> None:
    page = reproduce(files.local_path(out), settings, only)
    counts = collections.Counter(
        claim["verdict"] for claim in files.read_json(page.with_name("claims.json"))
    )
    print(
        f"Verdicts: {counts['holds']} hold, {counts['fails']} fail, {counts['inconclusive']} "
        "inconclusive."
    )
    print(f"Open {page}")


def run(flags: argparse.Namespace) -> None:
    _report(flags.out, from_flags(ReportSettings, flags), flags.only)


def run_study(name: str, arguments: Sequence[str]) -> None:
    parser = Parser(
        prog=f"experiments/{name}.py", usage="%(prog)s [flags]", description=STUDIES[name].title
    )
    add_out(parser, f"results/{name}")
    add_flags(parser, ReportSettings, only=STUDIES[name].flags)

    def run_alone(flags: argparse.Namespace) -> None:
        _report(
            flags.out,
            dataclasses.replace(from_flags(ReportSettings, flags), rerun_recorded=True),
            [name],
        )

    parser.set_defaults(run=run_alone)
    run_with_flags(parser, arguments)
