"""The continual-learning table as heat maps and as tables."""

import math

import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import in_words
from iccl_jax._src.evaluation import heavy_tails
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.page import Table, variable_with_error

SUMMARIES = ("average", "backward_transfer", "forward_transfer", "largest_drop")
_MOST_COLUMNS = 4


def _labels(dataset: xr.Dataset) -> dict[str, str]:
    is_verbatim = dataset.attrs.get("names") == "as given"
    return {name: name if is_verbatim else look.label for name, look in style.looks(dataset.learner.values).items()}


def _row_names(dataset: xr.Dataset) -> list[str]:
    return ["nothing", *map(str, dataset.task.values)]


def panels(dataset: xr.Dataset) -> tuple[int, int]:
    rows = math.ceil(dataset.sizes["learner"] / _MOST_COLUMNS)
    return rows, math.ceil(dataset.sizes["learner"] / rows)


def draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    errors = dataset.error.assign_coords(blocks_seen=_row_names(dataset))
    # One learner that blows up must not leave the others white.
    finite = errors.where(np.isfinite(errors))
    top = min(float(finite.max()), 2.5 * float(finite.isel(blocks_seen=0).max())) or 1.0
    labels, panels = _labels(dataset), list(axes.ravel())
    for panel, (name, label) in zip(panels, labels.items(), strict=False):
        image = plots.heat_map(panel, errors.sel(learner=name), f"{label:.40}", top=top)
        panel.set(xlabel="asked task", ylabel="latest task in the prompt" if panel in axes[:, 0] else "")
    for panel in panels[len(labels) :]:
        panel.set_axis_off()
    extend = "max" if errors.max() > top else "neither"
    panels[0].figure.colorbar(image, ax=panels, label=dataset.attrs["loss"], extend=extend, fraction=0.03, pad=0.01)


def _remarks(dataset: xr.Dataset) -> str:
    """What a table's caption must say of its intervals and its gaps."""
    sources = "seeds and prompts" if dataset.average_seed_std.notnull().any() else "prompts"
    gaps = "" if np.isfinite(dataset.error).all() else f". {heavy_tails.EXPLANATION}"
    return f"with 95% intervals over {sources}{gaps}"


def summary_table(dataset: xr.Dataset) -> Table:
    header = ["Learner", *(in_words(name).capitalize() for name in SUMMARIES)]
    rows = [
        [label, *(variable_with_error(dataset, summary, learner=name) for summary in SUMMARIES)]
        for name, label in _labels(dataset).items()
    ]
    if "past_queries" in dataset.coords and set(dataset.past_queries.values) != {"dropped"}:
        header.append("Past queries")
        rows = [[*row, layout] for row, layout in zip(rows, dataset.past_queries.values, strict=True)]
    return Table(f"Continual-learning summaries of the {dataset.attrs['loss']}, {_remarks(dataset)}", header, rows)


def matrix_table(dataset: xr.Dataset, learner: str) -> Table:
    rows = [
        [
            name,
            *(
                variable_with_error(dataset, "error", learner=learner, blocks_seen=seen, task=task)
                for task in dataset.task.values
            ),
        ]
        for seen, name in enumerate(_row_names(dataset))
    ]
    label = _labels(dataset)[learner]
    caption = f"{label}: each task's {dataset.attrs['loss']}, {_remarks(dataset.sel(learner=learner))}"
    return Table(caption, ["After", *map(str, dataset.task.values)], rows)


def _tables(dataset: xr.Dataset) -> list[Table]:
    return [summary_table(dataset), *(matrix_table(dataset, name) for name in dataset.learner.values)]


CONTINUAL = Exhibit(
    name="continual_table",
    title="Every task after every block",
    caption="Each row adds one task's examples to the prompt, and each column asks about one task. Down a column, a "
    "task is learned and then kept or forgotten. The average is that of the last row. Backward transfer is what later "
    "blocks did for earlier tasks, and forward transfer what earlier blocks did for tasks still to come: positive is "
    "good (Lopez-Paz and Ranzato 2017). The largest drop is the most that one task's error rose after its own block.",
    draw=draw,
    panels=panels,
    tables=_tables,
)
