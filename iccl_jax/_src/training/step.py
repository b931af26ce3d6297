"""Training steps on the devices: draw a batch, and take a gradient step on it, many times in one
program.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import devices
from iccl_jax._src.learners.interface import Learner, call
from iccl_jax._src.learners.recurrent import LinearRecurrence
from iccl_jax._src.networks import network
from iccl_jax._src.networks.architecture import Architecture, Params, Precision
from iccl_jax._src.tasks.losses import Loss
from iccl_jax._src.tasks.samplers import Sampler, sample_batch
from iccl_jax._src.training.curriculum import Stage
from iccl_jax._src.training.optimizers import Rates

MOST_STEPS_AT_ONCE = 100
_CPU_MICROBATCH_POINTS = 400


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState


class RunNumbers(NamedTuple):
    """All in which the runs of one program may differ, beside their states.

    `key` is a key's data.
    """

    key: Array
    rates: Rates
    sampler: Sampler | None


class Stretch(NamedTuple):
    """Consecutive steps.

    The arrays are padded to `MOST_STEPS_AT_ONCE`, so one program takes any number.
    """

    first: Any
    size: Any
    live_dims: Any
    points: Any
    padded_points: Any

    @classmethod
    def of(cls, first: int, stages: Sequence[Stage]) -> Self:
        padded = np.pad(np.array(stages, np.int32), ((0, MOST_STEPS_AT_ONCE - len(stages)), (0, 0)))
        return cls(np.int32(first), np.int32(len(stages)), *padded.T)


def choose_precision(precision: str, recipe: str, shape: Architecture, device: Any) -> Precision:
    """Returns bfloat16 and cuDNN's attention where they are wanted and `device` has them."""
    is_ampere_or_later = (
        device.platform == "gpu"
        and "cuda" in device.client.platform_version
        and float(device.compute_capability) >= 8
    )
    if precision == "auto":
        is_wanted = recipe == "fast" and not shape.is_custom
        precision = (
            "bfloat16"
            if is_wanted and (is_ampere_or_later or device.platform == "tpu")
            else "float32"
        )
    return Precision(precision, precision == "bfloat16" and is_ampere_or_later)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stepper:
    """What the program is compiled for.

    Attributes:
        lengths: The rising lengths at which prompts are drawn.
        spread_over: Shorter prompts are moved to random positions within so many points.
        splits_batch: Whether the devices share one run's batch. Otherwise each has runs of its own.
    """

    shape: Architecture
    precision: Precision
    optimizer: Callable[[Rates], optax.GradientTransformation]
    loss: Loss
    batch_size: int
    lengths: tuple[int, ...]
    teacher: Learner | None = None
    first_scored: int = 0
    spread_over: int = 0
    splits_batch: bool = False

    def _starts(self, key: PRNGKeyArray, step: Array, points: int) -> Array | None:
        """Moves half of the prompts to random positions within `spread_over` points, where they are
        shorter.
        """
        if points >= self.spread_over:
            return None
        # Steps count from 1, so no batch uses the branch 0 of the key.
        key = jax.random.fold_in(jax.random.fold_in(key, 0), step)
        room = self.spread_over - points
        return jnp.maximum(
            jax.random.randint(key, (self.batch_size,), -room, room + 1, jnp.int32), 0
        )

    def _microbatches(self, points: int) -> int:
        # The parts must divide both a device's rows and the batch.
        rows = max(1, self.batch_size // (jax.device_count() if self.splits_batch else 1))
        common = math.gcd(rows, self.batch_size)
        return devices.microbatches(common, rows // common * points, _CPU_MICROBATCH_POINTS)

    @property
    def _learns_weights(self) -> bool:
        """A teacher's weights say d times as much as its prediction."""
        return self.shape.read_out == "weights" and isinstance(self.teacher, LinearRecurrence)

    def _targets(self, xs: Array, ys: Array) -> Array:
        if self._learns_weights and isinstance(self.teacher, LinearRecurrence):
            return self.teacher.weights_before(xs, ys)[..., : self.shape.dims]
        return ys if self.teacher is None else call(self.teacher, xs, ys)

    def loss_and_gradient(
        self, params: Params, xs: Array, ys: Array, points: Array | int, starts: Array | None = None
    ) -> tuple[Array, Params]:
        """The mean loss over the scored ones of each prompt's first `points`; the rest
        are padding.
        """
        index = jnp.arange(ys.shape[1])
        counted = (self.first_scored <= index) & (index < points)

        targets = self._targets(xs, ys)

        def share_of_loss(
            params: Params, xs: Array, ys: Array, targets: Array, starts: Array | None
        ) -> Array:
            if self._learns_weights:
                weights = network.read_out(params, xs, ys, self.shape, self.precision, starts)
                losses = self.loss(weights, targets).sum(axis=-1)
            else:
                losses = self.loss(
                    network.predict(params, xs, ys, self.shape, self.precision, starts), targets
                )
            chex.assert_shape(losses, ys.shape[:2])
            return (
                jnp.sum(jnp.where(counted[None], losses, 0))
                / (points - self.first_scored)
                / self.batch_size
            )

        def accumulate(total: Any, microbatch: tuple[Array, ...]) -> tuple[Any, None]:
            return optax.tree.add(
                total, jax.value_and_grad(share_of_loss)(params, *microbatch)
            ), None

        count = self._microbatches(ys.shape[1])
        parts = jax.tree.map(
            lambda array: array.reshape(count, -1, *array.shape[1:]), (xs, ys, targets, starts)
        )
        if self.splits_batch:
            parts = jax.lax.with_sharding_constraint(parts, devices.sharding(False, True))
        return jax.lax.scan(
            accumulate, (jnp.zeros((), ys.dtype), optax.tree.zeros_like(params)), parts
        )[0]

    def _advance_one(
        self, state: State, own: RunNumbers, shared: Any, stretch: Stretch
    ) -> tuple[State, Array]:
        key = jax.random.wrap_key_data(own.key)
        sampler = shared if own.sampler is None else own.sampler
        optimizer = self.optimizer(own.rates)
        # Left at the default, a GPU would multiply float32 as TF32, and a TPU as bfloat16.
        products = "highest" if self.precision.dtype == "float32" else None

        def at_length(length: int, params: Params, index: Array) -> tuple[Array, Params]:
            step = stretch.first + index
            xs, ys = sample_batch(
                key, sampler, step, self.batch_size, length, stretch.live_dims[index]
            )
            with jax.default_matmul_precision(products):
                return self.loss_and_gradient(
                    params, xs, ys, stretch.points[index], self._starts(key, step, length)
                )

        def take_step(index: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
            state, losses = carried
            branch = jnp.sum(jnp.array(self.lengths, jnp.int32) < stretch.padded_points[index])
            branches = [functools.partial(at_length, length) for length in self.lengths]
            loss, gradient = jax.lax.switch(branch, branches, state.params, index)
            with jax.default_matmul_precision(products):
                updates, moments = optimizer.update(gradient, state.optimizer, state.params)
            return State(optax.apply_updates(state.params, updates), moments), losses.at[index].set(
                loss
            )

        losses = jnp.zeros(MOST_STEPS_AT_ONCE, jnp.float32)
        return jax.lax.fori_loop(jnp.int32(0), stretch.size, take_step, (state, losses))

    def _advance_each(
        self, states: State, own: RunNumbers, shared: Any, stretch: Stretch
    ) -> tuple[State, Array]:
        if len(own.key) > 1:
            return jax.vmap(self._advance_one, (0, 0, None, None))(states, own, shared, stretch)
        # Mapping a single run would only turn its products into slower, batched ones.
        state, numbers = jax.tree.map(lambda leaf: leaf[0], (states, own))
        result = self._advance_one(state, numbers, shared, stretch)
        return jax.tree.map(lambda leaf: leaf[None], result)

    @functools.partial(jax.jit, static_argnames="self", donate_argnames="states")
    def advance(
        self, states: State, own: RunNumbers, shared: Sampler | None, stretch: Stretch
    ) -> tuple[State, Array]:
        """Returns the states after some steps, and the loss before each step.

        `states` and `own` have an axis of runs first. A run without a sampler of its own has the
        `shared` one.
        """
        if self.splits_batch:
            result = self._advance_each(states, own, shared, stretch)
            return jax.lax.with_sharding_constraint(result, devices.sharding())
        split = devices.sharding(True)
        specs = (split.spec, split.spec, PartitionSpec(), PartitionSpec())
        on_devices = jax.shard_map(
            self._advance_each,
            mesh=split.mesh,
            in_specs=specs,
            out_specs=split.spec,
            check_vma=False,
        )
        states, losses = on_devices(states, own, shared, stretch)
        return states, jax.lax.with_sharding_constraint(losses, devices.sharding())
