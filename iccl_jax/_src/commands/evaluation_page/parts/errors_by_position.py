"""The error at every point of a user's prompts."""

import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.measure.positions import position_replicates
from iccl_jax._src.report.positions import POSITIONS


def _measure(testbed: Testbed) -> xr.Dataset:
    counts = testbed.counts
    found = position_replicates(
        testbed.named_models,
        testbed.sampler,
        testbed.points,
        num_prompts=counts["num_prompts"],
        seed=counts["seed"],
    )
    return grouped(found, testbed.groups)


PART = Part(5, POSITIONS, _measure, applies=lambda testbed: not testbed.has_tasks)
