"""What a learner is, and how any learner is asked about inputs that are not in its prompt."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError

# (xs [batch, points, d], ys [batch, points]) -> predictions [batch, points].
# Prediction i sees xs[:, :i + 1] and ys[:, :i], and no other row of the batch.
Learner: TypeAlias = Callable[[Array, Array], Array]


def checked_prompts(
    xs: Numeric, ys: Numeric, dims: int | None = None, dtype: Any = None
) -> tuple[Float[Array, "batch points d"], Float[Array, "batch points"]]:
    """Checks a learner's arguments. Traced ones get only their shapes checked: NaN spreads by itself."""
    inputs, labels = checks.real_array("xs", xs), checks.real_array("ys", ys)
    if inputs.ndim != 3 or labels.shape != inputs.shape[:2] or inputs.size == 0:
        shapes = f"{inputs.shape} and {labels.shape}"
        raise InputError(f"xs must be [batch, points, dims] and ys [batch, points], not empty, but they are {shapes}.")
    if dims is not None and inputs.shape[-1] != dims:
        raise InputError(f"xs has {inputs.shape[-1]} dimensions, but this learner takes {dims}.")
    dtype = dtype or checks.float_dtype(inputs)
    inputs, labels = (
        array.astype(dtype) if checks.is_traced(array) else checks.checked(name, array, dtype=dtype)
        for name, array in (("xs", inputs), ("ys", labels))
    )
    return inputs, labels


def as_pytree(learner: Learner) -> Learner:
    """Returns a learner that can be an argument of `jit`."""
    if not callable(learner):
        raise InputError(f"A learner must be a function (xs, ys) -> predictions, but got {learner!r}.")
    is_plain = jax.tree_util.treedef_is_leaf(jax.tree.structure(learner)) and jax.tree.leaves(learner)
    return jax.tree_util.Partial(learner) if is_plain else learner


def call(learner: Learner, xs: Array, ys: Array) -> Float[Array, "batch points"]:
    predictions = learner(xs, ys)
    if jnp.shape(predictions) != ys.shape:
        raise InputError(f"A learner must return the shape of ys, {ys.shape}, but returned {jnp.shape(predictions)}.")
    return predictions


def predict_probes(
    learner: Learner,
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points"],
    positions: Int[Array, " queries"],
    probes: Float[Array, "batch probes d"],
) -> Float[Array, "batch queries probes"]:
    """Returns the prediction for each probe, had it stood at each position in place of the point there.

    That takes one pass a pair. Our own learners have a `_predict_probes` that shares the work among them.
    """
    if hasattr(learner, "_predict_probes"):
        return learner._predict_probes(xs, ys, positions, probes)

    def at(position: Array, probe: Array) -> Array:
        return call(learner, xs.at[:, position].set(probe), ys.at[:, position].set(0))[:, position]

    passes = jax.lax.map(lambda position: jax.lax.map(lambda x: at(position, x), probes.swapaxes(0, 1)), positions)
    return passes.transpose(2, 0, 1)


def fingerprint(learner: Learner, dims: int) -> str:
    """Returns a short digest of a GPT-2's weights, or of any other learner's rounded predictions on a fixed prompt."""
    if hasattr(learner, "params"):
        content = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(learner.params))
    else:
        points = min(8, getattr(learner, "usable_points", 8))
        values = jnp.asarray(np.sin(np.arange(points * (dims + 1)) ** 2).reshape(1, points, -1), jnp.float32)
        content = " ".join(f"{y:.3g}" for y in np.ravel(call(learner, values[..., 1:], values[..., 0]))).encode()
    return hashlib.sha256(content).hexdigest()[:16]
