"""Random classification tasks: labels by a linear rule, and Gaussian mixtures."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.from_family import FamilyTasks
from iccl_jax._src.tasks.losses import LogisticLoss, Loss
from iccl_jax._src.tasks.tasks import Tasks, only_live, shared_fields

CLASS_FAMILIES = ("linear_classes", "mixture")
MAX_CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class _LinearClassFamily:
    classes: int

    def __call__(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, " points"]:
        weights = jax.random.normal(key, (xs.shape[-1], self.classes), xs.dtype)
        return jnp.argmax(matmul(xs, weights), axis=-1).astype(xs.dtype)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class LinearClassTasks(FamilyTasks):
    classes: int = dataclasses.field(metadata={"static": True})

    unordered_fields = (*FamilyTasks.unordered_fields, "classes")

    @property
    def loss(self) -> Loss:
        return LogisticLoss(self.classes)


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class MixtureTasks(Tasks):
    identity: Array
    separation: float = dataclasses.field(metadata={"static": True})
    classes: int = dataclasses.field(metadata={"static": True})

    unordered_fields = ("covariance", "separation", "classes")

    @property
    def loss(self) -> Loss:
        return LogisticLoss(self.classes)

    @property
    def has_own_probes(self) -> bool:
        return True

    def draw(
        self,
        input_keys: Sequence[PRNGKeyArray],
        task_key: PRNGKeyArray,
        groups: Sequence[Array],
        live_dims: Array | int | None = None,
    ) -> tuple[Array, Array]:
        task = jnp.concatenate(list(groups))
        dtype = self.covariance.dtype

        def components(identity: Array) -> tuple[Array, Array]:
            """Returns a task's means, and the log-odds of its classes: 0 for those that it has."""
            mean_key, count_key, rank_key = jax.random.split(
                jax.random.fold_in(task_key, identity), 3
            )
            count = jax.random.randint(count_key, (), 2, self.classes + 1, jnp.int32)
            log_odds = jnp.where(
                jax.random.permutation(rank_key, self.classes) < count, 0, -jnp.inf
            )
            return jax.random.normal(mean_key, (self.classes, self.dims), dtype), log_odds.astype(
                dtype
            )

        means, log_odds = jax.vmap(components)(self.identity)
        class_key, spread_key = jax.random.split(input_keys[0])
        labels = jax.random.categorical(class_key, log_odds[task])
        xs = self.separation * means[task, labels] + self.inputs(spread_key, task)
        return only_live(xs * (1 + self.separation**2) ** -0.5, live_dims), labels[None].astype(
            dtype
        )


def class_tasks(
    family: str,
    *,
    num_tasks: int,
    dims: int,
    classes: int = 2,
    separation: float = 1.0,
    covariance: Numeric | None = None,
) -> Tasks:
    """Returns classification tasks that every prompt draws anew. Labels are classes from 0.

    Args:
        family: In `linear_classes` the label is the largest of `w_c . x`, with a standard normal
            `w_c` for each class. In `mixture` a task takes 2 to all of the classes, each with a
            standard normal mean `m_c`. They are equally likely, and
            `x = (separation * m_c + z) / sqrt(1 + separation^2)`, which has unit variance.
        num_tasks: T.
        dims: d.
        classes: The number of classes.
        separation: For a mixture, the spread of the means over the spread within a class.
        covariance: That of `x`, or in a mixture of `z`. The identity by default.

    Examples:
        >>> import iccl_jax as iccl
        >>> iccl.class_tasks("mixture", num_tasks=2, dims=3, classes=4).spec.classes
        4
    """
    shape = checks.whole_number("num_tasks", num_tasks), checks.whole_number("dims", dims)
    classes = checks.whole_number("classes", classes, 2, MAX_CLASSES)
    shared = shared_fields(covariance, 0.0, shape, jnp.float32) | {
        "identity": checks.on_device(np.arange(num_tasks))
    }
    if checks.one_of("family", family, CLASS_FAMILIES) == "mixture":
        return MixtureTasks(
            separation=checks.positive_number("separation", separation), classes=classes, **shared
        )
    return LinearClassTasks(family=_LinearClassFamily(classes), classes=classes, **shared)
