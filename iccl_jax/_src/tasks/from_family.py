"""Tasks that each prompt draws anew from a family."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.families import Family, family_labels
from iccl_jax._src.tasks.tasks import Tasks, shared_fields


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class FamilyTasks(Tasks):
    identity: Array
    family: Family = dataclasses.field(metadata={"static": True})

    unordered_fields: ClassVar[tuple[str, ...]] = ("covariance", "family")

    def labels(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, "T points"]:
        return jax.vmap(lambda task: family_labels(self.family, jax.random.fold_in(key, task), xs))(
            self.identity
        )


def family_tasks(
    family: Family,
    *,
    num_tasks: int,
    dims: int,
    covariance: Numeric | None = None,
    noise_std: Numeric = 0.0,
) -> Tasks:
    """Returns tasks that every prompt draws anew from `family`, independently.

    They can be measured, not solved.

    Args:
        family: `LinearFamily()` or its kin, or any JAX function `(key, xs) -> ys` that draws a task
            and labels `xs`.
        num_tasks: T.
        dims: d.
        covariance: Lambda, `[d, d]`. The identity by default.
        noise_std: The standard deviation of the label noise, a scalar or one value a task.

    Examples:
        >>> import iccl_jax as iccl
        >>> len(iccl.family_tasks(iccl.SparseFamily(), num_tasks=2, dims=5))
        2
    """
    if not callable(family):
        raise InputError(
            "family must be LinearFamily() or its kin, or a function (key, xs) -> ys, not "
            f"{family!r}."
        )
    num_tasks = checks.whole_number("num_tasks", num_tasks)
    dims = checks.whole_number("dims", dims)
    shared = shared_fields(covariance, noise_std, (num_tasks, dims), jnp.float32)
    return FamilyTasks(identity=checks.on_device(np.arange(num_tasks)), family=family, **shared)
