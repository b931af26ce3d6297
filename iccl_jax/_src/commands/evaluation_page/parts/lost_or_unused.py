"""Whether a model has lost the first task, or only does not use it."""

import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.learners.cue_adapters import tasks_for
from iccl_jax._src.measure.datasets import along, noted
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.measure.lost_or_unused import lost_or_unused
from iccl_jax._src.report.lost_or_unused import LOST_OR_UNUSED

# A probe has as many unknowns as its source has numbers, and so needs far more prompts than a mean
# does.
_MORE_PROMPTS = 16


def _measure(testbed: Testbed) -> xr.Dataset:
    examples = testbed.examples[-1]
    probe_prompts = _MORE_PROMPTS * testbed.counts["num_prompts"]
    found = (
        lost_or_unused(
            model, tasks_for(model, testbed.tasks), examples, testbed.counts, probe_prompts
        )
        for model in testbed.networks.values()
    )
    dataset = grouped(
        along("learner", testbed.networks, found), testbed.groups_among(testbed.networks)
    )
    return noted(dataset, f"{len(testbed.tasks)} tasks of {examples} examples each.")


def _applies(testbed: Testbed) -> bool:
    return (
        testbed.has_family
        and testbed.distribution.is_linear
        and len(testbed.tasks) > 1
        and bool(testbed.networks)
    )


PART = Part(95, LOST_OR_UNUSED, _measure, _applies, is_usual=lambda _: False)
