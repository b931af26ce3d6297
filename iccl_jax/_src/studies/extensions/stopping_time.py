"""Both papers at once: in-context forgetting as pretraining forgets the prior."""

from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.metrics import LABEL_ERRORS, OBJECTIVES, in_words
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    number_cell,
    table_of,
)
from iccl_jax._src.studies.lee2025.setup import EXAMPLES, PRIOR, SETTING
from iccl_jax._src.studies.study import Context, Study
from iccl_jax._src.theory.two_parameter import flow, peak_time
from iccl_jax._src.theory.two_parameter_sequences import sequence_errors

_TASKS = 5
_GRID = (2, 5, EXAMPLES, 80)
_WORSE = Statement(
    "prior_forgetting_worsens_forgetting",
    "In-context forgetting is larger at the end of pretraining than at the prior's peak, at every "
    "M.",
    OUR_SOURCE,
)
_STOP = Statement(
    "early_stopping_lowers_final_error",
    "Stopping pretraining early lowers the final error by over 1%, at every M.",
    OUR_SOURCE,
)
_STOP_OWN = Statement(
    "early_stopping_lowers_generalization",
    "Stopping pretraining early lowers the generalization error by over 1%, at every M.",
    OUR_SOURCE,
)


@formula_jit
def _errors(times: Array, counts: Array) -> Any:
    theta = flow(times, **PRIOR, train_length=EXAMPLES)
    return jax.vmap(
        lambda m: sequence_errors(
            theta.alpha, theta.kappa, **PRIOR, num_tasks=_TASKS, num_examples=m
        ).mean()
    )(counts)


def _run(_: Context) -> xr.Dataset:
    times = np.geomspace(3e-3, 10, 200)
    variables = {
        name: (("examples", "time"), np.asarray(values))
        for name, values in vars(_errors(times, np.array(_GRID))).items()
    }
    return xr.Dataset(
        variables,
        {"examples": list(_GRID), "time": times},
        {"peak_time": float(formula_jit(peak_time)(**PRIOR, train_length=EXAMPLES))},
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, metric in zip(axes[0], OBJECTIVES, strict=True):
        for index, count in enumerate(dataset.examples.values):
            look = style.look(f"M = {count}", index)
            panel.plot(
                dataset.time,
                dataset[metric].sel(examples=count),
                color=look.color,
                marker=look.marker,
                markevery=25,
                label=look.label,
            )
        panel.axvline(
            dataset.attrs["peak_time"], color=style.GREY, linestyle=":", label="The prior's peak"
        )
        panel.set(xlabel="pretraining time", ylabel=plots.LABELS[metric], ylim=(0, None))
        style.log_scale(panel, "x")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    end = dataset.isel(time=-1)
    peak = dataset.interp(time=dataset.attrs["peak_time"])
    gains = 1 - dataset.min("time") / end
    return [
        _WORSE.judge("two_parameter", {"least increase": float((end - peak).forgetting.min())}),
        _STOP.judge(
            "two_parameter",
            {"least relative gain minus 0.01": float(gains.final_error.min()) - 0.01},
        ),
        _STOP_OWN.judge(
            "two_parameter",
            {"least relative gain minus 0.01": float(gains.generalization.min()) - 0.01},
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    def table(caption: str, columns: dict[str, xr.DataArray]) -> Table:
        values = xr.Dataset(
            {title: column.reset_coords(drop=True) for title, column in columns.items()}
        )
        return table_of(
            caption,
            values,
            {"M": "examples"},
            {title: number_cell(title, ".3f") for title in columns},
        )

    def best_time(metric: str) -> Table:
        errors = dataset[metric]
        columns = {
            "Best time": errors.idxmin("time"),
            "Error then": errors.min("time"),
            "Error fully trained": errors.isel(time=-1),
        }
        return table(f"When to stop, for the least {in_words(metric)}", columns)

    forgetting = {
        "At the prior's peak": dataset.forgetting.interp(time=dataset.attrs["peak_time"]),
        "Fully trained": dataset.forgetting.isel(time=-1),
    }
    return [*map(best_time, LABEL_ERRORS), table("Forgetting", forgetting)]


STUDY = Study(
    name="stopping_time",
    title="In-context forgetting against pretraining time",
    caption=f"The two-parameter model, at {SETTING}, is stopped at each time of its flow and "
    f"given {_TASKS} tasks from the same prior, under Li et al.'s mask. Each curve is a closed "
    "form, averaged over the tasks.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, len(OBJECTIVES)),
    claims=_claims,
    tables=_tables,
)
