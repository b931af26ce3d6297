"""One task, beside classical estimators."""

import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.measure.single_task import single_task_errors
from iccl_jax._src.report import plots
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import Table


def _measure(testbed: Testbed) -> xr.Dataset:
    errors = single_task_errors(testbed.named_models, testbed.distribution, testbed.counts)
    return grouped(errors.to_dataset(), testbed.groups).assign_attrs(loss=testbed.loss_name)


def _tables(dataset: xr.Dataset) -> list[Table]:
    return [
        plots.single_task_table(
            dataset, f"{dataset.attrs.get('loss', 'MSE')}, with its 95% interval"
        )
    ]


_EXHIBIT = Exhibit(
    name="single_task",
    title="One task",
    caption="The error after some examples of one task, beside classical estimators.",
    draw=lambda dataset, axes: plots.single_task_curves(axes[0, 0], dataset, ""),
    panels=lambda _: (1, 1),
    tables=_tables,
)
PART = Part(40, _EXHIBIT, _measure, applies=lambda testbed: testbed.has_family)
