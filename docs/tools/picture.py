"""The picture of a prompt with which the manual opens."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from iccl_jax._src.report import style

_COLORS = {"A": style.BLUE, "B": style.RED, "C": style.GREEN}
_EXAMPLES = 3
_BLOCK = 4.4


def _point(axes: Axes, x: float, task: str, *, is_query: bool) -> None:
    color = _COLORS[task]
    box = {"boxstyle": "round,pad=0,rounding_size=0.08", "edgecolor": color, "linewidth": 1.5}
    axes.add_patch(
        FancyBboxPatch((x, 0), 0.9, 0.8, facecolor="white" if is_query else color, **box)
    )
    axes.text(
        x + 0.45,
        0.4,
        "x, ?" if is_query else "x, y",
        color=color if is_query else "white",
        **_centred(11),
    )
    axes.add_patch(FancyBboxPatch((x, -0.55), 0.9, 0.4, facecolor="white", linestyle=":", **box))
    axes.text(x + 0.45, -0.36, task, color=color, **_centred(10))


def _centred(size: int) -> dict:
    return {"ha": "center", "va": "center", "fontsize": size}


def _reading(axes: Axes, x: float, title: str, meaning: str) -> None:
    axes.annotate("", (x, 0.85), (x, 1.6), arrowprops={"arrowstyle": "->"})
    axes.text(x, 2.3, title, weight="bold", **_centred(12))
    axes.text(x, 1.88, meaning, **_centred(11))


def prompt_picture() -> Figure:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    for number, task in enumerate(_COLORS):
        for place in range(_EXAMPLES + 1):
            _point(axes, number * _BLOCK + place, task, is_query=place == _EXAMPLES)
        axes.text(number * _BLOCK, 1.0, f"Task {task}'s examples", color=_COLORS[task], fontsize=11)
    own = _EXAMPLES + 0.45
    final = len(_COLORS) * _BLOCK + 0.45
    _point(axes, final - 0.45, "A", is_query=True)
    _reading(axes, own, "Generalization", "the error on A, right after its examples")
    _reading(axes, final, "Final error", "the error on A, at the end")
    axes.annotate(
        "",
        (own, 2.6),
        (final, 2.6),
        arrowprops={"arrowstyle": "<->", "connectionstyle": "bar,fraction=0.04"},
    )
    axes.text((own + final) / 2, 3.3, "Forgetting", weight="bold", **_centred(12))
    axes.text((own + final) / 2, 2.7, "how far the prediction for A has moved", **_centred(11))
    axes.text(0, -1.05, "Cue", weight="bold", fontsize=12)
    axes.text(
        0.8, -1.05, "an optional tag on every input, which says whose task it is", fontsize=11
    )
    axes.set(xlim=(-0.1, final + 1.8), ylim=(-1.25, 3.55))
    axes.set_axis_off()
    return figure
