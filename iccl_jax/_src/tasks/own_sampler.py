"""A user's function as a sampler, and the checks that it must pass before anything is trained on
it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.classes import MAX_CLASSES
from iccl_jax._src.tasks.labels import Class, LabelKind, Number, Vector
from iccl_jax._src.tasks.samplers import Prompt, Sampler, SamplerFunction, sample_batch
from iccl_jax._src.tasks.spec import Spec

_CHECKED_PROMPTS = 64
_CHECKSUMS = 4
_ROUNDING = 1e-4


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class OwnSampler(Sampler):
    """It has no curriculum, as only the user knows what a prompt with fewer dimensions would be."""

    function: SamplerFunction = dataclasses.field(metadata={"static": True})
    form: Spec = dataclasses.field(metadata={"static": True})

    @property
    def spec(self) -> Spec:
        return self.form

    def draw(self, key: PRNGKeyArray, points: int, live_dims: Array | int | None = None) -> Prompt:
        xs, ys = (jnp.asarray(part, jnp.float32) for part in self.function(key, points))
        if classes := self.form.classes:
            # A class out of range would have the loss 0.
            ys = checks.nan_unless((ys >= 0) & (ys < classes) & (ys % 1 == 0), ys)
        return xs, ys


def prompt_shapes(function: SamplerFunction, points: int) -> tuple[Any, Any]:
    """Returns the shape and the dtype of a prompt's xs and ys."""
    if not callable(function):
        raise InputError(
            f"`sampler` must be a function (key, points) -> (xs, ys), but got {function!r:.60}."
        )

    def as_arrays(key: PRNGKeyArray) -> Any:
        prompt = function(key, points)
        return [jnp.asarray(part) for part in prompt] if isinstance(prompt, tuple | list) else []

    try:
        shapes = jax.eval_shape(as_arrays, jax.random.key(0))
    except Exception as error:  # Whatever a user's code raises, the user can mend.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"The sampler cannot be traced ({type(error).__name__}: {cause:.300}). It is called "
            f"as sampler(key, {points}). Draw with jax.random, compute with jax.numpy, and use "
            "jnp.where for `if`."
        ) from error
    if len(shapes) != 2:
        raise InputError("The sampler must return the pair (xs, ys).")
    xs, ys = shapes
    if (
        xs.ndim != 2
        or ys.ndim not in (1, 2)
        or not xs.shape[0] == ys.shape[0] == points
        or 0 in (xs.size, ys.size)
    ):
        raise InputError(
            f"Asked for {points} points, the sampler must return one prompt: xs of shape "
            f"[{points}, d], and ys of [{points}] or [{points}, k]. It returned {xs.shape} and "
            f"{ys.shape}."
        )
    return xs, ys


def has_whole_labels(function: SamplerFunction, points: int) -> bool:
    return not jnp.issubdtype(prompt_shapes(function, points)[1].dtype, jnp.floating)


def _label_kind(ys: Any, classes: int | None) -> LabelKind:
    if classes is not None:
        if ys.ndim == 2:
            raise InputError(
                f"With `classes`, a label is one whole number, but the sampler's ys are {ys.shape}."
            )
        return Class(checks.whole_number("classes", classes, 2, MAX_CLASSES))
    if ys.ndim == 1 and not jnp.issubdtype(ys.dtype, jnp.floating):
        raise InputError(
            f"The sampler's labels are {ys.dtype}. If they are classes, give their number as "
            "`classes`. If they are numbers, return them as floats."
        )
    return Vector(ys.shape[1]) if ys.ndim == 2 else Number()


def _drawn(sampler: Sampler, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Always the same prompts.

    The sampler is traced anew each time, so that it shows any other randomness.
    """

    def draw(key: PRNGKeyArray, sampler: Sampler) -> tuple[Array, Array]:
        with jax.default_matmul_precision("highest"):
            return sample_batch(key, sampler, 0, _CHECKED_PROMPTS, points)

    xs, ys = light_jit(draw)(jax.random.key(0), sampler)
    return np.asarray(xs), np.asarray(ys)


def _require_usable(sampler: OwnSampler, points: int) -> None:
    # Without its classes, the sampler gives its labels as they are.
    raw = dataclasses.replace(sampler, form=Spec())
    xs, ys = _drawn(raw, points)
    for name, values in (("xs", xs), ("ys", ys)):
        for where in np.argwhere(~np.isfinite(values))[:1]:
            raise InputError(
                f"The sampler's {name} hold NaN or infinity, first at point {where[1]} of a prompt."
            )
    if classes := sampler.spec.classes:
        for label in ys[~np.isin(ys, np.arange(classes))][:1]:
            raise InputError(
                f"The sampler gave the label {label:g}, but `classes={classes}` means the whole "
                f"numbers from 0 to {classes - 1}."
            )
    if (xs == xs[0]).all() and (ys == ys[0]).all():
        raise InputError(
            "The sampler ignores its key: all its prompts are the same. Draw with jax.random from "
            "`key`."
        )
    if not all(map(np.array_equal, (xs, ys), _drawn(raw, points))):
        raise InputError(
            "The sampler draws from more than its key, perhaps from numpy.random. It is compiled "
            "once, so all prompts would share those numbers. Draw with jax.random from `key`."
        )


def checked_sampler(function: SamplerFunction, points: int, classes: int | None) -> OwnSampler:
    """Reads the form of a prompt from the function, and refuses one that cannot be trained on."""
    xs, ys = prompt_shapes(function, points)
    # JAX would take a function that it has compiled before for unchanged, even if what it reads has
    # changed.
    sampler = OwnSampler(_Fresh(function), Spec(dims=xs.shape[1], label=_label_kind(ys, classes)))
    _require_usable(sampler, points)
    return sampler


@dataclasses.dataclass(frozen=True, eq=False)
class _Fresh:
    """A function under an identity of its own."""

    function: SamplerFunction

    def __call__(self, key: PRNGKeyArray, points: int) -> tuple[Array, Array]:
        return self.function(key, points)


def sums_of(arrays: Any) -> tuple[float, ...]:
    """Returns for each array of a pytree the logarithm of its size, and a few irregularly weighted
    sums.
    """
    found = []
    for values in jax.tree.leaves(arrays):
        flat = np.ravel(values).astype(float)
        if not np.isfinite(flat).all():
            raise InputError("The prompts hold NaN or infinity.")
        size = float(np.sqrt(np.mean(flat**2))) or 1.0
        places = np.arange(1, len(flat) + 1)
        sums = (flat @ np.sin(factor * places**1.5) for factor in range(1, _CHECKSUMS + 1))
        found += [float(np.log(size)), *(float(total / size / len(flat) ** 0.5) for total in sums)]
    return tuple(found)


def checksums(sampler: Sampler, points: int) -> tuple[float, ...]:
    """Returns a few numbers by which to know a sampler again."""
    return sums_of(_drawn(sampler, points))


def are_alike(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    """Whether two samplers' checksums differ by no more than another device's rounding."""
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=_ROUNDING)
