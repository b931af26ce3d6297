"""Does a GPT-2 pass through the one-layer theory on its way to least squares?"""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.measure.datasets import along, ci95
from iccl_jax._src.measure.resemblance import FIT_THRESHOLD, NONE_FITS, distances, nearest
from iccl_jax._src.report import claims, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    columns_along,
    table_of,
)
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.training.loop import trajectories
from iccl_jax._src.training.settings import TrainSettings


@dataclasses.dataclass(frozen=True)
class _Design:
    training: TrainSettings
    runs: int
    measured_steps: tuple[int, ...]
    num_prompts: int


_FULL = _Design(
    TrainSettings(dims=5, points=31, steps=1200, query_key_gain=1.0),
    runs=5,
    measured_steps=(30, 60, 100, 140, 190, 250, 350, 500, 800, 1200),
    num_prompts=512,
)
_TINY = _Design(
    TrainSettings(dims=5, points=31, layers=1, width=8, steps=2, recipe="garg"), 1, (1, 2), 32
)
_TASKS = 3
_EXAMPLES = 9
_SHOWN = ("attention", "gradient_descent_2", "gradient_descent_4", "ridge", "least_squares")
_PASSES = Statement(
    "passes_through_one_layer",
    "A GPT-2 is at some step nearer to the one-layer theory than to least squares, and within the "
    "threshold of a fit.",
    OUR_SOURCE,
)
_ENDS = Statement(
    "ends_near_least_squares",
    "A GPT-2 ends nearer to least squares than to the one-layer theory.",
    OUR_SOURCE,
)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    seed = context.settings.seed
    steps = design.measured_steps
    seeds = [derived_seed(seed, Stream.RUNS, run) for run in range(design.runs)]
    models = {
        f"seed {one}, step {step}": model
        for one, step, model in trajectories(design.training, seeds, steps)
    }
    tasks = prior_tasks(np.zeros((_TASKS, 5), np.float32))
    layout = sequence_layout(_TASKS, _EXAMPLES, past_queries="labelled")
    found = distances(models, tasks, layout, num_prompts=design.num_prompts, seed=seed)
    names = np.array([[f"seed {one}, step {step}" for step in steps] for one in seeds])
    runs = (
        found.sel(model=own).rename(model="step").assign_coords(step=list(steps)) for own in names
    )
    fingerprints = {str(name): digest(models[name].params) for name in names[:, -1]}
    return made_with(along("run", range(design.runs), runs), design, fingerprints)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, run in zip(axes[0], dataset.run.values, strict=True):
        for name in _SHOWN:
            curve = dataset.sel(run=run, learner=name)
            style.draw(
                panel, curve.step, curve.share, ci95(curve, "share"), style.look(name), joined=True
            )
        panel.axhline(
            FIT_THRESHOLD, color=style.GREY, linestyle="--", linewidth=1, label="Counts as a fit"
        )
        panel.set(
            xlabel="training step",
            ylabel="squared difference / squared prediction" if run == 0 else "",
            title=f"Seed {run + 1}",
            ylim=(0, 0.8),
        )
        style.log_scale(panel, "x")
        style.mark_clipped(panel)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    shares = dataset.share_replicates.rename(run="seed")
    layer = shares.sel(learner="attention")
    fitted = shares.sel(learner="least_squares")
    at = {"step": claims.chosen_by_others(fitted.clip(max=FIT_THRESHOLD) - layer, "step")}
    passes = {"lead": (fitted - layer)[at], "threshold minus share": FIT_THRESHOLD - layer[at]}
    return [
        _PASSES.judge("single_task", passes),
        _ENDS.judge("single_task", {"lead": (layer - fitted).isel(step=-1)}),
    ]


def _nearest_learner(part: xr.Dataset) -> str:
    name = nearest(part)
    return (
        f"{'None fits' if name == NONE_FITS else style.look(name).label} "
        f"({float(part.share.min()):.3f})"
    )


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = columns_along(
        dataset.assign_coords(run=dataset.run + 1), "run", _nearest_learner, "Seed {}"
    )
    return [
        table_of(
            "The nearest of nine tuned learners (and its share)", dataset, {"Step": "step"}, columns
        )
    ]


STUDY = Study(
    name="resemblance",
    title="Which learner a GPT-2 resembles, over its training",
    caption="A tiny GPT-2 is trained on single tasks at d = 5 and 31 points. At each checkpoint "
    "its predictions on three tasks of 9 examples are compared with each classical learner's, as "
    "Akyürek et al. (2023) do, with every parameter tuned on other prompts.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (1, dataset.sizes["run"]),
    claims=_claims,
    tables=_tables,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
