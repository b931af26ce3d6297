"""Runs that differ only in their seed, as one learner with a spread over seeds."""

import xarray as xr

from iccl_jax._src.report.results import along, seed_spread, summarized

# Each group's name, with those of its runs, which differ only in their seed.
Groups = dict[str, list[str]]


def grouped(measured: xr.Dataset, groups: Groups) -> xr.Dataset:
    """Adds `_seed_std`, the spread over a group's runs, and `_by_run`, each run's own mean."""
    runs = [name for members in groups.values() for name in members]
    everyone = groups | {name: [name] for name in measured.learner.values if name not in runs}
    members = [measured.sel(learner=names) for names in everyone.values()]
    dataset = summarized(along("learner", list(everyone), (group.mean("learner", skipna=False) for group in members)))
    spreads = (seed_spread(group, "learner") for group in members)
    by_run = measured.sel(learner=runs).mean("replicate").rename(learner="run")
    # A netCDF file cannot hold an empty dimension.
    extras = {"seed_std": along("learner", list(everyone), spreads)} | ({"by_run": by_run} if runs else {})
    return dataset.assign({f"{name}_{end}": part[name] for end, part in extras.items() for name in measured.data_vars})
