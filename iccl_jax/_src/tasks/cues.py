"""Cues: further coordinates of every input, which say whose task it is."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.losses import Loss
from iccl_jax._src.tasks.tasks import Tasks, require_tasks


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class CuedTasks(Tasks):
    """`plain` with a cue after each input: `cues` in the prompt, and `probe_cues` when a task is asked about."""

    plain: Tasks
    cues: Float[Array, "T c"]
    probe_cues: Float[Array, "T c"]

    @property
    def loss(self) -> Loss:
        return self.plain.loss

    @property
    def has_own_probes(self) -> bool:
        return True

    def select(self, indices: Array | np.ndarray) -> Self:
        plain = self.plain.select(indices)
        return type(self)(plain.covariance, plain.noise_std, plain, self.cues[indices], self.probe_cues[indices])

    def draw(
        self,
        input_keys: Sequence[PRNGKeyArray],
        task_key: PRNGKeyArray,
        groups: Sequence[Array],
        live_dims: Array | int | None = None,
    ) -> tuple[Array, Array]:
        xs, labels = self.plain.draw(input_keys, task_key, groups, live_dims)
        cues = jnp.concatenate([self.cues[groups[0]], *(self.probe_cues[task] for task in groups[1:])])
        return jnp.concatenate([xs, cues], axis=-1), labels


def with_cues(tasks: Tasks, cues: Numeric | None = None, *, probe_cues: Numeric | None = None) -> Tasks:
    """Returns the tasks with a cue each. A learner then gets inputs of d + c coordinates, the cue last.

    Args:
        tasks: Any tasks without cues.
        cues: `[T, c]`, for instance from `task_cues`. One-hot by default.
        probe_cues: The cues under which the tasks are asked about, if not their own. This makes a control.
    """
    if isinstance(require_tasks(tasks), CuedTasks):
        raise InputError("tasks already have cues. Join both cues into one array.")

    def checked(name: str, value: Numeric) -> Array:
        matrix = checks.checked(name, value, dtype=tasks.noise_std.dtype)
        if matrix.ndim != 2 or len(matrix) != len(tasks) or not matrix.size:
            raise InputError(f"{name} must have a row for each of {len(tasks)} tasks, but has shape {matrix.shape}.")
        return matrix

    shown = checked("cues", np.eye(len(tasks)) if cues is None else cues)
    asked = shown if probe_cues is None else checked("probe_cues", probe_cues)
    if asked.shape != shown.shape:
        raise InputError(f"probe_cues must have the shape of cues, {shown.shape}, but has {asked.shape}.")
    return CuedTasks(tasks.covariance, tasks.noise_std, tasks, shown, asked)
