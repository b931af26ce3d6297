"""A sweep's figure, from its summary."""

import matplotlib as mpl
import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import OBJECTIVES, in_words
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit

_MAX_CURVES = 5
# The first two of these that vary make the figure: one runs along it, and one has a curve for each
# value.
_AXES = (
    "input_overlap",
    "cue_overlap",
    "rate",
    "examples",
    "degrees",
    "decay",
    "train_length",
    "noise_std",
)
_VALUE_LABELS = {"degrees": "{:g} degrees", "examples": "M = {:g}", "train_length": "N = {:g}"}


def metrics_in(summary: xr.Dataset) -> list[str]:
    return [metric for metric in OBJECTIVES if f"{metric}_total_mean" in summary]


def panels(summary: xr.Dataset) -> tuple[int, int]:
    return summary.sizes.get("learner", 1), len(metrics_in(summary))


def _value_label(name: str, value: float) -> str:
    return _VALUE_LABELS.get(name, f"{in_words(name)} {{:g}}").format(value)


def draw(summary: xr.Dataset, axes: np.ndarray) -> None:
    """Draws on `[learners, metrics]` axes.

    Further axes keep their first value, but M and the angle their last.
    """
    own = [str(name) for name in summary.dims if name not in (*_AXES, "learner", "position")]
    varied = [*own, *(name for name in _AXES if name in summary.dims)]
    along, across, *others = sorted(varied, key=lambda name: summary.sizes[name] == 1)
    part = summary.isel(
        {name: -1 if name in ("examples", "degrees") else 0 for name in others}
    ).sortby(along)
    part = part if "learner" in part.dims else part.expand_dims(learner=["theory"])
    curves = np.unique(np.linspace(0, part.sizes[across] - 1, _MAX_CURVES).round().astype(int))
    colors = mpl.colormaps["viridis"](np.linspace(0, 0.85, len(curves)))
    fixed = "".join(f", {_value_label(name, part[name].item())}" for name in others)
    looks = style.looks(part.learner.values)
    for row, learner in zip(axes, part.learner.values, strict=True):
        for panel, metric in zip(row, metrics_in(part), strict=True):
            for color, marker, index in zip(colors, style.MARKERS, curves, strict=False):
                curve = part.sel(learner=learner).isel({across: index})
                mean, best, worst = (
                    curve[f"{metric}_total_{name}"] for name in ("mean", "best", "worst")
                )
                label = _value_label(across, curve[across].item())
                panel.plot(
                    curve[along], mean, color=color, marker=marker, markersize=3, label=label
                )
                panel.plot(
                    curve[along],
                    np.transpose([best, worst]),
                    color=color,
                    linewidth=0.7,
                    linestyle=":",
                )
                style.mark_infinite(panel, curve[along], worst)
            title = "Predicted" if learner == "theory" else f"{looks[learner].label:.40}"
            panel.set(xlabel=plots.LABELS.get(along, in_words(along)), title=title + fixed)
            panel.set(ylabel=f"{in_words(metric)}, summed over tasks")
    axes[0][0].plot(
        [],
        [],
        color=style.GREY,
        linewidth=0.9,
        linestyle=":",
        label="Best and worst order; solid: the mean over all orders",
    )


EXHIBIT = Exhibit(name="sweep", title="", caption="", draw=draw, panels=panels)
