"""Tasks that are a user's own rows, sampled without replacement on the device."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.classes import MAX_CLASSES
from iccl_jax._src.tasks.losses import LogisticLoss, Loss, SquaredLoss
from iccl_jax._src.tasks.moments import MomentTasks
from iccl_jax._src.tasks.tasks import Tasks, only_live

MAX_NUMBERS = 2**28


def _distinct_rows(
    key: PRNGKeyArray, pool: Int[Array, " n"], size: Int[Array, " n"]
) -> tuple[Array, Array]:
    """Draws a different row for each point of a pool, in a time that does not depend on the pools'
    sizes.

    Each point picks among the rows that the points before it left. Also returns whether any was
    left.
    """
    index = jnp.arange(len(pool))

    def follows(point: Array) -> Array:
        return (pool == pool[point]) & (index > point)

    left = size - jax.lax.fori_loop(
        0, len(pool), lambda point, taken: taken + follows(point), jnp.zeros_like(size)
    )
    picks = jax.random.randint(key, pool.shape, 0, jnp.maximum(left, 1), jnp.int32)

    def skip_taken(rows: Array, point: Array) -> tuple[Array, None]:
        return rows + (follows(point) & (rows >= rows[point])), None

    return jax.lax.scan(skip_taken, picks, index, reverse=True)[0], left > 0


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class DataTasks(Tasks):
    """Task t is the `counts[t]` rows of `xs` and `ys` from `starts[t]` on.

    `covariance` is all rows' second moment.
    """

    xs: Float[Array, "rows d"]
    ys: Float[Array, " rows"]
    starts: Int[Array, " T"]
    counts: Int[Array, " T"]
    given_index: Int[Array, " T"]
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    classes: int | None = dataclasses.field(metadata={"static": True})

    unordered_fields = ("covariance", "xs", "ys", "names", "classes")

    @property
    def loss(self) -> Loss:
        return SquaredLoss() if self.classes is None else LogisticLoss(self.classes)

    @property
    def has_own_probes(self) -> bool:
        return True

    def require_points(self, counts: np.ndarray) -> None:
        if checks.is_traced(self.counts):
            return
        given = np.asarray(self.given_index)
        for task, rows in zip(given, np.asarray(self.counts), strict=True):
            if (needed := counts[given == task].sum()) > rows:
                raise InputError(
                    f"Task {self.names[task]} has {rows} rows, but a prompt needs {needed}: its "
                    "examples, queries and probes are all different rows. Use fewer examples, or "
                    "fewer probes."
                )

    def draw(
        self,
        input_keys: Sequence[PRNGKeyArray],
        task_key: PRNGKeyArray,
        groups: Sequence[Array],
        live_dims: Array | int | None = None,
    ) -> tuple[Array, Array]:
        # The probes pick first, so that only a prompt's padding can be left without a row.
        task = jnp.concatenate([*groups[1:], groups[0]])
        rows, was_left = _distinct_rows(input_keys[0], self.starts[task], self.counts[task])
        rows, was_left = (
            jnp.roll(values, len(groups[0])) for values in (self.starts[task] + rows, was_left)
        )
        xs = checks.nan_unless(was_left[:, None], self.xs[rows])
        ys = checks.nan_unless(was_left, self.ys[rows])
        return only_live(xs, live_dims), ys[None]

    def linear_part(self) -> Array:
        raise InputError(
            "Real rows have no closed form. Measure them with evaluate, or predict for fit_tasks."
        )


def checked_rows(name: str, xs: Numeric, ys: Numeric) -> tuple[np.ndarray, np.ndarray]:
    """Returns one task's rows in float64."""
    inputs, labels = (
        checks.real_array(f"{kind} of {name}", values) for kind, values in (("xs", xs), ("ys", ys))
    )
    if checks.is_traced(inputs) or checks.is_traced(labels):
        raise InputError(
            f"The rows of {name} are checked on the host, so they cannot be traced. Pass the "
            "tasks instead."
        )
    if inputs.ndim != 2 or inputs.shape[1] == 0 or labels.shape != inputs.shape[:1]:
        raise InputError(
            f"{name} needs xs of shape [rows, d] and ys of [rows], but has {inputs.shape} and "
            f"{labels.shape}."
        )
    for row in np.flatnonzero(~(np.isfinite(inputs).all(axis=1) & np.isfinite(labels)))[:1]:
        raise InputError(
            f"The xs and ys of {name} must be finite, but hold NaN or infinity in row {row}."
        )
    return inputs.astype(float), labels.astype(float)


