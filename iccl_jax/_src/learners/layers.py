"""The attention layers of Li et al. (2026), as written there: matrices with a column for each
token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import cholesky_and_inverse, einsum, matmul
from iccl_jax._src.theory.risk import regularized_covariance
from iccl_jax._src.theory.token_weights import log_decay


class LayerWeights(NamedTuple):
    """The paper's W, which projects values, and V, which scores a key against a query."""

    w: Float[Array, "d_plus_1 d_plus_1"]
    v: Float[Array, "d_plus_1 d_plus_1"]


def prompt_matrix(xs: Numeric, ys: Numeric) -> Float[Array, "d_plus_1 points"]:
    """Returns P of equation 1 for one prompt: column i is `(xs[i], ys[i])`.

    Give queries the label 0.

    Examples:
        >>> import iccl_jax as iccl
        >>> prompt = iccl.layers.prompt_matrix([[1.0], [2.0]], [3.0, 0.0])
        >>> prompt.tolist()
        [[1.0, 2.0], [3.0, 0.0]]
    """
    inputs = checks.checked("xs", xs, ndim=(2,))
    labels = checks.checked("ys", ys, dtype=inputs.dtype)
    if labels.shape != inputs.shape[:1]:
        raise InputError(
            f"ys must have one label for each of the {len(inputs)} rows of xs, but has "
            f"{labels.shape}."
        )
    return jnp.concatenate([inputs.T, labels[None]])


def _operands(prompt: Numeric, rank: int, **matrices: Numeric) -> list[Array]:
    tokens = checks.checked("prompt", prompt, ndim=(2,))
    arrays = [
        checks.checked(name, value, ndim=(rank,), dtype=tokens.dtype)
        for name, value in matrices.items()
    ]
    for name, array in zip(matrices, arrays, strict=True):
        expected = (*arrays[0].shape[:-2], len(tokens), len(tokens))
        if array.shape != expected:
            raise InputError(
                f"{name} must have shape {expected} for this prompt, but has {array.shape}."
            )
    return [tokens, *arrays]


def linear_self_attention(
    prompt: Numeric, w: Numeric, v: Numeric, *, normalizer: Numeric
) -> Float[Array, "d_plus_1 points"]:
    """Returns P + W P (P' V P) / rho. Every token sees every other, later ones included.

    Args:
        prompt: From `prompt_matrix`.
        w: W, `[d + 1, d + 1]`.
        v: V, likewise.
        normalizer: rho.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> prompt = iccl.layers.prompt_matrix([[1.0], [2.0]], [3.0, 0.0])
        >>> iccl.layers.linear_self_attention(prompt, np.eye(2), np.eye(2), normalizer=1).tolist()
        [[15.0, 12.0], [33.0, 6.0]]
    """
    tokens, w, v = _operands(prompt, 2, w=w, v=v)
    rho = checks.positive("normalizer", normalizer, dtype=tokens.dtype)
    return _unmasked(tokens, w, v, rho)


@formula_jit
def _unmasked(tokens: Array, w: Array, v: Array, rho: Array) -> Array:
    return tokens + einsum("ab,bi,ci,cd,dj->aj", w, tokens, tokens, v, tokens) / rho


def masked_linear_self_attention(
    prompt: Numeric, w: Numeric, v: Numeric, *, decay: Numeric = 1.0
) -> Float[Array, "d_plus_1 points"]:
    """Returns P + W P mask(P' V P).

    The mask keeps keys i <= j for query j, each with the weight 1 / j.

    With a `decay` g below 1 the weights are proportional to g^(j - i), and still sum to 1.

    Args:
        prompt: From `prompt_matrix`.
        w: W, `[d + 1, d + 1]`.
        v: V, likewise.
        decay: In (0, 1]. A point k places back gets this to the k-th power of its weight.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> prompt = iccl.layers.prompt_matrix([[1.0], [2.0]], [3.0, 0.0])
        >>> iccl.layers.masked_linear_self_attention(prompt, np.eye(2), np.eye(2)).tolist()
        [[11.0, 7.0], [33.0, 3.0]]
    """
    tokens, w, v = _operands(prompt, 2, w=w, v=v)
    return _masked(tokens, w, v, log_decay(decay, tokens.dtype))


