"""One training step: draw a batch on the devices, and take a gradient step on it."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import devices
from iccl_jax._src.networks import network
from iccl_jax._src.networks.architecture import Architecture, Params, Precision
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
        is_wanted = recipe == "fast" and not shape.is_custom
        precision = "bfloat16" if is_wanted and (is_ampere_or_later or device.platform == "tpu") else "float32"
    return Precision(precision, precision == "bfloat16" and is_ampere_or_later)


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
    # Whether the devices share each batch. Otherwise each has runs of its own.
    splits_batch: bool = True

    def _starts(self, key: PRNGKeyArray, step: int, points: int) -> Array | None:
        """Moves half of the prompts to random positions within `spread_over` points, where they are shorter."""
        if points >= self.spread_over:
            return None
        # Steps count from 1, so no batch uses the branch 0 of the key.
        key, room = jax.random.fold_in(jax.random.fold_in(key, 0), step), self.spread_over - points
        return jnp.maximum(jax.random.randint(key, (self.batch_size,), -room, room + 1, jnp.int32), 0)

    def _microbatches(self, points: int) -> int:
        # The parts must divide both a device's rows and the batch.
        rows = max(1, self.batch_size // (jax.device_count() if self.splits_batch else 1))
        common = math.gcd(rows, self.batch_size)
        return devices.microbatches(common, rows // common * points, _CPU_MICROBATCH_POINTS)

    def loss_and_gradient(
        self, params: Params, xs: Array, ys: Array, points: Array | int, starts: Array | None = None
    ) -> tuple[Array, Params]:
        """The mean loss over the first `points` of each prompt; the rest are padding."""
        counted = jnp.arange(ys.shape[1]) < points

        def share_of_loss(params: Params, xs: Array, ys: Array, starts: Array | None) -> Array:
            predictions = network.predict(params, xs, ys, self.shape, self.precision, starts)
            losses = self.loss(predictions, ys)
            chex.assert_equal_shape([losses, ys])
            return jnp.sum(jnp.where(counted[None], losses, 0)) / points / self.batch_size

        def accumulate(total: Any, microbatch: tuple[Array, ...]) -> tuple[Any, None]:
            return optax.tree.add(total, jax.value_and_grad(share_of_loss)(params, *microbatch)), None

        count = self._microbatches(ys.shape[1])
        parts = jax.tree.map(lambda array: array.reshape(count, -1, *array.shape[1:]), (xs, ys, starts))
        if self.splits_batch:
            parts = jax.lax.with_sharding_constraint(parts, devices.sharding(False, True))
        return jax.lax.scan(accumulate, (jnp.zeros((), ys.dtype), optax.tree.zeros_like(params)), parts)[0]

    def _advanced(
        self, state: State, key: PRNGKeyArray, tasks: Tasks, step: int, live_dims: int, points: int, padded_points: int
    ) -> tuple[State, Array]:
        xs, ys = sample_batch(key, tasks, step, self.batch_size, padded_points, live_dims)
        starts = self._starts(key, step, padded_points)
        # Left at the default, a GPU would multiply float32 as TF32, and a TPU as bfloat16.
        with jax.default_matmul_precision("highest" if self.precision.dtype == "float32" else None):
            loss, gradient = self.loss_and_gradient(state.params, xs, ys, points, starts)
            updates, optimizer = self.optimizer.update(gradient, state.optimizer, state.params)
        return State(optax.apply_updates(state.params, updates), optimizer), loss

    @functools.partial(jax.jit, static_argnames=("self", "padded_points"), donate_argnames="state")
    def step(
        self, state: State, key: PRNGKeyArray, tasks: Tasks, step: int, live_dims: int, points: int, padded_points: int
    ) -> tuple[State, Array]:
        """Returns the next state, and the loss of the one given."""
        result = self._advanced(state, key, tasks, step, live_dims, points, padded_points)
        return jax.lax.with_sharding_constraint(result, devices.sharding())

    @functools.partial(jax.jit, static_argnames=("self", "padded_points"), donate_argnames="states")
    def step_each(
        self, states: State, keys: Array, tasks: Tasks, step: int, live_dims: int, points: int, padded_points: int
    ) -> tuple[State, Array]:
        """`step` for runs along a first axis, which the devices divide. `keys` holds their keys' data."""
        alone = dataclasses.replace(self, splits_batch=False)

        def on_device(runs: tuple[State, Array], *shared: Any) -> tuple[State, Array]:
            def advance(run: tuple[State, Array]) -> tuple[State, Array]:
                return alone._advanced(run[0], jax.random.wrap_key_data(run[1]), *shared, padded_points)  # type: ignore[call-arg, arg-type]

            return jax.lax.map(advance, runs) if jax.default_backend() == "cpu" else jax.vmap(advance)(runs)

        split, whole = devices.sharding(True), PartitionSpec()
        mapped = jax.shard_map(
            on_device, mesh=split.mesh, in_specs=(split.spec, *[whole] * 4), out_specs=split.spec, check_vma=False
        )
        states, losses = mapped((states, keys), tasks, step, live_dims, points)
        return states, jax.lax.with_sharding_constraint(losses, devices.sharding())
