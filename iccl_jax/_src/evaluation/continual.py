"""The continual-learning table: every task's error after every block, and the usual summaries of that matrix."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.devices import keeping_digits_of
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.evaluation.continual_exhibit import CONTINUAL, matrix_table, summary_table
from iccl_jax._src.evaluation.groups import Groups, grouped
from iccl_jax._src.evaluation.layouts import layouts_for, with_layouts
from iccl_jax._src.evaluation.sampling import PromptCounts
from iccl_jax._src.evaluation.schedules import Queries, errors_along
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.predictors.predictor import Predictor
from iccl_jax._src.report.latex import latex_table
from iccl_jax._src.report.results import long_table, write_csv
from iccl_jax._src.storage import files
from iccl_jax._src.tasks.losses import LogisticLoss, Loss, Misclassification
from iccl_jax._src.tasks.prompts import Layout
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

MAX_TASKS = 100


@dataclasses.dataclass(frozen=True, eq=False)
class ContinualTable:
    """What `continual_table` returns.

    Attributes:
        dataset: `error` over (`learner`, `blocks_seen`, `task`), and over `learner` the summaries `average`,
            `backward_transfer`, `forward_transfer` and `largest_drop`. Each has `_se`, its standard error, and
            `_ci95`, half the width of its 95% interval. Both cover the prompts and, for a group, its seeds, whose
            standard deviation is `_seed_std`. The coordinate `past_queries` gives each learner's layout.
    """

    dataset: xr.Dataset

    def figure(self) -> Figure:
        """Returns a heat map for each learner."""
        return CONTINUAL.figure(self.dataset)

    def to_csv(self, path: str | os.PathLike) -> None:
        """Writes one row a number."""
        write_csv(files.local_path(path), long_table(self.dataset))

    def to_latex(self, learner: str | None = None) -> str:
        """Returns all summaries as LaTeX, or one learner's matrix. It needs the package booktabs."""
        if learner is None:
            return latex_table(summary_table(self.dataset))
        return latex_table(
            matrix_table(self.dataset, checks.one_of("learner", learner, list(self.dataset.learner.values)))
        )


def _predicted(predictor: Predictor, tasks: Tasks, counts: np.ndarray) -> np.ndarray:
    """A task's error after some blocks is its generalization as one more block, without examples."""
    if predictor.scope.learner is not None:
        raise InputError("A fitted predictor knows only tasks that a prompt has shown. Give its learner instead.")
    count, matrix = len(tasks), np.zeros((len(tasks) + 1, len(tasks)))
    blocks = np.arange(count + 1)
    for seen, asked in np.ndindex(matrix.shape):
        # What follows the asked block changes nothing, and keeps all calls to one shape.
        order = np.where(blocks < seen, blocks, asked)
        own = np.concatenate([counts[:seen], [0], np.full(count - seen, counts.max())])
        with keeping_digits_of(tasks.covariance):
            matrix[seen, asked] = np.asarray(predictor.predict("generalization", tasks[order], own).total)[seen]
    return matrix


@np.errstate(invalid="ignore")  # Two infinite errors have no difference.
def with_summaries(errors: xr.DataArray) -> xr.Dataset:
    """Adds the summaries to replicates over (`replicate`, `learner`, `blocks_seen`, `task`)."""
    values, index = errors.values, np.arange(errors.sizes["task"])
    start, end = values[:, :, 0], values[:, :, -1]
    before, own = values[:, :, index, index], values[:, :, index + 1, index]
    summaries = {"average": end.mean(axis=-1)}
    if len(index) > 1:
        rises = (end - own)[..., :-1]
        worst = np.broadcast_to(rises.mean(axis=0).argmax(axis=-1)[:, None], (*rises.shape[:2], 1))
        summaries["backward_transfer"] = -rises.mean(axis=-1)
        summaries["forward_transfer"] = (start - before)[..., 1:].mean(axis=-1)
        summaries["largest_drop"] = np.take_along_axis(rises, worst, axis=-1)[..., 0]
    else:
        summaries |= dict.fromkeys(("backward_transfer", "forward_transfer", "largest_drop"), end[..., 0] * np.nan)
    return errors.to_dataset(name="error").assign({name: (errors.dims[:2], one) for name, one in summaries.items()})


def _after_each_block(layout: Layout) -> Queries:
    """Before the first block, and after each. By then its own query is past, wherever past queries stay."""
    queries = np.asarray(layout.query_position)
    return Queries(layout, np.append(0, queries + int(layout.final_position) - queries[-1]).astype(np.int32))


