"""Seeds to keys. Each purpose has its own stream, so evaluation never sees a training batch."""

import enum

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base.checks import MAX_SEED, whole_number
from iccl_jax._src.base.compiling import formula_jit


class Stream(enum.IntEnum):
    INITIALIZATION = 0
    TRAINING = 1
    EVALUATION = 2
    TASKS = 3
    ORDERS = 4
    CALIBRATION = 5
    # Prompts that had no part in a measurement: to tune a parameter beforehand, or to confirm a
    # choice afterwards.
    TUNING = 6
    CONFIRMATION = 7
    RUNS = 8


def seeded_key(seed: int, stream: Stream) -> PRNGKeyArray:
    return _stream_key(np.uint32(whole_number("seed", seed, 0, MAX_SEED)), np.uint32(stream))


@formula_jit
def _stream_key(seed: Array, stream: Array) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), stream)


def derived_seed(seed: int, stream: Stream, index: int = 0) -> int:
    """Returns a seed for another purpose.

    Unlike `seed + 1`, it is not what a user's next seed would give as well.
    """
    return int(_folded_bits(seeded_key(seed, stream), index))


@formula_jit
def _folded_bits(key: PRNGKeyArray, index: int) -> Array:
    return jax.random.bits(jax.random.fold_in(key, index), dtype=np.uint32)
