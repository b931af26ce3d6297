"""Errors under many orders, as one matrix product.

Where all tasks have the same M, an error is linear in the inner products of the tasks' vectors,
with coefficients that depend on their positions alone. So an order only picks its inner products
from a table.

Vectors are measured from the asked task's, which stands for itself. Equal tasks then lose no
digits.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iccl_jax._src.base.linalg import einsum
from iccl_jax._src.base.metrics import OBJECTIVES
from iccl_jax._src.theory import token_weights
from iccl_jax._src.theory.results import SequenceErrors
from iccl_jax._src.theory.risk import Whitened
from iccl_jax._src.theory.token_weights import Blocks, TokenWeights

# The coefficients number M T^3.
_MOST_COEFFICIENTS = 2**20
# Products that cancel leave float32's rounding, which the variance of longer prompts cannot hide.
_MOST_POINTS = 4096


class Terms(NamedTuple):
    """Numbers for each pair of tasks and for each single one, with a row for each asked task."""

    pairs: Float[Array, "*batch T T T"]
    singles: Float[Array, "*batch T T kinds"]


def suits(num_tasks: int, examples: np.ndarray) -> bool:
    is_small = len(examples) * num_tasks**3 <= _MOST_COEFFICIENTS
    return is_small and num_tasks * examples.max() <= _MOST_POINTS


def _from_asked(vectors: Float[Array, "T T d"]) -> Float[Array, "T T d"]:
    is_asked = np.eye(len(vectors), dtype=bool)[..., None]
    asked = jnp.sum(is_asked * vectors, axis=1, keepdims=True)
    return jnp.where(is_asked, vectors, vectors - asked)


def _in_those_vectors(mixture: Array, is_asked: Array | np.ndarray) -> Array:
    """Turns a mixture of the tasks' vectors into one of those of `_from_asked`."""
    return jnp.where(is_asked, mixture.sum(axis=-1, keepdims=True), mixture)


def of_layer(whitened: Whitened, blocks: Blocks) -> tuple[Terms, dict[str, Terms]]:
    """Returns the table and each error's coefficients, for `blocks` with a leading axis of M."""
    count = len(whitened.best)
    each = jnp.eye(count, dtype=whitened.best.dtype)
    overlaps = jnp.ones_like(each) if whitened.overlaps is None else whitened.overlaps
    vectors = _from_asked(overlaps[..., None] * whitened.learned[None])
    shortfalls = jnp.diag(overlaps)[:, None] * whitened.learned - whitened.best
    with_shortfall = jnp.concatenate([vectors, shortfalls[:, None]], axis=1)
    normed = with_shortfall
    if whitened.metrics is not None:
        normed = einsum("tsi,tij->tsj", with_shortfall, whitened.metrics)
    products = einsum("tsi,tri->tsr", with_shortfall, normed)
    variances = overlaps**2 * jnp.broadcast_to(whitened.variance, each.shape)
    constants = each * (whitened.irreducible + products[:, -1, -1])[:, None]
    singles = jnp.stack([variances, 2 * products[:, -1, :-1], constants], axis=-1)

    def coefficients(weights: TokenWeights, target: int) -> Terms:
        mixture = _in_those_vectors(weights.sums + 0 * each, each == 1) - target * each
        squares = jnp.broadcast_to(weights.squares, each.shape)
        own = jnp.stack([squares, target * mixture, target * each], axis=-1)
        return Terms(mixture[:, :, None] * mixture[:, None, :], own)

    def at_one_length(blocks: Blocks) -> dict[str, Terms]:
        return {
            "generalization": coefficients(token_weights.at_own_query(blocks), 1),
            "forgetting": coefficients(token_weights.change(blocks), 0),
            "final_error": coefficients(token_weights.at_final_query(blocks), 1),
        }

    return Terms(products[:, :-1, :-1], singles), jax.vmap(at_one_length)(blocks)


def of_linear_formula(
    formula: Callable[[Callable[[Array, Array], Array], Array, Array], SequenceErrors],
    weights: Float[Array, "T d"],
    noise: Float[Array, " T"],
    counts: Float[Array, "M T"],
) -> tuple[Terms, dict[str, Terms]]:
    """As `of_layer`, for `formula(inner, noise, counts)`, which is linear in `inner` and `noise`.

    `inner` multiplies two mixtures of the tasks' weights. The coefficients are the derivatives.
    """
    count = len(weights)
    vectors = _from_asked(jnp.broadcast_to(weights, (count, *weights.shape)))
    noises = jnp.broadcast_to(noise[:, None], (count, count, 1))
    table = Terms(einsum("tsi,tri->tsr", vectors, vectors), noises)

    def errors(terms: Terms, position: Array, counts: Array) -> dict[str, Array]:
        is_asked = jnp.arange(count) == position

        def inner(first: Array, second: Array) -> Array:
            left, right = (_in_those_vectors(one, is_asked) for one in (first, second))
            return jnp.sum(left[:, None] * terms.pairs * right[None])

        found = formula(inner, terms.singles[:, 0], counts)
        return {name: getattr(found, name)[position] for name in OBJECTIVES}

    nothing = jax.tree.map(lambda rows: jnp.zeros_like(rows[0]), table)
    by_position = jax.vmap(jax.jacrev(errors), (None, 0, None))
    return table, jax.vmap(by_position, (None, None, 0))(nothing, jnp.arange(count), counts)


def over_orders(
    table: Terms, coefficients: Mapping[str, Terms]
) -> Callable[[Int[Array, "orders T"]], dict[str, Float[Array, "orders M T"]]]:
    """Returns the function from orders to their errors."""
    count, _, kinds = table.singles.shape
    rows, columns = np.triu_indices(count)

    def by_position(terms: Terms) -> Float[Array, "T terms M"]:
        both_ways = terms.pairs[..., rows, columns] + terms.pairs[..., columns, rows]
        pairs = jnp.where((rows == columns)[None, None], both_ways / 2, both_ways)
        singles = terms.singles.mT.reshape(-1, count, kinds * count)
        return jnp.concatenate([pairs, singles], axis=-1).transpose(1, 2, 0)

    factors = jnp.concatenate(list(map(by_position, coefficients.values())), axis=-1)
    by_task = jnp.hstack([table.pairs.reshape(count, -1), table.singles.mT.reshape(count, -1)])

    def errors(orders: Array) -> dict[str, Array]:
        of_pairs = orders[:, rows] * count + orders[:, columns]
        of_singles = [count * (count + kind) + orders for kind in range(kinds)]
        places = orders.T[..., None] * by_task.shape[1] + jnp.hstack([of_pairs, *of_singles])[None]
        picked = (
            by_task.ravel().at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
        )
        # Rounding can take an error of 0 below it.
        totals = jnp.abs(einsum("tof,tfm->omt", picked, factors))
        return dict(zip(coefficients, jnp.split(totals, len(coefficients), axis=1), strict=True))

    return errors
