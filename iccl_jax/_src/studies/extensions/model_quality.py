"""How near each shipped model comes to the best classical estimator of its family."""

import numpy as np
import xarray as xr

from iccl_jax._src.measure import single_task
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.report import plots
from iccl_jax._src.report.tables import Table
from iccl_jax._src.storage.models import open_model
from iccl_jax._src.studies.study import Context, Study

_FAMILIES = ("linear", "sparse", "relu")


def _run(context: Context) -> xr.Dataset:
    def measure(family: str) -> xr.Dataset:
        stored = open_model(f"iccl:{family}")
        errors = single_task.single_task_errors(
            {"gpt2_labelled": stored.model}, stored.measured_on, context.settings.counts
        )
        return errors.to_dataset()

    dataset = summarized(along("family", _FAMILIES, map(measure, _FAMILIES)))
    return dataset.sortby(dataset.learner != "gpt2_labelled")


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, family in zip(axes[0], _FAMILIES, strict=True):
        plots.single_task_curves(panel, dataset.sel(family=family), f"iccl:{family}")


def _tables(dataset: xr.Dataset) -> list[Table]:
    return [
        plots.single_task_table(dataset.sel(family=name), f"MSE of iccl:{name}")
        for name in _FAMILIES
    ]


STUDY = Study(
    name="model_quality",
    title="How well the shipped models learn a single task",
    caption="Each tiny model at d = 20, on a task of its family, beside classical estimators on "
    "the same prompts. Lasso has the penalty 0.01. The arc-cosine kernel is the ReLU family's own "
    "covariance.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, len(_FAMILIES)),
    tables=_tables,
    flags=("num_prompts", "num_probes", "seed"),
)
