"""The errors on a task that returns and on a new one, and their ratio."""

import numpy as np
import xarray as xr
from matplotlib.ticker import MaxNLocator

from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import Cell, Table, labels_along, mean_cell, table_of

TESTED_EXAMPLES = 2


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    returning, new, by_age = axes[0]
    oldest = dataset.isel(age=-1)
    tested = dataset.sel(examples=TESTED_EXAMPLES, method="nearest")
    looks = style.looks(dataset.learner.values)
    for (name, look), label in zip(looks.items(), labels_along(dataset, "learner"), strict=True):
        look = look._replace(label=label)
        for panel, history in ((returning, "returning"), (new, "new")):
            own = oldest.sel(learner=name, history=history)
            style.draw(panel, own.examples, own.error, ci95(own, "error"), look)
        own = tested.sel(learner=name)
        style.draw(by_age, own.age, own.savings, ci95(own, "savings"), look)
    returning.set(title="The first task returns", ylabel=dataset.attrs["loss"])
    new.set(title="The same task, new")
    new.sharey(returning)
    for panel in (returning, new):
        panel.set(xlabel="examples since the change")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    returning.autoscale(axis="y")
    by_age.axhline(1, color=style.GREY, linestyle="--", linewidth=1)
    by_age.set(title=f"Savings after {tested.examples.item()} examples", xticks=dataset.age)
    by_age.set(xlabel="age: the tasks in between", ylabel="new error / returning error")
    for panel in (returning, by_age):
        style.log_scale(panel)


def savings_table(dataset: xr.Dataset) -> Table:
    last = int(dataset.examples[-1])
    tested = min(TESTED_EXAMPLES, last)
    columns: dict[str, Cell] = {
        f"Returning, after {tested}": mean_cell("error", 2, history="returning", examples=tested),
        f"New, after {tested}": mean_cell("error", 2, history="new", examples=tested),
        f"Savings after {tested}": mean_cell("savings", 1, examples=tested),
        f"New, after {last}": mean_cell("error", 2, history="new", examples=last),
    }
    caption = f"{dataset.attrs['loss']} after so many examples, with 95% intervals"
    return table_of(caption, dataset, {"Learner": "learner", "Age": "age"}, columns)


SAVINGS = Exhibit(
    name="savings",
    title="Does it know a task that returns?",
    caption="After the last task an earlier one comes back, unannounced. In a paired prompt "
    "another task stood in its first block, so that it is new. Savings of 1 mean no memory. A "
    "poor learner of new tasks has high savings too, so judge by both errors.",
    draw=_draw,
    panels=lambda _: (1, 3),
    tables=lambda dataset: [savings_table(dataset)],
)
