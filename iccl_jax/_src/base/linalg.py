"""Linear algebra at full precision: by default a GPU multiplies float32 as TF32, and a TPU as bfloat16."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

matmul = functools.partial(jnp.matmul, precision="highest")
einsum = functools.partial(jnp.einsum, precision="highest")


# A fixed cut-off: the usual one grows with the rows, so padding a prompt would change the answer.
_RANK_ROUNDINGS = 30


@jax.custom_jvp
def pseudo_inverse(matrix: Float[Array, "rows d"]) -> Float[Array, "d rows"]:
    """`jnp.linalg.pinv`, but blind to the columns' units: a column of small numbers is not taken for rounding."""
    largest = jnp.abs(matrix).max(axis=0)
    scales = jnp.where(largest > 0, largest, 1)
    with jax.default_matmul_precision("highest"):
        left, values, right = jnp.linalg.svd(matrix / scales[None], full_matrices=False)
        in_rank = values > _RANK_ROUNDINGS * jnp.finfo(matrix.dtype).eps * values[0]
        # A solution w has right @ (scales * w) = left' y / values. A QR factorisation gives the shortest such w, and
        # keeps the digits of small rows if the large ones come first.
        order = jnp.argsort(-largest)
        q, r = jnp.linalg.qr((right.T * largest[:, None] * in_rank[None])[order])
        targets = left.T * (in_rank / jnp.where(in_rank, values, 1))[:, None]
        solved = jax.scipy.linalg.solve_triangular(r + jnp.diag(~in_rank).astype(r.dtype), targets, trans="T")
    return matmul(q[jnp.argsort(order)], solved)


@pseudo_inverse.defjvp
def _pseudo_inverse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Golub and Pereyra (1973), for a rank that does not change."""
    (matrix,), (change,) = primals, tangents
    inverse = pseudo_inverse(matrix)
    off_columns = change.T - matmul(matmul(change.T, matrix), inverse)
    off_rows = change.T - matmul(matmul(inverse, matrix), change.T)
    direct = -matmul(matmul(inverse, change), inverse)
    through_residual = matmul(matmul(inverse, inverse.T), off_columns)
    return inverse, direct + through_residual + matmul(matmul(off_rows, inverse.T), inverse)
