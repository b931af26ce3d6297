"""The continual-learning table: every task's error after every block, and the usual summaries of
that matrix.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.devices import keeping_digits_of
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.groups import Groups, Seeds, grouped, runs_of
from iccl_jax._src.measure.layouts import layouts_for, with_layouts
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.measure.schedules import Queries, errors_along
from iccl_jax._src.predictors.predictor import Predictor, is_predictor, predict, scope_of
from iccl_jax._src.tasks.losses import LogisticLoss, Loss, Misclassification
from iccl_jax._src.tasks.prompts import Layout, past_queries_of
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

MAX_TASKS = 100


def _predicted(predictor: Predictor, tasks: Tasks, counts: np.ndarray) -> np.ndarray:
    """A task's error after some blocks is its generalization as one more block,
    without examples.
    """
    if scope_of(predictor).learner is not None:
        raise InputError(
            "A fitted predictor knows only tasks that a prompt has shown. Give its learner instead."
        )
    count = len(tasks)
    matrix = np.zeros((len(tasks) + 1, len(tasks)))
    blocks = np.arange(count + 1)
    for seen, asked in np.ndindex(matrix.shape):
        # What follows the asked block changes nothing, and keeps all calls to one shape.
        order = np.where(blocks < seen, blocks, asked)
        own = np.concatenate([counts[:seen], [0], np.full(count - seen, counts.max())])
        with keeping_digits_of(tasks.covariance):
            matrix[seen, asked] = np.asarray(
                predict(predictor, "generalization", tasks[order], own).total
            )[seen]
    return matrix


@np.errstate(invalid="ignore")  # Two infinite errors have no difference.
def with_summaries(errors: xr.DataArray) -> xr.Dataset:
    """Adds the summaries to replicates over (`replicate`, `learner`, `blocks_seen`, `task`)."""
    values = errors.values
    index = np.arange(errors.sizes["task"])
    start = values[:, :, 0]
    end = values[:, :, -1]
    before = values[:, :, index, index]
    own = values[:, :, index + 1, index]
    summaries = {"average": end.mean(axis=-1)}
    if len(index) > 1:
        rises = (end - own)[..., :-1]
        worst = np.broadcast_to(rises.mean(axis=0).argmax(axis=-1)[:, None], (*rises.shape[:2], 1))
        summaries["backward_transfer"] = -rises.mean(axis=-1)
        summaries["forward_transfer"] = (start - before)[..., 1:].mean(axis=-1)
        summaries["largest_drop"] = np.take_along_axis(rises, worst, axis=-1)[..., 0]
    else:
        summaries |= dict.fromkeys(
            ("backward_transfer", "forward_transfer", "largest_drop"), end[..., 0] * np.nan
        )
    return errors.to_dataset(name="error").assign(
        {name: (errors.dims[:2], one) for name, one in summaries.items()}
    )


def _after_each_block(layout: Layout) -> Queries:
    """Before the first block, and after each.

    By then its own query is past, wherever past queries stay.
    """
    queries = np.asarray(layout.query_position)
    return Queries(
        layout, np.append(0, queries + int(layout.final_position) - queries[-1]).astype(np.int32)
    )


def matrix_replicates(
    learners: Mapping[str, Any],
    tasks: Tasks,
    layouts: Mapping[str, Layout],
    examples: Numeric,
    counts: PromptCounts,
) -> dict[str, np.ndarray]:
    """Returns `[replicates, blocks seen, T]` for each learner.

    `layouts` are those of `examples`, perhaps padded.
    """
    shape = (min(REPLICATES, counts["num_prompts"]), len(tasks) + 1, len(tasks))
    found = {}
    sampled = {}
    for name, one in learners.items():
        if is_predictor(one):
            found[name] = np.broadcast_to(
                _predicted(one, tasks, np.broadcast_to(examples, len(tasks))), shape
            )
        else:
            sampled[name] = one
    if sampled:
        loss = (
            Misclassification(tasks.loss.classes) if isinstance(tasks.loss, LogisticLoss) else None
        )
        queries = {name: _after_each_block(layouts[name]) for name in sampled}
        errors = errors_along(sampled, tasks, queries, loss, **counts)
        found |= {name: errors.sel(learner=name).values for name in sampled}
    return {name: found[name] for name in learners}


def matrices_dataset(
    found: Mapping[str, np.ndarray], groups: Groups, task_names: Sequence[str] | None, loss: Loss
) -> xr.Dataset:
    values = np.stack(list(found.values()), axis=1)
    count = values.shape[-1]
    names = [str(name) for name in (range(1, count + 1) if task_names is None else task_names)]
    if len(names) != count or len(set(names)) != count:
        raise InputError(f"task_names must hold {count} different names, but got {names}.")
    coords = {"learner": list(found), "blocks_seen": np.arange(count + 1), "task": names}
    dataset = grouped(with_summaries(xr.DataArray(values, coords, ("replicate", *coords))), groups)
    return dataset.assign_attrs(
        loss="share of wrong answers" if isinstance(loss, LogisticLoss) else "MSE"
    )


def continual_errors(
    learners: Mapping[str, Learner | Predictor | Seeds],
    tasks: Tasks,
    num_examples: Numeric,
    *,
    past_queries: str | None,
    task_names: Sequence[str] | None,
    counts: PromptCounts,
) -> xr.Dataset:
    """Returns the Dataset of `continual_table`."""
    runs, groups = runs_of(learners)
    for name, one in runs.items():
        if is_predictor(one) and past_queries not in (None, own := past_queries_of(one)):
            raise InputError(
                f"The predictor {name} was made for `past_queries={own}`, and no other."
            )
    count = checks.whole_number("The number of tasks", len(require_tasks(tasks)), most=MAX_TASKS)
    checks.whole_number("num_prompts", counts["num_prompts"], 2)
    layouts = layouts_for(runs, count, num_examples, past_queries)
    found = matrix_replicates(runs, tasks, layouts, num_examples, counts)
    dataset = matrices_dataset(found, groups, task_names, tasks.loss).assign_attrs(names="as given")
    return with_layouts(dataset, layouts, groups)
