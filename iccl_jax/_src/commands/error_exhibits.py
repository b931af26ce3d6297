"""For `iccl evaluate`, the models' errors on one task, on task sequences, and under wrong cues."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from iccl_jax._src.base.metrics import ACCURACIES, OBJECTIVES, RISKS, in_words
from iccl_jax._src.commands.testbed import Testbed, label
from iccl_jax._src.evaluation import continual
from iccl_jax._src.evaluation.beside_theory import HEAVY_TAILS, replicates, theory_like, without_heavy_tails
from iccl_jax._src.evaluation.cue_controls import control_replicates
from iccl_jax._src.evaluation.groups import grouped
from iccl_jax._src.evaluation.sampling import Sampling
from iccl_jax._src.evaluation.single_task import single_task_errors
from iccl_jax._src.learners.baselines import predict_zero
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit, noted
from iccl_jax._src.report.page import Table, variable_with_error, with_error
from iccl_jax._src.report.results import along
from iccl_jax._src.tasks.prompts import Layout

_SPREADS = "Bars are one standard error over prompts. A band is one standard deviation over a group's seeds."


def _layout(bed: Testbed, examples: int, past_queries: str) -> Layout:
    return bed.lengths.standard_layout(examples, past_queries, largest=bed.examples[-1])


def _with_loss(dataset: xr.Dataset, bed: Testbed) -> xr.Dataset:
    return dataset.assign_attrs(loss="log-loss") if bed.classes else dataset


def table_errors(bed: Testbed, sampling: Sampling) -> xr.Dataset:
    examples, theory = bed.examples[-1], bed.theory("labelled")
    learners = bed.learners("labelled")
    seen = (examples + 1) * np.arange(1, len(bed.plain) + 1)
    if (abs(seen - bed.live_dims) <= HEAVY_TAILS).any():
        learners.pop("least_squares", None)
    names = bed.rows.names if bed.rows else None
    dataset = continual.table_dataset(
        learners | ({"theory": theory[0]} if theory else {}),
        bed.groups,
        bed.tasks,
        _layout(bed, examples, "labelled"),
        examples,
        sampling.counts,
        names,
        predicted_on=theory[1] if theory else None,
    )
    return noted(dataset, f"Each block has {examples + 1} points, with their true labels.")


def one_task_errors(bed: Testbed, sampling: Sampling) -> xr.Dataset:
    assert bed.host is not None
    errors = single_task_errors({label(one.name): one.model for one in bed.models}, bed.host.measured_on, sampling)
    return _with_loss(grouped(errors.to_dataset(), bed.groups), bed)


def sequence_errors(bed: Testbed, sampling: Sampling, past_queries: str) -> xr.Dataset:
    learners, theory = bed.learners(past_queries), bed.theory(past_queries)
    if not bed.classes:
        learners["predict_zero"] = predict_zero()

    def at(count: int) -> xr.Dataset:
        measured = replicates(learners, bed.tasks, _layout(bed, count, past_queries), sampling)
        if theory:
            measured = xr.concat([measured, theory_like(measured, *theory, count)], "learner")
        return without_heavy_tails(measured, count, bed.live_dims)

    dataset = grouped(along("examples", bed.examples, map(at, bed.examples)), bed.groups)
    names = {"task_name": ("position", list(bed.rows.names))} if bed.rows else {}
    dataset = dataset.assign_coords(names).assign_attrs(most_trained_examples=bed.lengths.most_trained_examples)
    return noted(_with_loss(dataset, bed), *bed.lengths.notes(sampling.examples))


def control_errors(bed: Testbed, sampling: Sampling) -> xr.Dataset:
    # One task fewer leaves a cue unused, so that there is an unseen one to ask under.
    count = max(1, min(len(bed.plain), bed.cue_dims - 1))
    learners = {name: one for name, one in bed.learners("labelled").items() if name not in ("least_squares", "ridge")}
    learners |= {} if bed.classes else {"predict_zero": predict_zero()}
    found = control_replicates(learners, bed.tasks[:count], bed.examples[-1], "labelled", sampling.counts)
    dataset = _with_loss(grouped(found.mean("position"), bed.groups), bed)
    return noted(dataset, f"The mean over {count} tasks of {bed.examples[-1] + 1} points.")


def _task_name(dataset: xr.Dataset) -> str:
    return f"Task {dataset.task_name.item() if 'task_name' in dataset.coords else dataset.position.item() + 1}"


def _metrics(dataset: xr.Dataset) -> tuple[str, ...]:
    return (*ACCURACIES, *RISKS) if "accuracy" in dataset else ("generalization", "final_error", "forgetting")


def _shown_positions(dataset: xr.Dataset) -> list[int]:
    return sorted({0, dataset.sizes["position"] - 1})


def _label_of(dataset: xr.Dataset, metric: str) -> str:
    return plots.LABELS[metric].replace("MSE", dataset.attrs.get("loss", "MSE"))


def _draw_sequences(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, position in zip(axes, _shown_positions(dataset), strict=True):
        own = dataset.isel(position=position)
        for panel, metric in zip(row, _metrics(dataset), strict=True):
            plots.learners_against(
                panel, own, metric, "examples", f"{_task_name(own):.30}, the {'last' if position else 'first'}"
            )
            panel.set(ylabel=_label_of(dataset, metric), ylim=(0, 1 if metric in ACCURACIES else None))
            # A few wild points must not flatten all others.
            typical = float(own[metric].median("examples").max())
            if metric not in ACCURACIES and 0 < 2.5 * typical < panel.get_ylim()[1]:
                panel.set_ylim(0, 2.5 * typical)
                style.mark_clipped(panel)


def _sequence_tables(dataset: xr.Dataset) -> list[Table]:
    largest, looks, tables = dataset.isel(examples=-1), style.looks(dataset.learner.values), []
    metrics = _metrics(dataset) if "accuracy" in dataset else (*OBJECTIVES, "error_increase")
    for spread, source in (("se", "standard error over prompts"), ("seed_std", "standard deviation over seeds")):
        cells = (largest.sel(learner=name, position=position) for name in looks for position in largest.position.values)
        rows = [
            [looks[cell.learner.item()].label, _task_name(cell)[len("Task ") :]]
            + [with_error(cell[metric], cell[f"{metric}_{spread}"]) for metric in metrics]
            for cell in cells
            if spread == "se" or cell.generalization_seed_std.notnull()
        ]
        header = ["Learner", "Task", *(in_words(metric).capitalize() for metric in metrics)]
        if rows:
            tables.append(Table(f"At M = {largest.examples.item()}: mean ± {source}", header, rows))
    return tables


def _sequence_exhibit(name: str, title: str, caption: str) -> Exhibit:
    return Exhibit(
        name=name,
        title=title,
        caption=f"{caption} Generalization is a task's error right after its own examples, and the final error that at "
        f"the end of the prompt. The figure shows the first and the last task, and the table all. {_SPREADS}",
        draw=_draw_sequences,
        panels=lambda dataset: (len(_shown_positions(dataset)), len(_metrics(dataset))),
        tables=_sequence_tables,
    )


def draw_controls(dataset: xr.Dataset, panel: Axes) -> None:
    places = np.arange(dataset.sizes["cue"])
    for index, (name, look) in enumerate(style.looks(dataset.learner.values).items()):
        own = dataset.sel(learner=name)
        offset = 0.08 * (index - dataset.sizes["learner"] / 2 + 1) if look.marker else 0
        style.draw(panel, places + offset, own.final_error, own.final_error_se, look, joined=False)
    panel.set_xticks(places, dataset.cue.values)
    panel.set(xlabel="the query's cue", ylabel=_label_of(dataset, "final_error"))
    style.log_scale(panel)


def control_tables(dataset: xr.Dataset) -> list[Table]:
    rows = [
        [
            look.label,
            *(variable_with_error(dataset, "final_error", learner=name, cue=cue) for cue in dataset.cue.values),
        ]
        for name, look in style.looks(dataset.learner.values).items()
    ]
    return [
        Table("Final error by the query's cue ± standard error over prompts", ["Learner", *dataset.cue.values], rows)
    ]


SEQUENCES = {
    "labelled": _sequence_exhibit(
        "sequences_labelled",
        "Task sequences, with true labels",
        "Least squares, where shown, has a gap within three points of d, as its error has no reliable mean there.",
    ),
    "zero": _sequence_exhibit(
        "sequences_zero",
        "Task sequences, with past queries labelled 0",
        "The layout of Li et al. (2026); a trained model reads each 0 as data. For linear tasks the black line is "
        "their one-layer theory, at the N that the introduction gives.",
    ),
}
SINGLE_TASK = Exhibit(
    name="single_task",
    title="One task",
    caption=f"The error after some examples of one task, beside classical estimators. {_SPREADS}",
    draw=lambda dataset, axes: plots.single_task_curves(axes[0, 0], dataset, ""),
    panels=lambda _: (1, 1),
    tables=lambda dataset: [
        plots.single_task_table(dataset, f"{dataset.attrs.get('loss', 'MSE')} ± standard error over prompts")
    ],
)
CONTROLS = Exhibit(
    name="cue_controls",
    title="Does it use the cue?",
    caption="The same prompts and queries, with only the query's cue changed. A learner that uses its cues answers for "
    "the wrong task under another's, and can only guess under an unseen one.",
    draw=lambda dataset, axes: draw_controls(dataset, axes[0, 0]),
    panels=lambda _: (1, 1),
    tables=control_tables,
)
