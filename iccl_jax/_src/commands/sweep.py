"""`iccl sweep`."""

import argparse
from pathlib import Path

from iccl_jax._src.base.devices import Hosts, is_lead_host
from iccl_jax._src.commands.flags import add_flag_groups, add_flags, add_out, from_flags
from iccl_jax._src.sweeps.run import sweep
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.sweeps.store import NAME
from iccl_jax._src.tables.sources import TaskSource

EXAMPLE = (
    "iccl sweep --out=results/sweep --num_tasks=8 --geometry=drift --orders=all --degrees=0:90:15 "
    "--examples=1:20"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/sweep")
    add_flag_groups(parser, SweepSettings, {"your own table": TaskSource})
    parser.add_argument(
        "--chunk_size", type=int, metavar="", help="Orders at a time. It changes no value."
    )
    add_flags(parser.add_argument_group("several hosts"), Hosts)


def run(flags: argparse.Namespace) -> None:
    from_flags(Hosts, flags).join()
    dataset = sweep(flags.out, from_flags(SweepSettings, flags), chunk_size=flags.chunk_size)
    if is_lead_host():
        sizes = ", ".join(f"{name} {size:,}" for name, size in dataset.sizes.items())
        print(f"Wrote {Path(flags.out) / NAME} ({sizes}) and {Path(flags.out) / 'sweep.png'}")
