"""`iccl sweep`."""

import argparse
from pathlib import Path

from iccl_jax._src.base.devices import Hosts, is_lead_host
from iccl_jax._src.cli.flags import add_flags, add_out, from_flags
from iccl_jax._src.sweeps.run import sweep
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.sweeps.store import NAME

EXAMPLE = "iccl sweep --out=results/sweep --num_tasks=8 --geometry=drift --orders=all --degrees=0:90:15 --examples=1:20"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_out(parser, "results/sweep")
    add_flags(parser, SweepSettings)
    parser.add_argument("--chunk_size", type=int, metavar="", help="Orders at a time. It changes no value.")
    add_flags(parser, Hosts)


def run(flags: argparse.Namespace) -> None:
    from_flags(Hosts, flags).join()
    dataset = sweep(flags.out, from_flags(SweepSettings, flags), chunk_size=flags.chunk_size)
    if is_lead_host():
        sizes = ", ".join(f"{name} {size:,}" for name, size in dataset.sizes.items())
        print(f"Wrote {Path(flags.out) / NAME} ({sizes}) and {Path(flags.out) / 'sweep.png'}")
