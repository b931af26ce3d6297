"""Which classical learner a model resembles."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed, label
from iccl_jax._src.learners.interface import spec_of
from iccl_jax._src.measure import resemblance
from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import (
    Table,
    mean_cell,
    table_of,
)


def _measure(testbed: Testbed) -> xr.Dataset:
    layout = testbed.lengths.standard_layout(testbed.examples[-1], largest=testbed.examples[-1])
    models = {one.name: one.model for one in testbed.models if not spec_of(one.model).cue_dims}
    counts = testbed.counts
    return resemblance.distances(
        models, testbed.tasks, layout, num_prompts=counts["num_prompts"], seed=counts["seed"]
    )


def _applies(testbed: Testbed) -> bool:
    return (
        testbed.has_family
        and not testbed.classes
        and not all(spec_of(one).cue_dims for one in testbed.named_models.values())
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    places = np.arange(dataset.sizes["learner"])
    for name, look in zip(
        dataset.model.values, style.looks(map(label, dataset.model.values)).values(), strict=True
    ):
        found = dataset.sel(model=name)
        style.draw(axes[0, 0], places, found.share, ci95(found, "share"), look, joined=False)
    axes[0, 0].axhline(
        resemblance.FIT_THRESHOLD, color=style.GREY, linestyle="--", label="Counts as a fit"
    )
    axes[0, 0].set_xticks(
        places,
        [style.look(str(name)).label for name in dataset.learner.values],
        rotation=15,
        ha="right",
    )
    axes[0, 0].set(ylabel="squared difference / squared prediction", ylim=(0, None))


def _tuned_to(row: xr.Dataset) -> str:
    return "" if row.parameter == "none" else f"{row.parameter.item()} {float(row.tuned_value):.3g}"


def _tables(dataset: xr.Dataset) -> Iterator[Table]:
    columns = {
        "Tuned to": _tuned_to,
        "Mean squared difference": mean_cell("difference"),
        "Share": mean_cell("share"),
    }
    for name in dataset.model.values:
        found = dataset.sel(model=name).sortby("share")
        nearest = resemblance.nearest(found)
        is_fit = nearest != resemblance.NONE_FITS
        verdict = f"the nearest is {style.look(nearest).label}" if is_fit else "no learner fits"
        yield table_of(f"{name}: {verdict}", found, {"Learner": "learner"}, columns)


_EXHIBIT = Exhibit(
    name="nearest_learner",
    title="Which learner it resembles",
    caption="Predictions at each task's own query, at the largest M. Each classical learner's "
    "parameter is tuned for nearness on other prompts.",
    draw=_draw,
    panels=lambda _: (1, 1),
    tables=lambda dataset: list(_tables(dataset)),
)
PART = Part(80, _EXHIBIT, _measure, _applies)
