"""Every task's error along a schedule of blocks, and the oracle that is told which points belong to the asked task."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.evaluation.errors import answers, require_matching_cues
from iccl_jax._src.evaluation.monte_carlo import Chunk, replicated_means
from iccl_jax._src.learners.baselines import ridge
from iccl_jax._src.learners.cue_adapters import ignoring_cues
from iccl_jax._src.learners.interface import Learner, as_pytrees, learner_jit
from iccl_jax._src.report.results import summarized
from iccl_jax._src.tasks.losses import Loss
from iccl_jax._src.tasks.prompts import Layout, Prompts, Role, schedule_layout, sequence_layout
from iccl_jax._src.tasks.tasks import Tasks, require_tasks


@learner_jit
def errors_at(learner: Learner, prompts: Prompts, positions: Array) -> Float[Array, "batch positions T"]:
    """Returns the error on every task of a fresh query at each of `positions`."""
    require_matching_cues(learner, prompts)
    batch, sets, count, dims = prompts.probe_sets.shape
    asked = prompts.probe_sets.reshape(batch, 1, sets * count, dims)
    predictions = answers(learner, prompts.loss, prompts.xs, prompts.ys, positions, asked)
    predictions = predictions.reshape(batch, -1, sets, count, *prompts.loss.prediction_shape)
    return prompts.loss(predictions, prompts.targets[:, None]).mean(axis=-1)


def forgetting_curve(
    learners: Mapping[str, Learner],
    tasks: Tasks,
    schedule: Numeric,
    num_examples: Numeric,
    *,
    past_queries: str = "dropped",
    num_prompts: int = 1024,
    num_probes: int = 1,
    seed: int = 0,
    loss: Loss | None = None,
) -> xr.Dataset:
    """Measures every task's error after every block, for all learners on the same prompts.

    `schedule` and `num_examples` are those of `schedule_layout`, though tasks that it never shows may follow those that
    it does. `loss` scores the predictions in place of the tasks' own. The other arguments are those of `evaluate`.

    Returns:
        `error` and `error_se` over (`learner`, `block`, `task`), and `error_replicates` for paired contrasts.
    """
    layout, count = schedule_layout(schedule, num_examples, past_queries=past_queries), len(require_tasks(tasks))
    if layout.num_tasks > count:
        raise InputError(f"schedule names task {layout.num_tasks - 1}, but tasks has only {count}.")
    ends = sequence_layout(len(np.asarray(schedule)), num_examples, past_queries=past_queries).query_position
    counts = {"num_prompts": num_prompts, "num_probes": num_probes, "seed": seed}
    return summarized(errors_along(learners, tasks, layout.with_tasks(count), ends, loss, **counts).to_dataset())


def errors_along(
    learners: Mapping[str, Learner],
    tasks: Tasks,
    layout: Layout,
    positions: Array | np.ndarray,
    loss: Loss | None = None,
    *,
    num_prompts: int,
    num_probes: int,
    seed: int,
) -> xr.DataArray:
    """Returns replicates of every task's `error` at some positions, over (`replicate`, `learner`, `block`, `task`)."""
    pytrees = as_pytrees(learners)
    if loss is not None and not isinstance(loss, Loss):
        raise InputError(f"loss must be an iccl.Loss, but got {loss!r}.")

    def measure(prompts: Prompts) -> Chunk:
        scored = dataclasses.replace(prompts, loss=loss or prompts.loss)
        return {name: errors_at(learner, scored, positions) for name, learner in pytrees.items()}

    means = replicated_means(
        measure,
        tasks,
        # No task is run alone, and schedules of one length should share their programs.
        dataclasses.replace(layout, alone_points=1),
        num_prompts=checks.whole_number("num_prompts", num_prompts, 2),
        num_probes=checks.whole_number("num_probes", num_probes, most=1024),
        seed=seed,
    )
    coords = {"learner": list(learners), "block": np.arange(len(positions)), "task": np.arange(len(tasks))}
    return xr.DataArray(means, coords, ("replicate", *coords), "error")


@learner_jit
def _oracle_errors(learner: Learner, prompts: Prompts) -> Array:
    layout = prompts.layout

    def on_task(task: Array) -> Array:
        # Ridge regression ignores a row of zeros, so blanking a point takes it out.
        own = ((layout.task == task) & (layout.role != Role.ZERO_QUERY))[None]
        positions = jnp.stack([layout.query_position[task], layout.final_position])
        xs, ys = prompts.xs * own[..., None], prompts.ys * own
        predictions = answers(learner, prompts.loss, xs, ys, positions, prompts.probes_of(task)[:, None])
        return prompts.loss(predictions, prompts.targets[:, task, None]).mean(axis=-1)

    return jax.lax.map(on_task, jnp.arange(layout.num_tasks)).transpose(2, 1, 0)


def oracle_errors(prompts: Prompts, *, penalty: Numeric) -> tuple[Float[Array, "batch T"], Float[Array, "batch T"]]:
    """Returns the generalization and the final error of ridge regression on the asked task's points alone.

    For independent tasks from N(0, I), with `penalty` the noise's variance, no learner does better.
    """
    generalization, final_error = _oracle_errors(ignoring_cues(ridge(penalty), prompts.cue_dims), prompts)
    return generalization, final_error
