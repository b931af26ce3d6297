"""Task sequences against the number of examples, which two parts show in a layout each."""

import dataclasses

import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import ACCURACIES, LABEL_ERRORS, OBJECTIVES, in_words
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.learners.baselines import predict_zero
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure import heavy_tails
from iccl_jax._src.measure.beside_theory import replicates, theory_like
from iccl_jax._src.measure.datasets import along, noted
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import (
    Table,
    mean_cell,
    table_of,
)


def sequence_errors(
    testbed: Testbed, baselines: dict[str, Learner], past_queries: str
) -> xr.Dataset:
    lengths = dataclasses.replace(testbed.lengths, past_queries=past_queries)
    examples = lengths.fitting(testbed.examples)
    theory = testbed.theory(past_queries)
    learners: dict[str, Learner] = {**testbed.named_models, **baselines}
    if not testbed.classes:
        learners["predict_zero"] = predict_zero()

    def at(count: int) -> xr.Dataset:
        layout = lengths.standard_layout(count, largest=examples[-1])
        parts = [
            replicates(own, tasks, layout, testbed.counts)
            for own, tasks in testbed.by_cues(learners)
        ]
        measured = xr.concat(parts, "learner").sel(learner=list(learners))
        return (
            xr.concat([measured, theory_like(measured, *theory, count)], "learner")
            if theory
            else measured
        )

    dataset = grouped(along("examples", examples, map(at, examples)), testbed.groups)
    dataset = dataset.assign_coords(
        past_queries=("learner", [past_queries] * dataset.sizes["learner"])
    )
    if testbed.task_names:
        dataset = dataset.assign_coords(task_name=("position", list(testbed.task_names)))
    dataset = dataset.assign_attrs(
        most_trained_examples=lengths.most_trained_examples, loss=testbed.loss_name
    )
    gaps = [] if np.isfinite(dataset.generalization).all() else [heavy_tails.EXPLANATION]
    return noted(dataset, *lengths.notes(testbed.examples), *gaps)


def _task_name(dataset: xr.Dataset) -> str:
    return str(
        dataset.task_name.item() if "task_name" in dataset.coords else dataset.position.item() + 1
    )


def _metrics(dataset: xr.Dataset) -> tuple[str, ...]:
    return (
        (*ACCURACIES, *LABEL_ERRORS)
        if "accuracy" in dataset
        else ("generalization", "final_error", "forgetting")
    )


def _shown_positions(dataset: xr.Dataset) -> list[int]:
    return sorted({0, dataset.sizes["position"] - 1})


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, position in zip(axes, _shown_positions(dataset), strict=True):
        own = dataset.isel(position=position)
        title = f"Task {_task_name(own):.25}, the {'last' if position else 'first'}"
        for panel, metric in zip(row, _metrics(dataset), strict=True):
            plots.learners_against(panel, own, metric, "examples", title)
            panel.set(
                ylabel=plots.axis_label(dataset, metric),
                ylim=(0, 1 if metric in ACCURACIES else None),
            )
            # A few wild points must not flatten all others.
            typical = float(own[metric].where(np.isfinite(own[metric]), 0).median("examples").max())
            if typical < 1e-9:
                panel.set_ylim(-0.05, 1)
            elif metric not in ACCURACIES and 2.5 * typical < panel.get_ylim()[1]:
                panel.set_ylim(0, 2.5 * typical)
                style.mark_clipped(panel)


def _tables(dataset: xr.Dataset) -> list[Table]:
    largest = dataset.isel(examples=-1)
    metrics = _metrics(dataset) if "accuracy" in dataset else (*OBJECTIVES, "error_increase")
    columns = {in_words(metric).capitalize(): mean_cell(metric) for metric in metrics}
    caption = f"At M = {largest.examples.item()}, with 95% intervals"
    return [table_of(caption, largest, {"Learner": "learner", "Task": "position"}, columns)]


def sequence_exhibit(name: str, title: str, caption: str = "") -> Exhibit:
    return Exhibit(
        name=name,
        title=title,
        caption="Generalization is a task's error right after its own examples, and the final "
        "error that at the end of the prompt. The figure shows the first and the last task, and "
        f"the table all. {caption}",
        draw=_draw,
        panels=lambda dataset: (len(_shown_positions(dataset)), len(_metrics(dataset))),
        tables=_tables,
    )
