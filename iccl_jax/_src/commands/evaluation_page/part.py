"""What a part of the page is. Each is one file of `parts`, which defines `PART`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable

import xarray as xr

from iccl_jax._src.commands.evaluation_page import parts
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.report.exhibit import Exhibit


@dataclasses.dataclass(frozen=True)
class Part:
    """A part measures, and then its exhibit draws.

    Attributes:
        place: Parts stand on the page in the order of this number.
        applies: Whether it can be measured on a testbed.
        is_usual: Whether it is on the page without being asked for.
    """

    place: int
    exhibit: Exhibit
    measure: Callable[[Testbed], xr.Dataset]
    applies: Callable[[Testbed], bool] = lambda testbed: testbed.has_tasks
    is_usual: Callable[[Testbed], bool] = lambda _: True


def all_parts() -> dict[str, Part]:
    names = (module.name for module in pkgutil.iter_modules(parts.__path__))
    found = (importlib.import_module(f"{parts.__name__}.{name}").PART for name in names)
    return {part.exhibit.name: part for part in sorted(found, key=lambda part: part.place)}
