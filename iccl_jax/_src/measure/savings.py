"""Savings: how much faster a learner learns a task that returns than the same task
when it is new.
"""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.datasets import along, as_exhibit, ratio
from iccl_jax._src.measure.groups import Seeds, grouped, runs_of
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.measure.schedules import Queries, errors_along
from iccl_jax._src.tasks.prompts import reordered, sequence_layout
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

HISTORIES = ("returning", "new")


def savings_replicates(
    learners: Mapping[str, Learner],
    tasks: Tasks,
    num_examples: int,
    later_examples: int,
    counts: PromptCounts,
) -> xr.Dataset:
    blocks = len(tasks) - 1
    layout = sequence_layout(blocks + 1, [num_examples] * blocks + [later_examples])
    positions = blocks * num_examples + np.arange(later_examples + 1, dtype=np.int32)

    def errors(age: int, history: str) -> xr.Dataset:
        asked = blocks - 1 - age
        schedule = np.append(np.arange(blocks), asked)
        if history == "new":
            schedule[asked] = blocks
        queries = dict.fromkeys(learners, Queries(reordered(layout, schedule), positions))
        found = errors_along(learners, tasks, queries, **counts).isel(task=asked, drop=True)
        return found.rename(block="examples").to_dataset()

    ages = range(1, blocks)
    found = along(
        "history",
        HISTORIES,
        (along("age", ages, (errors(age, one) for age in ages)) for one in HISTORIES),
    )
    returning, new = (found.error.sel(history=one, drop=True) for one in HISTORIES)
    return found.assign(savings=ratio(new, returning)).assign_attrs(
        loss=getattr(tasks.spec.label, "loss_name", "loss")
    )


def savings(
    learners: Mapping[str, Learner | Seeds],
    tasks: Tasks,
    num_examples: int,
    *,
    later_examples: int | None = None,
    num_prompts: int = 1024,
    num_probes: int = 4,
    seed: int = 0,
) -> xr.Dataset:
    """Measures the error after each example of a task that comes back unannounced, and of the same
    task when new.

    savings = the error when the task is new / the error when it returns

    A prompt holds a block of every task but the last, and then further examples of one of them. In
    its pair, the last task stands in that one's first block, and all else is the same. Savings of 1
    mean no memory. A poor learner of new tasks has high savings too, so judge by both errors.

    Args:
        learners: As in `evaluate`.
        tasks: At least three: those of the blocks, and then the stand-in.
        num_examples: The points in a block.
        later_examples: The most examples after the change. By default one fewer, which makes the
            last block as long.
        num_prompts: Intervals count these.
        num_probes: Fresh queries after each number of examples.
        seed: Fixes the prompts.

    Returns:
        `error` over (`learner`, `history`, `age`, `examples`), where the history is `returning` or
        `new`, and the age counts the tasks in between; and `savings`. Each has `_ci95`, half the
        width of its 95% interval. `draw` draws it.

    Examples:
        >>> from iccl_jax import prior_tasks, recall_filter
        >>> tasks = prior_tasks(np.zeros((3, 3)), noise_std=0.1)
        >>> learners = {"filter": recall_filter(0.1, 0.7, noise_std=0.1)}
        >>> found = savings(learners, tasks, 8, num_prompts=64)
        >>> bool(found.savings.sel(age=1, examples=2).item() > 3)
        True
    """
    runs, groups = runs_of(learners)
    if len(require_tasks(tasks)) < 3:
        raise InputError(
            "tasks must hold at least three: one to return, one in between, and a stand-in."
        )
    num_examples = checks.whole_number("num_examples", num_examples)
    later = checks.whole_number(
        "later_examples", num_examples - 1 if later_examples is None else later_examples, 0
    )
    counts = PromptCounts(num_prompts=num_prompts, num_probes=num_probes, seed=seed)
    replicates = savings_replicates(runs, tasks, num_examples, later, counts)
    return as_exhibit(grouped(replicates, groups, keeps_runs=True), "savings")
