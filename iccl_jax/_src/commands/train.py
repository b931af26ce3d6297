"""`iccl train`."""

import argparse
import functools
from pathlib import Path

from iccl_jax._src.base.devices import Hosts, is_lead_host
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import half_width
from iccl_jax._src.commands.flags import add_flags, from_flags, named_lists, parse_list
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.report.tables import with_error
from iccl_jax._src.storage import files, grids, logs
from iccl_jax._src.training.folders import Recording
from iccl_jax._src.training.grid import train_grid
from iccl_jax._src.training.monitor import HELD_OUT_PROMPTS
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.train import train, train_seeds

EXAMPLE = "iccl train --out=runs/d5 --dims=5 --points=11 --steps=1500"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", required=True, metavar="", help="The run's folder. The same command resumes it."
    )
    text = "Train these seeds together, such as 0:7, each in the folder seed_<n> of --out."
    parser.add_argument("--seeds", type=functools.partial(parse_list, int), metavar="", help=text)
    text = (
        "Train every value of a setting, as in --grid=layers=1,2,4. Repeat it for every "
        "combination of several."
    )
    parser.add_argument("--grid", metavar="", help=text, **named_lists(str))
    text = "Train only the share I/N of a grid's runs, as the job I, from 0, of an array of N."
    parser.add_argument("--share", metavar="", help=text)
    add_flags(parser, TrainSettings)
    add_flags(parser.add_argument_group("what is recorded"), Recording)
    add_flags(parser.add_argument_group("several hosts"), Hosts)


def _grid_values(texts: tuple[str, ...]) -> list[grids.Value]:
    """A value may be a range of numbers, such as 1:4."""
    values: list[grids.Value] = []
    for text in texts:
        ends = list(map(grids.read_value, text.split(":")))
        if len(ends) > 1 and all(isinstance(end, int | float) for end in ends):
            try:
                values += parse_list(float, text)
            except argparse.ArgumentTypeError as error:
                raise InputError(f"--grid: {error}.") from error
        else:
            values.append(grids.read_value(text))
    return values


def run(flags: argparse.Namespace) -> None:
    from_flags(Hosts, flags).join()
    folder = files.local_path(flags.out)
    settings = from_flags(TrainSettings, flags)
    recording = from_flags(Recording, flags)
    if flags.grid is not None:
        grid = {name: _grid_values(texts) for name, texts in flags.grid.items()}
        cells = train_grid(folder, settings, grid, flags.seeds, recording, share=flags.share)
        if is_lead_host():
            print(f"{sum(map(len, cells.values()))} models of {len(cells)} cells are in {folder}.")
            print(f"Compare them with: iccl evaluate --model={folder}{_own_code(settings)}")
        return
    if flags.share is not None:
        raise InputError("--share needs a --grid.")
    if flags.seeds is None:
        models = {folder: train(folder, settings, recording)}
    else:
        trained = train_seeds(folder, settings, flags.seeds, recording)
        models = {folder / f"seed_{seed}": model for seed, model in trained.items()}
    if is_lead_host():
        for own_folder, model in models.items():
            print(f"The model is in {own_folder}.")
            _print_errors(
                own_folder, model, is_per_dimension=settings.sampler is None and not model.classes
            )


def _own_code(settings: TrainSettings) -> str:
    """The flags that must be given again, as no stored file names code."""
    given = {"sampler": settings.sampler, "network": settings.network}
    return "".join(f" --{name}={value}" for name, value in given.items() if ".py:" in str(value))


def _print_errors(folder: Path, model: TrainedModel, *, is_per_dimension: bool) -> None:
    name = "MSE/d" if is_per_dimension else model.architecture.label.loss_name
    divisor = model.dims if is_per_dimension else 1
    try:
        log = logs.EVALUATION.read(folder)
    except logs.UnreadableLogError as error:
        note(str(error))
        return
    print("On held-out prompts, with a 95% interval:")
    for _, row in log[log.step == log.step.max()].iterrows():
        shown = with_error(
            row.error / divisor, half_width(row.error_se, HELD_OUT_PROMPTS) / divisor, 4
        )
        print(f"  {name} after {row.examples:.0f} examples: {shown}")
