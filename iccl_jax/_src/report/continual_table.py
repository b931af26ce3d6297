"""The continual-learning table, as heat maps and as tables."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.metrics import in_words
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure import heavy_tails
from iccl_jax._src.measure.continual import continual_errors
from iccl_jax._src.measure.groups import Seeds
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.predictors.predictor import Predictor
from iccl_jax._src.report import plots
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.latex import latex_table
from iccl_jax._src.report.results import long_table, write_csv
from iccl_jax._src.report.tables import (
    Table,
    columns_along,
    labels_along,
    mean_cell,
    number_cell,
    table_of,
)
from iccl_jax._src.storage import files
from iccl_jax._src.tasks.tasks import Tasks

SUMMARIES = ("average", "backward_transfer", "forward_transfer", "largest_drop")
_MOST_COLUMNS = 4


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
    labels = labels_along(dataset, "learner")
    panels = list(axes.ravel())
    for panel, name, label in zip(panels, dataset.learner.values, labels, strict=False):
        image = plots.heat_map(panel, errors.sel(learner=name), f"{label:.40}", top=top)
        panel.set(
            xlabel="asked task", ylabel="latest task in the prompt" if panel in axes[:, 0] else ""
        )
    for panel in panels[len(labels) :]:
        panel.set_axis_off()
    extend = "max" if errors.max() > top else "neither"
    panels[0].figure.colorbar(
        image, ax=panels, label=dataset.attrs["loss"], extend=extend, fraction=0.03, pad=0.01
    )


def _remarks(dataset: xr.Dataset) -> str:
    """What a table's caption must say of its intervals and its gaps."""
    sources = "seeds and prompts" if dataset.average_seed_std.notnull().any() else "prompts"
    gaps = "" if np.isfinite(dataset.error).all() else f". {heavy_tails.EXPLANATION}"
    return f"with 95% intervals over {sources}{gaps}"


def summary_table(dataset: xr.Dataset) -> Table:
    columns = {in_words(name).capitalize(): mean_cell(name) for name in SUMMARIES}
    if "past_queries" in dataset.coords and set(dataset.past_queries.values) != {"dropped"}:
        columns["Past queries"] = number_cell("past_queries", "")
    caption = f"Continual-learning summaries of the {dataset.attrs['loss']}, {_remarks(dataset)}"
    return table_of(caption, dataset, {"Learner": "learner"}, columns)


def matrix_table(dataset: xr.Dataset, learner: str) -> Table:
    label = labels_along(dataset, "learner")[list(dataset.learner.values).index(learner)]
    own = dataset.sel(learner=learner).assign_coords(blocks_seen=_row_names(dataset))
    caption = f"{label}: each task's {dataset.attrs['loss']}, {_remarks(own)}"
    return table_of(
        caption, own, {"After": "blocks_seen"}, columns_along(own, "task", mean_cell("error"))
    )


def _tables(dataset: xr.Dataset) -> list[Table]:
    return [
        summary_table(dataset),
        *(matrix_table(dataset, name) for name in dataset.learner.values),
    ]


CONTINUAL = Exhibit(
    name="continual_table",
    title="Every task after every block",
    caption="Each row adds one task's examples to the prompt, and each column asks about one "
    "task. Down a column, a task is learned and then kept or forgotten. The average is that of "
    "the last row. Backward transfer is what later blocks did for earlier tasks, and forward "
    "transfer what earlier blocks did for tasks still to come: positive is good (Lopez-Paz and "
    "Ranzato 2017). The largest drop is the most that one task's error rose after its own block.",
    draw=draw,
    panels=panels,
    tables=_tables,
)


@dataclasses.dataclass(frozen=True, eq=False)
class ContinualTable:
    """What `continual_table` returns.

    Attributes:
        dataset: `error` over (`learner`, `blocks_seen`, `task`), and over `learner` the summaries
            `average`, `backward_transfer`, `forward_transfer` and `largest_drop`. Each has `_se`,
            its standard error, and `_ci95`, half the width of its 95% interval. Both cover the
            prompts and, for a group, its seeds, whose standard deviation is `_seed_std`. The
            coordinate `past_queries` gives each learner's layout.
    """

    dataset: xr.Dataset

    def figure(self) -> Figure:
        """Returns a heat map for each learner."""
        return CONTINUAL.figure(self.dataset)

    def to_csv(self, path: str | os.PathLike) -> None:
        """Writes one row a number."""
        write_csv(files.local_path(path), long_table(self.dataset))

    def to_latex(self, learner: str | None = None) -> str:
        """Returns all summaries as LaTeX, or one learner's matrix.

        It needs the package booktabs.
        """
        if learner is None:
            return latex_table(summary_table(self.dataset))
        return latex_table(
            matrix_table(
                self.dataset, checks.one_of("learner", learner, list(self.dataset.learner.values))
            )
        )


def continual_table(
    learners: Mapping[str, Learner | Predictor | Seeds],
    tasks: Tasks,
    num_examples: Numeric,
    *,
    past_queries: str | None = None,
    task_names: Sequence[str] | None = None,
    num_prompts: int = 1024,
    num_probes: int = 4,
    seed: int = 0,
) -> ContinualTable:
    """Measures E[i, j], the error on task j after i blocks, for all learners on the same prompts.

    The summaries are those of Lopez-Paz and Ranzato (2017), turned round for errors: a positive
    transfer is good.

        average           = mean_j E[T, j]
        backward transfer = mean over j < T of E[j, j] - E[T, j]
        forward transfer  = mean over j > 1 of E[0, j] - E[j - 1, j]

    The largest drop is the greatest E[T, j] - E[j, j] of a task j < T. Noise can only raise that.

    Args:
        learners: Each name has a learner; a list of learners, or the result of `train_seeds`, for
            several seeds; or a closed-form predictor, whose matrix is exact.
        tasks: Any tasks. For classes the error is the share of wrong answers.
        num_examples: The examples in a block, a whole number or one for each task.
        past_queries: Whether each block ends with a query that is `labelled`, has the label `zero`,
            or is `dropped`. By default each learner has its own, as in `evaluate`, and a predictor
            that which it was made for.
        task_names: For the figure and the files.
        num_prompts: Standard errors count these.
        num_probes: Fresh queries on each task after each block.
        seed: Fixes the prompts.

    Examples:
        >>> from iccl_jax import delta_layer, linear_tasks
        >>> table = continual_table({"delta": delta_layer(1.0)}, linear_tasks([[1.0], [-1.0]]), 1)
        >>> table.dataset.error.values[0].tolist(), table.dataset.backward_transfer.item()
        ([[1.0, 1.0], [0.0, 4.0], [4.0, 0.0]], -4.0)
    """
    counts = PromptCounts(num_prompts=num_prompts, num_probes=num_probes, seed=seed)
    dataset = continual_errors(
        learners,
        tasks,
        num_examples,
        past_queries=past_queries,
        task_names=task_names,
        counts=counts,
    )
    return ContinualTable(dataset)
