"""Seeds to keys. Each purpose has its own stream, so evaluation never sees a training batch."""

import enum

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from iccl_jax._src.base.checks import MAX_SEED, whole_number


class Stream(enum.IntEnum):
    INITIALIZATION = 0
    TRAINING = 1
    EVALUATION = 2
    TASKS = 3
    ORDERS = 4
    CALIBRATION = 5


def seeded_key(seed: int, stream: Stream) -> PRNGKeyArray:
    seed = whole_number("seed", seed, 0, MAX_SEED)
    return jax.random.fold_in(jax.random.key(np.uint32(seed)), int(stream))
