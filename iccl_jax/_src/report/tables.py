"""Tables of text, and the one way from a Dataset to a table."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import in_words
from iccl_jax._src.base.statistics import Interval
from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.report import style

# From one row's part of a Dataset to the text of one of its cells.
Cell: TypeAlias = Callable[[xr.Dataset], str]

_DIMS_OF_LEARNERS = ("learner", "controlled", "predictor")


@dataclasses.dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_prose: bool = False


def with_error(value: Any, half_width: Any, digits: int = 3) -> str:
    """Returns a mean with its interval, as `0.50 ± 0.03`."""
    value = float(value)
    half_width = float(half_width)
    if value != value:
        return "n/a"
    # An interval that has a width must not be rounded to none.
    while 1e-6 < half_width < 0.95 * 10**-digits:
        digits += 1
    return f"{value:.{digits}f}" + (f" ± {half_width:.{digits}f}" if half_width > 0 else "")


def with_range(interval: Interval) -> str:
    """For an interval that need not be symmetric, as `0.95 (0.88 to 0.98)`."""
    return "{:.2f} ({:.2f} to {:.2f})".format(*interval)


def mean_cell(name: str, digits: int = 3, **at: Any) -> Cell:
    """A measured quantity with its 95% interval. `at` selects by further coordinates."""
    return lambda row: with_error(row[name].sel(at), ci95(row, name).sel(at), digits)


def number_cell(name: str, format_spec: str, **at: Any) -> Cell:
    return lambda row: format(row[name].sel(at).item(), format_spec)


def labels_along(dataset: xr.Dataset, dim: str) -> list[str]:
    """Returns what a reader calls each place of a dimension."""
    values = dataset[dim].values
    if dim in _DIMS_OF_LEARNERS and dataset.attrs.get("names") != "as given":
        return [look.label for look in style.looks(values).values()]
    if dim == "position":
        values = dataset.task_name.values if "task_name" in dataset.coords else values + 1
    if values.dtype.kind == "f":
        return [f"{value:.12g}" for value in values]
    return [in_words(value) if dim == "metric" else str(value) for value in values]


def columns_along(dataset: xr.Dataset, dim: str, cell: Cell, title: str = "{}") -> dict[str, Cell]:
    """Returns a column for each place of a dimension."""

    def at(place: int) -> Cell:
        return lambda row: cell(row.isel({dim: place}))

    return {
        title.format(label): at(place) for place, label in enumerate(labels_along(dataset, dim))
    }


def table_of(
    caption: str, dataset: xr.Dataset, rows: Mapping[str, str], columns: Mapping[str, Cell]
) -> Table:
    """Returns a table with a row for each combination of some dimensions.

    Args:
        caption: What the table shows.
        dataset: The numbers.
        rows: The title of each leading column, with the dimension whose labels it holds.
        columns: The title of each further column, with its cell.
    """
    dims = list(rows.values())
    labels = [labels_along(dataset, dim) for dim in dims]
    lines = []
    for places in np.ndindex(*map(len, labels)):
        row = dataset.isel(dict(zip(dims, places, strict=True)))
        names = [own[place] for own, place in zip(labels, places, strict=True)]
        lines.append([*names, *(cell(row) for cell in columns.values())])
    return Table(caption, [*rows, *columns], lines)
