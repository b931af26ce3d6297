"""Dataclasses as pytrees that `jit` can tell apart.

`jax.tree_util.register_dataclass` gives two classes with the same number of fields equal tree
structures (jax 0.10). Only their hashes differ, so now and then `jit` runs the program of one class
for the other: least squares in place of averaging, say. Custom nodes compare their classes.
"""

import dataclasses
import hashlib
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

_Class = TypeVar("_Class", bound=type)
_Value = TypeVar("_Value")


def pytree(cls: _Class) -> _Class:
    """Lets a frozen dataclass be an argument of `jit`, `vmap` and `grad`.

    Put it above `@dataclass`.

    Fields are traced, unless they are declared with `dataclasses.field(metadata={"static": True})`.

    Examples:
        >>> import dataclasses
        >>> import jax
        >>> import iccl_jax as iccl
        >>> @iccl.pytree
        ... @dataclasses.dataclass(frozen=True)
        ... class Scale:
        ...     factor: float
        >>> jax.tree.leaves(Scale(2.0))
        [2.0]
    """
    fields = dataclasses.fields(cls)
    static = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in static]

    def flatten(node: Any) -> tuple[list, tuple]:
        return [getattr(node, name) for name in dynamic], tuple(
            getattr(node, name) for name in static
        )

    def flatten_with_keys(node: Any) -> tuple[list, tuple]:
        children, settings = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, dynamic), children, strict=True)), settings

    def unflatten(settings: tuple, children: Any) -> Any:
        return cls(**dict(zip(static + dynamic, (*settings, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def is_numeric_tree(value: object) -> bool:
    return all(
        isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number)
        for leaf in jax.tree.leaves(value)
    )


def _same(value: _Value) -> _Value:
    return value


def jit_argument(value: _Value) -> Callable[[], _Value]:
    """Packs any object so that `jit` takes it; calling the result unpacks it.

    A pytree of numbers is traced. Anything else is compiled in, afresh for each packing, as it may
    have changed.
    """
    if is_numeric_tree(value):
        return jax.tree_util.Partial(_same, value)
    return jax.tree_util.Partial(lambda: value)


def as_partial(function: Callable) -> Callable:
    """Returns a function in a form that can be an argument of `jit`."""
    return (
        function if isinstance(function, jax.tree_util.Partial) else jax.tree_util.Partial(function)
    )


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def digest(tree: Any) -> str:
    """Returns a fingerprint of a pytree's numbers.

    Stored runs hold these, so the recipe must never change.
    """
    return short_hash(b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)))
