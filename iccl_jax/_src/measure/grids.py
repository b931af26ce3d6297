"""Measurements of a grid's runs, with its settings and the seed as dimensions."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import summarized
from iccl_jax._src.storage.grids import Value, rising, value_text


@dataclasses.dataclass(frozen=True)
class GridRuns:
    """Which run has which settings.

    Attributes:
        settings: The names of those that vary.
        runs: For each run that has begun, its values of those, and then its seed.
    """

    settings: Sequence[str]
    runs: Mapping[str, tuple[Value, ...]]

    def axis(self, index: int) -> list[Value]:
        return sorted({values[index] for values in self.runs.values()}, key=rising)


def _coordinate(values: Sequence[Value]) -> list[Any]:
    if all(isinstance(value, int | float) for value in values):
        # A netCDF file holds only 32-bit integers, and a seed may be larger.
        return list(values) if max(map(abs, values)) < 2**31 else list(map(float, values))  # type: ignore[arg-type]
    return list(map(value_text, values))


def _on_grid(measured: xr.DataArray, grid: GridRuns) -> xr.DataArray:
    """A run that was not measured is NaN."""
    dims = (*grid.settings, "seed")
    axes = [grid.axis(index) for index in range(len(dims))]
    values = np.full((*map(len, axes), measured.sizes["replicate"]), np.nan)
    for name, own in grid.runs.items():
        if name in measured.learner.values:
            place = tuple(axis.index(value) for axis, value in zip(axes, own, strict=True))
            values[place] = measured.sel(learner=name)
    return xr.DataArray(
        values, dict(zip(dims, map(_coordinate, axes), strict=True)), (*dims, "replicate")
    )


def grid_dataset(measured: xr.Dataset, grid: GridRuns) -> xr.Dataset:
    """From replicates over (`replicate`, `learner`).

    Each setting gets its contrasts with its first value.
    """
    replicates = xr.Dataset({name: _on_grid(values, grid) for name, values in measured.items()})
    by_seed = {
        f"{name}_by_seed": values.mean("replicate", skipna=False)
        for name, values in replicates.items()
    }
    dataset = summarized(replicates).assign(by_seed)
    for setting in grid.settings:
        differences = replicates - replicates.isel({setting: 0}, drop=True)
        contrasts = summarized(
            differences.rename({name: f"{name}_change_with_{setting}" for name in replicates})
        )
        dataset = dataset.merge(contrasts.drop_dims("replicate"))
    attrs = {"grid": json.dumps(list(grid.settings)), "quantities": json.dumps(list(measured))}
    return dataset.assign_attrs(measured.attrs | attrs)
