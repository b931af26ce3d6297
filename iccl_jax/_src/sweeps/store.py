"""`sweep.zarr`, which is built under a hidden name and renamed only when every cell is there."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
import zarr

from iccl_jax._src.storage import files
from iccl_jax._src.sweeps.grid import OUTER_AXES, Grid, Unit
from iccl_jax._src.sweeps.summary import Tally, merged, statistics

NAME = "sweep.zarr"
_ORDERS_A_CHUNK = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    folder: Path
    grid: Grid
    chunk_size: int

    @property
    def _work(self) -> Path:
        return self.folder / ".unfinished"

    @property
    def _outer(self) -> dict[str, Any]:
        """The leading dimensions that the files have."""
        learner = {"learner": self.grid.learner_names} if self.grid.learners else {}
        return learner | {name: list(self.grid.axes[name]) for name in OUTER_AXES if len(self.grid.axes[name]) > 1}

    @property
    def _coords(self) -> dict[str, Any]:
        coords = self._outer | {name: list(self.grid.axes[name]) for name in ("degrees", "examples")}
        coords = {name: np.array(values, object if name == "learner" else None) for name, values in coords.items()}
        return coords | {"position": np.arange(self.grid.num_tasks)}

    @property
    def _attrs(self) -> dict[str, Any]:
        return {"format_version": files.FORMAT_VERSION, "settings": json.dumps(self.grid.identity())}

    def _index(self, unit: Unit) -> tuple:
        kept = [index for name, index in zip(OUTER_AXES, unit.outer, strict=True) if name in self._outer]
        return (*[slice(None)] * bool(self.grid.learners), *kept)

    def create(self) -> None:
        """Lays out the store, unless an earlier run got past that."""
        if (self._work / "done").exists():
            return
        shutil.rmtree(self._work, ignore_errors=True)
        xr.Dataset(coords=self._coords, attrs=self._attrs).to_zarr(self._work / NAME, consolidated=False, zarr_format=2)
        if not self.grid.settings.summary:
            self._create_cells()
        (self._work / "done").mkdir()

    def _create_cells(self) -> None:
        grid, group = self.grid, zarr.open_group(self._work / NAME, zarr_format=2)

        def array(name: str, dims: dict[str, tuple[int, int]], dtype: str) -> Any:
            shape, chunks = zip(*dims.values(), strict=True)
            # Errors hardly compress, and trying would take longer than computing them.
            options: dict[str, Any] = (
                {"fill_value": np.nan, "compressors": None} if dtype == "float32" else {"fill_value": None}
            )
            return group.create_array(
                name,
                shape=shape,
                chunks=chunks,
                dtype=dtype,
                attributes={"_ARRAY_DIMENSIONS": list(dims)},
                config={"write_empty_chunks": True},
                **options,
            )

        listing, positions = (
            {"order": (grid.orders.count, min(grid.orders.count, _ORDERS_A_CHUNK))},
            (grid.num_tasks,) * 2,
        )
        numbers, tasks = array("order", listing, "int64"), array("task", listing | {"position": positions}, "int16")
        for start in range(0, grid.orders.count, _ORDERS_A_CHUNK):
            orders = grid.orders.between(start, start + _ORDERS_A_CHUNK)
            numbers[start : start + len(orders)], tasks[start : start + len(orders)] = (
                start + np.arange(len(orders)),
                orders,
            )
        orders_a_chunk, angles_a_chunk = grid.chunk_shape(self.chunk_size)
        dims = {
            name: (len(values), len(values) if name == "learner" else 1) for name, values in self._outer.items()
        } | {
            "order": (grid.orders.count, orders_a_chunk),
            "degrees": (len(grid.axes["degrees"]), angles_a_chunk),
            "examples": (len(grid.axes["examples"]),) * 2,
            "position": positions,
        }
        for name in grid.variables:
            array(name, dims, "float32")

    @functools.cached_property
    def _arrays(self) -> dict[str, Any]:
        group = zarr.open_group(self._work / NAME, zarr_format=2, use_consolidated=False)
        return {name: array.with_config({"write_empty_chunks": True}) for name, array in group.arrays()}

    def write(self, unit: Unit, first_order: int, chunk: dict[str, np.ndarray]) -> None:
        for name, values in chunk.items():
            region = (slice(first_order, first_order + values.shape[1]), slice(unit.degrees.start, unit.degrees.stop))
            self._arrays[name][(*self._index(unit), *region)] = values if self.grid.learners else values[0]

    def _marker(self, unit: Unit) -> Path:
        return self._work / "done" / f"{unit.name}.npz"

    def is_done(self, unit: Unit) -> bool:
        return self._marker(unit).exists()

    def mark_done(self, unit: Unit, found: Tally) -> None:
        with files.atomic(self._marker(unit)) as scratch:
            np.savez(scratch, **found._asdict())

    def summary(self) -> xr.Dataset:
        """Joins the tallies of all units."""
        tallies: dict[tuple, Tally] = {}
        for unit in self.grid.units(self.chunk_size):
            with np.load(self._marker(unit)) as stored:
                tallies[unit[:2]] = merged(tallies.get(unit[:2]), Tally(**stored))
        coords, variables = self._coords, {}
        for (outer, degrees), found in tallies.items():
            index = (*self._index(Unit(outer, degrees, range(0))), slice(degrees.start, degrees.stop))
            for name, values in self._named(found).items():
                dims = list(coords)[: None if values.ndim == 4 else -1]
                if name not in variables:
                    variables[name] = (dims, np.zeros([len(coords[dim]) for dim in dims], values.dtype))
                variables[name][1][index] = values if self.grid.learners else values[0]
        return xr.Dataset(variables, coords, self._attrs)

    def _named(self, found: Tally) -> dict[str, np.ndarray]:
        named = {}
        for index, metric in enumerate(self.grid.metrics):
            for name, values in statistics(found).items():
                named[f"{metric}_total_{name}"] = values[index, ..., -1].astype(np.float32)
                if self.grid.settings.summary:
                    named[f"{metric}_{name}"] = values[index, ..., :-1].astype(np.float32)
            for name, numbers in (("best", found.best_order), ("worst", found.worst_order)):
                orders = self.grid.orders.numbered(numbers[index].ravel()).reshape(*numbers.shape[1:-1], -1)
                named[f"{metric}_{name}_order"] = np.where(np.isnan(found.mean[index, ..., -1:]), np.int16(-1), orders)
        return named

    def finish(self, summary: xr.Dataset) -> None:
        path = self._work / NAME
        if self.grid.settings.summary:
            summary.to_zarr(path, mode="w", consolidated=False, zarr_format=2)
        for leftover in list(path.rglob("*.partial")):
            leftover.unlink()
        zarr.consolidate_metadata(path, zarr_format=2)
        path.rename(self.folder / NAME)
        shutil.rmtree(self._work)
