"""Which tasks' examples each head attends to."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.learners.cue_adapters import tasks_for
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.attention_shares import (
    attention_shares,
    has_attention_record,
    one_layer_shares,
)
from iccl_jax._src.measure.datasets import along, noted, summarized
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.tables import Table, mean_cell, table_of


def _shown(testbed: Testbed) -> dict[str, TrainedModel]:
    """A head has another job in each seed, so a group shows its first."""
    firsts = (members[0] for members in testbed.groups_among(testbed.networks).values())
    return {
        name: testbed.networks[name]
        for name in firsts
        if has_attention_record(testbed.networks[name])
    }


def _measure(testbed: Testbed) -> xr.Dataset:
    examples = testbed.examples[-1]
    parts = []
    for model in _shown(testbed).values():
        tasks = tasks_for(model, testbed.tasks)
        found = attention_shares(model, tasks, examples, testbed.counts)
        found["on_asked"] = found.share.where(found.asked == found.source).mean(["asked", "source"])
        found["on_latest"] = found.share.isel(source=-1, drop=True).mean("asked")
        parts.append(
            summarized(found).drop_dims("replicate").assign(theory=one_layer_shares(tasks))
        )
    return noted(along("learner", _shown(testbed), parts), f"Each task has {examples} examples.")


def _of_model(dataset: xr.Dataset, name: str) -> xr.Dataset:
    return (
        dataset.sel(learner=name)
        .dropna("layer", how="all", subset=["share"])
        .dropna("head", how="all", subset=["share"])
    )


def _draw_tiles(panel: Axes, own: xr.Dataset) -> AxesImage:
    """A square for each head, and one for the theory."""
    layers = own.sizes["layer"]
    heads = own.sizes["head"]

    def tile(values: xr.DataArray, column: float, row: float) -> AxesImage:
        extent = (column - 0.46, column + 0.46, row + 0.46, row - 0.46)
        panel.fill(
            np.repeat(extent[:2], 2),
            (*extent[2:], *extent[:1:-1]),
            fill=False,
            color=style.GREY,
            linewidth=0.5,
        )
        return panel.imshow(
            values.transpose("asked", "source"), cmap="Blues", vmin=0, vmax=1, extent=extent
        )

    for layer, head in np.ndindex(layers, heads):
        tile(own.share.isel(layer=layer, head=head), layer, head)
    image = tile(own.theory, layers + 0.3, (heads - 1) / 2)
    panel.set_xticks(
        [*range(layers), layers + 0.3],
        [*(f"layer {n}" for n in range(layers)), "one-layer\ntheory"],
    )
    panel.set_yticks(range(heads), [f"head {n}" for n in range(heads)])
    panel.set(xlim=(-0.55, layers + 0.85), ylim=(heads - 0.45, -0.55), frame_on=False)
    panel.tick_params(length=0, labelsize=9 if layers * heads < 32 else 6)
    panel.grid(False)
    return image


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, (name, look) in zip(
        axes[:, 0], style.looks(dataset.learner.values).items(), strict=True
    ):
        image = _draw_tiles(panel, _of_model(dataset, name))
        panel.set(
            title=f"{look.label:.50}. In a square, rows ask about a task, and columns hold a "
            "task's examples"
        )
        panel.figure.colorbar(image, ax=panel, label="share of attention", fraction=0.03, pad=0.01)


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = {
        "On the asked task": mean_cell("on_asked", 2),
        "On the latest task": mean_cell("on_latest", 2),
    }
    rows = {"Layer": "layer", "Head": "head"}
    return [
        table_of(
            f"{look.label}: each head's share of attention", _of_model(dataset, name), rows, columns
        )
        for name, look in style.looks(dataset.learner.values).items()
    ]


_EXHIBIT = Exhibit(
    name="attention",
    title="Where each head looks",
    caption="A query at the end asks about each task in turn. A dark last column is a head that "
    "follows recency, a dark diagonal one that follows cues, and an even square one that mixes "
    "the tasks. What a row lacks of 1 goes to the query itself. For a recurrent layer the shares "
    "are those of its weights' sizes.",
    draw=_draw,
    panels=lambda dataset: (dataset.sizes["learner"], 1),
    tables=_tables,
)
PART = Part(
    65, _EXHIBIT, _measure, applies=lambda testbed: testbed.has_tasks and bool(_shown(testbed))
)
