"""How much each example of a prompt counts."""

import dataclasses

import numpy as np
import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed, label
from iccl_jax._src.measure.datasets import along, ci95, summarized
from iccl_jax._src.measure.influence import influence_on
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit


def _measure(testbed: Testbed) -> xr.Dataset:
    # Standard normal inputs, in the dimensions that were live in training.
    is_live = np.diag(testbed.tasks.covariance) > 0
    tasks = dataclasses.replace(
        testbed.distribution, covariance=tuple(is_live.astype(float)), noise_std=0.0
    ).tasks()
    counts = testbed.counts
    found = (
        influence_on(one.model, tasks, one.train_length, counts["num_prompts"], counts["seed"])
        for one in testbed.models
    )
    return along("model", [one.name for one in testbed.models], map(summarized, found))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for name, look in zip(
        dataset.model.values, style.looks(map(label, dataset.model.values)).values(), strict=True
    ):
        curve = dataset.sel(model=name)
        style.draw(axes[0, 0], curve.point + 1, curve.influence, ci95(curve, "influence"), look)
    axes[0, 0].axhline(0, color=style.GREY, linewidth=1)
    axes[0, 0].set(xlabel="example's place in the prompt", ylabel="share of the task's weights")


_EXHIBIT = Exhibit(
    name="influence",
    title="Each example's influence",
    caption="One task with standard normal inputs, at the trained length, or at 2 d examples "
    "where that is not known. Least squares takes an equal share from every example; a model that "
    "has learned recency takes most from the latest.",
    draw=_draw,
    panels=lambda _: (1, 1),
)
PART = Part(
    70, _EXHIBIT, _measure, applies=lambda testbed: testbed.has_family and not testbed.classes
)
