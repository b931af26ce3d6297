"""`iccl reproduce`, and the binary of a single study."""

import argparse
import collections
import dataclasses
import functools
from collections.abc import Sequence

from iccl_jax._src.cli.flags import Parser, add_flags, add_out, from_flags, parse_list, run_with_flags
from iccl_jax._src.commands.catalog import STUDIES
from iccl_jax._src.commands.reproduce import reproduce
from iccl_jax._src.harness.settings import ReportSettings
from iccl_jax._src.storage import files

EXAMPLE = "iccl reproduce --out=results/report --only=context_length,order"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/report")
    names = functools.partial(parse_list, str)
    parser.add_argument("--only", type=names, metavar="", help=f"Some of the studies: {', '.join(STUDIES)}.")
    add_flags(parser, ReportSettings)


def _report(out: str, settings: ReportSettings, only: Sequence[str] | None) -> None:
    page = reproduce(files.local_path(out), settings, only)
    counts = collections.Counter(claim["verdict"] for claim in files.read_json(page.with_name("claims.json")))
    print(f"Verdicts: {counts['holds']} hold, {counts['fails']} fail, {counts['inconclusive']} inconclusive.")
    print(f"Open {page}")


def run(flags: argparse.Namespace) -> None:
    _report(flags.out, from_flags(ReportSettings, flags), flags.only)


def run_study(name: str, arguments: Sequence[str]) -> None:
    parser = Parser(prog=f"experiments/{name}.py", usage="%(prog)s [flags]", description=STUDIES[name].title)
    add_out(parser, f"results/{name}")
    add_flags(parser, ReportSettings, only=STUDIES[name].flags)

    def run_alone(flags: argparse.Namespace) -> None:
        _report(flags.out, dataclasses.replace(from_flags(ReportSettings, flags), rerun_recorded=True), [name])

    parser.set_defaults(run=run_alone)
    run_with_flags(parser, arguments)
