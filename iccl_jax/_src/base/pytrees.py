"""Dataclasses as pytrees that `jit` can tell apart.

`jax.tree_util.register_dataclass` gives two classes with the same number of fields equal tree structures (jax 0.10).
Only their hashes differ, so now and then `jit` runs the program of one class for the other: least squares in place
of averaging, say. Custom nodes compare their classes.
"""

import dataclasses
from typing import Any, TypeVar

import jax

_Class = TypeVar("_Class", bound=type)


def pytree(cls: _Class) -> _Class:
    """Registers a dataclass. Its fields are children, unless their metadata says `static`."""
    fields = dataclasses.fields(cls)
    static = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in static]

    def flatten(node: Any) -> tuple[list, tuple]:
        return [getattr(node, name) for name in dynamic], tuple(getattr(node, name) for name in static)

    def flatten_with_keys(node: Any) -> tuple[list, tuple]:
        children, settings = flatten(node)
        return list(zip(map(jax.tree_util.GetAttrKey, dynamic), children, strict=True)), settings

    def unflatten(settings: tuple, children: Any) -> Any:
        return cls(**dict(zip(static + dynamic, (*settings, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
