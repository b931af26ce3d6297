"""Every task's error after every block."""

import numpy as np
import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure import continual
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.measure.layouts import with_layouts
from iccl_jax._src.report.continual_table import CONTINUAL


def _measure(testbed: Testbed) -> xr.Dataset:
    examples = testbed.examples[-1]
    layout = testbed.lengths.standard_layout(examples, largest=examples)
    learners: dict[str, Learner] = {**testbed.named_models, **testbed.baselines()}
    found: dict[str, np.ndarray] = {}
    for own, tasks in testbed.by_cues(learners):
        found |= continual.matrix_replicates(
            own, tasks, dict.fromkeys(own, layout), examples, testbed.counts
        )
    found = {name: found[name] for name in learners}
    if theory := testbed.theory(layout.past_queries):
        found |= continual.matrix_replicates(
            {"theory": theory[0]}, theory[1], {}, examples, testbed.counts
        )
    dataset = continual.matrices_dataset(
        found, testbed.groups, testbed.task_names, testbed.tasks.loss
    )
    dataset = with_layouts(dataset, dict.fromkeys(dataset.learner.values, layout))
    return noted(dataset.assign_attrs(examples=examples), f"Each block has {examples} examples.")


PART = Part(10, CONTINUAL, _measure)
