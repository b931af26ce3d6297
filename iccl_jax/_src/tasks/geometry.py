"""Task weights with chosen angles between them, and inputs in subspaces with a chosen overlap."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul

GEOMETRIES = ("independent", "clusters", "equiangular", "from_first", "drift")


def _equiangular(radians: Array, num_tasks: int) -> Float[Array, "T T"]:
    # The root of the Gram matrix (1 - cos) I + cos 11'. Writing sqrt(1 - cos) as a sine keeps it
    # smooth at angle 0.
    centre = jnp.full((num_tasks, num_tasks), 1 / num_tasks, radians.dtype)
    along = jnp.sqrt(jnp.maximum(1 + (num_tasks - 1) * jnp.cos(radians), 0))
    return (
        2**0.5 * jnp.sin(radians / 2) * (jnp.eye(num_tasks, dtype=radians.dtype) - centre)
        + along * centre
    )


def overlapping_units(overlap: Array, count: int) -> Float[Array, "T T"]:
    """Returns unit vectors, any two of which have the inner product `overlap`.

    At 0 they are exactly one-hot.
    """
    apart = jnp.sqrt(1 - overlap)
    along = jnp.sqrt(1 + (count - 1) * overlap)
    return apart * jnp.eye(count, dtype=overlap.dtype) + (along - apart) / count


def input_subspaces(
    *, num_tasks: int, dims: int, overlap: Numeric, rank: int | None = None
) -> Float[Array, "T d d"]:
    """Returns covariances for `linear_tasks`: each task's inputs are standard normal within a
    subspace of its own.

    Args:
        num_tasks: T.
        dims: d, at least T times `rank`.
        overlap: The cosine of every principal angle between any two subspaces. At 0 task t has the
            t-th block of coordinates, and at 1 all share one subspace. It can be traced, and
            differentiated below 1.
        rank: Each subspace's dimension; d // T by default.

    Examples:
        >>> input_subspaces(num_tasks=2, dims=2, overlap=0).tolist()
        [[[1.0, 0.0], [0.0, 0.0]], [[0.0, 0.0], [0.0, 1.0]]]
    """
    num_tasks = checks.whole_number("num_tasks", num_tasks)
    dims = checks.whole_number("dims", dims)
    rank = max(1, dims // num_tasks) if rank is None else checks.whole_number("rank", rank)
    if num_tasks * rank > dims:
        raise InputError(
            f"{num_tasks} subspaces of rank {rank} need {num_tasks * rank} dimensions, but dims "
            f"is {dims}."
        )
    return _projectors(checks.probability("overlap", overlap), num_tasks, dims, rank)


@functools.partial(formula_jit, static_argnames=("num_tasks", "dims", "rank"))
def _projectors(overlap: Array, num_tasks: int, dims: int, rank: int) -> Array:
    units = overlapping_units(overlap, num_tasks)
    block = jnp.eye(rank, dtype=overlap.dtype)
    return jax.vmap(
        lambda unit: jnp.pad(jnp.kron(jnp.outer(unit, unit), block), (0, dims - num_tasks * rank))
    )(units)


def _checked_degrees(geometry: str, degrees: Numeric, num_tasks: int, dtype: Any) -> Array:
    if geometry in ("drift", "independent"):
        return checks.checked("degrees", degrees, ndim=(0,), dtype=dtype)
    is_simplex = geometry == "equiangular" and num_tasks > 1
    widest = float(np.degrees(np.arccos(-1 / (num_tasks - 1)))) if is_simplex else 180.0
    requirement = f"from 0 to {widest:.6g} for {num_tasks} tasks in the geometry {geometry}"
    return checks.checked(
        "degrees",
        degrees,
        requirement,
        lambda x: (x >= 0) & (x <= widest + 1e-5),
        ndim=(0,),
        dtype=dtype,
    )


def task_weights(
    key: PRNGKeyArray,
    geometry: str,
    *,
    num_tasks: int,
    dims: int,
    degrees: Numeric = 90.0,
    norm: Numeric | None = None,
    dtype: Any = jnp.float32,
) -> Float[Array, "T d"]:
    """Returns weights for `linear_tasks`. One key gives the same base vectors at every angle.

    Args:
        key: Draws the base vectors.
        geometry: One of

            - `independent`: standard normal draws; the angle plays no part.
            - `clusters`: two alternating vectors, `degrees` apart: the paper's {1, 3, 5} and {2,
              4}.
            - `equiangular`: `degrees` between every pair, at most arccos(-1 / (T - 1)). Needs
              `dims >= num_tasks`.
            - `from_first`: every later task is one vector, at `degrees` to the first.
            - `drift`: task k, counted from 0, is turned by k times `degrees` in one plane.
        num_tasks: T.
        dims: d.
        degrees: The angle. It can be traced, mapped and differentiated.
        norm: Every task's length. By default sqrt(d), while independent draws keep their own.
        dtype: The result's.

    Examples:
        >>> key = jax.random.key(0)
        >>> weights = task_weights(key, "drift", num_tasks=3, dims=4, degrees=30, norm=1)
        >>> round(float(weights[0] @ weights[2]), 4)
        0.5
    """
    checks.one_of("geometry", geometry, GEOMETRIES)
    num_tasks = checks.whole_number("num_tasks", num_tasks)
    dims = checks.whole_number("dims", dims)
    angle = _checked_degrees(geometry, degrees, num_tasks, dtype)
    length = checks.non_negative("norm", dims**0.5 if norm is None else norm, dtype=dtype)
    if geometry == "independent":
        return _independent(key, None if norm is None else length, (num_tasks, dims), dtype)
    rank = num_tasks if geometry == "equiangular" else 2
    if dims < rank:
        raise InputError(
            f"dims must be at least {rank} for {num_tasks} tasks in the geometry {geometry}, but "
            f"is {dims}."
        )
    return _at_angles(key, angle, length, geometry, (num_tasks, dims))


@functools.partial(formula_jit, static_argnames=("shape", "dtype"))
def _independent(
    key: PRNGKeyArray, length: Array | None, shape: tuple[int, int], dtype: Any
) -> Array:
    draws = jax.random.normal(key, shape, dtype)
    return (
        draws if length is None else length * draws / jnp.linalg.norm(draws, axis=1, keepdims=True)
    )


@functools.partial(formula_jit, static_argnames=("geometry", "shape"))
def _at_angles(
    key: PRNGKeyArray, degrees: Array, length: Array, geometry: str, shape: tuple[int, int]
) -> Array:
    (num_tasks, dims) = shape
    radians = jnp.radians(degrees)
    dtype = degrees.dtype
    if geometry == "equiangular":
        coordinates = _equiangular(radians, num_tasks)
    else:
        index = np.arange(num_tasks)
        turns = (
            jnp.asarray(
                {"clusters": index % 2, "from_first": index > 0, "drift": index}[geometry], dtype
            )
            * radians
        )
        coordinates = jnp.stack([jnp.cos(turns), jnp.sin(turns)], axis=1)
    return length * matmul(
        coordinates, jax.random.orthogonal(key, coordinates.shape[1], (), dtype, m=dims)
    )
