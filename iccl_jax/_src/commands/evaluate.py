"""`iccl evaluate`."""

import argparse

from iccl_jax._src.commands.evaluation_page.command import PARTS, compare_models
from iccl_jax._src.commands.evaluation_page.settings import EvaluateSettings
from iccl_jax._src.commands.flags import add_flag_groups, add_out, from_flags
from iccl_jax._src.measure.sampling import Sampling
from iccl_jax._src.storage import files
from iccl_jax._src.tables.preparation import Preparation

EXAMPLE = "iccl evaluate --model=runs/seeds --out=results/seeds --num_tasks=3 --examples=1:10"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/evaluation")
    add_flag_groups(
        parser, EvaluateSettings, {"the prompts": Sampling, "your own table": Preparation}
    )
    listing = "".join(f"  {name:<20}{part.exhibit.title}\n" for name, part in PARTS.items())
    parser.epilog = f"parts:\n{listing}\n{parser.epilog}"


def run(flags: argparse.Namespace) -> None:
    print(
        f"Open {compare_models(files.local_path(flags.out), from_flags(EvaluateSettings, flags))}"
    )
