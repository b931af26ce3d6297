"""The layer of Lee (2025), as written there and as a learner.

Its mask drops the query's own column.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.linear_attention import LinearAttention
from iccl_jax._src.tasks.noncentral import checked_mean


def matrices(
    alpha: Numeric, kappa: Numeric, mean: Numeric
) -> tuple[Float[Array, "d_plus_1 d_plus_1"], Float[Array, "d_plus_1 d_plus_1"]]:
    """Returns P, whose last row is `(alpha * mean, kappa)`, and Q, the identity on the inputs.

    Examples:
        >>> import iccl_jax as iccl
        >>> p, q = iccl.two_parameter.matrices(-0.5, -1.0, [2.0])
        >>> p[-1].tolist()
        [-1.0, -1.0]
    """
    vector = checked_mean(mean)
    alpha, kappa = (
        checks.checked(n, x, ndim=(0,), dtype=vector.dtype)
        for n, x in (("alpha", alpha), ("kappa", kappa))
    )
    q = jnp.pad(jnp.eye(len(vector), dtype=vector.dtype), (0, 1))
    return jnp.zeros_like(q).at[-1].set(jnp.append(alpha * vector, kappa)), q


def transformer(prompt: Numeric, p: Numeric, q: Numeric) -> Array:
    """Returns the last entry of -(Z + P Z M Z' Q Z / n), for one `layers.prompt_matrix` Z that ends
    with a query.

    Examples:
        >>> import iccl_jax as iccl
        >>> prompt = iccl.layers.prompt_matrix([[1.0], [2.0]], [3.0, 0.0])
        >>> p, q = iccl.two_parameter.matrices(0.0, -1.0, [2.0])
        >>> iccl.two_parameter.transformer(prompt, p, q).item()
        6.0
    """
    p, q = checks.layer_matrices(p=p, q=q)
    z = checks.checked("prompt", prompt, ndim=(2,), dtype=p.dtype)
    if len(z) != len(p) or not z.size:
        raise InputError(
            f"prompt must have {len(p)} rows and at least one column, but has shape {z.shape}."
        )
    examples = z.shape[1] - 1
    mask = jnp.diag(jnp.ones_like(z[0]).at[-1].set(0))
    return -(z + matmul(matmul(matmul(p, z), mask), matmul(matmul(z.T, q), z)) / max(examples, 1))[
        -1, -1
    ]


def layer(p: Numeric, q: Numeric) -> Learner:
    """Returns `transformer` with general P and Q as a learner.

    With no demonstrations it predicts 0.

    Args:
        p: P, `[d + 1, d + 1]`.
        q: Q, likewise.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> learner = iccl.two_parameter.layer(*iccl.two_parameter.matrices(0.0, -1.0, [2.0]))
        >>> learner(np.ones((1, 3, 1)), [[2.0, 4.0, 0.0]]).tolist()[0][1:]
        [2.0, 3.0]
    """
    p, q = checks.layer_matrices(p=p, q=q)
    return LinearAttention(-p, q, jnp.ones((), p.dtype), attends_to_query=False)


def learner(alpha: Numeric, kappa: Numeric, mean: Numeric) -> Learner:
    """Returns the two-parameter transformer as a learner.

    Args:
        alpha: Minus the strength of the prior.
        kappa: Minus the strength of the context.
        mean: The centre of the tasks' weights.

    Examples:
        >>> learner(0.0, -1.0, [0.0])([[[1.0], [2.0]]], [[3.0, 0.0]]).tolist()
        [[0.0, 6.0]]
    """
    return layer(*matrices(alpha, kappa, mean))
