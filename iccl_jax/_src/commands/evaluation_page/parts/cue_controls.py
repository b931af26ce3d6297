"""Whether a model uses its cues."""

import numpy as np
import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.learners.baselines import predict_zero
from iccl_jax._src.learners.cue_adapters import ignoring_cues
from iccl_jax._src.learners.interface import Learner, spec_of
from iccl_jax._src.measure.cue_controls import control_replicates
from iccl_jax._src.measure.datasets import ci95, noted
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import (
    Table,
    columns_along,
    mean_cell,
    table_of,
)


def _measure(testbed: Testbed) -> xr.Dataset:
    everyone: dict[str, Learner] = {**testbed.named_models, **testbed.baselines()}
    cued = {name: one for name, one in everyone.items() if spec_of(one).cue_dims}
    if not testbed.classes:
        cued["predict_zero"] = ignoring_cues(predict_zero(), testbed.cue_dims)
    found = []
    examples = testbed.examples[-1]
    for learners, tasks in testbed.by_cues(cued):
        # One task fewer leaves a cue unused, so that there is an unseen one to ask under.
        count = max(1, min(len(tasks), tasks.spec.cue_dims - 1))
        found.append(
            control_replicates(learners, tasks[:count], examples, None, testbed.counts).mean(
                "position"
            )
        )
    groups = testbed.groups_among(cued)
    dataset = grouped(xr.concat(found, "learner", join="outer"), groups).assign_attrs(
        loss=testbed.loss_name
    )
    return noted(dataset, f"The mean over tasks of {examples} examples, with one cue left unused.")


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    panel = axes[0, 0]
    places = np.arange(dataset.sizes["cue"])
    for index, (name, look) in enumerate(style.looks(dataset.learner.values).items()):
        own = dataset.sel(learner=name)
        offset = 0.08 * (index - dataset.sizes["learner"] / 2 + 1) if look.marker else 0
        style.draw(
            panel, places + offset, own.final_error, ci95(own, "final_error"), look, joined=False
        )
    panel.set_xticks(places, dataset.cue.values)
    panel.set(xlabel="the query's cue", ylabel=plots.axis_label(dataset, "final_error"))
    style.log_scale(panel)


def _tables(dataset: xr.Dataset) -> list[Table]:
    caption = "Final error by the query's cue, with its 95% interval"
    columns = columns_along(dataset, "cue", mean_cell("final_error"))
    return [table_of(caption, dataset, {"Learner": "learner"}, columns)]


_EXHIBIT = Exhibit(
    name="cue_controls",
    title="Does it use the cue?",
    caption="The same prompts and queries, with only the query's cue changed. A learner that uses "
    "its cues answers for the wrong task under another's, and can only guess under an unseen one.",
    draw=_draw,
    panels=lambda _: (1, 1),
    tables=_tables,
)
PART = Part(
    20, _EXHIBIT, _measure, applies=lambda testbed: testbed.has_tasks and testbed.cue_dims > 0
)