def matrix_replicates(
    learners: Mapping[str, Learner | Predictor],
    tasks: Tasks,
    layouts: Mapping[str, Layout],
    examples: Numeric,
    counts: PromptCounts,
) -> dict[str, np.ndarray]:
    """Returns `[replicates, blocks seen, T]` for each learner. `layouts` are those of `examples`, perhaps padded."""
    shape = (min(REPLICATES, counts["num_prompts"]), len(tasks) + 1, len(tasks))
    found, sampled = {}, {}
    for name, one in learners.items():
        if isinstance(one, Predictor):
            found[name] = np.broadcast_to(_predicted(one, tasks, np.broadcast_to(examples, len(tasks))), shape)
        else:
            sampled[name] = one
    if sampled:
        loss = Misclassification(tasks.loss.classes) if isinstance(tasks.loss, LogisticLoss) else None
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
    return dataset.assign_attrs(loss="share of wrong answers" if isinstance(loss, LogisticLoss) else "MSE")


def continual_table(
    learners: Mapping[str, Learner | Predictor | Sequence[Learner] | Mapping[int, Learner]],
    tasks: Tasks,
    num_examples: Numeric,
    *,
    past_queries: str | None = None,
    task_names: Sequence[str] | None = None,
    num_prompts: int = 1024,
    num_probes: int = 4,
    seed: int = 0,
) -> ContinualTable:
    """Measures E[i, j], the error on task j after i blocks, for all learners on the same prompts.

    The summaries are those of Lopez-Paz and Ranzato (2017), turned round for errors: a positive transfer is good.

        average           = mean_j E[T, j]
        backward transfer = mean over j < T of E[j, j] - E[T, j]
        forward transfer  = mean over j > 1 of E[0, j] - E[j - 1, j]

    The largest drop is the greatest E[T, j] - E[j, j] of a task j < T. Noise can only raise that.

    Args:
        learners: Each name has a learner; a list of learners, or the result of `train_seeds`, for several seeds; or a
            closed-form predictor, whose matrix is exact.
        tasks: Any tasks. For classes the error is the share of wrong answers.
        num_examples: The examples in a block, a whole number or one for each task.
        past_queries: Whether each block ends with a query that is `labelled`, has the label `zero`, or is `dropped`.
            By default each learner has its own, as in `evaluate`, and a predictor that which it was made for.
        task_names: For the figure and the files.
        num_prompts: Standard errors count these.
        num_probes: Fresh queries on each task after each block.
        seed: Fixes the prompts.

    Examples:
        >>> from iccl_jax import delta_layer, linear_tasks
        >>> table = continual_table({"delta": delta_layer(1.0)}, linear_tasks([[1.0], [-1.0]]), 1)
        >>> table.dataset.error.values[0].tolist(), table.dataset.backward_transfer.item()
        ([[1.0, 1.0], [0.0, 4.0], [4.0, 0.0]], -4.0)
    """
    if not isinstance(learners, Mapping) or not learners or not all(isinstance(name, str) for name in learners):
        raise InputError("learners must map at least one name, a string, to a learner, as in {'mine': learner}.")
    runs: dict[str, Any] = {}
    groups: Groups = {}
    for name, given in learners.items():
        seeds = dict(enumerate(given)) if isinstance(given, list | tuple) else given
        own = {f"{name}, seed {n}": one for n, one in seeds.items()} if isinstance(seeds, Mapping) else {name: given}
        if not own or own.keys() & runs.keys():
            raise InputError(f"{name!r} must have at least one learner, and a name that no other's seed has.")
        runs, groups[name] = runs | own, list(own)
    for name, one in runs.items():
        if isinstance(one, Predictor) and past_queries not in (None, one.past_queries):
            raise InputError(f"The predictor {name} was made for `past_queries={one.past_queries}`, and no other.")
    count = checks.whole_number("The number of tasks", len(require_tasks(tasks)), most=MAX_TASKS)
    layouts = layouts_for(runs, count, num_examples, past_queries)
    counts = PromptCounts(
        num_prompts=checks.whole_number("num_prompts", num_prompts, 2), num_probes=num_probes, seed=seed
    )
    found = matrix_replicates(runs, tasks, layouts, num_examples, counts)
    dataset = matrices_dataset(found, groups, task_names, tasks.loss).assign_attrs(names="as given")
    return ContinualTable(with_layouts(dataset, {name: layouts[members[0]] for name, members in groups.items()}))