@formula_jit
def _masked(tokens: Array, w: Array, v: Array, rate: Array) -> Array:
    index = jnp.arange(tokens.shape[1], dtype=tokens.dtype)
    mask = jnp.triu(jnp.exp(jnp.abs(index[None] - index[:, None]) * rate))
    scores = matmul(matmul(tokens.T, v), tokens)
    return tokens + matmul(matmul(w, tokens), scores * mask / mask.sum(axis=0, keepdims=True))


def causal_softmax_attention(
    prompt: Numeric, values: Numeric, queries: Numeric, keys: Numeric
) -> Float[Array, "D points"]:
    """Returns P + sum_l V_l P softmax((K_l P)' Q_l P) of Definition 3.1, for `[heads, D, D]`
    matrices.

    The mask comes before the softmax, and has no 1 / j. As printed, after it, later tokens would
    leak through the softmax's denominator.

    Args:
        prompt: From `prompt_matrix`.
        values: V for each head.
        queries: Q for each head.
        keys: K for each head.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> prompt = iccl.layers.prompt_matrix([[1.0], [2.0]], [3.0, 0.0])
        >>> heads = np.eye(2)[None]
        >>> iccl.layers.causal_softmax_attention(prompt, heads, 0 * heads, heads).tolist()
        [[2.0, 3.5], [6.0, 1.5]]
    """
    return _softmax_attention(*_operands(prompt, 3, values=values, queries=queries, keys=keys))


@formula_jit
def _softmax_attention(tokens: Array, values: Array, queries: Array, keys: Array) -> Array:
    scores = einsum("hai,haj->hij", matmul(keys, tokens), matmul(queries, tokens))
    weights = jax.nn.softmax(scores, axis=1, where=jnp.tri(tokens.shape[1], dtype=bool).T[None])
    return tokens + einsum("hai,hij->aj", matmul(values, tokens), weights)


@formula_jit
def block_weights(label_gain: Array, preconditioner: Float[Array, "d d"]) -> LayerWeights:
    """Returns W with only its last entry, and V with only its input block."""
    v = jnp.pad(preconditioner, (0, 1))
    return LayerWeights(jnp.zeros_like(v).at[-1, -1].set(label_gain), v)


def optimal_weights(
    train_covariance: Numeric, *, train_length: Numeric, train_noise_std: Numeric = 0.0
) -> LayerWeights:
    """Returns W* and V* of Theorem A.2, to which pretraining on prompts of `train_length` examples
    converges.

    W* holds a^(1/4) in its last entry and V* holds a^(-1/4) Gamma^-1 in its input block, with a =
    tr(Gamma^-2).

    Args:
        train_covariance: The inputs' covariance in pretraining. By default the tasks'.
        train_length: N, the examples in a pretraining prompt.
        train_noise_std: The label noise in pretraining.

    Examples:
        >>> import iccl_jax as iccl
        >>> w, v = iccl.layers.optimal_weights([[1.0]], train_length=2)
        >>> round(float(w[-1, -1] * v[0, 0]), 2)  # 1 / Gamma
        0.5
    """
    gamma = regularized_covariance(
        train_covariance, train_length=train_length, train_noise_std=train_noise_std
    )
    return _optimal_weights(gamma)


@formula_jit
def _optimal_weights(gamma: Array) -> LayerWeights:
    # Cholesky, because a TPU has no LU in float64.
    _, root = cholesky_and_inverse(gamma)
    inverse = matmul(root.T, root)
    balance = jnp.sum(inverse**2) ** 0.25
    return block_weights(balance, inverse / balance)
