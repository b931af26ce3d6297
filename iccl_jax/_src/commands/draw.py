"""Any saved result's figure, drawn again from its Dataset."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.commands import context_use
from iccl_jax._src.commands import evaluate as comparison
from iccl_jax._src.commands.catalog import STUDIES
from iccl_jax._src.harness.study import Study
from iccl_jax._src.storage import files
from iccl_jax._src.sweeps import summary

_SWEEP = Study(name="sweep", title="", caption="", draw=summary.draw, panels=summary.panels)
_OTHERS = (*comparison.SEQUENCE_STUDIES.values(), comparison.SINGLE_TASK_STUDY, *context_use.STUDIES, _SWEEP)


def draw(dataset: xr.Dataset, axes: np.ndarray = None) -> Figure:
    """Draws the figure of a `.nc` file that one of the commands wrote, and returns it.

    Args:
        dataset: From `xarray.load_dataset`.
        axes: Your own Matplotlib axes, as many as the figure has panels. By default a new figure with a legend.
    """
    studies = STUDIES | {study.name: study for study in _OTHERS}
    if not isinstance(dataset, xr.Dataset) or dataset.attrs.get("study") not in studies:
        raise InputError("dataset must be loaded from a .nc file of iccl reproduce, evaluate, sweep or llm.")
    files.require_known_version("The dataset", dataset.attrs.get("format_version"))
    study = studies[dataset.attrs["study"]]
    if axes is None:
        return study.figure(dataset)
    rows, columns = study.panels(dataset)
    if np.size(axes) != rows * columns:
        raise InputError(
            f"axes must hold this figure's {rows} by {columns} panels, as plt.subplots({rows}, {columns}) does."
        )
    study.draw(dataset, np.reshape(axes, (rows, columns)))
    return np.ravel(axes)[0].figure
