"""Holds the source to its jaxtyping shapes while the tests run. mypy has its other annotations."""

import inspect
from typing import Any

import beartype
import jaxtyping

PACKAGES = (
    "base.linalg",
    "tasks",
    "theory",
    "predictors",
    "networks",
    "learners",
    "measure",
    "training",
)


def _for_any_array(annotation):
    """JAX takes a NumPy array wherever it takes its own."""
    is_array = inspect.isclass(annotation) and issubclass(annotation, jaxtyping.AbstractArray)
    return annotation.dtype[Any, annotation.dim_str] if is_array else annotation


def checked(function):
    shaped = {
        name: _for_any_array(kind)
        for name, kind in function.__annotations__.items()
        if "jaxtyping" in repr(kind)
    }
    # `vmap` and `jit` rebuild a dataclass with further axes, or with placeholders.
    if function.__name__ == "__init__" or not shaped:
        return function
    function.__annotations__ = shaped
    return beartype.beartype(function)


def enforce():
    jaxtyping.install_import_hook([f"iccl_jax._src.{name}" for name in PACKAGES], "shapes.checked")
