"""Cues: further coordinates of every input, which say whose task it is."""

import dataclasses
from collections.abc import Sequence
from typing import Self, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.geometry import overlapping_units, task_weights
from iccl_jax._src.tasks.losses import Loss
from iccl_jax._src.tasks.spec import Spec
from iccl_jax._src.tasks.tasks import Tasks, require_tasks


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class CuedTasks(Tasks):
    """`plain` with a cue after each input: `cues` in the prompt, and `probe_cues` when a task is
    asked about.
    """

    plain: Tasks
    cues: Float[Array, "T c"]
    probe_cues: Float[Array, "T c"]

    @property
    def loss(self) -> Loss:
        return self.plain.loss

    @property
    def spec(self) -> Spec:
        return dataclasses.replace(self.plain.spec, cue_dims=self.cues.shape[-1])

    @property
    def has_own_probes(self) -> bool:
        return True

    @property
    def inputs_differ(self) -> bool:
        return self.plain.inputs_differ

    @property
    def caveat(self) -> str | None:
        return self.plain.caveat

    def require_points(self, counts: np.ndarray) -> None:
        self.plain.require_points(counts)

    def select(self, indices: Array | np.ndarray) -> Self:
        plain = self.plain.select(indices)
        return type(self)(
            plain.covariance, plain.noise_std, plain, self.cues[indices], self.probe_cues[indices]
        )

    def draw(
        self,
        input_keys: Sequence[PRNGKeyArray],
        task_key: PRNGKeyArray,
        groups: Sequence[Array],
        live_dims: Array | int | None = None,
    ) -> tuple[Array, Array]:
        xs, labels = self.plain.draw(input_keys, task_key, groups, live_dims)
        cues = jnp.concatenate(
            [self.cues[groups[0]], *(self.probe_cues[task] for task in groups[1:])]
        )
        return jnp.concatenate([xs, cues], axis=-1), labels


def split_cues(tasks: Tasks) -> tuple[Tasks, Float[Array, "T T"] | None]:
    """Returns the tasks without cues, and at `[t, s]` the overlap of the cue that asks about t with
    that of s.
    """
    if not isinstance(require_tasks(tasks), CuedTasks):
        return tasks, None
    cued = cast(CuedTasks, tasks)
    plain = dataclasses.replace(cued.plain, covariance=cued.covariance, noise_std=cued.noise_std)
    return plain, matmul(cued.probe_cues, cued.cues.T)


def task_cues(
    num_tasks: int,
    *,
    size: int | None = None,
    overlap: Numeric = 0.0,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "T c"]:
    """Returns a unit vector for each task, for `with_cues`: one-hot by default.

    Args:
        num_tasks: T.
        size: c, such as a model's `cue_dims`. T by default.
        overlap: The inner product of every pair, from 0 to 1. It can be traced, and differentiated
            below 1.
        key: Draws independent random cues instead, which may have fewer coordinates than there are
            tasks.

    Examples:
        >>> task_cues(2, size=3).tolist()
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    count = checks.whole_number("num_tasks", num_tasks)
    size = count if size is None else checks.whole_number("size", size)
    if key is not None:
        if checks.is_traced(overlap) or np.any(overlap):
            raise InputError("Random cues have random overlaps. Give key or overlap, not both.")
        return task_weights(key, "independent", num_tasks=count, dims=size, norm=1)
    if size < count:
        raise InputError(
            f"{count} tasks need {count} coordinates for these cues, but there are {size}. Use "
            "fewer tasks."
        )
    if not checks.is_traced(overlap) and np.array_equal(overlap, 0):
        return checks.on_device(np.eye(count, size, dtype=np.float32))
    return jnp.pad(
        overlapping_units(checks.probability("overlap", overlap), count),
        ((0, 0), (0, size - count)),
    )


def with_cues(
    tasks: Tasks, cues: Numeric | None = None, *, probe_cues: Numeric | None = None
) -> Tasks:
    """Returns the tasks with a cue each.

    A learner then gets inputs of d + c coordinates, the cue last.

    Args:
        tasks: Any tasks without cues.
        cues: `[T, c]`, for instance from `task_cues`. One-hot by default.
        probe_cues: The cues under which the tasks are asked about, if not their own. This makes a
            control.

    Examples:
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> iccl.with_cues(tasks).spec.input_size
        4
    """
    if isinstance(require_tasks(tasks), CuedTasks):
        raise InputError("tasks already have cues. Join both cues into one array.")

    def checked(name: str, value: Numeric) -> Array:
        matrix = checks.checked(name, value, dtype=tasks.noise_std.dtype)
        if matrix.ndim != 2 or len(matrix) != len(tasks) or not matrix.size:
            raise InputError(
                f"{name} must have a row for each of {len(tasks)} tasks, but has shape "
                f"{matrix.shape}."
            )
        return matrix

    shown = checked("cues", np.eye(len(tasks)) if cues is None else cues)
    asked = shown if probe_cues is None else checked("probe_cues", probe_cues)
    if asked.shape != shown.shape:
        raise InputError(
            f"probe_cues must have the shape of cues, {shown.shape}, but has {asked.shape}."
        )
    return CuedTasks(tasks.covariance, tasks.noise_std, tasks, shown, asked)
