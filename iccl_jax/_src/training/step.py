"""One training step: draw a batch on the devices, and take a gradient step on it."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import devices
from iccl_jax._src.networks import gpt2
from iccl_jax._src.networks.gpt2 import Architecture, Params, Precision
from iccl_jax._src.tasks.losses import Loss, SquaredLoss
from iccl_jax._src.tasks.tasks import Tasks, sample_examples

_CPU_MICROBATCH_POINTS = 400


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState


def choose_precision(precision: str, recipe: str, shape: Architecture, device: Any) -> Precision:
    """Returns bfloat16 and cuDNN's attention where they are wanted and `device` has them."""
    is_ampere_or_later = (
        device.platform == "gpu" and "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
    )
    if precision == "auto":
        precision = "bfloat16" if recipe == "fast" and (is_ampere_or_later or device.platform == "tpu") else "float32"
    head_size = shape.width // shape.heads
    return Precision(
        precision, precision == "bfloat16" and is_ampere_or_later and head_size % 8 == 0 and head_size <= 128
    )


def sample_batch(
    key: PRNGKeyArray, tasks: Tasks, step: Array | int, batch_size: int, points: int, live_dims: Array | int
) -> tuple[Array, Array]:
    """Returns a step's prompts. They depend on the key and the step alone, never on the devices."""
    keys = jax.random.split(jax.random.fold_in(key, step), batch_size)
    return jax.vmap(lambda key: sample_examples(key, tasks, points, live_dims))(keys)


@dataclasses.dataclass(frozen=True)
class Stepper:
    """What stays fixed over a run's steps."""

    shape: Architecture
    precision: Precision
    optimizer: optax.GradientTransformation
    batch_size: int
    spread_over: int = 0
    loss: Loss = dataclasses.field(default_factory=SquaredLoss)

    def _starts(self, key: PRNGKeyArray, step: int, points: int) -> Array | None:
        """Moves half of the prompts to random positions within `spread_over` points, where they are shorter."""
        if points >= self.spread_over:
            return None
        # Steps count from 1, so no batch uses the branch 0 of the key.
        key, room = jax.random.fold_in(jax.random.fold_in(key, 0), step), self.spread_over - points
        return jnp.maximum(jax.random.randint(key, (self.batch_size,), -room, room + 1, jnp.int32), 0)

    def _microbatches(self, points: int) -> int:
        # The parts must divide both a device's rows and the batch.
        rows = max(1, self.batch_size // jax.device_count())
        common = math.gcd(rows, self.batch_size)
        return devices.microbatches(common, rows // common * points, _CPU_MICROBATCH_POINTS)

    def loss_and_gradient(
        self, params: Params, xs: Array, ys: Array, points: Array | int, starts: Array | None = None
    ) -> tuple[Array, Params]:
        """The mean loss over the first `points` of each prompt; the rest are padding."""
        counted = jnp.arange(ys.shape[1]) < points

        def share_of_loss(params: Params, xs: Array, ys: Array, starts: Array | None) -> Array:
            predictions = gpt2.predict(params, xs, ys, self.shape, self.precision, starts)
            chex.assert_equal_shape([predictions, ys])
            losses = self.loss(jnp.where(counted[None], predictions, ys), ys)
            return jnp.sum(losses) / points / self.batch_size

        def accumulate(total: Any, microbatch: tuple[Array, ...]) -> tuple[Any, None]:
            return optax.tree.add(total, jax.value_and_grad(share_of_loss)(params, *microbatch)), None

        count = self._microbatches(ys.shape[1])
        parts = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), (xs, ys, starts))
        parts = jax.lax.with_sharding_constraint(parts, devices.sharding(False, True))
        return jax.lax.scan(accumulate, (jnp.zeros((), ys.dtype), optax.tree.zeros_like(params)), parts)[0]

    @functools.partial(jax.jit, static_argnames=("self", "padded_points"), donate_argnames="state")
    def step(
        self, state: State, key: PRNGKeyArray, tasks: Tasks, step: int, live_dims: int, points: int, padded_points: int
    ) -> tuple[State, Array]:
        """Returns the next state, and the loss of the one given."""
        xs, ys = sample_batch(key, tasks, step, self.batch_size, padded_points, live_dims)
        starts = self._starts(key, step, padded_points)
        # Left at the default, a GPU would multiply float32 as TF32, and a TPU as bfloat16.
        with jax.default_matmul_precision("highest" if self.precision.dtype == "float32" else None):
            loss, gradient = self.loss_and_gradient(state.params, xs, ys, points, starts)
            updates, optimizer = self.optimizer.update(gradient, state.optimizer, state.params)
        result = State(optax.apply_updates(state.params, updates), optimizer), loss
        return jax.lax.with_sharding_constraint(result, devices.sharding())
