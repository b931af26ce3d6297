"""What a learner is, and how any learner is asked about inputs that are not in its prompt."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import LIGHT, Options, jit_choosing
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import digest, short_hash
from iccl_jax._src.tasks.prompts import MAX_POINTS, USUAL_PAST_QUERIES

# (xs [batch, points, d], ys [batch, points]) -> predictions [batch, points].
# Prediction i sees xs[:, :i + 1] and ys[:, :i], and no other row of the batch.
# A classifier's ys are classes from 0, or -1 for no label, and it returns logits [batch, points, classes].
Learner: TypeAlias = Callable[[Array, Array], Array]
_Result = TypeVar("_Result")


class ProbingLearner(abc.ABC):
    """A learner that answers many queries in one pass. Any other learner takes one pass for each."""

    # Whether compiling it takes longer than running it, as with a classical estimator.
    is_light: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points *classes"]:
        """Returns the prediction at every point, from that point's input and the points before it."""

    @abc.abstractmethod
    def predict_probes(
        self,
        xs: Float[Array, "batch points d"],
        ys: Float[Array, "batch points"],
        positions: Int[Array, " queries"],
        probes: Float[Array, "batch queries probes d"],
    ) -> Float[Array, "batch queries probes *classes"]:
        """Returns the prediction for each of a position's probes, had it stood there in place of that point."""


class Model(ProbingLearner):
    """A learner that a command's `--model` can name. It knows what prompts it takes.

    Attributes:
        trained_points: The longest prompt of its training; `MAX_POINTS` where that is not known.
    """

    trained_points: int

    @property
    def max_points(self) -> int:
        """The longest prompt that it can compute."""
        return self.trained_points

    @property
    def usable_points(self) -> int:
        """The longest prompt that it accepts."""
        return self.trained_points

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """What it is, in a few words."""


@runtime_checkable
class _HasWeights(Protocol):
    params: Any


def dims_of(learner: Learner) -> int | None:
    """Returns the d that a learner says it takes, if it says."""
    return getattr(learner, "dims", None)


def cue_dims_of(learner: Learner) -> int:
    return getattr(learner, "cue_dims", 0)


def past_queries_of(learner: object, given: str | None = None) -> str:
    """Returns what a learner is shown where a past query stood. Only the paper's layer asks for its own."""
    return getattr(learner, "past_queries", USUAL_PAST_QUERIES) if given is None else given


def classes_of(learner: Learner) -> int | None:
    return getattr(learner, "classes", None)


def require_regression(name: str, learner: Learner) -> None:
    if classes_of(learner):
        raise InputError(f"{name} is a classifier, but these tasks are for regression. Measure it with iccl evaluate.")


def uncued_dims(xs: Array, cue_dims: int) -> int:
    if xs.shape[-1] <= cue_dims:
        raise InputError(f"xs has {xs.shape[-1]} coordinates, which leaves none beside a cue of {cue_dims}.")
    return xs.shape[-1] - cue_dims


def longest_prompt(learner: Learner) -> int:
    return getattr(learner, "usable_points", MAX_POINTS)


def checked_prompts(
    xs: Numeric,
    ys: Numeric,
    dims: int | None = None,
    dtype: Any = None,
    *,
    cue_dims: int = 0,
    classes: int | None = None,
) -> tuple[Float[Array, "batch points d"], Float[Array, "batch points"]]:
    """Checks a learner's arguments. Traced ones get only their shapes checked: NaN spreads by itself."""
    inputs, labels = checks.real_array("xs", xs), checks.real_array("ys", ys)
    if inputs.ndim != 3 or labels.shape != inputs.shape[:2] or inputs.size == 0:
        shapes = f"{inputs.shape} and {labels.shape}"
        raise InputError(f"xs must be [batch, points, dims] and ys [batch, points], not empty, but they are {shapes}.")
    if dims is not None and inputs.shape[-1] != dims + cue_dims:
        cue = f" and a cue of {cue_dims}; see with_cues" if cue_dims else ""
        raise InputError(f"xs has {inputs.shape[-1]} dimensions, but this learner takes {dims}{cue}.")
    if classes is not None:
        requirement = f"classes from 0 to {classes - 1}, or -1 for no label"
        labels = checks.checked("ys", labels, requirement, lambda y: (y >= -1) & (y < classes) & (y % 1 == 0))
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


def as_pytrees(learners: Mapping[str, Learner]) -> dict[str, Learner]:
    if not isinstance(learners, Mapping) or not learners:
        raise InputError("learners must map at least one name to a learner, as in {'mine': learner}.")
    return {name: as_pytree(learner) for name, learner in learners.items()}


def learner_jit(function: Callable[..., _Result], static_argnames: Sequence[str] = ()) -> Callable[..., _Result]:
    """`jit` for a function whose first argument is a learner. Only one that may be a network is fully optimised."""

    def choose(learner: Learner, *_: Any) -> Options | None:
        return LIGHT if isinstance(learner, ProbingLearner) and learner.is_light else None

    return jit_choosing(choose, function, static_argnames)


def call(learner: Learner, xs: Array, ys: Array) -> Float[Array, "batch points *classes"]:
    predictions = learner(xs, ys)
    if jnp.shape(predictions)[:2] != ys.shape or jnp.shape(predictions)[2:] == (1,) or jnp.ndim(predictions) > 3:
        raise InputError(
            f"A learner must return the shape of ys, {ys.shape}, but returned {jnp.shape(predictions)}. Only a "
            "classifier adds an axis, with a logit for each class."
        )
    return predictions


def predict_probes(
    learner: Learner,
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points"],
    positions: Int[Array, " queries"],
    probes: Float[Array, "batch #queries probes d"],
) -> Float[Array, "batch queries probes *classes"]:
    """`ProbingLearner.predict_probes` for any learner. Probes that all positions share may have an axis of size 1."""
    probes = jnp.broadcast_to(probes, (len(xs), len(positions), *probes.shape[2:]))
    if isinstance(learner, ProbingLearner):
        return learner.predict_probes(xs, ys, positions, probes)
    return probes_by_passes(learner, xs, ys, positions, probes)


def probes_by_passes(learner: Learner, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
    """Puts each probe in its point's place, and runs the learner."""

    def at_position(position: Array, own_probes: Array) -> Array:
        def answer(probe: Array) -> Array:
            return call(learner, xs.at[:, position].set(probe), ys.at[:, position].set(0))[:, position]

        return jax.lax.map(answer, own_probes)

    passes = jax.lax.map(lambda pair: at_position(*pair), (positions, probes.transpose(1, 2, 0, 3)))
    return jnp.moveaxis(passes, 2, 0)


def fingerprint(learner: Learner, dims: int) -> str:
    """Returns a digest of a network's weights, or of any other learner's rounded predictions on a fixed prompt."""
    if isinstance(learner, _HasWeights):
        return digest(learner.params)
    points = min(8, longest_prompt(learner))
    values = (
        np.sin(np.arange(points * (dims + cue_dims_of(learner) + 1)) ** 2).reshape(1, points, -1).astype(np.float32)
    )
    predictions = call(learner, jnp.asarray(values[..., 1:]), jnp.asarray(values[..., 0]))
    return short_hash(" ".join(f"{y:.3g}" for y in np.ravel(predictions)).encode())
