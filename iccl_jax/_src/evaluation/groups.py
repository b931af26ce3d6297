"""Runs that differ only in their seed, as one learner with a spread over seeds."""

import xarray as xr

from iccl_jax._src.report.results import along, summarized

# Each group's name, with those of its runs, which differ only in their seed.
Groups = dict[str, list[str]]


def grouped(measured: xr.Dataset, groups: Groups) -> xr.Dataset:
    """Summarises each group's runs as its seeds. Adds `_by_run`, each run's own mean."""
    runs = [name for members in groups.values() for name in members]
    everyone = groups | {name: [name] for name in measured.learner.values if name not in runs}

    def summary(members: list[str]) -> xr.Dataset:
        seeds = measured.sel(learner=members).drop_vars("learner").rename(learner="seed")
        # Groups differ in size, so only the mean of their replicates fits one array.
        return summarized(seeds).mean("seed", skipna=False)

    dataset = along("learner", list(everyone), map(summary, everyone.values()))
    # A netCDF file cannot hold an empty dimension.
    if not runs:
        return dataset
    by_run = measured.sel(learner=runs).mean("replicate", skipna=False).rename(learner="run")
    return dataset.assign({f"{name}_by_run": by_run[name] for name in measured.data_vars})
