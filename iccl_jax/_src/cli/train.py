"""`iccl train`."""

import argparse
from pathlib import Path

from iccl_jax._src.base.devices import Hosts, is_lead_host
from iccl_jax._src.base.progress import note
from iccl_jax._src.cli.flags import add_flags, from_flags
from iccl_jax._src.storage import files, logs
from iccl_jax._src.training.loop import train
from iccl_jax._src.training.run_folder import Recording
from iccl_jax._src.training.settings import TrainSettings

EXAMPLE = "iccl train --out=runs/d5 --dims=5 --points=11 --steps=1500"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="", help="The run's folder. The same command resumes it.")
    for settings_class in (TrainSettings, Recording, Hosts):
        add_flags(parser, settings_class)


def run(flags: argparse.Namespace) -> None:
    from_flags(Hosts, flags).join()
    folder = files.local_path(flags.out)
    model = train(folder, from_flags(TrainSettings, flags), from_flags(Recording, flags))
    if is_lead_host():
        print(f"The model is in {folder}.")
        _print_errors(folder, model.dims)


def _print_errors(folder: Path, dims: int) -> None:
    try:
        log = logs.EVALUATION.read(folder)
    except logs.UnreadableLogError as error:
        note(str(error))
        return
    print("On held-out prompts:")
    for _, row in log[log.step == log.step.max()].iterrows():
        print(f"  MSE/d after {row.examples:.0f} examples: {row.error / dims:.4f} ± {row.error_se / dims:.4f}")
