"""One look for every figure: a colour, a marker and a name for each learner."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from iccl_jax._src.storage import files

# The palette of Okabe and Ito (2008), which colour-blind readers can tell apart.
BLACK, ORANGE, SKY, GREEN, BLUE, RED, PINK = (
    "#000000",
    "#E69F00",
    "#56B4E9",
    "#009E73",
    "#0072B2",
    "#D55E00",
    "#CC79A7",
)
PALETTE = (RED, BLUE, ORANGE, PINK, SKY, GREEN, BLACK)
# Further ones, from Tol's (2021) muted scheme.
WINE, INDIGO, OLIVE = "#882255", "#332288", "#999933"
# For users' models, which often stand beside the baselines, and so take none of their usual
# colours.
_SPARE = (RED, INDIGO, ORANGE, WINE, OLIVE)
MARKERS = "os^DvPX"
GREY, LIGHT_GREY = "#767676", "#C8C8C8"
_LEGEND_CHARACTERS = 150
_DOTS_AN_INCH = 130


class Look(NamedTuple):
    label: str
    color: str
    marker: str


LEARNERS = {
    "theory": Look("One-layer theory", BLACK, ""),
    "attention": Look("Simulated attention layer", BLUE, "o"),
    "gpt2": Look("GPT-2, past queries labelled 0 (paper)", RED, "s"),
    "gpt2_labelled": Look("GPT-2, true labels", ORANGE, "^"),
    "least_squares": Look("Least squares, true labels", GREEN, "D"),
    "gpt2_short": Look("GPT-2 trained on 41 points, paper's layout", PINK, "v"),
    "gpt2_standard": Look("Standard GPT-2, paper's layout", PINK, "v"),
    "printed": Look("Printed in the paper", GREY, "X"),
    "averaging": Look("Averaging", SKY, "P"),
    "ridge": Look("Ridge", PINK, "v"),
    "lasso": Look("Lasso", SKY, "X"),
    "nearest_neighbors": Look("3 nearest neighbours", GREY, "P"),
    "two_parameter": Look("Two-parameter model", SKY, "o"),
    "full_layer": Look("Full linear attention layer", BLUE, "D"),
    "gpt2_noncentral": Look("GPT-2 trained on noncentral tasks", RED, "s"),
    "single_task": Look("GPT-2 trained on single tasks", ORANGE, "^"),
    "task_sequences": Look("GPT-2 trained on task sequences", RED, "*"),
    "decayed_attention": Look("Linear attention with decay", SKY, "o"),
    "delta_rule": Look("Delta rule", GREY, "<"),
    "recursive_least_squares": Look("Recursive least squares", PINK, ">"),
    "change_point": Look("Bayes, change points", BLACK, "X"),
    "gradient_descent_2": Look("2 gradient steps", ORANGE, "1"),
    "gradient_descent_4": Look("4 gradient steps", RED, "2"),
    "unhedged": Look("Bayes, told of no change at the query", BLACK, "+"),
    "oracle": Look("Limit: ridge on the asked task alone", GREEN, "*"),
    "best_weights": Look("Limit: one layer's best token weights", BLUE, "*"),
    "floor": Look("Limit: final error without a cue", BLACK, ""),
    "one_layer": Look("One-layer theory", BLACK, "o"),
    "one_layer_fitted": Look("One-layer theory, best-fitting N", GREY, "+"),
    "pooled_least_squares": Look("Least-squares theory", GREEN, "D"),
    "kernel": Look("Calibrated kernel", PINK, "s"),
    "surrogate": Look("Surrogate", RED, "^"),
    "delta_layer": Look("Delta-rule theory", SKY, "<"),
    "predict_zero": Look("Predicting 0", GREY, ""),
    "logistic_regression": Look("Logistic regression", GREEN, "D"),
    "nearest_mean": Look("Nearest mean", SKY, "P"),
    "neighbor_votes": Look("3 nearest neighbours", GREY, "P"),
    "cued_ridge": Look("Limit: ridge on the asked cue's points", GREEN, "*"),
    "ridge_by_cue": Look("Ridge on the asked cue's points", GREEN, "*"),
    "cued_attention": Look("Linear attention with cues", BLUE, "X"),
    "cued": Look("Llama trained with cues", WINE, "D"),
    "classifier": Look("Llama trained on Gaussian mixtures", WINE, "o"),
    "gpt2_paired": Look("GPT-2", RED, "s"),
    "llama": Look("Llama", WINE, "o"),
    "mamba2": Look("Mamba-2", ORANGE, "v"),
    "gated_deltanet": Look("Gated DeltaNet", BLUE, "^"),
    "gated_deltanet_small": Look("Gated DeltaNet, small state", SKY, "<"),
    "one_layer_deltanet": Look("Gated DeltaNet, one layer", INDIGO, "P"),
    "hybrid": Look("Gated DeltaNet, small state, one attention layer", PINK, "P"),
    "standard_inputs": Look("Llama trained on standard inputs", WINE, "o"),
    "varied_inputs": Look("Llama trained on varied inputs", BLUE, "s"),
    "one_chain": Look("Llama trained on one chain", ORANGE, "^"),
    "changing_chains": Look("Llama trained on changing chains", RED, "*"),
    "chain_bayes": Look("Bayes learner for one chain", BLACK, "X"),
    "nearest_neighbor": Look("Nearest neighbour, rescaled", GREY, "P"),
    "near_bayes": Look("Near-Bayes learner", BLACK, "X"),
    "discrete_bayes": Look("Bayes learner for the pool", BLACK, "X"),
    "recall_filter": Look("Bayes, tasks that return", GREEN, "*"),
    "recall": Look("iccl:recall", WINE, "D"),
    "relu_kernel": Look("Arc-cosine kernel regression", BLACK, "*"),
}

_RC: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    # A fixed height saves measuring every axis for it, at each pass.
    "axes.titley": 1.0,
    "axes.prop_cycle": cycler(color=PALETTE),
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 9,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,
    # Users' names for models and tasks are text, never mathtext.
    "text.parse_math": False,
}


def look(learner: str, index: int = 0) -> Look:
    """Returns a known learner's look, or else the `index`-th spare one."""
    return LEARNERS.get(learner) or spare_look(learner, index)


