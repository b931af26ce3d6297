"""A trained model with its attention reweighted, or with another prompt's activations."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import as_partial, pytree
from iccl_jax._src.learners.interface import Learner, ProbingLearner, probes_by_passes
from iccl_jax._src.networks import inside
from iccl_jax._src.networks.architecture import Architecture, Params
from iccl_jax._src.tasks.spec import Spec

Source: TypeAlias = tuple[Numeric, Numeric] | Callable[[Array, Array], tuple[Numeric, Numeric]]


class _Network(Protocol):
    """What this needs of a `TrainedModel`, whose methods make these learners."""

    @property
    def params(self) -> Params: ...

    @property
    def architecture(self) -> Architecture: ...

    @property
    def spec(self) -> Spec: ...

    def checked(self, xs: Numeric, ys: Numeric) -> tuple[Array, Array]: ...

    def answer_probes(
        self, xs: Array, ys: Array, positions: Array, probes: Array, bias: Array | None
    ) -> Array: ...


@dataclasses.dataclass(frozen=True, eq=False)
class _Edited(ProbingLearner):
    model: _Network

    @property
    def spec(self) -> Spec:
        return self.model.spec


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Reweighted(_Edited):
    log_factors: Array

    def __call__(self, xs: Numeric, ys: Numeric) -> Array:
        inputs, labels = self.model.checked(xs, ys)
        return self.predict_probes(inputs, labels, jnp.arange(inputs.shape[1]), inputs[:, :, None])[
            :, :, 0
        ]

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        return self.model.answer_probes(
            xs, ys, positions, probes, _to_length(self.log_factors, xs.shape[1], axis=0)
        )


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Patched(_Edited):
    source: Callable[[Array, Array], tuple[Numeric, Numeric]]
    is_patched: Array | np.ndarray

    def __call__(self, xs: Numeric, ys: Numeric) -> Array:
        return _predict_patched(self, *self.model.checked(xs, ys))

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        return probes_by_passes(self, xs, ys, positions, probes)


def _to_length(array: Array, length: int, axis: int) -> Array:
    """Cuts an axis short, or pads it with zeros."""
    widths = [
        (0, max(length - size, 0) if index == axis else 0) for index, size in enumerate(array.shape)
    ]
    return jax.lax.slice_in_dim(jnp.pad(array, widths), 0, length, axis=axis)


def _same_prompt(source_xs: Array, source_ys: Array, xs: Array, ys: Array) -> tuple[Array, Array]:
    if len(source_xs) not in (1, len(xs)):
        raise InputError(
            f"source has {len(source_xs)} prompts, but the learner was given {len(xs)}. Give it "
            "one."
        )
    points = xs.shape[1]
    return jnp.broadcast_to(_to_length(source_xs, points, 1), xs.shape), jnp.broadcast_to(
        _to_length(source_ys, points, 1), ys.shape
    )


def _fixed_source(model: _Network, prompt: tuple[Numeric, Numeric], last_point: int) -> Callable:
    inputs, labels = map(np.asarray, prompt)
    xs, ys = (
        model.checked(inputs[None], labels[None])
        if inputs.ndim == 2
        else model.checked(inputs, labels)
    )
    if last_point >= xs.shape[1]:
        raise InputError(
            f"source has {xs.shape[1]} points, so it has no activations for the point {last_point}."
        )
    return jax.tree_util.Partial(_same_prompt, xs, ys)


@jax.jit
def _predict_patched(learner: _Patched, xs: Array, ys: Array) -> Array:
    model = learner.model
    sources = model.checked(*learner.source(xs, ys))
    if sources[0].shape != xs.shape:
        raise InputError(
            f"source must keep the shape of xs, {xs.shape}, but gave {sources[0].shape}."
        )
    is_patched = jnp.asarray(learner.is_patched)[:, : xs.shape[1]]
    with jax.default_matmul_precision("highest"):
        return inside.predict_patched(
            model.params, (xs, ys), sources, is_patched, model.architecture
        )


def patched(
    model: _Network, source: Source, layers: Iterable[int], points: Iterable[int]
) -> Learner:
    is_patched = np.zeros((model.architecture.layers, model.spec.max_points), bool)
    rows = [checks.whole_number("layers", layer, 0, len(is_patched) - 1) for layer in layers]
    columns = [
        checks.whole_number("points", point, 0, model.spec.max_points - 1) for point in points
    ]
    is_patched[np.ix_(rows, columns)] = True
    function = source if callable(source) else _fixed_source(model, source, max(columns, default=0))
    return _Patched(model, as_partial(function), is_patched)
