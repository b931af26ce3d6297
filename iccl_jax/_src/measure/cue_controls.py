"""Whether a learner uses its cues: the same prompts, asked about under the right cue and under
wrong ones.
"""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from scipy.linalg import null_space

from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.metrics import LABEL_ERRORS
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.datasets import along
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.groups import Seeds, runs_of, summarized_by_group
from iccl_jax._src.measure.layouts import layouts_for, with_layouts
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.tasks.cues import CuedTasks, with_cues
from iccl_jax._src.tasks.prompts import Layout
from iccl_jax._src.tasks.tasks import Tasks


def _controls(cues: np.ndarray) -> dict[str, np.ndarray]:
    controls = {"right": cues}
    if len(cues) > 1:
        controls["another task's"] = np.roll(cues, 1, axis=0)
    # An unused coordinate comes first, as a model that was trained on one-hot cues knows no others.
    unused = np.concatenate([np.eye(cues.shape[1])[~cues.any(axis=0)], null_space(cues).T])
    if len(unused):
        controls["unseen"] = np.linalg.norm(cues, axis=1, keepdims=True) * unused[0]
    return controls | {"none": np.zeros_like(cues)}


def control_replicates(
    learners: Mapping[str, Learner],
    tasks: Tasks,
    num_examples: Numeric | Layout,
    past_queries: str | None,
    counts: PromptCounts,
) -> xr.Dataset:
    if not isinstance(tasks, CuedTasks):
        raise InputError("tasks must have cues. Give them some by with_cues.")
    controls = _controls(np.asarray(tasks.cues, float))
    asked = (with_cues(tasks.plain, tasks.cues, probe_cues=cues) for cues in controls.values())
    found = (
        evaluate(learners, own, num_examples, past_queries=past_queries, transfer=False, **counts)
        for own in asked
    )
    return along("cue", list(controls), (one.replicates[list(LABEL_ERRORS)] for one in found))


def cue_controls(
    learners: Mapping[str, Learner | Seeds],
    tasks: Tasks,
    num_examples: Numeric | Layout,
    *,
    past_queries: str | None = None,
    num_prompts: int = 1024,
    num_probes: int = 4,
    seed: int = 0,
) -> xr.Dataset:
    """Measures the learners on the same prompts and probes, with only the probes' cue changed.

    The `cue` is the `right` one; `another task's`, namely the one before; an `unseen` one,
    orthogonal to all in the prompt, if their coordinates leave room for it; or `none`, which is 0.
    Under those two a learner can gain a little from the prompt's points as a whole. One that gets
    below `final_error_floor` has found its task by some other way. The arguments are those of
    `evaluate`.

    Args:
        learners: Names, each with a learner or a group of seeds.
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        past_queries: As in `sequence_layout`. By default each learner's own.
        num_prompts: The number of prompts.
        num_probes: Fresh queries for each prompt.
        seed: Fixes the random draws.

    Returns:
        `generalization` and `final_error` over (`cue`, `learner`, `position`), each with `_se` and
        `_replicates`.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.with_cues(iccl.prior_tasks(np.zeros((2, 3))))
        >>> learners = {"ridge": iccl.cued_ridge(0.01, cue_dims=2)}
        >>> errors = iccl.cue_controls(learners, tasks, 6, num_prompts=32).final_error
        >>> errors.mean("position").idxmin("cue").item()
        'right'
    """
    counts = PromptCounts(num_prompts=num_prompts, num_probes=num_probes, seed=seed)
    runs, groups = runs_of(learners)
    dataset = summarized_by_group(
        control_replicates(runs, tasks, num_examples, past_queries, counts), groups
    )
    return with_layouts(dataset, layouts_for(runs, len(tasks), num_examples, past_queries), groups)
