"""The two-parameter model's path over both losses, and how deep the U of its test loss is."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.report import style
from iccl_jax._src.studies.lee2025.setup import (
    DIMS,
    EXAMPLES,
    MEAN,
    MEAN_NORM,
    PRIOR,
    SETTING,
    TASK_STD,
)
from iccl_jax._src.studies.study import Context, Study
from iccl_jax._src.theory.two_parameter import best_test_time, flow, losses


def _depth(length: Array, norm: Array, spread: Array) -> Array:
    options: dict[str, Any] = {
        "mean": MEAN * norm / MEAN_NORM,
        "task_std": spread,
        "train_length": length,
    }
    theta = flow(jnp.stack([jnp.inf, best_test_time(**options)]), **options)
    return -jnp.diff(losses(theta.alpha, theta.kappa, **options).test)[0]


@formula_jit
def _arrays(grid: dict[str, Array]) -> dict[str, Array]:
    path = flow(grid["time"], **PRIOR, train_length=EXAMPLES)
    plane = losses(grid["alpha"][None], grid["kappa"][:, None], **PRIOR, train_length=EXAMPLES)
    depth = jnp.vectorize(_depth)(
        *jnp.meshgrid(grid["train_length"], grid["mean_norm"], grid["task_std"], indexing="ij")
    )
    along = losses(path.alpha, path.kappa, **PRIOR, train_length=EXAMPLES)
    return {
        "path_alpha": path.alpha,
        "path_kappa": path.kappa,
        "path_train_loss": along.train,
        "path_test_loss": along.test,
        "train_loss": plane.train,
        "test_loss": plane.test,
        "depth": depth,
    }


def _run(_: Context) -> xr.Dataset:
    grid = {
        "time": np.append(0, np.geomspace(1e-3, 5, 120)),
        "alpha": np.linspace(-1, 0.2, 41),
        "kappa": np.linspace(-1, 0.2, 41),
        "train_length": np.array([5.0, EXAMPLES, 80.0]),
        "mean_norm": np.linspace(0, 4, 21),
        "task_std": np.linspace(0, 1.5, 16),
    }
    dims = {1: ("time",), 2: ("kappa", "alpha"), 3: ("train_length", "mean_norm", "task_std")}
    return xr.Dataset(
        {name: (dims[values.ndim], np.asarray(values)) for name, values in _arrays(grid).items()},
        grid,
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    least = dataset.isel(time=int(dataset.path_test_loss.argmin("time")))
    for panel, name, color in zip(
        axes[0], ("train", "test"), (style.RED, style.BLUE), strict=False
    ):
        loss = dataset[f"{name}_loss"]
        lines = panel.contour(
            dataset.alpha,
            dataset.kappa,
            loss,
            np.round(float(loss.min()) + np.array([0.15, 0.4, 0.9, 1.8, 3.5]), 1),
            colors=color,
            linewidths=0.8,
        )
        panel.clabel(lines, fontsize=7)
        panel.plot(
            dataset.path_alpha,
            dataset.path_kappa,
            color=style.BLACK,
            label="Gradient flow from zero",
        )
        panel.plot(
            least.path_alpha, least.path_kappa, "o", color=style.BLACK, label="Its least test loss"
        )
        panel.set(
            xlabel="alpha (prior)", ylabel="kappa (context)", title=f"Contours of the {name} loss"
        )
        axes[0, 2].plot(
            dataset.time[1:],
            dataset[f"path_{name}_loss"][1:],
            color=color,
            linestyle="-" if name == "test" else "--",
            label=f"{name.capitalize()} loss",
        )
    axes[0, 2].set(xlabel="time of the flow", ylabel="MSE", title="Along the flow")
    style.log_scale(axes[0, 2], "x")
    for panel, length in zip(axes[1], dataset.train_length.values, strict=True):
        depth = dataset.depth.sel(train_length=length).clip(0)
        shown = panel.contourf(
            depth.task_std,
            depth.mean_norm,
            depth,
            np.linspace(0, np.ceil(float(dataset.depth.max())), 12),
            cmap="cividis",
        )
        panel.set(xlabel="sigma", ylabel="|mu|", title=f"Depth of the U at n = {length:g}")
    axes[1, 1].plot(TASK_STD, MEAN_NORM, "*", color="white", markersize=8)
    axes[1, 0].figure.colorbar(
        shown, ax=axes[1, -1], label="final minus least test loss", format="%.0f"
    )


STUDY = Study(
    name="loss_landscape",
    title="The two-parameter model's path, and the depth of the U",
    caption=f"All in closed form. Above, at {SETTING}: the flow first moves both parameters, and "
    "then trades the prior for the context, away from the test loss's minimum. Below, at d = "
    f"{DIMS}, what that costs; a star marks the setting above.",
    run=_run,
    draw=_draw,
    panels=lambda _: (2, 3),
)
