"""Runs that differ only in their seed, as one learner with a spread over seeds."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.datasets import along, summarized

# Each group's name, with those of its runs, which differ only in their seed.
Groups: TypeAlias = dict[str, list[str]]
# One learner for each seed: a list, or what `train_seeds` returns.
Seeds: TypeAlias = Sequence[Learner] | Mapping[int, Learner]


def runs_of(learners: Mapping[str, Any]) -> tuple[dict[str, Any], Groups]:
    """Returns every seed's learner under a name of its own, and which of them belong together."""
    if (
        not isinstance(learners, Mapping)
        or not learners
        or not all(isinstance(name, str) for name in learners)
    ):
        raise InputError(
            "learners must map at least one name, a string, to a learner, as in {'mine': learner}."
        )
    runs: dict[str, Any] = {}
    groups: Groups = {}
    for name, given in learners.items():
        seeds = dict(enumerate(given)) if isinstance(given, list | tuple) else given
        own = (
            {f"{name}, seed {n}": one for n, one in seeds.items()}
            if isinstance(seeds, Mapping)
            else {name: given}
        )
        if not own or own.keys() & runs.keys():
            raise InputError(
                f"{name!r} must have at least one learner, and a name that no other's seed has."
            )
        runs |= own
        groups[name] = list(own)
    return runs, groups


def has_seeds(groups: Groups) -> bool:
    return any(members != [name] for name, members in groups.items())


def summarized_by_group(measured: xr.Dataset, groups: Groups) -> xr.Dataset:
    """`grouped`, but without the variables that concern seeds where no learner has any."""
    return grouped(measured, groups) if has_seeds(groups) else summarized(measured)


def grouped(measured: xr.Dataset, groups: Groups, *, keeps_runs: bool = False) -> xr.Dataset:
    """Summarises each group's runs as its seeds.

    Adds `_by_run`, each run's own mean, and perhaps its replicates.
    """
    runs = [name for members in groups.values() for name in members]
    everyone = groups | {name: [name] for name in measured.learner.values if name not in runs}

    def summary(members: list[str]) -> xr.Dataset:
        seeds = measured.sel(learner=members).drop_vars("learner").rename(learner="seed")
        # Groups differ in size, so only the mean of their replicates fits one array.
        return summarized(seeds).mean("seed", skipna=False)

    dataset = along("learner", list(everyone), map(summary, everyone.values())).assign_attrs(
        measured.attrs
    )
    # A netCDF file cannot hold an empty dimension.
    if not runs:
        return dataset
    by_run = measured.sel(learner=runs).rename(learner="run")
    for name, values in by_run.items():
        dataset[f"{name}_by_run"] = values.mean("replicate", skipna=False)
        if keeps_runs:
            dataset[f"{name}_by_run_replicates"] = values.astype(np.float32)
    return dataset


def seeds_of(dataset: xr.Dataset, name: str, learner: str) -> xr.DataArray:
    """Returns a group's replicates with a dimension `seed`, from a Dataset that kept its runs."""
    runs = [run for run in dataset.run.values if run.startswith(f"{learner}, seed ")]
    return dataset[f"{name}_by_run_replicates"].sel(run=runs).drop_vars("run").rename(run="seed")


def members_of(learner: Learner | Seeds) -> list[Learner]:
    """For a measurement of one learner, which may be a group of seeds."""
    return list(runs_of({"learner": learner})[0].values())


def over_seeds(replicates: Sequence[xr.Dataset]) -> xr.Dataset:
    """Summarises the replicates of one learner's seeds, all measured on the same prompts."""
    if len(replicates) == 1:
        return summarized(replicates[0])
    return summarized(along("seed", range(len(replicates)), replicates))
