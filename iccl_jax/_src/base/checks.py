"""Argument checks.

A concrete bad value raises; a traced one turns into NaN, and so does its gradient.
"""

import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import eigenvalues

Numeric: TypeAlias = jax.typing.ArrayLike | Sequence[Any]
MAX_SEED = 2**32 - 1


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def array_module(*values: Any) -> Any:
    """NumPy, unless a value is traced.

    Outside `jit`, each operation of `jax.numpy` would cost a compilation.
    """
    return jnp if any(map(is_traced, values)) else np


def on_device(array: Array | np.ndarray) -> Array:
    return jnp.asarray(array) if is_traced(array) else jax.device_put(array)


def real_array(name: str, value: Numeric) -> Any:
    """Returns a tracer, or else a NumPy array, whose values can be checked even inside `jit`."""
    try:
        array: Any = (
            jnp.asarray(value) if any(map(is_traced, jax.tree.leaves(value))) else np.asarray(value)
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers: {error}") from error
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def float_dtype(array: Any) -> np.dtype:
    """Returns the dtype to compute in: the array's own, but a float of at least 32 bits."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return jax.dtypes.canonicalize_dtype(float)
    return jax.dtypes.canonicalize_dtype(np.float64 if array.dtype == np.float64 else np.float32)


def checked(
    name: str,
    value: Numeric,
    requirement: str = "finite",
    holds: Callable[[Any], Any] = lambda x: abs(x) < np.inf,
    *,
    ndim: Collection[int] | None = None,
    dtype: Any = None,
) -> Array:
    """Returns `value` as a float array, provided that `holds` is true of every element."""
    array = real_array(name, value)
    if ndim is not None and array.ndim not in ndim:
        ranks = " or ".join(
            "a scalar" if rank == 0 else f"an array of rank {rank}" for rank in ndim
        )
        raise InputError(f"{name} must be {ranks}, but has shape {array.shape}.")
    dtype = float_dtype(array) if dtype is None else dtype
    if is_traced(array):
        array = array.astype(dtype)
        return nan_unless(jnp.all(holds(array)), array)
    with np.errstate(over="ignore"):
        array = array.astype(dtype)
    valid = np.asarray(holds(array))
    if not valid.all():
        raise InputError(f"{name} must be {requirement}, but got {array[~valid].flat[0]:g}.")
    return jax.device_put(array)


def nan_unless(valid: Array, array: Array) -> Array:
    # A product, because selecting NaN with `where` would leave a plausible gradient of 0.
    return array * jnp.where(valid, 1.0, jnp.nan).astype(array.dtype)


@jax.custom_jvp
def without_derivative(values: Array, is_unknown: Array) -> Array:
    """The identity, but with the derivative NaN where a formula's own would be
    plausible and wrong.
    """
    return values


@without_derivative.defjvp
def _unknown_derivative(
    primals: tuple[Array, Array], tangents: tuple[Array, Any]
) -> tuple[Array, Array]:
    return primals[0], nan_unless(~primals[1], tangents[0])


def non_negative(
    name: str, value: Numeric, *, ndim: Collection[int] = (0,), dtype: Any = None
) -> Array:
    return checked(
        name,
        value,
        "finite and at least 0",
        lambda x: (x >= 0) & (x < np.inf),
        ndim=ndim,
        dtype=dtype,
    )


def positive(name: str, value: Numeric, *, dtype: Any = None) -> Array:
    return checked(
        name, value, "finite and above 0", lambda x: (x > 0) & (x < np.inf), ndim=(0,), dtype=dtype
    )


def probability(name: str, value: Numeric) -> Array:
    return checked(name, value, "from 0 to 1", lambda x: (x >= 0) & (x <= 1), ndim=(0,))


def checked_train_length(train_length: Numeric, dtype: Any = None) -> Array:
    return checked("train_length", train_length, "above 0", lambda n: n > 0, ndim=(0,), dtype=dtype)


def per_task(name: str, values: Array | np.ndarray, num_tasks: int) -> Float[Array, " T"]:
    if values.shape not in ((), (num_tasks,)):
        raise InputError(
            f"{name} must be one value or one for each of {num_tasks} tasks, but has "
            f"{values.shape}."
        )
    return on_device(array_module(values).broadcast_to(values, (num_tasks,)))


def _least_eigenvalue(matrix: Any) -> Any:
    return (eigenvalues(matrix) if is_traced(matrix) else np.linalg.eigvalsh(matrix))[0]


def symmetric_matrix(
    name: str, value: Numeric, dims: int | None, dtype: Any = None, *, definite: bool = True
) -> Array:
    """Returns a symmetric matrix that is positive definite or, without `definite`, semidefinite."""
    raw = real_array(name, value)
    size = len(raw) if dims is None and raw.ndim else dims
    if raw.shape != (size, size) or not size:
        raise InputError(
            f"{name} must be a {dims or 'd'} by {dims or 'd'} matrix, but has shape {raw.shape}."
        )
    matrix = checked(name, raw, dtype=dtype)
    xp = array_module(raw)
    probe = jax.lax.stop_gradient(matrix) if is_traced(raw) else raw.astype(matrix.dtype)
    # Scaling to a unit diagonal makes the test blind to the features' units.
    scale = xp.sqrt(xp.where(xp.diag(probe) > 0, xp.diag(probe), 1))
    probe = probe / xp.outer(scale, scale)
    symmetric = abs(probe - probe.T).max() <= 1e-4
    least = _least_eigenvalue(probe)
    signed = least > 4 * np.finfo(matrix.dtype).eps if definite else least >= -1e-5
    if is_traced(raw):
        matrix = nan_unless(symmetric & signed, matrix)
    elif not symmetric:
        raise InputError(f"{name} must be symmetric, but differs from its transpose.")
    elif not signed:
        kind = "definite" if definite else "semidefinite"
        raise InputError(
            f"{name} must be positive {kind}, but at unit diagonal its least eigenvalue is "
            f"{least:.3g}."
        )
    matrix = matrix if is_traced(raw) else raw.astype(matrix.dtype)
    return on_device((matrix + matrix.T) / 2)


def is_definite(matrix: Array | np.ndarray) -> Any:
    """Whether a symmetric matrix is positive definite beyond rounding, whatever its features'
    units.
    """
    xp = array_module(matrix)
    probe = jax.lax.stop_gradient(matrix) if is_traced(matrix) else np.asarray(matrix)
    if xp is np and is_diagonal(probe):
        return bool((np.diag(probe) > 0).all())
    scale = xp.sqrt(xp.where(xp.diag(probe) > 0, xp.diag(probe), 1))
    return _least_eigenvalue(probe / xp.outer(scale, scale)) > 4 * np.finfo(probe.dtype).eps


def is_diagonal(matrix: Array | np.ndarray) -> bool:
    """A traced matrix never counts: its gradient needs the entries off the diagonal."""
    return not is_traced(matrix) and np.count_nonzero(np.asarray(matrix)) == np.count_nonzero(
        np.diag(matrix)
    )


def covariance_or_identity(
    name: str, value: Numeric | None, dims: int, dtype: Any
) -> Float[Array, "d d"]:
    if value is not None:
        return symmetric_matrix(name, value, dims, dtype)
    # It stays concrete inside `jit` too, where closed forms can then see that it is the identity.
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.eye(dims, dtype=dtype))


def layer_matrices(**matrices: Numeric) -> list[Array]:
    """Checks that two matrices are both `[d + 1, d + 1]`."""
    first, second = (checked(name, value, ndim=(2,)) for name, value in matrices.items())
    if len(first) < 2 or not first.shape == second.shape == (len(first), len(first)):
        raise InputError(
            f"{' and '.join(matrices)} must both be [d + 1, d + 1], but are {first.shape} and "
            f"{second.shape}."
        )
    return [first, second]


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """Returns a concrete integer from `least` to `most`."""
    if getattr(value, "shape", None) == () and not is_traced(value):
        value = value.item()
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(
            f"{name} must be a whole number from {least} to {most:,}, but got {value!r}."
        )
    return int(value)


def positive_number(name: str, value: Any) -> float:
    """`positive` for a plain number.

    It leaves JAX's devices alone, whose start would take most of a GPU's memory.
    """
    if (
        isinstance(value, bool)
        or np.ndim(value)
        or np.asarray(value).dtype.kind not in "iuf"
        or not 0 < value < np.inf
    ):
        raise InputError(f"{name} must be finite and above 0, but got {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, but got {value!r}.")
    return value
