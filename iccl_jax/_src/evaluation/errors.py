"""The evaluator's core: a learner and a batch of prompts give each prompt's predictions and errors."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Learner, predict_probes
from iccl_jax._src.tasks.prompts import Prompts, Role

METRICS = ("generalization", "final_error", "forgetting", "error_increase", "error_alone", "transfer")


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class PromptErrors:
    """Each prompt's predictions for its probes, and its squared errors averaged over them.

    Attributes:
        own_prediction: With the probe at each task's own query.
        final_prediction: With the probe at the final query.
        generalization: The error of the first on its task.
        final_error: The error of the second on each task.
        forgetting: The squared difference of the two predictions.
        error_increase: `final_error - generalization`.
        error_alone: The error in a prompt of that task's examples only. None unless transfer was asked for.
        transfer: `error_alone - generalization`, likewise.
    """

    own_prediction: Float[Array, "batch T probes"]
    final_prediction: Float[Array, "batch probes"]
    generalization: Float[Array, "batch T"]
    final_error: Float[Array, "batch T"]
    forgetting: Float[Array, "batch T"]
    error_increase: Float[Array, "batch T"]
    error_alone: Float[Array, "batch T"] | None = None
    transfer: Float[Array, "batch T"] | None = None


def _predict_alone(learner: Learner, prompts: Prompts) -> Float[Array, "batch T probes"]:
    layout = prompts.layout

    def predict(task: Array) -> Array:
        own = (
            (layout.task == task)
            & (layout.role == Role.EXAMPLE)
            & (jnp.arange(layout.points) < layout.query_position[task])
        )
        (front,) = jnp.nonzero(own, size=layout.alone_points)
        return predict_probes(learner, prompts.xs[:, front], prompts.ys[:, front], own.sum()[None], prompts.probes)[
            :, 0
        ]

    return jax.lax.map(predict, jnp.arange(layout.num_tasks)).swapaxes(0, 1)


def prompt_errors(learner: Learner, prompts: Prompts, *, transfer: bool = True) -> PromptErrors:
    """Returns a learner's errors on each prompt. It is pure, so it can be jitted, mapped and differentiated.

    Theorem 4.4 asks about one vector twice, but a learner could then look it up in the prompt. So a fresh probe is
    asked at a task's own query and, apart from that, at the end. For the paper's layer both give the same.

    Args:
        learner: Any causal `(xs, ys) -> predictions`.
        prompts: From `sample_prompts`.
        transfer: Whether to run each task alone too, which about doubles the work.
    """
    positions = jnp.append(prompts.layout.query_position, prompts.layout.final_position)
    predictions = predict_probes(learner, prompts.xs, prompts.ys, positions, prompts.probes)
    own, final = predictions[:, :-1], predictions[:, -1:]

    def mean_square(difference: Array) -> Array:
        return jnp.mean(difference**2, axis=-1)

    generalization, final_error = mean_square(own - prompts.targets), mean_square(final - prompts.targets)
    errors = PromptErrors(
        own, final[:, 0], generalization, final_error, mean_square(final - own), final_error - generalization
    )
    if not transfer:
        return errors
    alone = mean_square(_predict_alone(learner, prompts) - prompts.targets)
    return dataclasses.replace(errors, error_alone=alone, transfer=alone - generalization)
