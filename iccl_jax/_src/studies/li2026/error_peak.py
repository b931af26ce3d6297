"""Does the error peak at intermediate M (Li et al. 2026, section 5.1) sit where a prompt holds
about d points?
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import xarray as xr

from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.beside_theory import replicates
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.lengths import Lengths
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    columns_along,
    mean_cell,
    number_cell,
    table_of,
)
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.train import train


@dataclasses.dataclass(frozen=True)
class _Design:
    """The model that is trained at d = 5, and the grids of M for it and for iccl:linear."""

    training: TrainSettings
    # With M = 0 the earlier tasks still bring their queries, and that is how a fifth task at d = 5
    # gets below d points.
    grids: tuple[tuple[int, ...], ...]


# The longest prompt that is measured has 55 points, which is margin enough.
_TRAINING = TrainSettings(dims=5, points=64, margin=0, steps=3000, query_key_gain=1.0)
_FULL = _Design(_TRAINING, (tuple(range(11)), (*range(11), 13, 16, 20)))
_TINY = _Design(
    TrainSettings(dims=5, points=11, layers=1, width=8, steps=2, recipe="garg"), ((0, 1), (0, 1))
)
_TASKS = 5
_DIMS = (5, 20)
_LAYOUTS = {"gpt2": "zero", "gpt2_labelled": "labelled"}
_TESTED_POSITION = 2
_MOVES = Statement(
    "peak_moves_with_dims",
    "The error peak moves with d, as the interpolation peak of least squares does: the third "
    "task's comes at a smaller M for d = 5 than for d = 20.",
    "This project's hypothesis about section 5.1",
)


def _measure(model: TrainedModel, grid: Sequence[int], context: Context) -> xr.Dataset:
    tasks = prior_tasks(np.zeros((_TASKS, model.dims), np.float32))

    def at(count: int) -> xr.Dataset:
        layouts = {
            n: Lengths(_TASKS, [model], past).layout(count, largest=grid[-1])
            for n, past in _LAYOUTS.items()
        }
        return xr.concat(
            [replicates({n: model}, tasks, layouts[n], context.settings.counts) for n in layouts],
            "learner",
        )

    return along("examples", grid, map(at, grid))[["generalization"]]


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    models = {
        "trained at d = 5": train(context.folder / "runs" / "linear-d5", design.training),
        "iccl:linear": load_model("iccl:linear"),
    }
    parts = (
        _measure(model, grid, context)
        for model, grid in zip(models.values(), design.grids, strict=True)
    )
    fingerprints = {name: digest(model.params) for name, model in models.items()}
    return made_with(summarized(along("dims", _DIMS, parts)), design, fingerprints)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, dims in zip(axes, dataset["dims"].values, strict=True):
        plots.by_position(
            row,
            dataset.sel(dims=dims).dropna("examples"),
            "generalization",
            "examples",
            f"Task {{}}, d = {dims}",
        )
        for position, panel in enumerate(row):
            at_dims = (dims + 1) / (position + 1) - 1
            panel.axvline(
                at_dims, color=style.GREY, linestyle=":", label="d points precede the query"
            )


def _claims(dataset: xr.Dataset) -> list[Claim]:
    def moves(errors: xr.DataArray) -> claims.Contrasts:
        choice, test = claims.halves(errors.dropna("examples"))
        early, late = (choice.sel(dims=dims).idxmax("examples").item() for dims in _DIMS)
        gap = test.sel(examples=early) - test.sel(examples=late)
        return {
            f"the peak's M at d = 20 ({late}) minus that at d = 5 ({early})": float(late - early),
            f"at d = 5, M = {early} minus M = {late}": gap.sel(dims=5),
            f"at d = 20, M = {late} minus M = {early}": -gap.sel(dims=20),
        }

    return _MOVES.judge_each(
        dataset.generalization_replicates.sel(position=_TESTED_POSITION), moves
    )


def _tables(dataset: xr.Dataset) -> list[Table]:
    highest = dataset.generalization.idxmax("examples").isel(position=slice(1, None))
    points = ((highest.position + 1) * (highest + 1) - 1).to_dataset(name="points")
    columns = columns_along(points, "position", number_cell("points", "g"), "Task {}")
    caption = "Points before the query at the M of the highest error"
    return [table_of(caption, points, {"d": "dims", "Learner": "learner"}, columns)]


def _finding(dataset: xr.Dataset) -> str:
    def peak(dims: int) -> str:
        own = dataset.sel(learner="gpt2", position=_TESTED_POSITION, dims=dims)
        examples = int(own.generalization.idxmax("examples"))
        error = mean_cell("generalization", 1, examples=examples)(own)
        return f"at M = {examples} for d = {dims}, with {error}"

    return f"A GPT-2's error on the third task is highest {', and '.join(map(peak, _DIMS))}."


STUDY = Study(
    name="error_peak",
    title="Where the error peaks, at d = 5 and d = 20",
    caption="Least squares on pooled examples does worst when it has about d points. If that is "
    "what the paper's peak is, it must move with d. Above, a tiny model trained at d = 5 on 64 "
    "points for 3,000 steps; below, iccl:linear.",
    run=_run,
    draw=_draw,
    panels=lambda _: (2, _TASKS),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
