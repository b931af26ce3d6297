"""What happens inside a trained model on given prompts."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.networks import inside
from iccl_jax._src.networks.tokens import token_points

# The dimensions of one layer's record, after that of the prompts.
_DIMS = {
    "activations": ("token", "channel"),
    "attention": ("head", "query_token", "key_token"),
    "state": ("token", "head", "key_channel", "value_channel"),
}
_NUMBERS_AT_ONCE = 2**25


def require_network(model: object) -> TrainedModel:
    if not isinstance(model, TrainedModel):
        raise InputError(
            "Only a trained network, as load_model returns, has insides, but got a "
            f"{type(model).__name__}."
        )
    return model


def _dims_of(name: str, shape: Sequence[int], tokens: int) -> tuple[str, ...]:
    if name in _DIMS and len(shape) == 1 + len(_DIMS[name]):
        return _DIMS[name]
    first = ("token",) if tuple(shape[1:2]) == (tokens,) else ()
    return (*first, *(f"{name}_axis_{axis}" for axis in range(1 + len(first), len(shape))))


def _as_one_array(by_layer: Mapping[int, Array], layers: Sequence[int]) -> Array:
    """A layer that lacks the record, or has a smaller one, is filled with NaN."""
    shape = np.max([values.shape for values in by_layer.values()], axis=0)

    def filled(layer: int) -> Array:
        values = by_layer.get(layer, jnp.zeros((0,) * len(shape))).astype(jnp.float32)
        return jnp.pad(
            values, [(0, extra) for extra in shape - values.shape], constant_values=np.nan
        )

    return jnp.stack(list(map(filled, layers)), axis=1)


def all_records(model: TrainedModel, xs: Array, ys: Array) -> dict[str, dict[int, Array]]:
    with jax.default_matmul_precision("highest"):
        return inside.records(model.params, xs, ys, model.architecture)


@functools.partial(jax.jit, static_argnames=("names", "layers"))
def chosen_records(
    model: TrainedModel,
    xs: Array,
    ys: Array,
    tokens: Array,
    names: tuple[str, ...],
    layers: tuple[int, ...],
) -> dict[str, Array]:
    """Returns each record as `[prompts, layers, ...]`, at some tokens."""
    length = xs.shape[1] * model.architecture.tokens_per_point
    found = {}
    for name, by_layer in all_records(model, xs, ys).items():
        if name in names:
            dims = _dims_of(name, next(iter(by_layer.values())).shape, length)
            for axis in [1 + dims.index(dim) for dim in ("token", "query_token") if dim in dims]:
                by_layer = {
                    layer: jnp.take(values, tokens, axis) for layer, values in by_layer.items()
                }
            found[name] = _as_one_array(by_layer, layers)
    return found


def _chosen(name: str, given: Iterable[int] | int | None, count: int) -> list[int]:
    """Negative numbers count from the end."""
    if given is None:
        return list(range(count))
    listed = np.ravel(list(given) if isinstance(given, Iterable) else given).tolist()
    if not listed:
        raise InputError(f"{name} must name at least one.")
    return list(
        dict.fromkeys(checks.whole_number(name, one, -count, count - 1) % count for one in listed)
    )


def _require_by_prompt(
    shapes: Mapping[str, Mapping[int, jax.ShapeDtypeStruct]], batch: int
) -> None:
    for name, by_layer in shapes.items():
        if len({values.ndim for values in by_layer.values()}) > 1 or any(
            values.shape[:1] != (batch,) for values in by_layer.values()
        ):
            raise InputError(
                f"What a network sows as {name!r} must have one rank, and the batch as its first "
                "axis."
            )


def look_inside(
    model: TrainedModel,
    xs: Numeric,
    ys: Numeric,
    *,
    only: Iterable[str] | str | None = None,
    layers: Iterable[int] | int | None = None,
    tokens: Iterable[int] | int | None = None,
    max_gigabytes: float = 4.0,
) -> xr.Dataset:
    """Returns a model's attention, activations and recurrent states on some prompts.

    For Mamba-2 and gated DeltaNet the attention is the matrix by which each token's value reaches
    each output. It has signs, and its rows do not sum to 1. Mamba-2's includes the step size and
    the skip. Your own network gives whatever it records with
    `self.sow(nnx.Intermediate, name, values)`.

    Args:
        model: From `load_model` or `train`.
        xs: `[prompts, points, d]`.
        ys: `[prompts, points]`.
        only: Some of `attention`, `activations` and `state`. By default all that the model has.
        layers: Counted from 0, or from the end if negative. All by default.
        tokens: Likewise. A query still attends to every key.
        max_gigabytes: A larger request is refused.

    Returns:
        `attention` over (`prompt`, `layer`, `head`, `query_token`, `key_token`); `activations`,
        after each layer, over (`prompt`, `layer`, `token`, `channel`); and `state`, after each
        token, over (`prompt`, `layer`, `token`, `head`, `key_channel`, `value_channel`). The
        coordinates `point`, `query_point` and `key_point` give each token's point. `key_example`
        gives the example that a key is part of: a paired token holds the one before its point.

    Examples:
        >>> from iccl_jax import load_model
        >>> model = load_model("iccl:linear")
        >>> seen = look_inside(model, np.ones((1, 3, 20)), np.ones((1, 3)), tokens=-2)
        >>> seen.attention.shape, seen.query_point.values.tolist()
        ((1, 3, 2, 1, 6), [2])
    """
    inputs, labels = require_network(model).checked(xs, ys)
    point, example = token_points(inputs.shape[1], model.architecture)
    whole = jax.eval_shape(all_records, model, inputs, labels)
    _require_by_prompt(whole, len(inputs))
    wanted = whole if only is None else [only] if isinstance(only, str) else only
    names = tuple(checks.one_of("only", name, whole) for name in wanted)
    depth = 1 + max(layer for by_layer in whole.values() for layer in by_layer)
    chosen_layers = _chosen("layers", layers, depth)
    chosen_tokens = np.array(_chosen("tokens", tokens, len(point)))
    record = functools.partial(
        chosen_records, model, tokens=chosen_tokens, names=names, layers=tuple(chosen_layers)
    )
    shapes = jax.eval_shape(record, inputs, labels)
    # A layer's record is whole for a moment, before its tokens are chosen.
    scratch = max(values.size for name in names for values in whole[name].values()) // len(inputs)
    gigabytes = 4e-9 * (sum(values.size for values in shapes.values()) + scratch)
    if gigabytes > checks.positive_number("max_gigabytes", max_gigabytes):
        raise InputError(
            f"This would take {gigabytes:,.3g} GB, over max_gigabytes={max_gigabytes:g}. Give "
            "fewer prompts, or choose by only, layers or tokens."
        )
    found = {name: np.empty(shapes[name].shape, np.float32) for name in names}
    size = math.ceil(len(inputs) / math.ceil(len(inputs) * scratch * depth / _NUMBERS_AT_ONCE))
    for first in range(0, len(inputs), size):
        # The last part wraps round, so that one program serves all.
        rows = np.arange(first, first + size) % len(inputs)
        for name, values in record(inputs[rows], labels[rows]).items():
            found[name][rows] = values
    variables = {
        name: (
            (
                "prompt",
                "layer",
                *_dims_of(name, next(iter(whole[name].values())).shape, len(point)),
            ),
            values,
        )
        for name, values in found.items()
    }
    coords = {
        "token": chosen_tokens,
        "point": ("token", point[chosen_tokens]),
        "query_token": chosen_tokens,
        "query_point": ("query_token", point[chosen_tokens]),
        "key_token": np.arange(len(point)),
        "key_point": ("key_token", point),
        "key_example": ("key_token", example),
    }
    dataset = xr.Dataset(variables, {"layer": chosen_layers})
    used = {
        name: one
        for name, one in coords.items()
        if (one[0] if isinstance(one, tuple) else name) in dataset.dims
    }
    counted = {
        dim: np.arange(dataset.sizes[dim]) for dim in ("prompt", "head") if dim in dataset.dims
    }
    dataset = dataset.assign_coords(used | counted)
    if model.architecture.is_custom:
        return dataset
    return dataset.assign_coords(
        kind=("layer", [model.architecture.kinds[layer] for layer in chosen_layers])
    )
