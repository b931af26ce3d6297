"""The layer's errors for many orders and many M at once, where all tasks have fixed weights and the
same M.

Without decay and in the paper's layout, the work that depends on the order is done once for all M.
With u = M / (M + 1), D = T (M + 1) + 1 and the mean zbar_t of the first t tasks' z, the mean
prediction at task t's query is u zbar_t, and it changes by u (zbar_T - zbar_t - zbar_T / D) until
the final query.

Otherwise the token weights, which no order changes, are computed once, and orders share their
common prefixes.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from iccl_jax._src.base.linalg import einsum, matmul
from iccl_jax._src.theory import token_weights
from iccl_jax._src.theory.risk import Whitened
from iccl_jax._src.theory.token_weights import Blocks


def undecayed_errors(
    whitened: Whitened, examples: Float[Array, " M"], orders: Int[Array, "orders T"]
) -> dict[str, Float[Array, "orders M T"]]:
    """Returns the three errors without decay, with past queries labelled 0."""
    count = orders.shape[1]
    dtype = whitened.best.dtype
    places = jnp.arange(1, count + 1, dtype=dtype)
    running_mean = jnp.tri(count, dtype=dtype) / places[:, None]
    centre = whitened.learned.mean(axis=0)
    best = whitened.best[orders]
    # Measured from the centre, so that nearly equal tasks lose no digits.
    offset = einsum("ts,osd->otd", running_mean, (whitened.learned - centre[None])[orders])
    miss = offset + (centre[None] - whitened.best)[orders]
    seen_variance = matmul(whitened.variance[orders], running_mean.T)[:, None]

    def inner(first: Array, second: Array) -> Float[Array, "orders 1 T"]:
        return jnp.sum(first * second, axis=-1)[:, None]

    m = examples.astype(dtype)[None, :, None]
    u = m / (m + 1)
    rest = 1 / (m + 1)
    final = 1 / (count * (m + 1) + 1)
    t = places[None, None]
    bias = u**2 * inner(miss, miss) - 2 * u * rest * inner(miss, best) + rest**2 * inner(best, best)
    generalization = (
        whitened.irreducible[orders][:, None] + u * rest / t * seen_variance + jnp.maximum(bias, 0)
    )
    drift = (
        inner(offset, offset)
        + 2 * final * inner(offset, centre[None, None])
        + final**2 * jnp.sum(centre**2)
    )
    unseen_variance = matmul(whitened.variance[orders], jnp.tri(count, k=-1, dtype=dtype))[:, None]
    lost = ((count - t) * (m + 1) + 1) * final
    forgetting = (
        u**2 * jnp.maximum(drift, 0)
        + u * rest * lost**2 / t * seen_variance
        + m * final**2 * unseen_variance
    )

    def final_error(m: Array) -> Array:
        blocks = token_weights.Blocks.checked(m, count, dtype)
        return whitened.risk(token_weights.at_final_query(blocks)).total

    by_task = jax.vmap(final_error)(examples)
    return {
        "generalization": generalization,
        "forgetting": forgetting,
        "final_error": by_task[:, orders].swapaxes(0, 1),
    }


def any_errors(
    whitened: Whitened, blocks: Blocks, orders: Int[Array, "orders T"], runs: Sequence[int]
) -> dict[str, Float[Array, "orders M T"]]:
    """Returns the three errors for `blocks`, which has a leading axis of M.

    Each `runs[t]` consecutive orders agree up to position t, so they have the same error at that
    query.
    """
    own, change, final = (
        jax.vmap(weights)(blocks)
        for weights in (
            token_weights.at_own_query,
            token_weights.change,
            token_weights.at_final_query,
        )
    )
    # Orders go last, where a vector unit works on many at once.
    learned, best = (
        vectors[orders].transpose(1, 2, 0) for vectors in (whitened.learned, whitened.best)
    )
    variance = whitened.variance[orders].T
    irreducible = whitened.irreducible[orders].T

    def mean_square(
        sums: Array, squares: Array, targets: Array | int, step: int = 1
    ) -> Float[Array, "M T orders"]:
        gaps = einsum("mts,sko->mtko", sums, learned[..., ::step]) - targets
        return jnp.sum(gaps**2, axis=2) + einsum("mts,so->mto", squares, variance[:, ::step])

    parts = []
    start = 0
    for run, positions in itertools.groupby(runs):
        at = slice(start, start + len(list(positions)))
        of_prefixes = mean_square(
            own.sums[:, at], own.squares[:, at], best[None, at, :, ::run], run
        )
        parts.append(jnp.repeat(of_prefixes, run, axis=2))
        start = at.stop
    errors = {
        "generalization": jnp.concatenate(parts, axis=1) + irreducible[None],
        "forgetting": mean_square(change.sums, change.squares, 0),
        "final_error": mean_square(final.sums, final.squares, best[None]) + irreducible[None],
    }
    return {name: values.transpose(2, 0, 1) for name, values in errors.items()}
