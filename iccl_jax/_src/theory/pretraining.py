"""The population loss of one linear attention layer in pretraining (Li et al. 2026,
Theorem A.2).
"""

import jax.numpy as jnp
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.linalg import einsum, matmul


def population_loss(w: Numeric, v: Numeric, covariance: Numeric, *, train_length: Numeric) -> Array:
    """Returns half the mean squared error of unmasked linear attention, for any W and V.

    A prompt holds N examples of a standard normal linear task and a query, and the layer divides by
    N.

    Args:
        w: W, `[d + 1, d + 1]`. Only its last row matters.
        v: V, `[d + 1, d + 1]`. Its last column does not matter.
        covariance: Lambda, the inputs' covariance.
        train_length: N. May be infinite.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> zero = np.zeros((3, 3))
        >>> iccl.pretraining.population_loss(zero, zero, np.eye(2), train_length=3).item()
        1.0
    """
    values, scores = checks.layer_matrices(w=w, v=v)
    cov = checks.symmetric_matrix("covariance", covariance, len(values) - 1, values.dtype)
    return _population_loss(
        values, scores, cov, checks.checked_train_length(train_length, values.dtype)
    )


@formula_jit
def _population_loss(values: Array, scores: Array, cov: Array, length: Array) -> Array:
    inverse_length = 1 / length
    p = values[-1, :-1]
    k = values[-1, -1]
    big_q = scores[:-1, :-1]
    q = scores[-1, :-1]

    def inner(first: Array, second: Array) -> Array:
        return einsum("i,ij,j->", first, cov, second)

    t1 = jnp.trace(cov)
    t2 = jnp.sum(cov**2)
    lp = matmul(cov, p)
    ql = matmul(big_q.T, cov)
    sl = matmul((big_q + big_q.T) / 2, cov)
    h = jnp.trace(sl)
    slp = matmul(sl, p)
    m = matmul(ql, p) + k * t1 * q
    j = k * ql + jnp.outer(q, lp)
    label_terms = 2 * k**2 * t2 * inner(q, q)
    # The four terms come from two different examples, one example twice, an example with the query,
    # and the query.
    pairs = inner(m, m) + jnp.sum(j * matmul(cov, j)) + label_terms
    same = (inner(p, p) + k**2 * t1) * (
        einsum("ij,jk,ki->", ql, big_q, cov) + t1 * inner(q, q)
    ) + label_terms
    same += 4 * k * inner(lp, matmul(big_q, matmul(cov, q)))
    crossed = h * inner(m, p) + 2 * inner(m, slp)
    query = (
        inner(p, p) * (h**2 + 2 * jnp.sum(sl * sl.T)) + 4 * h * inner(p, slp) + 8 * inner(slp, slp)
    )
    finite_length = inverse_length * (pairs + same + 2 * crossed + inverse_length * query)
    return (pairs - 2 * jnp.sum(cov * j.T) + t1 + finite_length) / 2
