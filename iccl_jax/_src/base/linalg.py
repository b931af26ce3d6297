"""Linear algebra at full precision: by default a GPU multiplies float32 as TF32, and a TPU as
bfloat16.

On a CPU, jaxlib 0.10 hangs for good if each of its threads begins a large batch of factorisations
at the same time. A gradient has several side by side, and a user's `vmap` makes each a batch. So
factorisations here take their matrices one at a time on a CPU, and their derivatives need only
products.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float

matmul = functools.partial(jnp.matmul, precision="highest")
einsum = functools.partial(jnp.einsum, precision="highest")


# A fixed cut-off: the usual one grows with the rows, so padding a prompt would change the answer.
_RANK_ROUNDINGS = 30


def map_factorising(function: Callable[..., Array], *batches: Array) -> Array:
    """`vmap` for a function that factorises a matrix. A CPU takes the rows one by one."""
    if jax.default_backend() == "cpu":
        return jax.lax.map(lambda row: function(*row), batches)
    return jax.vmap(function)(*batches)


def _unbatched(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """On a CPU, `vmap` then loops over the function. Its derivative must be given apart."""

    def call(matrix: Array) -> Any:
        if jax.default_backend() != "cpu":
            return function(matrix)
        # The wrapper would take the function's other, default arguments for arrays.
        return sequential_vmap(lambda matrix: function(matrix))(matrix)

    return call


@jax.custom_jvp
def cholesky_and_inverse(
    matrix: Float[Array, "d d"],
) -> tuple[Float[Array, "d d"], Float[Array, "d d"]]:
    """Returns the lower triangular C with C C' = matrix, and its inverse."""

    def factorise(matrix: Array) -> tuple[Array, Array]:
        factor = jnp.linalg.cholesky(matrix)
        return factor, jax.scipy.linalg.solve_triangular(
            factor, jnp.eye(len(matrix), dtype=matrix.dtype), lower=True
        )

    return _unbatched(factorise)(matrix)


