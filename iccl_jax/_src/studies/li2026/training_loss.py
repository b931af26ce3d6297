"""Figure 4 of Li et al. (2026), from the logs of the shipped models."""

import numpy as np
import xarray as xr

from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.report import claims, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.storage import logs
from iccl_jax._src.storage.models import model_folder
from iccl_jax._src.studies.study import Context, Study
from iccl_jax._src.training.curves import binned_loss

_MODELS = ("iccl:linear", "iccl:sparse", "iccl:sparse-41", "iccl:relu")
_BINS = 80
_FINAL_STEPS = 8 * REPLICATES
_SHAPE = Statement(
    "curriculum_loss_falls_then_rises",
    "Under the curriculum the training loss first falls, and then rises as the prompts grow.",
    "Remark A.3; Figure 4",
)
_STABLE = Statement(
    "final_loss_ignores_length",
    "Past a threshold, the final loss does not depend on the prompts' length; here, the sparse "
    "models trained to 41 and to 128 points end within 10% on 41 points.",
    "Remark A.3",
)


def _read(name: str) -> xr.Dataset:
    log = logs.LOSS.read(model_folder(name))
    first, last = (
        log[log.live_dims == dims] for dims in (log.live_dims.min(), log.live_dims.max())
    )
    short = last.loss[last.points == last.points.min()].to_numpy()
    windows = {
        "start": first.loss.to_numpy()[:REPLICATES],
        "first stage's end": first.loss.to_numpy()[-REPLICATES:],
        "last stage's start": short[:REPLICATES],
        "end": short[-_FINAL_STEPS:].reshape(-1, REPLICATES).mean(axis=0),
    }
    stretches = xr.Dataset(
        {"window_loss": (("window", "replicate"), np.stack(list(windows.values())))},
        {"window": list(windows)},
    )
    curve = binned_loss(model_folder(name), _BINS)
    return summarized(stretches).merge(
        curve.assign_coords(bin=("step", np.arange(len(curve.step))))
        .swap_dims(step="bin")
        .reset_coords()
    )


def _run(_: Context) -> xr.Dataset:
    return along("learner", _MODELS, map(_read, _MODELS))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, name in zip(axes[0], _MODELS, strict=True):
        curve = dataset.sel(learner=name)
        panel.plot(curve.step, curve.loss, color=style.RED, label="Training loss")
        growing = curve.step.where(curve.live_dims < curve.live_dims.max()).max()
        panel.axvspan(
            0,
            float(growing),
            color=style.GREY,
            alpha=0.15,
            label="Dimensions and points still grow",
        )
        panel.set(xlabel="step", ylabel="MSE over all points", title=name, ylim=(0, None))


def _claims(dataset: xr.Dataset) -> list[Claim]:
    def dip(loss: xr.DataArray) -> claims.Contrasts:
        low = loss.sel(window="first stage's end")
        return {
            "fall": loss.sel(window="start") - low,
            "rise": loss.sel(window="last stage's start") - low,
        }

    end = dataset.window_loss_replicates.sel(window="end")
    contrasts, miss = claims.within(
        end.sel(learner="iccl:sparse-41"), end.sel(learner="iccl:sparse"), 0.1
    )
    return [
        *_SHAPE.judge_each(dataset.window_loss_replicates, dip),
        _STABLE.judge("iccl:sparse", contrasts, **miss),
    ]


STUDY = Study(
    name="training_loss",
    title="Training loss (Figure 4)",
    caption="The logs of the shipped models, under the fast recipe: thousands of steps, where the "
    "paper takes 500,000. The curriculum adds dimensions together with points. For linear and "
    "ReLU tasks that raises the labels' variance, so a rising loss need not mean that more "
    "examples hurt. The loss includes the first points of a prompt, which no learner can predict.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, len(_MODELS)),
    claims=_claims,
)
