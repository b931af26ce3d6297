"""The evaluator's core: a learner and a batch of prompts give each prompt's
predictions and errors.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import (
    Learner,
    Model,
    as_pytree,
    learner_jit,
    predict_probes,
    spec_of,
)
from iccl_jax._src.tasks.losses import Loss
from iccl_jax._src.tasks.prompts import Prompts, Role
from iccl_jax._src.tasks.spec import require_fit

_MOST_LENGTHS = 4
_LEAST_SAVED_POINTS = 24


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class PromptErrors:
    """Each prompt's predictions for its probes, and its errors averaged over them.

    For classes, a prediction has a further axis of logits, and an error is the log-loss.

    Attributes:
        own_prediction: With the probe at each task's own query.
        final_prediction: With the probe at the final query. It has an axis of tasks where they have
            their own probes.
        generalization: The error of the first on its task.
        final_error: The error of the second on each task.
        forgetting: The squared difference of the two predictions.
        error_increase: `final_error - generalization`.
        error_alone: The error in a prompt of that task's examples only. None unless transfer was
            asked for.
        transfer: `error_alone - generalization`, likewise.
    """

    own_prediction: Float[Array, "batch T probes *classes"]
    final_prediction: Float[Array, "batch ..."]
    generalization: Float[Array, "batch T"]
    final_error: Float[Array, "batch T"]
    forgetting: Float[Array, "batch T"]
    error_increase: Float[Array, "batch T"]
    error_alone: Float[Array, "batch T"] | None = None
    transfer: Float[Array, "batch T"] | None = None


def answers(
    learner: Learner, loss: Loss, xs: Array, ys: Array, positions: Array, probes: Array
) -> Array:
    """`predict_probes`, for a learner whose predictions are of the kind that `loss` scores."""
    predictions = predict_probes(learner, xs, ys, positions, probes)
    if predictions.shape[3:] != loss.prediction_shape:
        given, wanted = (
            f"{shape[0]} numbers" if shape else "one number"
            for shape in (predictions.shape[3:], loss.prediction_shape)
        )
        raise InputError(
            f"A learner predicts {given} at each point, but these tasks need {wanted}. For "
            "regression, predictions have the shape of ys; for classes, a further axis with a "
            "logit for each."
        )
    return predictions


@learner_jit
def errors_alone(learner: Learner, prompts: Prompts) -> Float[Array, "batch T"]:
    layout = prompts.layout

    def predict(task: Array) -> Array:
        is_earlier = jnp.arange(layout.points) < layout.query_position[task]
        is_own = (layout.task == task) & (layout.role == Role.EXAMPLE) & is_earlier
        (own,) = jnp.nonzero(is_own, size=layout.alone_points)
        xs = prompts.xs[:, own]
        ys = prompts.ys[:, own]
        probes = prompts.probes_of(task)
        return answers(learner, prompts.loss, xs, ys, is_own.sum()[None], probes[:, None])[:, 0]

    predictions = jax.lax.map(predict, jnp.arange(layout.num_tasks)).swapaxes(0, 1)
    return prompts.loss(predictions, prompts.targets).mean(axis=-1)


def _predict_in_sequence(
    learner: Learner, prompts: Prompts, positions: Array, probes: Array
) -> Array:
    """A network is slow enough to be worth skipping most of a padding.

    One program holds each length.
    """

    def cut_to(points: int) -> Array:
        return answers(
            learner, prompts.loss, prompts.xs[:, :points], prompts.ys[:, :points], positions, probes
        )

    layout = prompts.layout
    if not (layout.is_padded and isinstance(learner, Model)):
        return cut_to(layout.points)
    count = min(max(1, layout.points // _LEAST_SAVED_POINTS), _MOST_LENGTHS)
    lengths = [math.ceil(layout.points * part / count) for part in range(1, count + 1)]
    too_short = jnp.sum(jnp.array(lengths) <= layout.final_position)
    return jax.lax.switch(too_short, [functools.partial(cut_to, points) for points in lengths])


def prompt_errors(learner: Learner, prompts: Prompts, *, transfer: bool = True) -> PromptErrors:
    """Returns a learner's errors on each prompt.

    It is pure, so it can be jitted, mapped and differentiated.

    Theorem 4.4 asks about one vector twice, but a learner could then look it up in the prompt. So a
    fresh probe is asked at a task's own query and, apart from that, at the end. For the paper's
    layer both give the same.

    Args:
        learner: Any causal `(xs, ys) -> predictions`.
        prompts: From `sample_prompts`.
        transfer: Whether to run each task alone too, which about doubles the work.

    Examples:
        >>> import jax
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> layout = iccl.sequence_layout(2, 3)
        >>> prompts = iccl.sample_prompts(jax.random.key(0), tasks, layout, num_prompts=4)
        >>> iccl.prompt_errors(iccl.averaging(), prompts, transfer=False).forgetting.shape
        (4, 2)
    """
    return _prompt_errors(as_pytree(learner), prompts, bool(transfer))


@functools.partial(learner_jit, static_argnames=("transfer",))
def _prompt_errors(learner: Learner, prompts: Prompts, transfer: bool) -> PromptErrors:
    require_fit("A learner", spec_of(learner), prompts.spec)
    layout = prompts.layout
    probes = prompts.probe_sets
    # Tasks that share their probes also share one final query.
    count = layout.num_tasks
    final_queries = probes.shape[1]
    positions = jnp.append(layout.query_position, jnp.full(final_queries, layout.final_position))
    asked = probes if final_queries == 1 else jnp.concatenate([probes, probes], axis=1)
    own, final = jnp.split(
        _predict_in_sequence(learner, prompts, positions, asked), [count], axis=1
    )

    def error(predictions: Array) -> Array:
        return prompts.loss(predictions, prompts.targets).mean(axis=-1)

    errors = PromptErrors(
        own_prediction=own,
        final_prediction=final.reshape(prompts.probes.shape[:-1] + prompts.loss.prediction_shape),
        generalization=error(own),
        final_error=error(final),
        forgetting=prompts.loss.change(own, final).mean(axis=-1),
        error_increase=error(final) - error(own),
    )
    if not transfer:
        return errors
    alone = errors_alone(learner, prompts)
    return dataclasses.replace(errors, error_alone=alone, transfer=alone - errors.generalization)
