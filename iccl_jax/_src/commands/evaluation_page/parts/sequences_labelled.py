"""Task sequences in which every point has its true label."""

import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.sequences import sequence_errors, sequence_exhibit
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.tasks.prompts import USUAL_PAST_QUERIES


def _measure(testbed: Testbed) -> xr.Dataset:
    return sequence_errors(testbed, testbed.baselines(), USUAL_PAST_QUERIES)


PART = Part(50, sequence_exhibit("sequences_labelled", "Task sequences"), _measure)
