"""A predictor's fields that a sweep or a search may vary."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.predictors.predictor import Predictor


@runtime_checkable
class HasSearchGrids(Protocol):
    def search_grid(self, name: str) -> np.ndarray | None:
        """Returns rising values of a field, which span all that a search should consider; None for
        the usual ones.
        """


def _is_number(value: object) -> bool:
    is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
    return is_scalar and np.asarray(value).dtype.kind in "iuf"


def tunable_of(predictor: Predictor) -> Mapping[str, float]:
    """Returns its own `tunable`, or else every public attribute that is one number and is not
    declared static.
    """
    if (own := getattr(predictor, "tunable", None)) is not None:
        return own
    fields: tuple[dataclasses.Field, ...] = (
        dataclasses.fields(predictor) if dataclasses.is_dataclass(predictor) else ()
    )
    static = {field.name for field in fields if field.metadata.get("static")}
    names = [*vars(type(predictor)), *getattr(predictor, "__dict__", {})]
    values = {
        name: getattr(predictor, name)
        for name in names
        if not name.startswith("_") and name not in static
    }
    return {name: float(value) for name, value in values.items() if _is_number(value)}


def with_values(predictor: Predictor, **values: Numeric) -> Predictor:
    """Returns a copy with other values for some fields."""
    if not values:
        return predictor
    if dataclasses.is_dataclass(predictor) and values.keys() <= {
        one.name for one in dataclasses.fields(predictor)
    }:
        return dataclasses.replace(predictor, **values)
    changed = copy.copy(predictor)
    vars(changed).update(values)
    return changed


def search_grid(predictor: Predictor, name: str) -> np.ndarray:
    if isinstance(predictor, HasSearchGrids) and (own := predictor.search_grid(name)) is not None:
        return own
    if name == "decay":
        return np.append(np.exp(-np.geomspace(-np.log(1e-3), 1e-7, 255)), 1)
    return np.sort(tunable_of(predictor)[name] * np.geomspace(1e-3, 1e3, 256))
