"""The linear recurrence of Mamba-2 and gated DeltaNet, computed chunk by chunk. For each head:

    state <- decay * state + key write'          output = state' query

Mamba-2 writes its value. The delta rule writes `rate * (value - decay * state' key)`: what the
state still lacks. Within a chunk all tokens are computed at once, so time grows linearly with the
length.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.networks.tokens import Probes

_LARGEST_CHUNK = 48
# A smaller decay is 0 to float32, and would only cost the sums of log decays their digits.
_LEAST_LOG_DECAY = -20.0


class Steps(NamedTuple):
    """What each token brings.

    All are `[batch, tokens, heads, size]`, where the last two have the size 1.
    """

    query: Array
    key: Array
    value: Array
    log_decay: Array
    rate: Array | None = None


def advance(state: Float[Array, "*rows keys values"], token: Steps) -> tuple[Array, Array]:
    """The recurrence itself: returns the next state and the output.

    `token` has no axis of tokens.
    """
    state = state * jnp.exp(token.log_decay)[..., None]
    write = token.value
    if token.rate is not None:
        write = token.rate * (write - jnp.einsum("...kv,...k->...v", state, token.key))
    state = state + token.key[..., None] * write[..., None, :]
    return state, jnp.einsum("...kv,...k->...v", state, token.query)


@jax.custom_jvp
def _inverse_of_identity_plus(lower: Array) -> Array:
    """For strictly lower triangular matrices.

    It doubles the inverted diagonal blocks, by products alone.
    """
    index = np.arange(lower.shape[-1])
    highest_differing_bit = np.frexp(index[:, None] ^ index[None])[1]
    inverse = jnp.eye(len(index), dtype=lower.dtype) - jnp.where(
        highest_differing_bit == 1, lower, 0
    )
    for bit in range(2, highest_differing_bit.max() + 1):
        inverse -= inverse @ jnp.where(highest_differing_bit == bit, lower, 0) @ inverse
    return inverse


@_inverse_of_identity_plus.defjvp
def _inverse_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse_of_identity_plus(*primals)
    # The gradient may be traced outside the caller's setting of the precision.
    return inverse, -jnp.einsum(
        "...ij,...jk,...kl->...il", inverse, tangents[0], inverse, precision="highest"
    )


def _chunk(state: Array | None, steps: Steps) -> tuple[Array, tuple[Array, Array]]:
    """Returns the state after a chunk, and its outputs and writes.

    Here heads come before tokens.
    """
    query, key, write, log_decay, rate = steps
    since_start = jnp.cumsum(log_decay, axis=-2)
    is_earlier = np.tri(key.shape[-2], k=-1, dtype=bool)
    # Masked before `exp`, whose overflow above the diagonal would make the gradient NaN.
    between = jnp.exp(jnp.where(is_earlier.T, -jnp.inf, since_start - since_start.mT))
    if rate is not None:
        lacking = write if state is None else write - (key * jnp.exp(since_start)) @ state
        overlaps = jnp.where(is_earlier, (rate * key) @ key.mT * between, 0)
        write = _inverse_of_identity_plus(overlaps) @ (rate * lacking)
    output = (query @ key.mT * between) @ write
    following = (key * jnp.exp(since_start[..., -1:, :] - since_start)).mT @ write
    if state is not None:
        output += (query * jnp.exp(since_start)) @ state
        following += state * jnp.exp(since_start[..., -1:, :])
    return following, (output, write)


def _outputs_and_writes(steps: Steps) -> tuple[Array, Array]:
    batch, tokens, heads, keys = steps.key.shape
    count = math.ceil(tokens / _LARGEST_CHUNK)
    size = math.ceil(tokens / count)
    if count == 1:
        _, (output, write) = _chunk(None, jax.tree.map(lambda array: array.swapaxes(1, 2), steps))
        return output.swapaxes(1, 2), write.swapaxes(1, 2)

    def in_chunks(array: Array) -> Array:
        padded = jnp.pad(array, ((0, 0), (0, count * size - tokens), (0, 0), (0, 0)))
        return padded.reshape(batch, count, size, heads, -1).transpose(1, 0, 3, 2, 4)

    def joined(array: Array) -> Array:
        return array.transpose(1, 0, 3, 2, 4).reshape(batch, count * size, heads, -1)[:, :tokens]

    empty = jnp.zeros((batch, heads, keys, steps.value.shape[-1]), steps.value.dtype)
    _, (output, write) = jax.lax.scan(_chunk, empty, jax.tree.map(in_chunks, steps))
    return joined(output), joined(write)


def outputs(
    steps: Steps, probes: Probes | None = None
) -> Float[Array, "batch tokens heads values"]:
    """Returns every token's output. A probe takes one step from the state before its slot."""
    steps = jax.tree.map(
        lambda array: array.astype(jnp.promote_types(array.dtype, jnp.float32)), steps
    )
    steps = steps._replace(log_decay=jnp.maximum(steps.log_decay, _LEAST_LOG_DECAY))
    if probes is None:
        return _outputs_and_writes(steps)[0]
    prompt, asked = (
        jax.tree.map(lambda array, part=part: probes.split(array)[part], steps) for part in (0, 1)
    )
    output, write = _outputs_and_writes(prompt)
    is_seen = (jnp.arange(probes.prompt_length)[None] < probes.slots[:, None])[None, :, :, None]
    log_decays = jnp.where(is_seen, prompt.log_decay[:, None, :, :, 0], 0)
    surviving = is_seen * jnp.exp(jax.lax.cumsum(log_decays, axis=2, reverse=True) - log_decays)
    states = jnp.einsum("bqth,bthk,bthv->bqhkv", surviving, prompt.key, write)
    return probes.join(output, advance(states[:, :, None], asked)[1])


def states(steps: Steps) -> Float[Array, "batch tokens heads keys values"]:
    """Returns the state after each token."""

    def step(state: Array, token: Steps) -> tuple[Array, Array]:
        following, _ = advance(state, token)
        return following, following

    empty = jnp.zeros((*steps.key[:, 0].shape, steps.value.shape[-1]), steps.value.dtype)
    return jax.lax.scan(step, empty, jax.tree.map(lambda part: part.swapaxes(0, 1), steps))[
        1
    ].swapaxes(0, 1)


def mixing_matrix(steps: Steps) -> Float[Array, "batch heads query_tokens key_tokens"]:
    """Returns how much of each token's value reaches each output.

    Outputs are linear in the values.
    """
    batch, tokens, heads, _ = steps.key.shape
    one_hot = jnp.broadcast_to(
        jnp.eye(tokens, dtype=steps.value.dtype)[None, :, None], (batch, tokens, heads, tokens)
    )
    return outputs(steps._replace(value=one_hot)).swapaxes(1, 2)