@cholesky_and_inverse.defjvp
def _cholesky_derivative(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Murray (2016)."""
    factor, inverse = cholesky_and_inverse(*primals)
    whitened = matmul(matmul(inverse, (tangents[0] + tangents[0].T) / 2), inverse.T)
    lower = jnp.tril(whitened) - jnp.diag(jnp.diag(whitened)) / 2
    return (factor, inverse), (matmul(factor, lower), -matmul(lower, inverse))


def eigenvalues(matrix: Float[Array, "d d"]) -> Float[Array, " d"]:
    """Of a symmetric matrix, in rising order, for checks: they have no gradient."""
    return _unbatched(jnp.linalg.eigvalsh)(jax.lax.stop_gradient(matrix))


@jax.custom_jvp
def eigensystem(matrix: Float[Array, "d d"]) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
    """`jnp.linalg.eigh`, but with the derivative NaN at repeated eigenvalues, where that gives a
    wrong number.
    """
    return _unbatched(lambda matrix: tuple(jnp.linalg.eigh(matrix)))(matrix)


@eigensystem.defjvp
def _eigensystem_derivative(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    values, vectors = eigensystem(*primals)
    are_distinct = jnp.all(jnp.diff(values) > 100 * jnp.finfo(values.dtype).eps * values[-1])
    change = (
        (tangents[0] + tangents[0].T) / 2 * jnp.where(are_distinct, 1, jnp.nan).astype(values.dtype)
    )
    turned = matmul(matmul(vectors.T, change), vectors)
    identity = jnp.eye(len(values), dtype=values.dtype)
    inverse_gaps = 1 / (values[None] - values[:, None] + identity) - identity
    return (values, vectors), (jnp.diag(turned), matmul(vectors, inverse_gaps * turned))


def semidefinite_root(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Returns F with F F' = matrix, where Cholesky would fail for its being singular.

    It has no gradient.
    """
    scale = jnp.sqrt(jnp.diag(matrix))
    unit = jnp.where(scale > 0, scale, 1)
    values, vectors = jnp.linalg.eigh(matrix / jnp.outer(unit, unit))
    significant = values > len(values) * jnp.finfo(values.dtype).eps * values[-1]
    return scale[:, None] * matmul(vectors * jnp.sqrt(values * significant)[None], vectors.T)


def solve_positive_definite(
    matrix: Float[Array, "d d"], vector: Float[Array, " d"]
) -> Float[Array, " d"]:
    """Gauss-Jordan elimination, which needs no pivoting for such a matrix or a triangular one.

    Under `vmap` it beats LAPACK on small matrices.
    """

    def eliminate(rows: Array, pivot: Array) -> tuple[Array, None]:
        unit = rows[pivot] / rows[pivot, pivot]
        return jnp.where(
            (jnp.arange(len(rows)) == pivot)[:, None],
            unit[None],
            rows - jnp.outer(rows[:, pivot], unit),
        ), None

    return jax.lax.scan(eliminate, jnp.column_stack([matrix, vector]), jnp.arange(len(vector)))[0][
        :, -1
    ]


def ridge_solution(
    matrix: Float[Array, "rows d"], labels: Float[Array, " rows"], penalty: Array
) -> Float[Array, " d"]:
    """By modified Gram-Schmidt, which does not square the condition number as X'X would.

    Unlike `jnp.linalg.qr` it needs no `map_factorising`, so it suits a fit for each of many probes.
    """
    dims = matrix.shape[1]
    prior = jnp.sqrt(penalty).astype(matrix.dtype) * jnp.eye(dims, dims + 1, dtype=matrix.dtype)

    def project_out(rows: Array, column: Array) -> tuple[Array, Array]:
        unit = rows[:, column] / jnp.linalg.norm(rows[:, column])
        parts = matmul(unit, rows)
        return rows - jnp.outer(unit, parts), parts

    stacked = jnp.concatenate([jnp.column_stack([matrix, labels]), prior])
    triangle = jnp.triu(jax.lax.scan(project_out, stacked, jnp.arange(dims))[1])
    return solve_positive_definite(triangle[:, :-1], triangle[:, -1])


@jax.custom_jvp
def pseudo_inverse(matrix: Float[Array, "rows d"]) -> Float[Array, "d rows"]:
    """`jnp.linalg.pinv`, but blind to the columns' units: a column of small numbers is not taken
    for rounding.
    """
    largest = jnp.abs(matrix).max(axis=0)
    scales = jnp.where(largest > 0, largest, 1)
    with jax.default_matmul_precision("highest"):
        left, values, right = jnp.linalg.svd(matrix / scales[None], full_matrices=False)
        in_rank = values > _RANK_ROUNDINGS * jnp.finfo(matrix.dtype).eps * values[0]
        # A solution w has right @ (scales * w) = left' y / values. A QR factorisation gives the
        # shortest such w, and keeps the digits of small rows if the large ones come first.
        order = jnp.argsort(-largest)
        reflectors, factors = jnp.linalg.qr(
            (right.T * largest[:, None] * in_rank[None])[order], mode="raw"
        )
        r = jnp.triu(reflectors.T)[: len(values)]
        targets = left.T * (in_rank / jnp.where(in_rank, values, 1))[:, None]
        solved = jax.scipy.linalg.solve_triangular(
            r + jnp.diag(~in_rank).astype(r.dtype), targets, trans="T"
        )
        padded = jnp.pad(solved, ((0, len(order) - len(values)), (0, 0)))
        return jax.lax.linalg.ormqr(reflectors.T, factors, padded)[jnp.argsort(order)]


@pseudo_inverse.defjvp
def _pseudo_inverse_derivative(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Golub and Pereyra (1973), for a rank that does not change."""
    (matrix,) = primals
    (change,) = tangents
    inverse = pseudo_inverse(matrix)
    off_columns = change.T - matmul(matmul(change.T, matrix), inverse)
    off_rows = change.T - matmul(matmul(inverse, matrix), change.T)
    direct = -matmul(matmul(inverse, change), inverse)
    through_residual = matmul(matmul(inverse, inverse.T), off_columns)
    return inverse, direct + through_residual + matmul(matmul(off_rows, inverse.T), inverse)


@jax.custom_jvp
def shortest_solution(
    matrix: Float[Array, "rows d"], labels: Float[Array, " rows"]
) -> Float[Array, " d"]:
    """Returns `pseudo_inverse(matrix) @ labels`, sooner: a QR factorisation first cuts the rows to
    d.
    """
    rows = jnp.linalg.qr(jnp.column_stack([matrix, labels]), mode="r")[: matrix.shape[1]]
    return matmul(pseudo_inverse(rows[:, :-1]), rows[:, -1])


@shortest_solution.defjvp
def _shortest_solution_derivative(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # QR has no derivative where the columns are dependent.
    return jax.jvp(lambda matrix, labels: matmul(pseudo_inverse(matrix), labels), primals, tangents)
