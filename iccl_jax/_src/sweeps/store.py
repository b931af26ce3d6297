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

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.storage import files
from iccl_jax._src.sweeps import chunks
from iccl_jax._src.sweeps.grid import SweepGrid, Unit
from iccl_jax._src.sweeps.identity import identity
from iccl_jax._src.sweeps.summary import Tally, merged, statistics, tally

NAME = "sweep.zarr"
_ORDERS_A_CHUNK = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    folder: Path
    grid: SweepGrid
    chunk_size: int

    @property
    def _work(self) -> Path:
        return self.folder / ".unfinished"

    @property
    def _outer(self) -> dict[str, Any]:
        """The leading dimensions that the files have."""
        learner = {"learner": self.grid.learner_names} if self.grid.learners else {}
        return learner | {
            name: list(self.grid.axes[name])
            for name in self.grid.outer_axes
            if len(self.grid.axes[name]) > 1
        }

    @property
    def _coords(self) -> dict[str, Any]:
        coords = self._outer | {
            name: list(self.grid.axes[name]) for name in ("degrees", "examples")
        }
        coords = {
            name: np.array(values, object if name == "learner" else None)
            for name, values in coords.items()
        }
        return coords | {"position": np.arange(self.grid.num_tasks)}

    @functools.cached_property
    def _attrs(self) -> dict[str, Any]:
        return {
            "format_version": files.FORMAT_VERSION,
            "settings": json.dumps(as_json(identity(self.grid))),
        }

    def _index(self, unit: Unit) -> tuple:
        kept = [
            index
            for name, index in zip(self.grid.outer_axes, unit.outer, strict=True)
            if name in self._outer
        ]
        return (slice(None), *kept) if self.grid.learners else tuple(kept)

    @property
    def is_finished(self) -> bool:
        return (self.folder / NAME).exists()

    @property
    def _cells(self) -> Path:
        return self.folder / NAME if self.is_finished else self._work / NAME

    @property
    def _chunk_shape(self) -> tuple[int, ...]:
        """As the sweep computes it: `[learners, orders, degrees, M, T]`."""
        grid = self.grid
        return (
            len(grid.learner_names),
            *grid.chunk_shape(self.chunk_size),
            len(grid.axes["examples"]),
            grid.num_tasks,
        )

    def _chunk_path(self, name: str, unit: Unit, first_order: int) -> Path:
        outer = [0 if isinstance(index, slice) else index for index in self._index(unit)]
        _, orders, angles, *_ = self._chunk_shape
        indices = (*outer, first_order // orders, unit.degrees.start // angles, 0, 0)
        return self._cells / name / ".".join(map(str, indices))

    @property
    def _stored_variables(self) -> list[str]:
        return [] if self.grid.settings.summary else self.grid.variables

    def create(self) -> None:
        for folder in (
            self._work / "done",
            self._cells,
            *(self._cells / name for name in self._stored_variables),
        ):
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, unit: Unit, first_order: int, chunk: dict[str, np.ndarray]) -> None:
        for name in self._stored_variables:
            chunks.write(self._chunk_path(name, unit, first_order), chunk[name], self._chunk_shape)

    def _marker(self, unit: Unit) -> Path:
        return self._work / "done" / f"{unit.name}.npz"

    def mark_done(self, unit: Unit, found: Tally) -> None:
        for name in self._stored_variables:
            files.flush(self._cells / name)
        with files.atomic(self._marker(unit)) as scratch:
            np.savez(scratch, **found._asdict())

    def _marked_tally(self, unit: Unit) -> Tally | None:
        arrays: Any = files.read_arrays(self._marker(unit))
        return Tally(**arrays) if arrays is not None and set(arrays) == set(Tally._fields) else None

    def has_all_chunks(self, unit: Unit) -> bool:
        paths = (
            self._chunk_path(name, unit, start)
            for name in self._stored_variables
            for start in unit.orders
        )
        return all(chunks.is_whole(path, self._chunk_shape) for path in paths)

    def _stored_tally(self, unit: Unit) -> Tally:
        """Sums up a unit again, from its cells on the disk."""

        def of_chunk(start: int) -> Tally:
            filled = np.s_[
                :, : min(unit.orders.step, unit.orders.stop - start), : len(unit.degrees)
            ]
            paths = (self._chunk_path(name, unit, start) for name in self.grid.metrics)
            return tally(
                [chunks.read(path, self._chunk_shape)[filled] for path in paths],
                start,
                by_position=False,
            )

        return functools.reduce(merged, map(of_chunk, unit.orders))

    def is_done(self, unit: Unit) -> bool:
        """Whether the unit has a marker, and its cells still add up to what that says."""
        marked = self._marked_tally(unit)
        if marked is None or not self.has_all_chunks(unit):
            return False
        if self.grid.settings.summary:
            return True
        return np.allclose(
            self._stored_tally(unit).mean, marked.mean, rtol=1e-12, atol=0, equal_nan=True
        )

    def was_marked(self, unit: Unit) -> bool:
        return self._marker(unit).exists()

    def reopen(self) -> None:
        """Makes a finished store unfinished, with every unit that it still has whole marked as
        done.
        """
        shutil.rmtree(self._work, ignore_errors=True)
        (self._work / "done").mkdir(parents=True)
        for unit in self.grid.units(self.chunk_size) if self._stored_variables else ():
            if self.has_all_chunks(unit):
                with files.atomic(self._marker(unit)) as scratch:
                    np.savez(scratch, **self._stored_tally(unit)._asdict())
        (self.folder / NAME).rename(self._work / NAME)

    def summary(self) -> xr.Dataset:
        """Joins the tallies of all units."""
        tallies: dict[tuple, Tally] = {}
        for unit in self.grid.units(self.chunk_size):
            if (marked := self._marked_tally(unit)) is None:
                raise InputError(
                    f"{self._marker(unit)} was damaged during the sweep. Run the same command "
                    "again."
                )
            tallies[unit[:2]] = merged(tallies.get(unit[:2]), marked)
        coords = self._coords
        variables = {}
        for (outer, degrees), found in tallies.items():
            index = (
                *self._index(Unit(outer, degrees, range(0))),
                slice(degrees.start, degrees.stop),
            )
            for name, values in self._named(found).items():
                dims = list(coords)[: None if values.ndim == 4 else -1]
                if name not in variables:
                    variables[name] = (
                        dims,
                        np.zeros([len(coords[dim]) for dim in dims], values.dtype),
                    )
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
                orders = self.grid.orders.numbered(numbers[index].ravel()).reshape(
                    *numbers.shape[1:-1], -1
                )
                named[f"{metric}_{name}_order"] = np.where(
                    np.isnan(found.mean[index, ..., -1:]), np.int16(-1), orders
                )
        return named

    def _lay_out(self, path: Path) -> None:
        """Writes all of the store but its cells: the coordinates, the orders, and what describes
        each variable.
        """
        xr.Dataset(coords=self._coords, attrs=self._attrs).to_zarr(
            path, consolidated=False, zarr_format=2
        )
        grid = self.grid
        group = zarr.open_group(path, zarr_format=2)
        count = grid.orders.count
        positions = (grid.num_tasks, grid.num_tasks)

        def array(name: str, dims: dict[str, tuple[int, int]], **options: Any) -> zarr.Array:
            """`dims` has each dimension's size, and its size in a chunk."""
            shape, chunk = zip(*dims.values(), strict=True)
            attributes = {"_ARRAY_DIMENSIONS": list(dims)}
            config = {"write_empty_chunks": True}
            options |= {"shape": shape, "chunks": chunk, "attributes": attributes, "config": config}
            return group.create_array(name, **options)

        listing = {"order": (count, min(count, _ORDERS_A_CHUNK))}
        numbers = array("order", listing, dtype="int64", fill_value=None)
        tasks = array("task", listing | {"position": positions}, dtype="int16", fill_value=None)
        for start in range(0, count, _ORDERS_A_CHUNK):
            stop = min(start + _ORDERS_A_CHUNK, count)
            numbers[start:stop] = np.arange(start, stop)
            tasks[start:stop] = grid.orders.between(start, stop)
        _, orders, angles, examples, _ = self._chunk_shape
        dims = {
            name: (len(values), len(values) if name == "learner" else 1)
            for name, values in self._outer.items()
        }
        dims |= {"order": (count, orders), "degrees": (len(grid.axes["degrees"]), angles)}
        dims |= {"examples": (examples, examples), "position": positions}
        for name in grid.variables:
            # Errors hardly compress, and trying would take longer than computing them.
            array(name, dims, dtype="<f4", fill_value=np.nan, compressors=None)

    def finish(self, summary: xr.Dataset) -> None:
        """Lays the store out round its cells, and gives it its name."""
        path = self._work / NAME
        layout = self._work / "layout"
        shutil.rmtree(layout, ignore_errors=True)
        if self.grid.settings.summary:
            summary.to_zarr(layout, consolidated=False, zarr_format=2)
        else:
            self._lay_out(layout)
        zarr.consolidate_metadata(layout, zarr_format=2)
        shutil.copytree(layout, path, dirs_exist_ok=True)
        for written in layout.rglob("*"):
            files.flush(path / written.relative_to(layout))
        for leftover in list(path.rglob("*.partial")):
            leftover.unlink()
        path.rename(self.folder / NAME)
        shutil.rmtree(self._work)
