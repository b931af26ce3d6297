"""The headline of Li et al. (2026), which they do not draw: the error's named parts, and the sign
of the transfer.
"""

from typing import Any

import jax
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import SymLogNorm

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.statistics import is_clearly_positive
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.studies.study import MEASURING_FLAGS, Context, Study

_PARTS = {"irreducible": style.GREY, "variance": style.SKY, "bias": style.PINK}
_MAPS = ("theory", "gpt2", "gpt2_labelled")
_FINE_STEPS = 61
_VARIANCE = Statement(
    "variance_falls", "The variance part of the error falls as M grows.", "Theorem 4.3; Table 1"
)
_BIAS = Statement(
    "bias_grows_with_angle",
    "The bias part of the error grows with the angle.",
    "Theorem 4.3; Table 1",
)
_THRESHOLD = Statement(
    "alignment_threshold",
    "The last task gains from the earlier ones only past a threshold of alignment: at the largest "
    "M its transfer changes sign with the angle.",
    "Section 4.1",
)


def _run(context: Context) -> xr.Dataset:
    setup = context.setup
    angles = context.settings.degrees
    grid = setup.examples
    coarse = sorted({grid[index] for index in (0, len(grid) // 4, len(grid) // 2, -1)})
    cells = (
        along("examples", coarse, (context.measurements.at_angle(angle, count) for count in coarse))
        for angle in angles
    )
    dataset = summarized(
        along("degrees", angles, cells)[["transfer", "generalization"]].isel(position=-1, drop=True)
    )

    def exact(angle: Any, count: Any) -> dict[str, Any]:
        tasks = setup.tasks(setup.angle_geometry, angle)
        risk = setup.layer_theory.generalization(tasks, count)
        parts = {name: getattr(risk, name)[-1] for name in _PARTS}
        return parts | {"exact_transfer": setup.layer_theory.transfer(tasks, count).total[-1]}

    fine = {
        "fine_degrees": np.linspace(angles[0], max(angles[-1], angles[0] + 1e-3), _FINE_STEPS),
        "fine_examples": np.linspace(grid[0], max(grid[-1], grid[0] + 1), _FINE_STEPS),
    }
    values = formula_jit(jax.vmap(jax.vmap(exact, (None, 0)), (0, None)))(*fine.values())
    return setup.described(
        dataset.merge(
            xr.Dataset({k: (tuple(fine), np.asarray(v)) for k, v in values.items()}, fine)
        )
    )


def _draw_parts(axes: Axes, dataset: xr.Dataset, angle: float) -> None:
    exact = dataset.interp(fine_degrees=angle)
    measured = dataset.sel(degrees=angle, learner=["attention"])
    labels = [name.capitalize() for name in _PARTS]
    axes.stackplot(
        exact.fine_examples,
        *(exact[name] for name in _PARTS),
        colors=_PARTS.values(),
        labels=labels,
    )
    plots.learners_against(
        axes, measured, "generalization", "examples", f"Last task, {angle:g} degrees"
    )


def _draw_map(axes: Axes, dataset: xr.Dataset, learner: str) -> Any:
    exact = dataset.exact_transfer
    dims = dataset.attrs["dims"]
    colors: dict[str, Any] = {"cmap": "RdBu", "norm": SymLogNorm(dims / 10, vmin=-dims, vmax=dims)}
    if learner == "theory":
        shown: Any = axes.pcolormesh(
            exact.fine_examples, exact.fine_degrees, exact, **colors, rasterized=True
        )
    else:
        cells = (
            dataset[["transfer", "transfer_se"]]
            .sel(learner=learner)
            .stack(cell=("degrees", "examples"))
        )
        shown = axes.scatter(
            cells.examples,
            cells.degrees,
            s=150,
            c=cells.transfer,
            marker="s",
            edgecolors=style.GREY,
            **colors,
        )
        for x, y, value, error in zip(
            cells.examples, cells.degrees, cells.transfer, cells.transfer_se, strict=True
        ):
            is_clear = is_clearly_positive(abs(value), error, dataset.sizes["replicate"])
            sign = ("+" if value > 0 else "-") if is_clear else "?"
            axes.text(
                x,
                y,
                sign,
                ha="center",
                va="center",
                color="white" if abs(value) > dims / 4 else "black",
            )
        axes.use_sticky_edges = False
        axes.margins(0.07)
        plots.mark_training_end(axes, dataset)
    if exact.min() < 0 < exact.max():
        axes.contour(
            exact.fine_examples, exact.fine_degrees, exact, [0], colors=style.BLACK, linewidths=1.2
        )
    axes.set(
        xlabel=plots.LABELS["examples"], ylabel="angle (degrees)", title=style.look(learner).label
    )
    axes.grid(visible=False)
    return shown


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, index in zip(axes[0], (0, dataset.sizes["degrees"] // 2, -1), strict=True):
        _draw_parts(panel, dataset, float(dataset.degrees[index]))
        panel.sharey(axes[0, 0])
    axes[0, 0].autoscale(axis="y")
    shown = [
        _draw_map(panel, dataset, learner) for panel, learner in zip(axes[1], _MAPS, strict=True)
    ]
    dims = dataset.attrs["dims"]
    ticks = [-dims, -dims / 10, 0, dims / 10, dims]
    axes[1, 0].figure.colorbar(
        shown[0], ax=axes[1, -1], label="last task's transfer (MSE)", ticks=ticks, format="%g"
    )


def _claims(dataset: xr.Dataset) -> list[Claim]:
    widest_first = dataset.bias.isel(fine_examples=-1, fine_degrees=slice(None, None, -1))
    return [
        _VARIANCE.judge(
            "theory", claims.falls(dataset.variance.isel(fine_degrees=-1), "fine_examples", "M =")
        ),
        _BIAS.judge(
            "theory",
            claims.falls(widest_first, "fine_degrees", "angle") if len(dataset.degrees) > 1 else {},
        ),
        *_THRESHOLD.judge_each(
            dataset.transfer_replicates.isel(examples=-1),
            lambda gain: {
                "gain when aligned": gain.isel(degrees=0),
                "loss when not": -gain.isel(degrees=-1),
            },
        ),
    ]


STUDY = Study(
    name="decomposition",
    title="The parts of the error, and where transfer changes sign",
    caption="Above, Theorem 4.3 for the last task; these noiseless linear tasks have no "
    "irreducible error. Below, that task's transfer: blue where the earlier tasks help, red where "
    "they hurt. The black line is the theory's zero, in every panel, and a ? marks a sign within "
    "about three standard errors of 0.",
    run=_run,
    draw=_draw,
    panels=lambda _: (2, 3),
    claims=_claims,
    flags=(*MEASURING_FLAGS, "examples", "degrees"),
)
