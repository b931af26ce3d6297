"""A run's logs as a Dataset and as a figure."""

from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from iccl_jax._src.base.statistics import Moments
from iccl_jax._src.measure.datasets import ci95
from iccl_jax._src.report import style
from iccl_jax._src.storage import logs

_MAX_BINS = 200


def binned_loss(run: Path, bins: int = _MAX_BINS) -> xr.Dataset:
    """Returns the training loss averaged over up to `bins` equal stretches, each named by its last
    step.
    """
    log = logs.LOSS.read(run)
    groups = log.groupby(np.arange(len(log)) // max(1, -(-len(log) // bins)))
    columns = {
        "loss": groups["loss"].mean(),
        "loss_se": groups["loss"].agg(lambda losses: float(Moments.of(losses).standard_error)),
        "live_dims": groups["live_dims"].mean(),
        "points": groups["points"].mean(),
    }
    return xr.Dataset(
        {name: ("step", values.to_numpy()) for name, values in columns.items()},
        {"step": groups["step"].max().to_numpy()},
    )


def training_curves(run: Path) -> xr.Dataset:
    evaluations = logs.EVALUATION.read(run).rename(columns={"step": "evaluated_step"})
    return binned_loss(run).merge(evaluations.set_index(["evaluated_step", "examples"]).to_xarray())


def training_figure(curves: xr.Dataset, error_name: str) -> Figure:
    with style.panels(1, 2, height=3.2) as (figure, ((loss_axes, error_axes),)):
        loss_axes.plot(curves.step, curves.loss, marker="." if curves.sizes["step"] < 20 else "")
        loss_axes.set(
            xlabel="step", ylabel="loss", title="Training loss, over all points of a prompt"
        )
        for index, count in enumerate(curves.examples.values):
            curve = curves.sel(examples=count)
            look = style.look(f"after {count} examples", index)
            style.draw(
                error_axes,
                curve.evaluated_step,
                curve.error,
                ci95(curve, "error"),
                look,
                joined=True,
            )
        error_axes.set(xlabel="step", ylabel=error_name, title="Held-out prompts, at full size")
        style.log_scale(error_axes)
        style.shared_legend(figure)
    return figure
