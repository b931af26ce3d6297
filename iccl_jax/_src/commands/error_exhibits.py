"""For `iccl evaluate`, the models' errors on one task and on task sequences."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import OBJECTIVES, in_words
from iccl_jax._src.evaluation.beside_theory import replicates, theory_like, without_heavy_tails
from iccl_jax._src.evaluation.lengths import Lengths
from iccl_jax._src.evaluation.sampling import Sampling
from iccl_jax._src.learners.baselines import least_squares
from iccl_jax._src.learners.interface import Learner, Model
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.page import Table, with_error
from iccl_jax._src.report.results import along, summarized
from iccl_jax._src.storage.models import StoredModel
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.tasks import Tasks

_ROWS = (*OBJECTIVES, "error_increase")
_MAX_PANELS = 5
_SPREADS = "Bars are one standard error over prompts. A band is one standard deviation over a group's seeds."
# Each group's name, with those of its runs, which differ only in their seed.
Groups = dict[str, list[str]]


def grouped(measured: xr.Dataset, groups: Groups) -> xr.Dataset:
    """Adds `_seed_std`, the spread over a group's runs, and `_by_run`, each run's own mean."""
    runs = [name for members in groups.values() for name in members]
    everyone = groups | {name: [name] for name in measured.learner.values if name not in runs}
    members = [measured.sel(learner=names) for names in everyone.values()]
    dataset = summarized(along("learner", list(everyone), (group.mean("learner") for group in members)))
    means = [group.mean("replicate") for group in members]
    spreads = (m.std("learner", ddof=1) if m.sizes["learner"] > 1 else m.mean("learner") * np.nan for m in means)
    by_run = measured.sel(learner=runs).mean("replicate").rename(learner="run")
    extras = {"seed_std": along("learner", list(everyone), spreads), "by_run": by_run}
    return dataset.assign({f"{name}_{end}": part[name] for end, part in extras.items() for name in measured.data_vars})


def _solvable(distribution: TaskDistribution, num_tasks: int) -> Tasks | None:
    """Returns Gaussian tasks with the same first two moments, which have the same mean errors under the layer."""
    if not distribution.is_linear or distribution.pool_size is not None:
        return None
    dims = distribution.dims or 0
    variance = distribution.sparsity / dims if distribution.family == "sparse" else distribution.task_std**2
    return prior_tasks(
        np.broadcast_to(np.array(distribution.task_mean, np.float32), (num_tasks, dims)),
        weight_covariance=variance * np.eye(dims),
        covariance=distribution.input_covariance(),
        noise_std=distribution.noise_std or 0.0,
    )


def sequence_errors(
    models: Mapping[str, Model], first: StoredModel, settings: Sampling, past_queries: str
) -> xr.Dataset:
    lengths, distribution = Lengths(settings.num_tasks, list(models.values())), first.measured_on
    counts, tasks = lengths.fitting(settings.examples), distribution.tasks(settings.num_tasks)
    solvable = _solvable(distribution, settings.num_tasks) if past_queries == "zero" else None
    learners: dict[str, Learner] = {
        **models,
        **({"least_squares": least_squares()} if past_queries == "labelled" else {}),
    }
    layer = one_layer(train_length=first.train_length)

    def at(count: int) -> xr.Dataset:
        measured = replicates(
            learners, tasks, lengths.standard_layout(count, past_queries, largest=counts[-1]), settings
        )
        if solvable is not None:
            measured = xr.concat([measured, theory_like(measured, layer, solvable, count)], "learner")
        return without_heavy_tails(measured, count, first.dims)

    return along("examples", counts, map(at, counts))


def _shown_positions(dataset: xr.Dataset) -> np.ndarray:
    return np.unique(np.linspace(0, dataset.sizes["position"] - 1, _MAX_PANELS).round().astype(int))


def _draw_sequences(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, metric in zip(axes, _ROWS, strict=True):
        plots.by_position(row, dataset.sel(position=_shown_positions(dataset)), metric, "examples")


def _cell_text(cell: xr.Dataset, metric: str) -> str:
    over_seeds = float(cell[f"{metric}_seed_std"])
    return with_error(cell[metric], cell[f"{metric}_se"]) + ("" if np.isnan(over_seeds) else f" [{over_seeds:.3f}]")


def _sequence_tables(dataset: xr.Dataset) -> list[Table]:
    largest, rows = dataset.isel(examples=-1), []
    for name in largest.learner.values:
        for position in largest.position.values:
            cell = largest.sel(learner=name, position=position)
            rows.append([style.look(str(name)).label, str(position + 1), *(_cell_text(cell, m) for m in _ROWS)])
    caption = f"At M = {largest.examples.item()}: mean ± standard error over prompts [standard deviation over seeds]"
    return [Table(caption, ["Learner", "Task", *(in_words(metric).capitalize() for metric in _ROWS)], rows)]


def _sequence_exhibit(name: str, title: str, caption: str) -> Exhibit:
    return Exhibit(
        name=name,
        title=title,
        caption=f"{caption} {_SPREADS}",
        draw=_draw_sequences,
        panels=lambda dataset: (len(_ROWS), len(_shown_positions(dataset))),
        tables=_sequence_tables,
    )


SEQUENCES = {
    "labelled": _sequence_exhibit(
        "sequences_labelled",
        "Task sequences, with true labels",
        "Every prompt draws unrelated tasks. Least squares is left out within three points of d, where its error has "
        "tails too heavy for a mean.",
    ),
    "zero": _sequence_exhibit(
        "sequences_zero",
        "Task sequences, with past queries labelled 0",
        "The layout of Li et al. (2026); a trained model reads each 0 as data. For linear tasks the line is their "
        "one-layer theory, at the N that the introduction gives.",
    ),
}
SINGLE_TASK = Exhibit(
    name="single_task",
    title="One task",
    caption=f"The error after some examples of one task, beside classical estimators. {_SPREADS}",
    draw=lambda dataset, axes: plots.single_task_curves(axes[0, 0], dataset, ""),
    panels=lambda _: (1, 1),
    tables=lambda dataset: [plots.single_task_table(dataset, "MSE ± standard error over prompts")],
)
