"""Sequences of tasks: what the theory reads moments from, and what prompts are drawn from."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.labels import scored_by
from iccl_jax._src.tasks.losses import Loss, SquaredLoss
from iccl_jax._src.tasks.spec import Spec

GAUSSIAN_STAND_IN = (
    "These tasks were fitted to data, but their inputs are Gaussian and their labels linear, so "
    "the errors are not those on your rows. To measure on the rows themselves, use data_tasks, or "
    "`iccl evaluate --data`."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Tasks:
    """T tasks in order, by default with one input covariance.

    Make them with `linear_tasks` or its kin.

    `tasks[order]` reorders or selects them, by a slice or 0-based integers, and can be traced.

    For a new kind, subclass it as a frozen dataclass under `pytree`, with the tasks along each
    field's first axis. `labels` lets it be measured. `linear_part` and `product_spread` give it the
    one-layer theory.
    """

    covariance: Float[Array, "d d"]
    noise_std: Float[Array, " T"]

    # The fields that have no axis of tasks.
    unordered_fields: ClassVar[tuple[str, ...]] = ("covariance",)

    @property
    def dims(self) -> int:
        return self.covariance.shape[-1]

    @property
    def loss(self) -> Loss:
        """What measurements score a prediction by. Closed forms are for the squared loss."""
        return SquaredLoss()

    @property
    def spec(self) -> Spec:
        return Spec(dims=self.dims, label=scored_by(self.loss))

    @property
    def has_own_probes(self) -> bool:
        """Whether `inputs` differ between tasks, so that each task must be asked about inputs of
        its own.
        """
        return False

    @property
    def own_moments(self) -> Float[Array, "T d d"] | None:
        """Each task's `E[x x']`, for the one-layer theory.

        None where `covariance` is that of all.
        """
        return None

    @property
    def inputs_differ(self) -> bool:
        """Whether the tasks' inputs come from different distributions."""
        return self.has_own_probes

    @property
    def caveat(self) -> str | None:
        """What a user should be told who measures a learner on these tasks."""
        return None

    def require_points(self, counts: np.ndarray) -> None:
        """Refuses a prompt that needs this many inputs of each task, probes included, if they
        cannot be drawn.
        """

    def __len__(self) -> int:
        return self.noise_std.shape[-1]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, order: slice | Numeric) -> Self:
        selected = _selected(self, _task_indices(order, len(self)))
        # The very same covariance: it stays concrete under a trace, and `vmap` over orders
        # factorises it only once.
        return cast(Self, dataclasses.replace(selected, covariance=self.covariance))

    def select(self, indices: Array | np.ndarray) -> Self:
        """Does the work of `tasks[order]`, for checked indices."""
        names = [
            field.name
            for field in dataclasses.fields(self)
            if field.name not in self.unordered_fields
        ]
        return dataclasses.replace(self, **{name: getattr(self, name)[indices] for name in names})

    def inputs(self, key: PRNGKeyArray, task: Int[Array, " points"]) -> Float[Array, "points d"]:
        """Draws an input for each point, given the 0-based task that it belongs to."""
        return sample_inputs(key, self.covariance, len(task))

    def labels(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, "T points"]:
        """Returns every task's noiseless labels on one prompt's inputs.

        Random tasks are drawn from `key`.
        """
        raise InputError(
            "tasks made from moments cannot be sampled; use linear_tasks, relu_tasks or "
            "family_tasks."
        )

    def draw(
        self,
        input_keys: Sequence[PRNGKeyArray],
        task_key: PRNGKeyArray,
        groups: Sequence[Array],
        live_dims: Array | int | None = None,
    ) -> tuple[Float[Array, "points d"], Float[Array, "#T points"]]:
        """Draws all of one prompt's inputs, with their noiseless labels.

        Override it where the two come together.

        Args:
            input_keys: One for each group.
            task_key: Draws what the whole prompt shares.
            groups: Each point's 0-based task: first for the prompt, then for any probes. The
                results are joined.
            live_dims: Inputs past these are 0, as in a curriculum.

        Returns:
            The inputs, and each task's labels. Tasks with their own probes may give one row: each
            point's own label.
        """
        xs = only_live(
            jnp.concatenate([self.inputs(*pair) for pair in zip(input_keys, groups, strict=True)]),
            live_dims,
        )
        return xs, self.labels(task_key, xs)

    def linear_part(self) -> Float[Array, "T d"]:
        """Returns the weights of each task's best linear fit, `Lambda^-1 mu`."""
        raise InputError(
            "tasks drawn from a family have no closed form; use linear_tasks, relu_tasks or "
            "prior_tasks."
        )

    def nonlinear_error(self) -> Float[Array, " T"]:
        """Returns the error of that fit, label noise aside."""
        return jnp.zeros_like(self.noise_std)

    def product_spread(self, metric: Float[Array, "d d"]) -> Float[Array, " T"]:
        """Returns `tr(Sigma_t metric)`, label noise aside, where `Sigma_t` is the covariance of
        `x y`.
        """
        raise InputError(
            f"{type(self).__name__} defines no product_spread, so it has no closed form."
        )


@formula_jit
def _selected(tasks: Tasks, indices: Array) -> Tasks:
    """JAX would clamp a traced index that is out of range, so that gives NaN here."""
    valid = jnp.all((indices >= 0) & (indices < len(tasks)))

    def guarded(leaf: Array) -> Array:
        return checks.nan_unless(valid, leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(guarded, tasks.select(indices))


def require_tasks(tasks: Any, *, batched: bool = False) -> Tasks:
    if not isinstance(tasks, Tasks):
        raise InputError(
            "tasks must come from linear_tasks(weights) or its kin, but got a "
            f"{type(tasks).__name__}."
        )
    if tasks.noise_std.ndim > 1 and not batched:
        raise InputError("tasks holds a batch of sequences. Map over it with jax.vmap.")
    return tasks


def _task_indices(order: slice | Numeric, num_tasks: int) -> Any:
    indices = (
        np.arange(num_tasks)[order]
        if isinstance(order, slice)
        else checks.real_array("order", order)
    )
    if indices.size == 0 or indices.ndim > 1 or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise InputError(
            "order must pick at least one task, by a slice or a flat list of integers, but got "
            f"{order}."
        )
    if not checks.is_traced(indices) and (indices.min() < 0 or indices.max() >= num_tasks):
        raise InputError(
            f"order must hold task indices from 0 to {num_tasks - 1}, but got {indices.tolist()}."
        )
    return indices.reshape(-1)


def shared_fields(
    covariance: Numeric | None, noise_std: Numeric, shape: tuple[int, ...], dtype: Any
) -> dict:
    """Checks the two arguments that every kind of tasks takes."""
    num_tasks, dims = shape
    noise = checks.non_negative("noise_std", noise_std, ndim=(0, 1), dtype=dtype)
    return {
        "covariance": checks.covariance_or_identity("covariance", covariance, dims, dtype),
        "noise_std": checks.per_task("noise_std", noise, num_tasks),
    }


def require_finite_rows(name: str, array: Any) -> None:
    """For an array with a row for each task. Any other is left to `checks.checked`."""
    if array.ndim == 2 and not checks.is_traced(array) and not np.isfinite(array).all():
        task, column = np.argwhere(~np.isfinite(array))[0]
        raise InputError(f"{name} must be finite, but got {array[task, column]:g} for task {task}.")


def task_matrix(name: str, value: Numeric) -> Float[Array, "T d"]:
    require_finite_rows(name, checks.real_array(name, value))
    matrix = checks.checked(name, value)
    if matrix.ndim != 2 or matrix.size == 0:
        raise InputError(
            f"{name} must have shape [tasks, dims], with a row for each task, but has "
            f"{matrix.shape}."
        )
    return matrix


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class LinearTasks(Tasks):
    weights: Float[Array, "T d"]

    def labels(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, "T points"]:
        return matmul(self.weights, xs.T)

    def linear_part(self) -> Float[Array, "T d"]:
        return self.weights

    def product_spread(self, metric: Float[Array, "d d"]) -> Float[Array, " T"]:
        means = matmul(self.weights, self.covariance)
        signal = jnp.sum(means * self.weights, axis=-1)
        return signal * jnp.sum(self.covariance * metric) + jnp.sum(
            matmul(means, metric) * means, axis=-1
        )


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class FittedTasks(LinearTasks):
    """Linear tasks whose weights, noise and covariance were fitted to a user's rows."""

    @property
    def caveat(self) -> str:
        return GAUSSIAN_STAND_IN


def has_fixed_weights(tasks: Tasks) -> bool:
    """Whether the tasks are linear with known weights, and share Gaussian inputs of mean 0."""
    return type(require_tasks(tasks)) in (LinearTasks, FittedTasks)


def sample_inputs(
    key: PRNGKeyArray, covariance: Float[Array, "d d"], *shape: int
) -> Float[Array, "... d"]:
    normal = jax.random.normal(key, (*shape, len(covariance)), covariance.dtype)
    # A coordinate without variance, as in a model that was trained on fewer live dimensions, stays
    # exactly 0.
    is_dead = jnp.diag(covariance) == 0
    factor = jnp.linalg.cholesky(covariance + jnp.diag(is_dead.astype(covariance.dtype)))
    return matmul(normal, jnp.where(is_dead[:, None], 0, factor).T)


def count_live_dims(covariance: Array | np.ndarray) -> int:
    """Counts the inputs' coordinates that are not always 0."""
    return int(np.count_nonzero(np.diag(covariance)))


def only_live(
    xs: Float[Array, "points d"], live_dims: Array | int | None
) -> Float[Array, "points d"]:
    return xs if live_dims is None else jnp.where(jnp.arange(xs.shape[-1])[None] < live_dims, xs, 0)


def own_labels(
    labels: Float[Array, "#T points"], task: Int[Array, " points"]
) -> Float[Array, " points"]:
    """Picks from the labels of `Tasks.draw` that of each point's task."""
    return labels[0] if len(labels) == 1 else labels[task, jnp.arange(len(task))]


def sample_examples(
    key: PRNGKeyArray, tasks: Tasks, points: int, live_dims: Array | int | None = None
) -> tuple[Float[Array, "points d"], Float[Array, " points"]]:
    """Draws one prompt of the first task alone, as in pretraining.

    Inputs past `live_dims` are 0.
    """
    input_key, task_key, noise_key = jax.random.split(key, 3)
    xs, labels = tasks.draw([input_key], task_key, [jnp.zeros(points, jnp.int32)], live_dims)
    noise = tasks.noise_std[0] * jax.random.normal(noise_key, (points,), xs.dtype)
    return xs, labels[0] + noise


def require_solvable(tasks: Any) -> Tasks:
    """Refuses tasks that break what most closed forms assume."""
    if require_tasks(tasks).has_own_probes or tasks.loss != SquaredLoss():
        raise InputError(
            "This closed form needs tasks that share their inputs, with mean 0 and a covariance "
            "that is not singular, no cues, and the squared loss. one_layer takes own inputs and "
            "cues, and evaluate measures any tasks. For a table, `own_inputs=false` treats the "
            "inputs as shared."
        )
    return tasks


def pretraining_covariance(tasks: Tasks) -> np.ndarray:
    """Returns the second moment of all tasks' inputs together.

    If that is singular, its diagonal gains 0.01%.
    """
    pooled = np.asarray(tasks.covariance)
    variances = np.where(np.diag(pooled) > 0, np.diag(pooled), np.diag(pooled).max())
    return pooled if checks.is_definite(pooled) else pooled + np.diag(1e-4 * variances)
