"""Reminders before the final query, the forgetting curve, and examples in one block against the
same spaced out.
"""

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.measure import ranking
from iccl_jax._src.measure.datasets import ci95, summarized
from iccl_jax._src.measure.schedules import forgetting_curve
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    mean_cell,
    table_of,
)
from iccl_jax._src.studies.study import Context, Study

_MOST = 9
_TESTED = 3
_TASKS = 4
# Every schedule has the same number of blocks and of points, so all share one compilation.
_REMINDED = [13, 13, 13] + [1] * _MOST
_SCHEDULES = {
    "reminded": ([0, 1, 2] + [0] * _MOST, _REMINDED),
    "unseen": ([3, 1, 2] + [0] * _MOST, _REMINDED),
    "massed": ([0] * 3 + [1] * 3 + [2] * 6, [4] * 9 + [0] * 2 + [12]),
    "spaced": ([0, 1, 2] * 3 + [2] * 3, [4] * 9 + [0] * 2 + [12]),
    "twice": ([0, 1, 2] * 2 + [2] * 6, [8] * 6 + [0] * 6),
}
_CURVES = ("theory", "single_task", "task_sequences")
_MEMORY = Statement(
    "reminders_bring_back_a_task",
    f"After {_TESTED} reminders, an earlier task has a lower error than one never seen.",
    OUR_SOURCE,
)
_SPACING = Statement(
    "spacing_helps",
    "At an equal budget, spacing the first task's examples out lowers its final error.",
    f"{OUR_SOURCE}, after Kang et al. (2025)",
)
_SPACING_ALL = Statement(
    "spacing_helps_on_average",
    "Spacing examples out lowers the final error averaged over all tasks.",
    OUR_SOURCE,
)


@formula_jit
def _theory(schedule: Array, counts: Array) -> Array:
    """Every task's error after every block: tasks with no examples are appended, to be
    asked about.
    """
    tasks = ranking.independent_tasks(_TASKS)[jax.numpy.append(schedule, np.arange(_TASKS))]
    shown = jax.numpy.pad(counts[None] * np.tri(len(counts)), ((0, 0), (0, _TASKS)))
    layer = one_layer(train_length=ranking.TRAIN_LENGTH, past_queries="dropped")
    return jax.vmap(lambda counts: layer.final_error(tasks, counts).total[-_TASKS:])(shown)


def _run(context: Context) -> xr.Dataset:
    learners = ranking.tuned_remedies(ranking.more_prompts(context.settings)).learners
    options = context.settings.counts | {
        "num_prompts": 2 * context.settings.num_prompts,
        "num_probes": 4,
    }

    def errors(schedule: list[int], sizes: list[int]) -> xr.DataArray:
        found: xr.DataArray = forgetting_curve(
            learners,
            ranking.independent_tasks(_TASKS),
            schedule,
            sizes,
            past_queries="dropped",
            **options,
        ).error_replicates
        exact = found.isel(learner=[0]).assign_coords(learner=["theory"])
        return xr.concat(
            [
                exact.copy(
                    data=np.broadcast_to(_theory(np.array(schedule), np.array(sizes)), exact.shape)
                ),
                found,
            ],
            "learner",
        )

    found = {name: errors(*schedule) for name, schedule in _SCHEDULES.items()}
    reminded, unseen = (
        found[name]
        .isel(task=0, block=slice(2, None), drop=True)
        .rename(block="reminders")
        .assign_coords(reminders=np.arange(_MOST + 1))
        for name in ("reminded", "unseen")
    )
    massed, spaced = (
        found[name].isel(block=8, task=slice(3), drop=True) for name in ("massed", "spaced")
    )
    variables = {
        "reminded": reminded,
        "unseen": unseen,
        "memory": unseen - reminded,
        "curve": found["twice"].isel(block=slice(6), task=slice(3)),
        "massed": massed.isel(task=0, drop=True),
        "spaced": spaced.isel(task=0, drop=True),
        "spacing_gain": (massed - spaced).isel(task=0, drop=True),
        "mean_spacing_gain": (massed - spaced).mean("task"),
    }
    return summarized(xr.Dataset(variables))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    titles = {
        "reminded": "The first task, reminded",
        "unseen": "A task never seen",
        "memory": "Memory: the second minus the first",
    }
    for panel, (name, title) in zip(axes[0], titles.items(), strict=True):
        plots.learners_against(panel, dataset, name, "reminders", title)
        panel.set(xlabel="fresh examples before the query", ylabel="MSE")
    axes[0, 1].sharey(axes[0, 0])
    axes[0, 0].autoscale(axis="y")
    for panel, name in zip(axes[1], _CURVES, strict=True):
        for task, (letter, line) in enumerate(zip("ABC", ("-", "--", ":"), strict=True)):
            curve = dataset.sel(learner=name, task=task)
            panel.errorbar(
                curve.block,
                curve.curve,
                ci95(curve, "curve"),
                linestyle=line,
                color=style.look(name).color,
            )
            panel.annotate(
                letter,
                (task, float(curve.curve[task])),
                xytext=(0, -11),
                textcoords="offset points",
                ha="center",
            )
        panel.set_xticks(dataset.block, list("ABCABC"))
        panel.set(
            xlabel="after the block of task",
            ylabel="each task's MSE",
            title=style.look(name).label,
            ylim=(-1, 1.1 * float(dataset.curve.sel(learner=list(_CURVES)).max())),
        )


def _claims(dataset: xr.Dataset) -> list[Claim]:
    return [
        *_MEMORY.judge_each(
            dataset.memory_replicates.sel(reminders=_TESTED),
            lambda gap: {"unseen minus reminded": gap},
        ),
        *_SPACING.judge_each(
            dataset.spacing_gain_replicates, lambda gain: {"massed minus spaced": gain}
        ),
        *_SPACING_ALL.judge_each(
            dataset.mean_spacing_gain_replicates, lambda gain: {"massed minus spaced": gain}
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    reminders = {
        f"{n} reminders": mean_cell("reminded", 2, reminders=n) for n in (0, _TESTED, 6, _MOST)
    }
    reminders[f"Memory at {_TESTED}"] = mean_cell("memory", 2, reminders=_TESTED)
    spacing = {
        "In one block": mean_cell("massed", 2),
        "Spaced": mean_cell("spaced", 2),
        "Gain": mean_cell("spacing_gain", 2),
        "Gain over all tasks": mean_cell("mean_spacing_gain", 2),
    }
    caption = "The first task's final error"
    rows = {"Learner": "learner"}
    return [
        table_of(caption, dataset, rows, reminders),
        table_of(
            f"{caption}, with 12 examples of each task: AAABBBCCC or ABCABCABC",
            dataset,
            rows,
            spacing,
        ),
    ]


STUDY = Study(
    name="reminders",
    title="Reminders, the forgetting curve and spacing",
    caption="The learners and tasks of the last study. Above, three tasks of 13 points are "
    "followed by fresh examples of the first, or of a task never seen; only the gap between the "
    "two is memory. Below, three tasks return in blocks of 8.",
    run=_run,
    draw=_draw,
    panels=lambda _: (2, 3),
    claims=_claims,
    tables=_tables,
    flags=("num_prompts", "num_probes", "seed"),
)
