"""Any saved result's figure, drawn again from its Dataset."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.commands.evaluation_page.command import PARTS
from iccl_jax._src.llm.prompting import page
from iccl_jax._src.measure.datasets import with_seed_intervals
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.storage import files
from iccl_jax._src.studies.catalog import STUDIES
from iccl_jax._src.sweeps import figure

_EXHIBITS: dict[str, Exhibit] = {
    **STUDIES,
    **{name: part.exhibit for name, part in PARTS.items()},
    **{one.name: one for one in (figure.EXHIBIT, page.EXHIBIT)},
}


def draw(dataset: xr.Dataset, axes: Any = None) -> Figure:
    """Draws the figure of a `.nc` file that one of the commands wrote, and returns it.

    Args:
        dataset: From `xarray.load_dataset`.
        axes: Your own Matplotlib axes, one for each of the figure's panels. By default a new figure
            with a legend.

    Examples:
        >>> import importlib.resources
        >>> import xarray as xr
        >>> import iccl_jax as iccl
        >>> path = importlib.resources.files("iccl_jax") / "recorded" / "input_overlap.nc"
        >>> iccl.draw(xr.load_dataset(path)).savefig("overlap.png")
    """
    if not isinstance(dataset, xr.Dataset) or dataset.attrs.get("study") not in _EXHIBITS:
        raise InputError(
            "dataset must be loaded from a .nc file of iccl reproduce, evaluate, sweep, llm or "
            "prompt."
        )
    files.require_known_version("The dataset", dataset.attrs.get("format_version"))
    study = _EXHIBITS[dataset.attrs["study"]]
    dataset = with_seed_intervals(dataset)
    if axes is None:
        return study.figure(dataset)
    rows, columns = study.panels(dataset)
    if np.size(axes) < rows * columns:
        raise InputError(
            f"axes must hold this figure's {rows} by {columns} panels, as plt.subplots({rows}, "
            f"{columns}) does."
        )
    study.draw(dataset, np.ravel(axes)[: rows * columns].reshape(rows, columns))
    for spare in np.ravel(axes)[rows * columns :]:
        spare.set_axis_off()
    return np.ravel(axes)[0].figure
