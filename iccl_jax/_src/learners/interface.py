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
from iccl_jax._src.tasks.labels import Class, Number, Vector
from iccl_jax._src.tasks.spec import MAX_POINTS, Spec, require_fit

# (xs [batch, points, d], ys [batch, points]) -> predictions [batch, points]. Prediction i sees
# xs[:, :i + 1] and ys[:, :i], and no other row of the batch. Labels that are vectors add an axis to
# ys and to the predictions. A classifier's ys are classes from 0, or -1 for no label, and it
# returns logits [batch, points, classes].
Learner: TypeAlias = Callable[[Array, Array], Array]
_Result = TypeVar("_Result")
_ANY = Spec()


class ProbingLearner(abc.ABC):
    """A learner that answers many queries in one pass.

    Any other learner takes one pass for each.
    """

    # Whether compiling it takes longer than running it, as with a classical estimator.
    is_light: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points *classes"]:
        """Returns the prediction at every point, from that point's input and the
        points before it.
        """

    @abc.abstractmethod
    def predict_probes(
        self,
        xs: Float[Array, "batch points d"],
        ys: Float[Array, "batch points *label"],
        positions: Int[Array, " queries"],
        probes: Float[Array, "batch queries probes d"],
    ) -> Float[Array, "batch queries probes *classes"]:
        """Returns the prediction for each of a position's probes, had it stood there in place of
        that point.
        """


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


def spec_of(learner: object) -> Spec:
    """Returns what a learner says that it takes: by a `spec`, or by the attributes `dims`,
    `cue_dims` and `classes`.
    """
    if isinstance(spec := getattr(learner, "spec", None), Spec):
        return spec
    classes = getattr(learner, "classes", None)
    return Spec(
        dims=getattr(learner, "dims", None),
        cue_dims=getattr(learner, "cue_dims", 0),
        label=Class(classes) if classes else None,
        max_points=getattr(learner, "usable_points", MAX_POINTS),
    )


def require_regression(name: str, learner: Learner) -> None:
    require_fit(name, Spec(label=spec_of(learner).label), Spec(label=Number()))


def uncued_dims(xs: Array, cue_dims: int) -> int:
    if xs.shape[-1] <= cue_dims:
        raise InputError(
            f"xs has {xs.shape[-1]} coordinates, which leaves none beside a cue of {cue_dims}."
        )
    return xs.shape[-1] - cue_dims


def checked_prompts(
    xs: Numeric, ys: Numeric, spec: Spec = _ANY, dtype: Any = None
) -> tuple[Float[Array, "batch points d"], Float[Array, "batch points *label"]]:
    """Checks a learner's arguments.

    Traced ones get only their shapes checked: NaN spreads by itself.
    """
    inputs = checks.real_array("xs", xs)
    labels = checks.real_array("ys", ys)
    kind = spec.label or Number()
    if inputs.ndim != 3 or labels.shape != (*inputs.shape[:2], *kind.shape) or inputs.size == 0:
        wanted = ", ".join(["batch", "points", *map(str, kind.shape)])
        shapes = f"{inputs.shape} and {labels.shape}"
        raise InputError(
            f"xs must be [batch, points, dims] and ys [{wanted}], not empty, but they are {shapes}."
        )
    if spec.input_size not in (None, inputs.shape[-1]):
        cue = f" and a cue of {spec.cue_dims}; see with_cues" if spec.cue_dims else ""
        raise InputError(
            f"xs has {inputs.shape[-1]} dimensions, but this learner takes {spec.dims}{cue}."
        )
    dtype = dtype or checks.float_dtype(inputs)

    def as_floats(name: str, array: Any) -> Array:
        return (
            array.astype(dtype)
            if checks.is_traced(array)
            else checks.checked(name, array, dtype=dtype)
        )

    return as_floats("xs", inputs), as_floats("ys", kind.checked(labels))