def spare_look(label: str, index: int) -> Look:
    """No two of the first 49 have both colour and marker in common."""
    return Look(
        label,
        PALETTE[index % len(PALETTE)],
        MARKERS[(index + index // len(PALETTE)) % len(MARKERS)],
    )


def _without_folders(name: str) -> str:
    return re.sub(r"[^\s,]*[/\\](?=[^\s,])", "", name)


def looks(learners: Iterable[str]) -> dict[str, Look]:
    """Returns the looks of one figure's learners.

    Users' models lose their folders, where that leaves them apart.

    Their colours follow their order among themselves, so they are the same in every figure of a
    page.
    """
    names = list(map(str, learners))
    own = [name for name in names if name not in LEARNERS]
    short = list(map(_without_folders, own))
    spare = {
        name: Look(
            label if short.count(label) == 1 else name,
            _SPARE[n % len(_SPARE)],
            MARKERS[n % len(MARKERS)],
        )
        for n, (name, label) in enumerate(zip(own, short, strict=True))
    }
    return {name: LEARNERS.get(name) or spare[name] for name in names}


@contextlib.contextmanager
def panels(
    rows: int, columns: int, *, height: float = 2.7, width: float = 11, **shared: Any
) -> Iterator[tuple[Figure, Any]]:
    """Yields a figure and its `[rows, columns]` axes, with the style in force."""
    with mpl.rc_context(_RC):
        figure = Figure(figsize=(width, height * rows + 0.5), layout="constrained")
        yield figure, figure.subplots(rows, columns, squeeze=False, **shared)


def log_scale(axes: Axes, which: str = "y") -> None:
    """Makes an axis logarithmic, with plain numbers for ticks."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    low, high = axis.get_view_interval()
    is_narrow = high / low < 30
    axis.set_minor_formatter(lambda x, _: f"{x:g}" if is_narrow and f"{x:e}"[0] in "235" else "")


def draw(
    axes: Axes, x: Any, values: Any, half_widths: Any, style: Look, *, joined: bool = True
) -> None:
    """Draws an exact value as a line, and a measurement as joined points with bars of their 95%
    intervals.
    """
    mark_infinite(axes, x, values)
    if not np.isfinite(values).any():
        return
    if not style.marker:
        line = ":" if style.color == GREY else "-"
        axes.plot(x, values, line, color=style.color, label=style.label, linewidth=1.4, zorder=3)
        return
    line = "-" if joined else ""
    axes.errorbar(
        x,
        values,
        half_widths,
        fmt=style.marker + line,
        color=style.color,
        label=style.label,
        linewidth=0.9,
    )


def draw_band(axes: Axes, x: Any, values: Any, half_widths: Any, style: Look) -> None:
    """Draws a measurement of many points as a line, with a band of its 95% interval."""
    every = max(1, len(x) // 12)
    axes.plot(
        x,
        values,
        color=style.color,
        marker=style.marker,
        markevery=every,
        label=style.label,
        linewidth=1.1,
    )
    axes.fill_between(
        x, values - half_widths, values + half_widths, color=style.color, alpha=0.18, linewidth=0
    )


def mark_clipped(axes: Axes) -> None:
    """Puts an arrow at the top of the panel for each measurement above it."""
    top = axes.get_ylim()[1]
    lines = [container[0] for container in axes.containers]
    for line in lines + [
        line for line in axes.lines if line.get_label() == LEARNERS["theory"].label
    ]:
        x, y = np.transpose(line.get_xydata())
        if (y > top).any():
            arrows: dict[str, Any] = {"marker": 6, "linestyle": "", "color": line.get_color()}
            axes.plot(x[y > top], np.full((y > top).sum(), top), clip_on=False, **arrows)
            axes.plot([], [], color=GREY, label="Above the scale", marker=6, linestyle="")


def mark_infinite(axes: Axes, x: Any, values: Any) -> None:
    """Marks the places where a value is infinite, which a line would skip as it does a
    missing one.
    """
    for place in np.asarray(x)[np.isinf(values)]:
        axes.axvline(place, color=GREY, linestyle="-.", linewidth=1, label="Infinite error")


def without_legend(axes: Axes) -> None:
    """Keeps a panel's lines out of the shared legend."""
    for handle in axes.get_legend_handles_labels()[0]:
        handle.set_label("_")


def own_legend(axes: Axes) -> None:
    """Gives a panel a legend of its own above it, in place of its part in the shared one."""
    entries = {
        label: handle
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        if label.strip()
    }
    if entries:
        axes.legend(
            entries.values(),
            entries.keys(),
            fontsize=8,
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
        )
    without_legend(axes)


def shared_legend(figure: Figure) -> None:
    """Puts one legend under all panels, with each label once."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        widths = [len(label) + 8 for label in entries]
        columns = (
            len(entries)
            if sum(widths) <= _LEGEND_CHARACTERS
            else max(1, _LEGEND_CHARACTERS // max(widths))
        )
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)


def save_figure(figure: Figure, stem: Path, formats: Sequence[str] = ("png", "pdf")) -> None:
    """Fixes the figure's layout, which takes longer than drawing does, and saves it in
    each format.
    """
    with mpl.rc_context(_RC):
        figure.set_dpi(_DOTS_AN_INCH)
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        for extension in formats:
            with files.atomic(stem.with_name(f"{stem.name}.{extension}")) as scratch:
                figure.savefig(scratch, dpi=_DOTS_AN_INCH)
