"""A grid of models, by setting."""

import xarray as xr

from iccl_jax._src.base.metrics import LABEL_ERRORS
from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.measure.beside_theory import replicates
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.measure.grids import grid_dataset
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.measure.positions import position_replicates
from iccl_jax._src.report.grids import GRID


def _on_sampler(testbed: Testbed) -> xr.Dataset:
    counts = testbed.counts
    found = position_replicates(
        testbed.named_models,
        testbed.sampler,
        testbed.points,
        num_prompts=counts["num_prompts"],
        seed=counts["seed"],
    )
    errors = {
        "error": found.error.mean("position", skipna=False),
        "last_error": found.error.isel(position=-1, drop=True),
    }
    return xr.Dataset(errors, attrs=found.attrs)


def _on_tasks(testbed: Testbed) -> xr.Dataset:
    examples = testbed.examples[-1]
    layout = testbed.lengths.standard_layout(examples, largest=examples)
    parts = [
        replicates(own, tasks, layout, testbed.counts)
        for own, tasks in testbed.by_cues({**testbed.named_models})
    ]
    errors = xr.concat(parts, "learner")[list(LABEL_ERRORS)].mean("position", skipna=False)
    remark = f"The means over {len(testbed.tasks)} tasks of {examples} examples each."
    return noted(errors.assign_attrs(loss=testbed.loss_name), remark)


def _measure(testbed: Testbed) -> xr.Dataset:
    """Models from outside the grid stand beside it as references."""
    assert testbed.grid is not None
    measured = _on_tasks(testbed) if testbed.has_tasks else _on_sampler(testbed)
    dataset = grid_dataset(measured, testbed.grid)
    outside = {
        name: runs for name, runs in testbed.groups.items() if runs[0] not in testbed.grid.runs
    }
    if not outside:
        return dataset
    runs = [run for own in outside.values() for run in own]
    references = (
        grouped(measured.sel(learner=runs), outside).drop_dims("run").rename(learner="reference")
    )
    return dataset.assign({f"reference_{name}": values for name, values in references.items()})


PART = Part(0, GRID, _measure, applies=lambda testbed: testbed.grid is not None)
