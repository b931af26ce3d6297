"""A sweep's figure, from its summary."""

import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import OBJECTIVES, in_words
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit

_MAX_CURVES = 7


def metrics_in(summary: xr.Dataset) -> list[str]:
    return [metric for metric in OBJECTIVES if f"{metric}_total_mean" in summary]


def panels(summary: xr.Dataset) -> tuple[int, int]:
    return summary.sizes.get("learner", 1), len(metrics_in(summary))


def draw(summary: xr.Dataset, axes: np.ndarray) -> None:
    """Draws on `[learners, metrics]` axes, at the first value of any axis for N, noise or decay."""
    outer = [name for name in ("noise_std", "train_length", "decay") if name in summary.dims]
    part = summary.isel(dict.fromkeys(outer, 0))
    part = part if "learner" in part.dims else part.expand_dims(learner=["theory"])
    along, across = ("examples", "degrees") if part.sizes["examples"] > 1 else ("degrees", "examples")
    part = part.sortby(along)
    curves = np.unique(np.linspace(0, part.sizes[across] - 1, _MAX_CURVES).round().astype(int))
    for row, learner in zip(axes, part.learner.values, strict=True):
        for panel, metric in zip(row, metrics_in(part), strict=True):
            for number, index in enumerate(curves):
                curve = part.sel(learner=learner).isel({across: index})
                value = curve[across].item()
                look = style.look(f"{value:g} degrees" if across == "degrees" else f"M = {value}", number)
                mean, best, worst = (curve[f"{metric}_total_{name}"] for name in ("mean", "best", "worst"))
                panel.plot(curve[along], mean, color=look.color, marker=look.marker, markersize=3, label=look.label)
                panel.fill_between(curve[along], best, worst, color=look.color, alpha=0.15, linewidth=0)
                style.mark_infinite(panel, curve[along], worst)
            fixed = "".join(f", {name} = {part[name].item():g}" for name in outer)
            xlabel = "M, examples a task" if along == "examples" else "angle (degrees)"
            panel.set(xlabel=xlabel, ylabel=f"{in_words(metric)}, summed over tasks", title=f"{learner:.40}{fixed}")
    axes[0][0].figure.suptitle("Lines: the mean over orders. Bands: from the best order to the worst.", fontsize=10)


EXHIBIT = Exhibit(name="sweep", title="", caption="", draw=draw, panels=panels)
