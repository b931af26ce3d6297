"""Every task's error along a schedule of blocks, and the oracle that is told which points belong to
the asked task.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.learners.baselines import ridge
from iccl_jax._src.learners.cue_adapters import ignoring_cues
from iccl_jax._src.learners.interface import Learner, as_pytrees, learner_jit, spec_of
from iccl_jax._src.measure.errors import answers
from iccl_jax._src.measure.groups import Seeds, runs_of, summarized_by_group
from iccl_jax._src.measure.heavy_tails import Tails
from iccl_jax._src.measure.layouts import with_layouts
from iccl_jax._src.measure.monte_carlo import over_learners, replicate_means
from iccl_jax._src.tasks.losses import Loss
from iccl_jax._src.tasks.prompts import (
    Layout,
    Prompts,
    Role,
    past_queries_of,
    schedule_layout,
    sequence_layout,
)
from iccl_jax._src.tasks.spec import require_fit
from iccl_jax._src.tasks.tasks import Tasks, require_tasks


class Queries(NamedTuple):
    """A layout, and the points in it at which every task is asked about."""

    layout: Layout
    positions: Array | np.ndarray


@learner_jit
def errors_at(
    learner: Learner, prompts: Prompts, positions: Array
) -> Float[Array, "batch positions T"]:
    """Returns the error on every task of a fresh query at each of `positions`."""
    require_fit("A learner", spec_of(learner), prompts.spec)
    batch, sets, count, dims = prompts.probe_sets.shape
    asked = prompts.probe_sets.reshape(batch, 1, sets * count, dims)
    predictions = answers(learner, prompts.loss, prompts.xs, prompts.ys, positions, asked)
    predictions = predictions.reshape(batch, -1, sets, count, *prompts.loss.prediction_shape)
    return prompts.loss(predictions, prompts.targets[:, None]).mean(axis=-1)


def forgetting_curve(
    learners: Mapping[str, Learner | Seeds],
    tasks: Tasks,
    schedule: Numeric,
    num_examples: Numeric,
    *,
    past_queries: str | None = None,
    num_prompts: int = 1024,
    num_probes: int = 1,
    seed: int = 0,
    loss: Loss | None = None,
) -> xr.Dataset:
    """Measures every task's error after every block, for all learners on the same prompts.

    `schedule` and `num_examples` are those of `schedule_layout`, though tasks that it never shows
    may follow those that it does. `loss` scores the predictions in place of the tasks' own. The
    other arguments are those of `evaluate`.

    Args:
        learners: Names, each with a learner or a group of seeds.
        tasks: T tasks.
        schedule: Each block's task.
        num_examples: M: one value, or one for each task.
        past_queries: As in `sequence_layout`. By default each learner's own.
        num_prompts: The number of prompts.
        num_probes: Fresh queries for each prompt.
        seed: Fixes the random draws.
        loss: By default the tasks' own.

    Returns:
        `error` and `error_se` over (`learner`, `block`, `task`), and `error_replicates` for paired
        contrasts.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.prior_tasks(np.zeros((2, 3)))
        >>> learners = {"mean": iccl.averaging()}
        >>> iccl.forgetting_curve(learners, tasks, [0, 1, 0], 4, num_prompts=32).error.shape
        (1, 3, 2)
    """
    count = len(require_tasks(tasks))

    @functools.cache
    def after_each_block(past_queries: str) -> Queries:
        layout = schedule_layout(schedule, num_examples, past_queries=past_queries)
        if layout.num_tasks > count:
            raise InputError(
                f"schedule names task {layout.num_tasks - 1}, but tasks has only {count}."
            )
        blocks = sequence_layout(len(np.asarray(schedule)), num_examples, past_queries=past_queries)
        return Queries(layout.with_tasks(count), blocks.query_position)

    runs, groups = runs_of(learners)
    queries = {
        name: after_each_block(past_queries_of(one, past_queries)) for name, one in runs.items()
    }
    errors = errors_along(
        runs, tasks, queries, loss, num_prompts=num_prompts, num_probes=num_probes, seed=seed
    )
    dataset = summarized_by_group(errors.to_dataset(), groups)
    return with_layouts(dataset, {name: own.layout for name, own in queries.items()}, groups)


def errors_along(
    learners: Mapping[str, Learner],
    tasks: Tasks,
    queries: Mapping[str, Queries],
    loss: Loss | None = None,
    *,
    num_prompts: int,
    num_probes: int,
    seed: int,
) -> xr.DataArray:
    """Returns replicates of every task's `error` at some positions, over (`replicate`, `learner`,
    `block`, `task`).
    """
    pytrees = as_pytrees(learners)
    if loss is not None and not isinstance(loss, Loss):
        raise InputError(f"loss must be an iccl.Loss, but got {loss!r}.")

    def measure(name: str, prompts: Prompts) -> Array:
        scored = dataclasses.replace(prompts, loss=loss or prompts.loss)
        return errors_at(pytrees[name], scored, queries[name].positions)

    # No task is run alone, and schedules of one length should share their programs.
    never_alone = functools.cache(lambda layout: dataclasses.replace(layout, alone_points=1))
    chunks = over_learners(
        measure,
        tasks,
        {name: never_alone(queries[name].layout) for name in learners},
        num_prompts=checks.whole_number("num_prompts", num_prompts, 2),
        num_probes=checks.whole_number("num_probes", num_probes, most=1024),
        seed=seed,
    )
    means = replicate_means(chunks, num_prompts)
    tails = [
        Tails(one, tasks, queries[name].layout).at(queries[name].positions)
        for name, one in learners.items()
    ]
    coords = {
        "learner": list(learners),
        "block": np.arange(means.shape[2]),
        "task": np.arange(len(tasks)),
    }
    return xr.DataArray(means + np.array(tails)[..., None], coords, ("replicate", *coords), "error")


@learner_jit
def _oracle_errors(learner: Learner, prompts: Prompts) -> Array:
    layout = prompts.layout

    def on_task(task: Array) -> Array:
        # Ridge regression ignores a row of zeros, so blanking a point takes it out.
        own = ((layout.task == task) & (layout.role != Role.ZERO_QUERY))[None]
        positions = jnp.stack([layout.query_position[task], layout.final_position])
        xs = prompts.xs * own[..., None]
        ys = prompts.ys * own
        predictions = answers(
            learner, prompts.loss, xs, ys, positions, prompts.probes_of(task)[:, None]
        )
        return prompts.loss(predictions, prompts.targets[:, task, None]).mean(axis=-1)

    return jax.lax.map(on_task, jnp.arange(layout.num_tasks)).transpose(2, 1, 0)


def oracle_errors(
    prompts: Prompts, *, penalty: Numeric
) -> tuple[Float[Array, "batch T"], Float[Array, "batch T"]]:
    """Returns the generalization and the final error of ridge regression on the asked task's points
    alone.

    For independent tasks from N(0, I), with `penalty` the noise's variance, no learner does better.

    Args:
        prompts: From `sample_prompts`.
        penalty: The weight of the penalty.

    Examples:
        >>> import jax
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> layout = iccl.sequence_layout(2, 3)
        >>> prompts = iccl.sample_prompts(jax.random.key(0), tasks, layout, num_prompts=4)
        >>> [errors.shape for errors in iccl.oracle_errors(prompts, penalty=0.01)]
        [(4, 2), (4, 2)]
    """
    generalization, final_error = _oracle_errors(
        ignoring_cues(ridge(penalty), prompts.cue_dims), prompts
    )
    return generalization, final_error
