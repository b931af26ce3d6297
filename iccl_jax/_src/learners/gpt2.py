"""A trained GPT-2 as a learner, which knows how long a prompt it can be trusted with."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from iccl_jax._src.base import devices
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Model, checked_prompts
from iccl_jax._src.networks import gpt2
from iccl_jax._src.networks.gpt2 import Architecture, Params, Precision

_CPU_MICROBATCH_TOKENS = 600


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class GPT2(Model):
    """A learner: `model(xs, ys)` maps `[batch, points, d]` and `[batch, points]` to float32 predictions.

    Attributes:
        trained_points: The longest prompt of its training. A point is one (x, y) pair, queries included.
        allow_longer: Whether it takes prompts past that, up to `max_points`.
    """

    params: Params = dataclasses.field(repr=False)
    architecture: Architecture = dataclasses.field(metadata={"static": True})
    trained_points: int = dataclasses.field(metadata={"static": True})
    allow_longer: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def dims(self) -> int:
        return self.architecture.dims

    @property
    def max_points(self) -> int:
        """The number of points that it has position embeddings for."""
        return self.architecture.positions

    @property
    def usable_points(self) -> int:
        """The longest prompt that it accepts."""
        return self.max_points if self.allow_longer else self.trained_points

    @property
    def description(self) -> str:
        shape = self.architecture
        return f"a GPT-2 of {shape.layers} layers and width {shape.width}, trained on {self.trained_points} points"

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        return _predict(self, *self._checked(xs, ys))

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        xs, ys = self._checked(xs, ys)

        def predict(part: tuple[Array, Array, Array]) -> Array:
            return gpt2.predict_probes(self.params, part[0], part[1], positions, part[2], self.architecture)

        tokens = 2 * xs.shape[1] + probes.shape[1] * probes.shape[2]
        count = devices.microbatches(len(xs), tokens, _CPU_MICROBATCH_TOKENS)
        parts = tuple(array.reshape(count, -1, *array.shape[1:]) for array in (xs, ys, probes.astype(xs.dtype)))
        with jax.default_matmul_precision("highest"):
            return jax.lax.map(predict, parts).reshape(probes.shape[:3])

    def _checked(self, xs: Numeric, ys: Numeric) -> tuple[Array, Array]:
        inputs, labels = checked_prompts(xs, ys, self.dims, jnp.float32)
        points = inputs.shape[1]
        if points > self.max_points:
            raise InputError(
                f"The prompt has {points} points, but the model has positions for only {self.max_points}. "
                "Shorten the prompt, or train a model with more --points."
            )
        if points > self.usable_points:
            raise InputError(
                f"The prompt has {points} points, but the model was trained on at most {self.trained_points}. Past "
                "that its position embeddings are untrained, and its errors measure that rather than the tasks. "
                "Shorten the prompt, or set allow_longer."
            )
        return inputs, labels


@jax.jit
def _predict(model: GPT2, xs: Array, ys: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return gpt2.predict(model.params, xs, ys, model.architecture, Precision())
