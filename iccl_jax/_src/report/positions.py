"""Errors against the number of examples in a sampler's prompts."""

import numpy as np
import xarray as xr
from matplotlib.ticker import MaxNLocator

from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import Table, columns_along, labels_along, mean_cell, table_of

_SHOWN_POSITIONS = 6
_WIDE_RANGE = 30


def _quantities(dataset: xr.Dataset) -> dict[str, str]:
    return {"error": dataset.attrs["loss"]} | (
        {"accuracy": "accuracy"} if "accuracy" in dataset else {}
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, (name, axis_label) in zip(axes[0], _quantities(dataset).items(), strict=True):
        for index, label in enumerate(labels_along(dataset, "learner")):
            own = dataset.isel(learner=index)
            style.draw_band(
                panel, own.position, own[name], ci95(own, name), style.spare_look(label, index)
            )
        panel.set(xlabel="examples before the point", ylabel=axis_label)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    if 0 < _WIDE_RANGE * dataset.error.min() < dataset.error.max():
        style.log_scale(axes[0, 0])


def _tables(dataset: xr.Dataset) -> list[Table]:
    places = np.unique(
        np.linspace(0, dataset.sizes["position"] - 1, _SHOWN_POSITIONS).round().astype(int)
    )
    shown = dataset.isel(position=places).rename(position="examples")
    return [
        table_of(
            f"The {title} after so many examples, with its 95% interval",
            shown,
            {"Learner": "learner"},
            columns_along(shown, "examples", mean_cell(name)),
        )
        for name, title in _quantities(dataset).items()
    ]


POSITIONS = Exhibit(
    name="errors_by_position",
    title="The error at each point",
    caption="Each point of a prompt is predicted from the points before it. A band is a 95% "
    "interval.",
    draw=_draw,
    panels=lambda dataset: (1, len(_quantities(dataset))),
    tables=_tables,
)
