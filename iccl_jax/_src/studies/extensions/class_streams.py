"""Split classes and permuted features on handwritten digits, for a model that has seen only
Gaussian mixtures.
"""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.datasets import along
from iccl_jax._src.measure.single_task import class_baselines
from iccl_jax._src.report import continual_table as matrices
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.continual_table import continual_table
from iccl_jax._src.report.tables import Table, mean_cell
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints, trained
from iccl_jax._src.tasks.streams import permuted_features, projected, split_classes
from iccl_jax._src.training.settings import TrainSettings

_DIMS = 8
_CLASSES = 10
_TASKS = 5


@dataclasses.dataclass(frozen=True)
class _Design:
    training: TrainSettings
    examples: int


_TRAINING = TrainSettings(
    family="mixture",
    classes=_CLASSES,
    separation=1.3,
    dims=_DIMS,
    points=104,
    change_rate=0.03,
    network="llama",
    tokens="paired",
    steps=2000,
    batch_size=32,
)
_FULL = _Design(_TRAINING, 20)
_TINY = _Design(
    dataclasses.replace(_TRAINING, points=6, layers=1, width=8, steps=1, batch_size=2), 1
)
_LEARNS = Statement(
    "learns_real_classes",
    "Pairs of digits are learned in context: after its block, a pair has under half the errors of "
    "a guess.",
    OUR_SOURCE,
)
_FORGETS = Statement(
    "forgets_real_classes",
    "Digits are forgotten: the backward transfer is negative in both streams.",
    OUR_SOURCE,
)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    pixels, digits = optional_module("sklearn.datasets", "studies").load_digits(return_X_y=True)
    xs = projected(pixels, _DIMS)
    models = {"classifier": trained(context, "classifier", design.training, 1)}
    streams = {
        "Split classes": split_classes(xs, digits),
        "Permuted features": permuted_features(
            xs, digits, num_tasks=_TASKS, seed=context.settings.seed
        ),
    }
    learners: dict[str, Learner] = {
        "classifier": models["classifier"][0],
        **class_baselines(_CLASSES),
    }
    tables = (
        continual_table(learners, tasks, design.examples, **context.settings.counts)
        for tasks in streams.values()
    )
    dataset = along(
        "stream",
        streams,
        (table.dataset.drop_dims("run").assign_attrs(names="ours") for table in tables),
    )
    return made_with(
        dataset,
        design,
        fingerprints(models) | {"digits": digest((pixels, digits.astype(np.int64)))},
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, stream in zip(axes, dataset.stream.values, strict=True):
        matrices.draw(dataset.sel(stream=stream), row[None])
        row[0].set(ylabel=f"{stream}:\nlatest task in the prompt")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    tasks = xr.DataArray(np.arange(dataset.sizes["task"]), dims="own")
    own = dataset.error_replicates.isel(blocks_seen=tasks + 1, task=tasks).mean("own")
    half_guess = (1 - 1 / _CLASSES) / 2
    return [
        *_LEARNS.judge_each(
            own,
            lambda errors: {
                f"{half_guess:g} minus the error, split classes": half_guess - errors[0]
            },
        ),
        *_FORGETS.judge_each(
            dataset.backward_transfer_replicates,
            lambda transfer: {
                f"loss, {name.lower()}": -transfer.sel(stream=name)
                for name in dataset.stream.values
            },
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    tables = {
        name: matrices.summary_table(dataset.sel(stream=name)) for name in dataset.stream.values
    }
    return [
        dataclasses.replace(table, caption=f"{name}. {table.caption}")
        for name, table in tables.items()
    ]


def _finding(dataset: xr.Dataset) -> str:
    split = dataset.sel(stream="Split classes")
    rival = split.average.drop_sel(learner="classifier").idxmin().item()
    own, theirs = (mean_cell("average", 2, learner=name)(split) for name in ("classifier", rival))
    return (
        f"A model that never saw a digit ends five pairs of them with the error rate {own}. The "
        f"best baseline, {style.look(rival).label.lower()}, has {theirs}."
    )


STUDY = Study(
    name="class_streams",
    title="Split classes and permuted features, on real digits",
    caption="The handwritten digits of Alpaydin and Kaynak (1998), as scikit-learn has them, in "
    f"their first {_DIMS} principal components. Above, each task brings the next two digits. "
    "Below, each has all ten, with the components in another order. A block has 20 examples, and "
    "a cell is the share of wrong answers. The model is one seed of a three-layer Llama, trained "
    "for 2,000 steps on sequences of Gaussian mixtures.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (dataset.sizes["stream"], dataset.sizes["learner"]),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
