"""The threshold of task diversity (Raventós et al. 2023), at a small d."""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import summarized
from iccl_jax._src.measure.groups import seeds_of
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table, columns_along, mean_cell, table_of
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import group_fingerprints, seeds_for
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax.examples import diversity

_SOURCE = f"{OUR_SOURCE}, after Raventós et al. (2023)"
_FEW = Statement(
    "small_pool_gives_discrete_bayes",
    "After training on the smallest pool, the error on new tasks is nearer to the discrete Bayes "
    "learner's than to ridge's.",
    _SOURCE,
)
_MANY = Statement(
    "large_pool_gives_ridge",
    "After training on the largest pool, a model beats that pool's Bayes learner on new tasks, "
    "and is nearer to ridge.",
    _SOURCE,
)


@dataclasses.dataclass(frozen=True)
class _Design:
    training: TrainSettings
    pool_sizes: tuple[int, ...]
    seeds: int
    num_prompts: int


_FULL = _Design(diversity.TRAINING, (4, 16, 64, 256, 1024), 5, 4096)
_TINY = _Design(
    dataclasses.replace(diversity.TRAINING, layers=1, width=8, steps=1, batch_size=2), (2,), 1, 32
)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    out = context.folder / "runs" / "diversity"
    seeds = seeds_for(context, design.seeds)
    found, cells = diversity.run(out, design.training, design.pool_sizes, seeds, design.num_prompts)
    references = found.error_replicates.drop_sel(learner="llama").expand_dims(seed=design.seeds)
    errors = xr.concat(
        [seeds_of(found, "error", "llama").expand_dims(learner=["llama"]), references], "learner"
    )
    return made_with(
        summarized(errors.mean("position").to_dataset(name="error")),
        design,
        group_fingerprints(cells),
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    panel = axes[0, 0]
    plots.learners_against(panel, dataset, "error", "pool_size")
    panel.set(xlabel="tasks in the training pool", ylabel="MSE on new tasks")
    style.log_scale(panel, "x")
    panel.set_xticks(dataset.pool_size)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    model, bayes, ridge = (
        dataset.error_replicates.sel(learner=name) for name in ("llama", "discrete_bayes", "ridge")
    )
    above_halfway = model - (bayes + ridge) / 2
    return [
        _FEW.judge("llama", {"its error minus halfway": above_halfway.isel(pool_size=0)}),
        _MANY.judge("llama", {"halfway minus its error": -above_halfway.isel(pool_size=-1)}),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    caption = "MSE on new tasks, with 95% intervals over seeds and prompts"
    return [
        table_of(
            caption,
            dataset,
            {"Pool": "pool_size"},
            columns_along(dataset, "learner", mean_cell("error")),
        )
    ]


def _finding(dataset: xr.Dataset) -> str:
    def at(place: int) -> str:
        own = dataset.isel(pool_size=place)
        model, bayes = (
            mean_cell("error", 2, learner=name)(own) for name in ("llama", "discrete_bayes")
        )
        return (
            f"{own.pool_size.item():,} tasks it has {model}, and that pool's Bayes learner {bayes}"
        )

    ridge = mean_cell("error", 2, learner="ridge")(dataset.isel(pool_size=0))
    return (
        f"On new tasks ridge has the error {ridge}. After a model is trained on {at(0)}. After "
        f"{at(-1)}."
    )


STUDY = Study(
    name="diversity",
    title="How many training tasks does it take to learn new ones?",
    caption=f"Llamas of three layers are trained for {_FULL.training.steps:,} steps in five "
    f"seeds, on one pool of linear tasks at d = {diversity.DIMS} with the noise "
    f"{diversity.NOISE}. The error is the mean over the 9 points of a task from outside the pool. "
    "The discrete Bayes learner is the best for the pool, and ridge for all tasks. The seeds "
    "share their pool, and longer training may move the threshold.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 1),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
