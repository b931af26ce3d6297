"""One task, on prompts unlike those of training."""

import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.learners.cue_adapters import under_one_cue
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.measure.shifts import shift_errors
from iccl_jax._src.report.shifts import SHIFTS


def _measure(testbed: Testbed) -> xr.Dataset:
    errors = shift_errors(
        {name: under_one_cue(model) for name, model in testbed.named_models.items()},
        testbed.distribution,
        testbed.shifts,
        most_examples=testbed.lengths.usable_points - 1,
        train_length=testbed.train_length,
        counts=testbed.counts,
    )
    return grouped(errors, testbed.groups)


PART = Part(30, SHIFTS, _measure, applies=lambda testbed: bool(testbed.shifts))
