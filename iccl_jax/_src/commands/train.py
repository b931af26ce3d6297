"""`iccl train`."""

import argparse
import functools
from pathlib import Path

from iccl_jax._src.base.devices import Hosts, is_lead_host
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import half_width
from iccl_jax._src.commands.flags import add_flags, from_flags, parse_list
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.report.tables import with_error
from iccl_jax._src.storage import files, logs
from iccl_jax._src.training.loop import train, train_seeds
from iccl_jax._src.training.monitor import HELD_OUT_PROMPTS
from iccl_jax._src.training.run_folder import Recording
from iccl_jax._src.training.settings import TrainSettings

EXAMPLE = "iccl train --out=runs/d5 --dims=5 --points=11 --steps=1500"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="", help="The run's folder. The same command resumes it.")
    text = "Train these seeds together, such as 0:7, each in the folder seed_<n> of --out."
    parser.add_argument("--seeds", type=functools.partial(parse_list, int), metavar="", help=text)
    for settings_class in (TrainSettings, Recording, Hosts):
        add_flags(parser, settings_class)


def run(flags: argparse.Namespace) -> None:
    from_flags(Hosts, flags).join()
    folder = files.local_path(flags.out)
    settings, recording = from_flags(TrainSettings, flags), from_flags(Recording, flags)
    if flags.seeds is None:
        models = {folder: train(folder, settings, recording)}
    else:
        trained = train_seeds(folder, settings, flags.seeds, recording)
        models = {folder / f"seed_{seed}": model for seed, model in trained.items()}
    if is_lead_host():
        for own_folder, model in models.items():
            print(f"The model is in {own_folder}.")
            _print_errors(own_folder, model)


def _print_errors(folder: Path, model: TrainedModel) -> None:
    name, dims = ("Log-loss", 1) if model.classes else ("MSE/d", model.dims)
    try:
        log = logs.EVALUATION.read(folder)
    except logs.UnreadableLogError as error:
        note(str(error))
        return
    print("On held-out prompts, with a 95% interval:")
    for _, row in log[log.step == log.step.max()].iterrows():
        shown = with_error(row.error / dims, half_width(row.error_se, HELD_OUT_PROMPTS) / dims, 4)
        print(f"  {name} after {row.examples:.0f} examples: {shown}")
