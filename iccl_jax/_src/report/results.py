"""A Dataset's files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.storage import files


def _as_text(cell: Any) -> Any:
    # A spreadsheet would run a cell that starts like a formula.
    is_risky = isinstance(cell, str) and cell.lstrip(" ").startswith(
        ("=", "+", "-", "@", "\t", "\r", "\n")
    )
    return f"'{cell}" if is_risky else cell


def write_csv(path: Path, table: pd.DataFrame) -> None:
    texts = {
        name: column.map(_as_text) for name, column in table.select_dtypes(exclude="number").items()
    }
    files.write_text(path, table.assign(**texts).to_csv(index=False, float_format="%.7g"))


def long_table(dataset: xr.Dataset) -> pd.DataFrame:
    """One row a number: the quantity, its coordinates, the value, its standard error and half its
    95% interval.
    """
    parts = []
    # A file does not keep the order of its variables.
    for name in sorted(map(str, dataset.data_vars)):
        if not name.endswith(("_se", "_ci95", "_replicates")):
            pair = xr.Dataset(
                {"value": dataset[name], "standard_error": dataset.get(f"{name}_se", np.nan)}
            )
            pair["ci95"] = ci95(dataset, name) if f"{name}_se" in dataset else np.nan
            pair = pair.reset_coords(drop=True).expand_dims(quantity=[name])
            parts.append(pair.to_dataframe(dim_order=pair.value.dims).reset_index())
    table = pd.concat(parts)
    numbers = ["value", "standard_error", "ci95"]
    return table[
        ["quantity", *(name for name in table if name not in ("quantity", *numbers)), *numbers]
    ]


def write_netcdf(path: Path, dataset: xr.Dataset) -> None:
    with files.atomic(path) as scratch:
        dataset.assign_attrs(format_version=files.FORMAT_VERSION).to_netcdf(scratch, engine="scipy")


def save_dataset(
    dataset: xr.Dataset, stem: Path, as_table: Callable[[xr.Dataset], pd.DataFrame]
) -> xr.Dataset:
    """Writes `.nc` and `.csv`, and returns the Dataset as a reader of the file gets it."""
    write_netcdf(stem.with_suffix(".nc"), dataset)
    write_csv(stem.with_suffix(".csv"), as_table(dataset))
    return xr.load_dataset(stem.with_suffix(".nc"), engine="scipy")
