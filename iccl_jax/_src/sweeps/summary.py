"""The mean, spread, best and worst over orders, gathered chunk by chunk."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from iccl_jax._src.report import style

STATISTICS = ("mean", "std", "best", "worst")
_LABELS = {"generalization": "generalization", "forgetting": "forgetting", "final_error": "final error"}
_MAX_CURVES = 7


class Tally(NamedTuple):
    """Each field but `count` is `[metrics, learners, degrees, M, columns]`; the last column sums the positions."""

    count: Any
    mean: np.ndarray
    squares: np.ndarray
    best: np.ndarray
    worst: np.ndarray
    best_order: np.ndarray
    worst_order: np.ndarray


def tally(chunk: list[np.ndarray], first_order: int, *, by_position: bool) -> Tally:
    """`chunk` has one `[learners, orders, degrees, M, T]` array a metric."""
    totals = np.stack([np.einsum("...t->...", values, dtype=float) for values in chunk])[..., None]
    values = np.concatenate([np.stack(chunk), totals], axis=-1) if by_position else totals
    with np.errstate(invalid="ignore"):
        mean = values.mean(axis=2)
        squares = np.sum((values - mean[:, :, None]) ** 2, axis=2)
    ranks = (first_order + totals.argmin(axis=2), first_order + totals.argmax(axis=2))
    return Tally(values.shape[2], mean, squares, values.min(axis=2), values.max(axis=2), *ranks)


def merged(first: Tally | None, second: Tally) -> Tally:
    """A tie goes to `first`, which holds the earlier orders."""
    if first is None:
        return second
    count = first.count + second.count
    with np.errstate(invalid="ignore"):
        squares = (
            first.squares + second.squares + (second.mean - first.mean) ** 2 * first.count * (second.count / count)
        )
    return Tally(
        count,
        first.mean * (first.count / count) + second.mean * (second.count / count),
        squares,
        np.minimum(first.best, second.best),
        np.maximum(first.worst, second.worst),
        np.where(second.best[..., -1:] < first.best[..., -1:], second.best_order, first.best_order),
        np.where(second.worst[..., -1:] > first.worst[..., -1:], second.worst_order, first.worst_order),
    )


def statistics(found: Tally) -> dict[str, np.ndarray]:
    spread = np.where(np.isinf(found.mean), np.inf, np.sqrt(found.squares / found.count))
    return dict(zip(STATISTICS, (found.mean, spread, found.best, found.worst), strict=True))


def metrics_in(summary: xr.Dataset) -> list[str]:
    return [metric for metric in _LABELS if f"{metric}_total_mean" in summary]


def panels(summary: xr.Dataset) -> tuple[int, int]:
    return summary.sizes.get("learner", 1), len(metrics_in(summary))


def draw(summary: xr.Dataset, axes: Any) -> None:
    """Draws on `[learners, metrics]` axes, at the first value of any axis for N, noise or decay."""
    outer = [name for name in ("noise_std", "train_length", "decay") if name in summary.dims]
    part = summary.isel(dict.fromkeys(outer, 0))
    part = part if "learner" in part.dims else part.expand_dims(learner=["theory"])
    along, across = ("examples", "degrees") if part.sizes["examples"] > 1 else ("degrees", "examples")
    part, curves = (
        part.sortby(along),
        np.unique(np.linspace(0, part.sizes[across] - 1, _MAX_CURVES).round().astype(int)),
    )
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
            panel.set(xlabel=xlabel, ylabel=f"{_LABELS[metric]}, summed over tasks", title=f"{learner:.40}{fixed}")
    axes[0][0].figure.suptitle("Lines: the mean over orders. Bands: from the best order to the worst.", fontsize=10)
