"""The sine benchmark of Lee, Son and Kim (2023)."""

import dataclasses
import functools

import jax
import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import summarized
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table, columns_along, mean_cell, table_of
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax.examples import sine

# Their transformer's error at 100 tasks, read from their poster's bars.
_THEIRS = 0.003
_TRAINED_TASKS = 20
_SOURCE = f"{OUR_SOURCE}, after Lee, Son and Kim (2023)"
_REACHES = Statement(
    "sine_reaches_their_error",
    f"At {_TRAINED_TASKS} tasks of the sine benchmark, the error is below {_THEIRS}, which their "
    "transformer has at 100.",
    _SOURCE,
)
_BEATS = Statement(
    "sine_beats_neighbor",
    f"At {_TRAINED_TASKS} tasks, the model beats the nearest neighbour.",
    _SOURCE,
)


@dataclasses.dataclass(frozen=True)
class _Design:
    stages: tuple[TrainSettings, ...]
    task_counts: tuple[int, ...]
    num_prompts: int


_FULL = _Design(sine.STAGES, (5, 10, _TRAINED_TASKS, 30), 4096)
_TINY = _Design((dataclasses.replace(sine.stage(2, 1, 1, 2), layers=1, width=8),), (2,), 32)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    out = context.folder / "runs" / "sine"
    found, model = sine.run(
        out, design.stages, design.task_counts, design.num_prompts, context.settings.seed
    )
    dataset = summarized(found.error_replicates.to_dataset(name="error"))
    dataset["weights"] = sum(map(np.size, jax.tree.leaves(model.params)))
    stages = tuple(dataclasses.replace(one, sampler="stream") for one in design.stages)
    return made_with(
        dataset, dataclasses.replace(design, stages=stages), fingerprints({"llama": [model]})
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    panel = axes[0, 0]
    plots.learners_against(panel, dataset, "error", "tasks")
    panel.axhline(_THEIRS, color=style.GREY, linestyle="--", label="Lee, Son and Kim, at 100 tasks")
    panel.set(xlabel="tasks in the stream", ylabel="MSE on a question", xticks=dataset.tasks)
    style.log_scale(panel)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    errors = dataset.error_replicates.sel(tasks=_TRAINED_TASKS)
    own = errors.sel(learner="llama")
    return [
        _REACHES.judge("llama", {"1 minus its share of theirs": 1 - own / _THEIRS}),
        _BEATS.judge(
            "llama",
            {
                "gain, as a share of theirs": (errors.sel(learner="nearest_neighbor") - own)
                / _THEIRS
            },
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = columns_along(dataset, "tasks", mean_cell("error", 4), "{} tasks")
    return [
        table_of(
            "MSE on a question, with its 95% interval", dataset, {"Learner": "learner"}, columns
        )
    ]


def _finding(dataset: xr.Dataset) -> str:
    def error(learner: str) -> str:
        return mean_cell("error", 4, learner=learner, tasks=_TRAINED_TASKS)(dataset)

    return (
        f"At {_TRAINED_TASKS} tasks, a Llama of {dataset.weights.item() / 1e6:.2f} million "
        f"weights has the error {error('llama')}. The nearest neighbour has "
        f"{error('nearest_neighbor')}, and a near-Bayes learner {error('near_bayes')}. The "
        "transformer of Lee, Son and Kim (2023), with 9.5 million weights, has about "
        f"{_THEIRS} at 100 tasks."
    )


STUDY = Study(
    name="sine",
    title="The sine benchmark",
    caption="Each task maps a noisy sine of 50 values to one at another phase, and has five "
    "examples. No task is named. One question follows the stream. The model is one seed of a "
    f"Llama, trained on streams of 4 tasks and then of {_TRAINED_TASKS}, so an interval covers "
    "the prompts alone.",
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
