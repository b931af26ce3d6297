"""How near each shipped model comes to the best classical estimator of its family."""

from typing import Any

import xarray as xr

from iccl_jax._src.evaluation import single_task
from iccl_jax._src.report.page import Table
from iccl_jax._src.report.results import summarized
from iccl_jax._src.report.study import Study
from iccl_jax._src.storage.models import open_model
from iccl_jax._src.studies.li2026.setup import Bench, along

_FAMILIES = ("linear", "sparse", "relu")


def _run(bench: Bench) -> xr.Dataset:
    def measure(family: str) -> xr.Dataset:
        stored = open_model(f"iccl:{family}")
        errors = single_task.single_task_errors({"gpt2_labelled": stored.model}, stored.distribution, bench.settings)
        return errors.to_dataset()

    dataset = summarized(along("family", _FAMILIES, map(measure, _FAMILIES)))
    return dataset.sortby(dataset.learner != "gpt2_labelled")


def _draw(dataset: xr.Dataset, axes: Any) -> None:
    for panel, family in zip(axes[0], _FAMILIES, strict=True):
        single_task.draw_curves(panel, dataset.sel(family=family), f"iccl:{family}")


def _tables(dataset: xr.Dataset) -> list[Table]:
    return [single_task.curve_table(dataset.sel(family=name), f"MSE of iccl:{name}") for name in _FAMILIES]


STUDY = Study(
    name="model_quality",
    title="How well the shipped models learn a single task",
    caption="Each tiny model at d = 20, on a task of its family, beside classical estimators on the same prompts. "
    "Lasso has the penalty 0.01. The arc-cosine kernel is the ReLU family's own covariance.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, len(_FAMILIES)),
    tables=_tables,
    flags=("num_prompts", "num_probes", "seed"),
)
