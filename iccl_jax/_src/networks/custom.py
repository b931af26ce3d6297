"""A user's Flax NNX module as a network: building it, running it on plain weights, and
checking it.
"""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.networks.architecture import NetworkFactory, Params

_CALL = "network(width, rngs=rngs)"
_PROMPTS = 2
_MOST_TOKENS = 128


def _built(network: NetworkFactory, width: int, seed: Any = 0) -> nnx.Module:
    try:
        inspect.signature(network).bind(width, rngs=None)
        if inspect.isclass(network):
            inspect.signature(network.__init__).bind(None, width, rngs=None)
    except TypeError as error:
        raise InputError(
            f"A network is built as {_CALL}, which yours does not take ({error}). Give the class, "
            "not an instance."
        ) from error
    module = network(width, rngs=nnx.Rngs(seed))
    if not isinstance(module, nnx.Module):
        raise InputError(
            f"{_CALL} must return a flax.nnx.Module, but returned a {type(module).__name__}."
        )
    for _, part in nnx.iter_modules(module):
        drops_out = part.rate if isinstance(part, nnx.Dropout) else getattr(part, "dropout_rate", 0)
        if drops_out or isinstance(part, nnx.BatchNorm):
            what = f"dropout in its {type(part).__name__}" if drops_out else "a BatchNorm"
            raise InputError(
                f"The network has {what}, whose state would have to change from step to step. Only "
                "nnx.Param is trained and stored, and no prompt is seen twice: take it out."
            )
    return module


def _variables(module: nnx.Module) -> dict[str, nnx.Param]:
    """Orbax stores only names that are strings, while a list of layers is numbered."""
    found = ((path, node) for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Param))
    return {"-".join(map(str, path)): node for path, node in found}


def initial_params(network: NetworkFactory, width: int, seed: Any) -> Params:
    """Returns the weights that the module itself starts from."""
    variables = _variables(_built(network, width, seed))
    params = {name: jnp.asarray(variable.get_value()) for name, variable in variables.items()}
    if not params:
        raise InputError("The network has no nnx.Param, so there is nothing in it to train.")
    return params


def with_weights(network: NetworkFactory, params: Params, width: int, dtype: Any) -> nnx.Module:
    # Built anew under the caller's trace, which drops the unused initial weights and keeps all else
    # that it holds.
    module = _built(network, width)
    for name, variable in _variables(module).items():
        variable.set_value(params[name].astype(dtype))
    return module


def apply(
    network: NetworkFactory, params: Params, stream: Float[Array, "batch tokens width"], dtype: Any
) -> Float[Array, "batch tokens width"]:
    # Nothing is captured, so whatever the network sows is dropped.
    run: Any = nnx.capture(with_weights(network, params, stream.shape[-1], dtype))  # type: ignore[arg-type]
    result = run(stream.astype(dtype))
    if getattr(result, "shape", None) != stream.shape:
        found = getattr(result, "shape", type(result).__name__)
        raise InputError(
            f"The network must keep the shape [batch, tokens, width], {stream.shape}, but gave "
            f"{found}."
        )
    return result.astype(stream.dtype)


def _patterned(shape: tuple[int, ...], offset: int = 0) -> np.ndarray:
    """Irregular numbers that no library's random generator can change."""
    return (
        np.sin((offset + np.arange(1, 1 + np.prod(shape, dtype=int))) ** 1.5)
        .reshape(shape)
        .astype(np.float32)
    )


@functools.partial(jax.jit, static_argnames="network")
def _run(network: NetworkFactory, params: Params, stream: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return apply(network, params, stream, jnp.float32)


def _patterned_params(network: NetworkFactory, width: int) -> Params:
    """The network's own start may hide a fault, as when its last layer starts at 0."""
    shapes = jax.eval_shape(lambda: initial_params(network, width, 0))
    # Biases, scales and decays stay between 0 and 1, where a logarithm or a root of them is
    # defined.
    return {
        name: pattern * np.float32(width**-0.5) if pattern.ndim > 1 else (2 + pattern) / 4
        for offset, (name, leaf) in enumerate(sorted(shapes.items()))
        for pattern in [_patterned(leaf.shape, offset)]
    }


def signature(network: NetworkFactory, width: int, tokens: int) -> list[float]:
    """Returns a few outputs on fixed weights, which tell one network from another with weights of
    the same shapes.
    """
    stream = _patterned((_PROMPTS, min(tokens, _MOST_TOKENS), width))
    return np.asarray(_run(network, _patterned_params(network, width), stream))[0, -1, :16].tolist()


def require_causal(network: NetworkFactory, width: int, tokens: int) -> None:
    """Refuses a network in which a token's output depends on a later token, or on
    another prompt.
    """
    params = _patterned_params(network, width)
    stream = _patterned((_PROMPTS, tokens, width))
    before = np.asarray(_run(network, params, stream))
    if not np.isfinite(before).all():
        raise InputError("The network gives NaN or infinity on ordinary inputs and weights.")
    # A network that works in chunks is most likely to leak at their edges.
    edges = [
        edge
        for power in range(tokens.bit_length())
        for edge in (2**power, 2**power + 1)
        if edge < tokens
    ]
    for token in sorted({*np.linspace(0, tokens - 1, _MOST_TOKENS).astype(int).tolist(), *edges}):
        changed = stream.copy()
        changed[0, token] = 3 * _patterned((width,), offset=token + 7)
        has_moved = (abs(_run(network, params, changed) - before) > 1e-5 * abs(before).max()).any(
            axis=-1
        )
        if has_moved[0, :token].any():
            raise InputError(
                f"The network is not causal: its output at token {int(has_moved[0].argmax())} "
                f"depends on token {token}, so it could read the label that it is to predict. "
                "Mask its attention, or pad on the left."
            )
        if has_moved[1].any():
            raise InputError(
                "The network mixes the prompts of a batch. It gets [batch, tokens, width], and "
                "tokens are axis 1."
            )
