"""A grid's figure, and its tables by setting."""

import functools
import json

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Verdict
from iccl_jax._src.measure.datasets import ci95, summarized
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import Cell, Table, mean_cell, table_of
from iccl_jax._src.storage.grids import value_text

_TITLES = {
    "error": "error over all points",
    "last_error": "error at the last point",
    "generalization": "generalization",
    "final_error": "final error",
}
_MOST_LINES = 7
_WIDE_RANGE = 20


def _settings(dataset: xr.Dataset) -> list[str]:
    return json.loads(dataset.attrs["grid"])


def _quantities(dataset: xr.Dataset) -> list[str]:
    return json.loads(dataset.attrs["quantities"])


def by_setting(dataset: xr.Dataset, name: str, setting: str) -> xr.Dataset:
    """Returns the mean over the other settings, and its change from the setting's first value.

    Only those combinations of the others count that have all their runs at every value that has
    any.
    """
    values = dataset[f"{name}_replicates"].astype(float)
    others = [one for one in _settings(dataset) if one != setting]
    is_whole = values.notnull().all(["seed", "replicate"])
    is_used = is_whole.any(others)
    is_shared = (is_whole | ~is_used).all(setting)
    means = values.where(is_whole & is_shared).mean(others)
    first = means.isel({setting: int(is_used.values.argmax())}, drop=True)
    return summarized(xr.Dataset({"value": means, "change": means - first}))


def _lines(
    dataset: xr.Dataset, name: str, setting: str
) -> dict[str, tuple[xr.DataArray, xr.DataArray]]:
    """A line for each combination of the other settings or, where they are many, their mean."""
    others = [one for one in _settings(dataset) if one != setting]
    sizes = [dataset.sizes[one] for one in others]
    if np.prod(sizes) > _MOST_LINES:
        means = by_setting(dataset, name, setting)
        return {"mean over the other settings": (means.value, ci95(means, "value"))}
    lines = {}
    for places in np.ndindex(*sizes):
        own = dataset.isel(dict(zip(others, places, strict=True)))
        label = ", ".join(f"{one}={value_text(own[one].item())}" for one in others)
        lines[label] = (own[name], ci95(own, name))
    return lines


def _draw_panel(panel: Axes, dataset: xr.Dataset, name: str, setting: str) -> None:
    places = np.arange(dataset.sizes[setting])
    lines = _lines(dataset, name, setting)
    for index, (label, (values, half_widths)) in enumerate(lines.items()):
        offset = 0.05 * (index - (len(lines) - 1) / 2)
        style.draw(panel, places + offset, values, half_widths, style.spare_look(label, index))
    references = dataset.reference.values if "reference" in dataset.dims else []
    for reference, dashes in zip(references, ("--", ":", "-."), strict=False):
        value = float(dataset[f"reference_{name}"].sel(reference=reference))
        label = style.looks([reference])[reference].label
        panel.axhline(value, color=style.BLACK, linestyle=dashes, linewidth=1, label=label)
    panel.set_xticks(
        places, [f"{value_text(value):.20}" for value in dataset[setting].values.tolist()]
    )
    panel.set(xlabel=setting, xlim=(-0.4, len(places) - 0.6))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, name in zip(axes, _quantities(dataset), strict=True):
        for panel, setting in zip(row, _settings(dataset), strict=True):
            _draw_panel(panel, dataset, name, setting)
            if 0 < _WIDE_RANGE * dataset[name].min() < dataset[name].max():
                style.log_scale(panel)
        row[0].set(ylabel=f"{_TITLES[name]} ({dataset.attrs['loss']})")
    # Colours mean other settings in each column, so each has a legend of its own.
    for panel in axes[0]:
        style.own_legend(panel)
    for panel in axes[1:].ravel():
        style.without_legend(panel)


def _direction(row: xr.Dataset) -> str:
    changes = row.change_replicates.transpose("seed", "replicate").values
    if not np.isfinite(changes).all() or not changes.any():
        return ""
    if len(changes) == 1:
        return "needs more seeds"
    for word, signed in (("lower", -changes), ("higher", changes)):
        if (
            statistics.verdict(functools.partial(statistics.interval_over_seeds, signed))
            == Verdict.HOLDS
        ):
            return word
    return "cannot tell"


def _setting_table(dataset: xr.Dataset, name: str) -> Table:
    columns: dict[str, Cell] = {
        "Mean": mean_cell("value"),
        "Change from the first value": mean_cell("change"),
        "Verdict": _direction,
    }
    parts = [
        table_of("", by_setting(dataset, name, one), {"Value": one}, columns)
        for one in _settings(dataset)
    ]
    rows = [
        [setting, *row]
        for setting, part in zip(_settings(dataset), parts, strict=True)
        for row in part.rows
    ]
    caption = (
        f"The {_TITLES[name]} by setting, averaged over the others. Changes are paired by seed "
        "and by prompt"
    )
    return Table(caption, ["Setting", *parts[0].header], rows)


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = {_TITLES[name].capitalize(): mean_cell(name) for name in _quantities(dataset)}
    cells = table_of(
        "Every cell", dataset, {setting: setting for setting in _settings(dataset)}, columns
    )
    return [*(_setting_table(dataset, name) for name in _quantities(dataset)), cells]


GRID = Exhibit(
    name="grid",
    title="The grid, by setting",
    caption="Every model gets the same prompts. A cell with a run that diverged or is unfinished "
    "has no mean, as its other seeds would flatter it. A verdict is a test at 0.135% on one side, "
    "over the seeds and the prompts.",
    draw=_draw,
    panels=lambda dataset: (len(_quantities(dataset)), len(_settings(dataset))),
    tables=_tables,
)
