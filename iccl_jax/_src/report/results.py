"""A study's Dataset: its conventions, and its files.

A measured quantity `q` comes with `q_se`, its standard error, and `q_replicates`, from which claims are judged. A mean
over seeds has both the seeds' and the prompts' error in `q_se`. Few seeds widen its 95% interval beyond what that
suggests, so it also has `q_ci95`, half that interval's width.
"""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.statistics import REPLICATES, SeedErrors, half_width, standard_error
from iccl_jax._src.storage import files


def _over_seeds(name: str, values: xr.DataArray) -> dict[str, xr.DataArray]:
    values = values.transpose("seed", "replicate", ...)
    by_seed = values.mean("replicate", skipna=False)
    mean, errors = by_seed.mean("seed", skipna=False), SeedErrors.of(values)
    spread = errors.of_seeds * errors.seeds**0.5 if errors.seeds > 1 else np.full(mean.shape, np.nan)
    return {
        name: mean,
        f"{name}_se": mean.copy(data=errors.standard_error),
        f"{name}_ci95": mean.copy(data=errors.half_width()),
        f"{name}_seed_std": mean.copy(data=spread),
    }


def summarized(replicates: xr.Dataset) -> xr.Dataset:
    """Returns every variable as its mean over `replicate` and any `seed`, its error, and its replicates."""
    variables: dict[str, xr.DataArray] = {}
    for name, values in replicates.data_vars.items():
        if "seed" in values.dims:
            variables |= _over_seeds(str(name), values)
        else:
            mean = variables[f"{name}"] = values.mean("replicate", skipna=False)
            variables[f"{name}_se"] = mean.copy(data=standard_error(values, values.get_axis_num("replicate")))
        variables[f"{name}_replicates"] = values.astype(np.float32)
    return xr.Dataset(variables)


def ci95(dataset: xr.Dataset, name: str) -> xr.DataArray:
    """Returns half the width of a quantity's 95% interval, which every bar and every ± shows."""
    if f"{name}_ci95" in dataset:
        return dataset[f"{name}_ci95"]
    return dataset[f"{name}_se"] * half_width(1.0, dataset.sizes.get("replicate", REPLICATES))


def with_seed_intervals(dataset: xr.Dataset) -> xr.Dataset:
    """Migrates a file of version 0.2, whose `_se` held only the prompts' error beside `_seed_std`."""

    def seeds_of(learner: str) -> int:
        stated = re.search(r"\((\d+) seeds\)$", learner)
        runs = sum(run.startswith(f"{learner}, seed ") for run in np.ravel(dataset.get("run", [])))
        return dataset.sizes.get("seed") or (int(stated[1]) if stated else max(runs, 2))

    names = (str(name).removesuffix("_seed_std") for name in dataset if str(name).endswith("_seed_std"))
    for name in [name for name in names if f"{name}_ci95" not in dataset]:
        factors = [half_width(seeds**-0.5, seeds) for seeds in map(seeds_of, dataset.learner.values)]
        of_seeds = dataset[f"{name}_seed_std"].fillna(0) * xr.DataArray(factors, dims="learner")
        dataset = dataset.assign({f"{name}_ci95": np.hypot(ci95(dataset, name), of_seeds)})
    return dataset


def along(dim: str, values: Iterable[Any], parts: Iterable[xr.Dataset]) -> xr.Dataset:
    """Joins Datasets along a new dimension, which gets `values` as its coordinate."""
    return xr.concat(list(parts), dim, join="outer").assign_coords({dim: list(values)})


def _as_text(cell: Any) -> Any:
    # A spreadsheet would run a cell that starts like a formula.
    is_risky = isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{cell}" if is_risky else cell


def write_csv(path: Path, table: pd.DataFrame) -> None:
    texts = {name: column.map(_as_text) for name, column in table.select_dtypes(exclude="number").items()}
    files.write_text(path, table.assign(**texts).to_csv(index=False, float_format="%.7g"))


def long_table(dataset: xr.Dataset) -> pd.DataFrame:
    """One row a number: the quantity, its coordinates, the value, its standard error and half its 95% interval."""
    parts = []
    # A file does not keep the order of its variables.
    for name in sorted(map(str, dataset.data_vars)):
        if not name.endswith(("_se", "_ci95", "_replicates")):
            pair = xr.Dataset({"value": dataset[name], "standard_error": dataset.get(f"{name}_se", np.nan)})
            pair["ci95"] = ci95(dataset, name) if f"{name}_se" in dataset else np.nan
            pair = pair.reset_coords(drop=True).expand_dims(quantity=[name])
            parts.append(pair.to_dataframe(dim_order=pair.value.dims).reset_index())
    table, numbers = pd.concat(parts), ["value", "standard_error", "ci95"]
    return table[["quantity", *(name for name in table if name not in ("quantity", *numbers)), *numbers]]


def write_netcdf(path: Path, dataset: xr.Dataset) -> None:
    with files.atomic(path) as scratch:
        dataset.assign_attrs(format_version=files.FORMAT_VERSION).to_netcdf(scratch, engine="scipy")


def save_dataset(dataset: xr.Dataset, stem: Path, as_table: Callable[[xr.Dataset], pd.DataFrame]) -> xr.Dataset:
    """Writes `.nc` and `.csv`, and returns the Dataset as a reader of the file gets it."""
    write_netcdf(stem.with_suffix(".nc"), dataset)
    write_csv(stem.with_suffix(".csv"), as_table(dataset))
    return xr.load_dataset(stem.with_suffix(".nc"), engine="scipy")
