"""How points become tokens, and how probes ride along with a prompt."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from iccl_jax._src.networks.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Probes:
    """Tokens appended to a prompt, in one group for each slot.

    A probe acts as if it stood at its slot: it sees itself and the prompt's tokens before that.
    Nothing sees it.
    """

    prompt_length: int
    slots: Int[Array, " queries"]
    per_slot: int

    def all_slots(self) -> Int[Array, " tokens"]:
        return jnp.concatenate(
            [jnp.arange(self.prompt_length), jnp.repeat(self.slots, self.per_slot)]
        )

    def visible(self) -> Bool[Array, "tokens tokens"]:
        slots = self.all_slots()
        index = jnp.arange(len(slots))
        return (index[None, :] < slots[:, None]) | (index[None, :] == index[:, None])

    def split(self, values: Array) -> tuple[Array, Array]:
        """`[batch, tokens, ...]` to the prompt's part, and the probes' as
        `[batch, queries, probes, ...]`.
        """
        asked = values[:, self.prompt_length :]
        return values[:, : self.prompt_length], asked.reshape(
            len(values), -1, self.per_slot, *values.shape[2:]
        )

    def join(self, prompt: Array, asked: Array) -> Array:
        return jnp.concatenate([prompt, asked.reshape(len(prompt), -1, *prompt.shape[2:])], axis=1)


@dataclasses.dataclass(frozen=True)
class Tap:
    """What a pass does besides computing. Training and measuring do neither.

    Attributes:
        records: Whether mixers sow their attention and their state, for `nnx.capture`.
        key_bias: Added to the attention score of each token, as the key of any other.
    """

    records: bool = False
    key_bias: Float[Array, " tokens"] | None = None


UNTAPPED = Tap()


def token_points(points: int, shape: Architecture) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each token the point whose input it has or follows, and the example that it is a
    part of.

    A paired token has one point's input, and the whole of the example before it. The first has no
    example: -1.
    """
    point = np.repeat(np.arange(points), shape.tokens_per_point)
    return point, point - (shape.tokens == "paired")


def token_size(shape: Architecture) -> int:
    inputs = shape.dims + shape.cues
    if shape.tokens == "paired":
        return 2 * inputs + shape.label.size
    return inputs if shape.label.overlays_input else inputs + shape.label.size


def _widened(values: Array, size: int, *, before: int = 0) -> Array:
    return jnp.pad(
        values, [(0, 0)] * (values.ndim - 1) + [(before, size - before - values.shape[-1])]
    )


def _previous_points(xs: Array, ys: Array, shape: Architecture) -> Array:
    points = jnp.concatenate([xs, shape.label.token(ys)], axis=-1)
    return jnp.pad(points[:, :-1], ((0, 0), (1, 0), (0, 0)))


def prompt_tokens(
    xs: Float[Array, "batch points d"], ys: Float[Array, "batch points *label"], shape: Architecture
) -> Float[Array, "batch tokens size"]:
    """Paired: `(x_i, x_(i-1), y_(i-1))`. Interleaved: `x_i` and then `y_i`, as in Garg et al.
    (2022).
    """
    if shape.tokens == "paired":
        return jnp.concatenate([xs, _previous_points(xs, ys, shape)], axis=-1)
    size = token_size(shape)
    labels = _widened(
        shape.label.token(ys), size, before=0 if shape.label.overlays_input else xs.shape[-1]
    )
    return jnp.stack([_widened(xs, size), labels], axis=2).reshape(len(xs), -1, size)


def probe_tokens(
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points *label"],
    positions: Int[Array, " queries"],
    probes: Float[Array, "batch queries probes d"],
    shape: Architecture,
) -> Float[Array, "batch queries probes size"]:
    """Returns the token at which each probe would be answered, had it stood at its position."""
    if shape.tokens == "interleaved":
        return _widened(probes, token_size(shape))
    previous = _previous_points(xs, ys, shape)[:, positions, None]
    return jnp.concatenate([probes, jnp.repeat(previous, probes.shape[2], axis=2)], axis=-1)
