"""Figure 3 of Li et al. (2026): forgetting by a task's place, and under permutations of the same
tasks.
"""

import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.report import claims, plots
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.studies.study import MEASURING_FLAGS, Context, Study
from iccl_jax._src.theory.lemmas import unmasked_error

_ROWS = ("forgetting", "error_increase", "final_error")
EARLIER = Statement(
    "earlier_tasks_forget_more", "Among unrelated tasks, earlier ones forget more.", "Section 5.3"
)
GENUINE = Statement(
    "first_task_gets_worse",
    "The first task's error is higher at the end than at its own query.",
    "Section 5.3",
)
RECENCY = Statement(
    "attention_decays_with_distance",
    "Attention decays with distance, so the final query serves the last of several unrelated "
    "tasks better than the first.",
    "Section 5.3",
)
_FORGETTING = Statement(
    "order_changes_forgetting",
    "Reordering the same tasks changes the mean forgetting.",
    "Table 1; section 5.3",
)
_ERROR = Statement(
    "order_changes_error",
    "Reordering the same tasks changes the mean generalization error.",
    "Table 1; Remark 4.2",
)
_UNMASKED = Statement(
    "unmasked_ignores_order", "Without a mask, no order changes any task's error.", "Lemma 4.1"
)


def _run(context: Context) -> xr.Dataset:
    setup = context.setup
    clusters = setup.tasks("clusters")
    index = np.arange(context.settings.num_tasks)
    orders = {"alternating": index, "A first": np.argsort(index % 2, kind="stable")}
    orders["B first"] = orders["A first"][::-1]
    sequences = {"unrelated": setup.tasks("independent")} | {
        name: clusters[order] for name, order in orders.items()
    }
    measured = along(
        "sequence",
        list(sequences),
        (context.measurements.on(t, setup.fixed_examples) for t in sequences.values()),
    )
    unmasked = [
        unmasked_error(
            clusters[order], setup.fixed_examples, train_length=setup.train_length
        ).total[np.argsort(order)]
        for order in orders.values()
    ]
    dataset = summarized(measured[["generalization", *_ROWS]])
    dataset["unmasked_change"] = np.max(np.ptp(unmasked, axis=0) / np.mean(unmasked, axis=0))
    letters = ["", *("".join("AB"[task % 2] for task in order) for order in orders.values())]
    return setup.described(dataset.assign_coords(letters=("sequence", letters)))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, metric in zip(axes, _ROWS, strict=True):
        for panel, name, letters in zip(
            row, dataset.sequence.values, dataset.letters.values, strict=True
        ):
            title = f"Order {letters}" if letters else "Unrelated tasks"
            plots.learners_against(panel, dataset.sel(sequence=name), metric, "position", title)
            panel.sharey(row[0])
            panel.set(ylabel=plots.LABELS[metric] if panel is row[0] else "")
        row[0].autoscale(axis="y")


def _changed_by_order(values: xr.DataArray) -> claims.Contrasts:
    means = values.mean("position")
    return {
        "size of the change": claims.magnitude(
            means.sel(sequence="B first") - means.sel(sequence="alternating")
        )
    }


def _claims(dataset: xr.Dataset) -> list[Claim]:
    unrelated = dataset.sel(sequence="unrelated").assign_coords(position=dataset.position + 1)
    change = float(dataset.unmasked_change)
    return [
        *EARLIER.judge_each(
            unrelated.forgetting_replicates, lambda values: claims.falls(values, "position", "task")
        ),
        *GENUINE.judge_each(
            unrelated.error_increase_replicates.isel(position=0), lambda rise: {"increase": rise}
        ),
        *RECENCY.judge_each(
            unrelated.final_error_replicates,
            lambda e: {"first minus last": e.isel(position=0) - e.isel(position=-1)},
        ),
        *_FORGETTING.judge_each(dataset.forgetting_replicates, _changed_by_order),
        *_ERROR.judge_each(dataset.generalization_replicates, _changed_by_order),
        _UNMASKED.judge("theory", {"0.001 minus the largest relative change": 1e-3 - change}),
    ]


STUDY = Study(
    name="order",
    title="Task order and forgetting (Figure 3)",
    caption="Forgetting, as the paper defines it, is the mean squared change of a prediction "
    "between a task's own query and the final one. The error increase, which is what continual "
    "learning usually means by the word, can be negative where forgetting is large. A and B are "
    "two orthogonal tasks.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (len(_ROWS), dataset.sizes["sequence"]),
    claims=_claims,
    flags=(*MEASURING_FLAGS, "fixed_examples"),
)
