"""Function families: distributions over regression tasks.

A family is any JAX function `(key, xs) -> ys` that draws one task from `key` and labels the inputs
`xs`, `[points, d]`, without noise. The families here are those of Garg et al. (2022), at the same
scale.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.linalg import matmul

Family: TypeAlias = Callable[[PRNGKeyArray, Array], Array]


@dataclasses.dataclass(frozen=True)
class LinearFamily:
    """`y = w . x` with `w ~ N(mean, task_std^2 I)`.

    Attributes:
        mean: One value for every coordinate, or d values.
        task_std: The spread of each coordinate round the mean.
        pool_size: If set, tasks come from a fixed pool of this many (Raventós et al. 2023).
        pool_seed: Fixes the pool.
    """

    mean: Any = 0.0
    task_std: float = 1.0
    pool_size: int | None = None
    pool_seed: int = 0

    def __post_init__(self) -> None:
        checks.checked("mean", self.mean, ndim=(0, 1))
        object.__setattr__(self, "mean", tuple(np.ravel(self.mean).astype(float).tolist()))
        checks.non_negative("task_std", self.task_std)
        checks.whole_number("pool_seed", self.pool_seed, 0, checks.MAX_SEED)
        if self.pool_size is not None:
            checks.whole_number("pool_size", self.pool_size)

    def weights(self, key: PRNGKeyArray, dims: int, dtype: Any = jnp.float32) -> Float[Array, " d"]:
        """Returns the weights of the task that `key` draws."""
        if len(self.mean) not in (1, dims):
            raise InputError(f"mean must have 1 or {dims} values, but has {len(self.mean)}.")
        if self.pool_size is not None:
            return self.member(
                jax.random.randint(key, (), 0, self.pool_size, jnp.int32), dims, dtype
            )
        return self._drawn(key, dims, dtype)

    def member(self, index: Array, dims: int, dtype: Any = jnp.float32) -> Float[Array, " d"]:
        # It is made anew from its index, so a pool of any size takes no memory.
        return self._drawn(
            jax.random.fold_in(seeded_key(self.pool_seed, Stream.TASKS), index), dims, dtype
        )

    def _drawn(self, key: PRNGKeyArray, dims: int, dtype: Any) -> Float[Array, " d"]:
        return jnp.asarray(self.mean, dtype) + self.task_std * jax.random.normal(
            key, (dims,), dtype
        )

    def __call__(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, " points"]:
        return matmul(xs, self.weights(key, xs.shape[-1], xs.dtype))


@dataclasses.dataclass(frozen=True)
class SparseFamily:
    """`y = w . x`, where `sparsity` random coordinates of `w` are standard normal and the rest are
    0.
    """

    sparsity: int = 3

    def __post_init__(self) -> None:
        checks.whole_number("sparsity", self.sparsity)

    def __call__(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, " points"]:
        dims = xs.shape[-1]
        if self.sparsity > dims:
            raise InputError(
                f"sparsity must be at most the {dims} dimensions, but got {self.sparsity}."
            )
        support_key, value_key = jax.random.split(key)
        # A curriculum zeroes the inputs' dead dimensions; weights put there would be lost.
        live = jnp.any(xs != 0, axis=0)
        _, support = jax.lax.top_k(
            jnp.where(live, jax.random.uniform(support_key, (dims,), xs.dtype), -1), self.sparsity
        )
        return matmul(xs[:, support], jax.random.normal(value_key, (self.sparsity,), xs.dtype))


@dataclasses.dataclass(frozen=True)
class ReluFamily:
    """`y = sum_j c_j relu(u_j . x)` with `u_j ~ N(0, I)` and `c_j ~ N(0, 2 / hidden_units)`."""

    hidden_units: int = 100

    def __post_init__(self) -> None:
        checks.whole_number("hidden_units", self.hidden_units, most=100_000)

    def weights(
        self, key: PRNGKeyArray, dims: int, dtype: Any = jnp.float32
    ) -> tuple[Float[Array, "units d"], Float[Array, " units"]]:
        """Returns `u` and `c` of the task that `key` draws."""
        hidden_key, output_key = jax.random.split(key)
        hidden = jax.random.normal(hidden_key, (self.hidden_units, dims), dtype)
        return hidden, jax.random.normal(output_key, (self.hidden_units,), dtype) * (
            2 / self.hidden_units
        ) ** 0.5

    def __call__(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, " points"]:
        hidden, output = self.weights(key, xs.shape[-1], xs.dtype)
        return matmul(jax.nn.relu(matmul(xs, hidden.T)), output)


@dataclasses.dataclass(frozen=True)
class TreeFamily:
    """A full binary tree.

    Each node tests the sign of a random coordinate, and each leaf is standard normal.
    """

    depth: int = 4

    def __post_init__(self) -> None:
        checks.whole_number("depth", self.depth, most=16)

    def __call__(self, key: PRNGKeyArray, xs: Float[Array, "points d"]) -> Float[Array, " points"]:
        split_key, leaf_key = jax.random.split(key)
        num_splits = 2**self.depth - 1
        coordinates = jax.random.randint(split_key, (num_splits,), 0, xs.shape[-1], jnp.int32)
        node = jnp.zeros(len(xs), jnp.int32)
        for _ in range(self.depth):
            node = 2 * node + jnp.where(xs[jnp.arange(len(xs)), coordinates[node]] > 0, 2, 1)
        return jax.random.normal(leaf_key, (num_splits + 1,), xs.dtype)[node - num_splits]


def family_labels(
    family: Family, key: PRNGKeyArray, xs: Float[Array, "points d"]
) -> Float[Array, " points"]:
    """Calls a family that may be a user's own, whose wrong shape would otherwise broadcast
    silently.
    """
    ys = jnp.asarray(family(key, xs), xs.dtype)
    if ys.shape != xs.shape[:1]:
        raise InputError(
            f"family must return one label a point, shape {xs.shape[:1]}, but returned {ys.shape}."
        )
    return ys