def as_pytree(learner: Learner) -> Learner:
    """Returns a learner that can be an argument of `jit`."""
    if not callable(learner):
        raise InputError(
            f"A learner must be a function (xs, ys) -> predictions, but got {learner!r}."
        )
    is_plain = jax.tree_util.treedef_is_leaf(jax.tree.structure(learner)) and jax.tree.leaves(
        learner
    )
    return jax.tree_util.Partial(learner) if is_plain else learner


def as_pytrees(learners: Mapping[str, Learner]) -> dict[str, Learner]:
    if not isinstance(learners, Mapping) or not learners:
        raise InputError(
            "learners must map at least one name to a learner, as in {'mine': learner}."
        )
    return {name: as_pytree(learner) for name, learner in learners.items()}


def learner_jit(
    function: Callable[..., _Result], static_argnames: Sequence[str] = ()
) -> Callable[..., _Result]:
    """`jit` for a function whose first argument is a learner.

    Only one that may be a network is fully optimised.
    """

    def choose(learner: Learner, *_: Any) -> Options | None:
        return LIGHT if isinstance(learner, ProbingLearner) and learner.is_light else None

    return jit_choosing(choose, function, static_argnames)


def call(learner: Learner, xs: Array, ys: Array) -> Float[Array, "batch points *classes"]:
    predictions = learner(xs, ys)
    shape = jnp.shape(predictions)
    has_logits = len(shape) == 3 and shape[:2] == ys.shape and shape[2] > 1
    if shape != ys.shape and not has_logits:
        raise InputError(
            f"A learner must return the shape of ys, {ys.shape}, but returned {shape}. Only a "
            "classifier adds an axis, with a logit for each class."
        )
    return predictions


def predict_probes(
    learner: Learner,
    xs: Float[Array, "batch points d"],
    ys: Float[Array, "batch points *label"],
    positions: Int[Array, " queries"],
    probes: Float[Array, "batch #queries probes d"],
) -> Float[Array, "batch queries probes *classes"]:
    """`ProbingLearner.predict_probes` for any learner.

    Probes that all positions share may have an axis of size 1.
    """
    probes = jnp.broadcast_to(probes, (len(xs), len(positions), *probes.shape[2:]))
    if isinstance(learner, ProbingLearner):
        return learner.predict_probes(xs, ys, positions, probes)
    return probes_by_passes(learner, xs, ys, positions, probes)


def probes_by_passes(
    learner: Learner, xs: Array, ys: Array, positions: Array, probes: Array
) -> Array:
    """Puts each probe in its point's place, and runs the learner."""

    def at_position(position: Array, own_probes: Array) -> Array:
        def answer(probe: Array) -> Array:
            return call(learner, xs.at[:, position].set(probe), ys.at[:, position].set(0))[
                :, position
            ]

        return jax.lax.map(answer, own_probes)

    passes = jax.lax.map(lambda pair: at_position(*pair), (positions, probes.transpose(1, 2, 0, 3)))
    return jnp.moveaxis(passes, 2, 0)


def fingerprint(learner: Learner, dims: int) -> str:
    """Returns a digest of a network's weights, or of any other learner's rounded predictions on a
    fixed prompt.
    """
    if isinstance(learner, _HasWeights):
        return digest(learner.params)
    spec = spec_of(learner)
    points = min(8, spec.max_points)
    values = (
        np.sin(np.arange(points * (dims + spec.cue_dims + 1)) ** 2)
        .reshape(1, points, -1)
        .astype(np.float32)
    )
    labels = values[..., 0]
    if spec.classes:
        labels = (labels > 0).astype(np.float32)
    elif isinstance(spec.label, Vector):
        labels = np.repeat(labels[..., None], spec.label.length, axis=-1)
    predictions = call(learner, jnp.asarray(values[..., 1:]), jnp.asarray(labels))
    return short_hash(" ".join(f"{y:.3g}" for y in np.ravel(predictions)).encode())