def _check_classes(name: str, labels: np.ndarray, classes: int) -> None:
    for label in labels[~np.isin(labels, np.arange(classes))][:1]:
        raise InputError(
            f"{name} has the label {label:g}, but its classes are the whole numbers from 0 to "
            f"{classes - 1}."
        )
    if len(set(labels)) < 2:
        raise InputError(
            f"{name} has only the class {labels[0]:g}, so there is nothing to tell apart."
        )


def data_tasks(
    xs: Sequence[Numeric],
    ys: Sequence[Numeric],
    *,
    classes: int | None = None,
    task_names: Sequence[str] | None = None,
) -> Tasks:
    """Returns tasks whose points are your own rows.

    No row comes twice in a prompt, or as a probe of that prompt.

    Standard errors are then over prompts from these rows. They do not cover the sampling error of
    the rows themselves.

    Args:
        xs: One `[rows, d]` array for each task. Tasks may have different numbers of rows.
        ys: One `[rows]` array for each task.
        classes: For classification, their number. Labels are then whole numbers from 0, and the
            loss is the log-loss.
        task_names: Used in messages.

    Examples:
        >>> tasks = data_tasks([[[1.0], [2.0], [3.0]]], [[2.0, 4.0, 6.0]])
        >>> len(tasks), tasks.dims
        (1, 1)
    """
    if len(xs) != len(ys) or len(xs) == 0:
        raise InputError(
            f"xs and ys must each hold one array a task, but hold {len(xs)} and {len(ys)}."
        )
    names = tuple(map(str, range(len(xs)) if task_names is None else task_names))
    if len(names) != len(xs):
        raise InputError(
            f"task_names must name each of {len(xs)} tasks, but has {len(names)} names."
        )
    inputs, labels = zip(
        *map(checked_rows, (f"task {name}" for name in names), xs, ys), strict=True
    )
    for name, rows, own in zip(names, inputs, labels, strict=True):
        if rows.shape[1] != inputs[0].shape[1]:
            raise InputError(
                f"xs of task {name} has {rows.shape[1]} features, but task {names[0]} has "
                f"{inputs[0].shape[1]}."
            )
        if len(rows) < 2:
            raise InputError(
                f"Task {name} has {len(rows)} rows, but even one query and one probe need 2."
            )
        if classes is not None:
            _check_classes(
                f"Task {name}", own, checks.whole_number("classes", classes, 2, MAX_CLASSES)
            )
    if sum(rows.size for rows in inputs) > MAX_NUMBERS:
        raise InputError(
            f"The rows hold over {MAX_NUMBERS:,} numbers. Take a sample: a prompt uses only a few."
        )
    joined = np.concatenate(inputs)
    counts = np.array([len(rows) for rows in inputs], np.int32)
    dtype = checks.float_dtype(np.asarray(xs[0]))
    return DataTasks(
        checks.checked("The second moment of xs", joined.T @ joined / len(joined), dtype=dtype),
        jax.device_put(np.zeros(len(names), dtype)),
        checks.checked("xs", joined, dtype=dtype),
        checks.checked("ys", np.concatenate(labels), dtype=dtype),
        starts=jax.device_put((np.cumsum(counts) - counts).astype(np.int32)),
        counts=jax.device_put(counts),
        given_index=jax.device_put(np.arange(len(names), dtype=np.int32)),
        names=names,
        classes=classes,
    )


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _RowMoments(MomentTasks):
    moments: Float[Array, "T d d"]

    @property
    def has_own_probes(self) -> bool:
        return True

    @property
    def own_moments(self) -> Float[Array, "T d d"]:
        return self.moments


def row_moments(tasks: DataTasks) -> Tasks:
    """Returns the moments of each task's rows.

    Their one-layer theory is that of drawing with replacement.

    Real features may have any mean and units, so call it, and that theory, under `float64_on_host`.
    """
    parts = []
    for start, count in zip(np.asarray(tasks.starts), np.asarray(tasks.counts), strict=True):
        xs, ys = (
            np.asarray(values, float)[start : start + count] for values in (tasks.xs, tasks.ys)
        )
        weights = np.linalg.lstsq(xs, ys)[0]
        products = xs * ys[:, None]
        products -= products.mean(axis=0)
        parts.append(
            (
                weights,
                np.mean((ys - xs @ weights) ** 2),
                products.T @ products / count,
                xs.T @ xs / count,
            )
        )
    fields = (tasks.covariance, tasks.noise_std, *zip(*parts, strict=True))
    return _RowMoments(*(jax.device_put(np.array(values, float)) for values in fields))
