"""A study's Dataset: its conventions, and its files.

A measured quantity `q` comes with `q_se`, its standard error, and `q_replicates`, from which claims are judged.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.statistics import standard_error
from iccl_jax._src.storage import files


def summarized(replicates: xr.Dataset, dim: str = "replicate") -> xr.Dataset:
    """Returns every variable as its mean, its standard error and its replicates."""
    variables = {}
    for name, values in replicates.data_vars.items():
        mean = values.mean(dim, skipna=False)
        variables[f"{name}"] = mean
        variables[f"{name}_se"] = mean.copy(data=standard_error(values, values.get_axis_num(dim)))
        variables[f"{name}_replicates"] = values.astype(np.float32)
    return xr.Dataset(variables)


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
    """One row a number: the quantity, its coordinates, the value and its standard error."""
    parts = []
    for name in map(str, dataset.data_vars):
        if not name.endswith(("_se", "_replicates")):
            pair = xr.Dataset({"value": dataset[name], "standard_error": dataset.get(f"{name}_se", np.nan)})
            parts.append(pair.reset_coords(drop=True).expand_dims(quantity=[name]).to_dataframe().reset_index())
    table, numbers = pd.concat(parts), ["value", "standard_error"]
    return table[["quantity", *(name for name in table if name not in ("quantity", *numbers)), *numbers]]


def write_netcdf(path: Path, dataset: xr.Dataset) -> None:
    with files.atomic(path) as scratch:
        dataset.assign_attrs(format_version=files.FORMAT_VERSION).to_netcdf(scratch, engine="scipy")


def save_dataset(dataset: xr.Dataset, stem: Path, as_table: Callable[[xr.Dataset], pd.DataFrame]) -> xr.Dataset:
    """Writes `.nc` and `.csv`, and returns the Dataset as a reader of the file gets it."""
    write_netcdf(stem.with_suffix(".nc"), dataset)
    write_csv(stem.with_suffix(".csv"), as_table(dataset))
    return xr.load_dataset(stem.with_suffix(".nc"), engine="scipy")


def over_seeds(measured: xr.Dataset) -> xr.Dataset:
    """From replicates over `seed`: `summarized` for their mean, `_seed_std`, and `_by_seed_replicates` for verdicts."""
    extras = {"seed_std": seed_spread(measured, "seed"), "by_seed_replicates": measured.astype(np.float32)}
    dataset = summarized(measured.mean("seed", skipna=False))
    return dataset.assign({f"{name}_{end}": part[name] for end, part in extras.items() for name in measured.data_vars})


def seed_spread(replicates: xr.Dataset, dim: str) -> xr.Dataset:
    """Returns the standard deviation of the means along `dim`; NaN for a single one."""
    means = replicates.mean("replicate", skipna=False)
    return means.std(dim, ddof=1) if means.sizes[dim] > 1 else means.mean(dim) * np.nan
