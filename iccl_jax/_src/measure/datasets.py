"""The conventions of a measurement's Dataset.

A measured quantity `q` comes with `q_se`, its standard error, and `q_replicates`, from which claims
are judged. A mean over seeds has both the seeds' and the prompts' error in `q_se`. Few seeds widen
its 95% interval beyond what that suggests, so it also has `q_ci95`, half that interval's width.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base.statistics import REPLICATES, SeedErrors, half_width, standard_error
from iccl_jax._src.storage.files import FORMAT_VERSION


def _over_seeds(name: str, values: xr.DataArray) -> dict[str, xr.DataArray]:
    values = values.transpose("seed", "replicate", ...)
    by_seed = values.mean("replicate", skipna=False)
    mean = by_seed.mean("seed", skipna=False)
    errors = SeedErrors.of(values)
    spread = (
        errors.of_seeds * errors.seeds**0.5 if errors.seeds > 1 else np.full(mean.shape, np.nan)
    )
    return {
        name: mean,
        f"{name}_se": mean.copy(data=errors.standard_error),
        f"{name}_ci95": mean.copy(data=errors.half_width()),
        f"{name}_seed_std": mean.copy(data=spread),
    }


def summarized(replicates: xr.Dataset) -> xr.Dataset:
    """Returns every variable as its mean over `replicate` and any `seed`, its error, and its
    replicates.
    """
    variables: dict[str, xr.DataArray] = {}
    for name, values in replicates.data_vars.items():
        if "seed" in values.dims:
            variables |= _over_seeds(str(name), values)
        else:
            mean = variables[f"{name}"] = values.mean("replicate", skipna=False)
            variables[f"{name}_se"] = mean.copy(
                data=standard_error(values, values.get_axis_num("replicate"))
            )
        variables[f"{name}_replicates"] = values.astype(np.float32)
    return xr.Dataset(variables)


def ratio(numerator: xr.DataArray, denominator: xr.DataArray) -> xr.DataArray:
    """Returns the ratio of two means as replicates, linearised so that their spread is its standard
    error.
    """
    mean = denominator.mean("replicate", skipna=False)
    value = numerator.mean("replicate", skipna=False) / mean
    return value + (numerator - value * denominator) / mean


def ci95(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """Returns half the width of a quantity's 95% interval, which every bar and every ± shows."""
    if f"{name}_ci95" in dataset:
        return dataset[f"{name}_ci95"]
    return dataset[f"{name}_se"] * half_width(1.0, dataset.sizes.get("replicate", REPLICATES))


def with_seed_intervals(dataset: xr.Dataset) -> xr.Dataset:
    """Migrates a file of version 0.2, whose `_se` held only the prompts' error beside
    `_seed_std`.
    """

    def seeds_of(learner: str) -> int:
        stated = re.search(r"\((\d+) seeds\)$", learner)
        runs = sum(run.startswith(f"{learner}, seed ") for run in np.ravel(dataset.get("run", [])))
        return dataset.sizes.get("seed") or (int(stated[1]) if stated else max(runs, 2))

    names = (
        str(name).removesuffix("_seed_std") for name in dataset if str(name).endswith("_seed_std")
    )
    for name in [name for name in names if f"{name}_ci95" not in dataset]:
        factors = [
            half_width(seeds**-0.5, seeds) for seeds in map(seeds_of, dataset.learner.values)
        ]
        of_seeds = dataset[f"{name}_seed_std"].fillna(0) * xr.DataArray(factors, dims="learner")
        dataset = dataset.assign({f"{name}_ci95": np.hypot(ci95(dataset, name), of_seeds)})
    return dataset


def along(dim: str, values: Iterable[Any], parts: Iterable[xr.Dataset]) -> xr.Dataset:
    """Joins Datasets along a new dimension, which gets `values` as its coordinate."""
    return xr.concat(list(parts), dim, join="outer").assign_coords({dim: list(values)})


def notes_of(dataset: xr.Dataset) -> list[str]:
    return json.loads(dataset.attrs.get("notes", "[]"))


def noted(dataset: xr.Dataset, *notes: str) -> xr.Dataset:
    """Adds remarks that the page shows above the figure."""
    return dataset.assign_attrs(notes=json.dumps([*notes_of(dataset), *notes]))


def as_exhibit(dataset: xr.Dataset, name: str) -> xr.Dataset:
    """Marks a public call's result as the exhibit that `draw` is to make of it, with the user's own
    names.
    """
    return dataset.assign_attrs(study=name, format_version=FORMAT_VERSION, names="as given")
