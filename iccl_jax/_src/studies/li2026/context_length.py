"""Figure 1 of Li et al. (2026): each task's error against M."""

from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    number_cell,
    table_of,
)
from iccl_jax._src.studies.study import MEASURING_FLAGS, Context, Study

_GEOMETRIES = ("independent", "clusters")
FIRST_TASK = Statement(
    "first_task_improves", "More examples lower the first task's error.", "Table 1; section 5.1"
)
PEAK = Statement(
    "error_peak",
    "Among unrelated tasks, the mean error of the later ones, from the third on, peaks at an "
    "intermediate M.",
    "Section 5.1",
)
PLATEAU = Statement(
    "interference_persists",
    "Interference outlasts the variance: at the largest M, the last of several unrelated tasks "
    "has a higher error than the first.",
    "Sections 4.1 and 5.1",
)
_REPLAY = Statement(
    "clusters_help",
    "From the third task on, a task that resembles an earlier one has a lower error than an "
    "unrelated task.",
    "Section 5.1",
)
_THEORY = Statement(
    "theory_predicts_error",
    "Theorem 4.3 predicts the measured errors; here, to within 10% in all.",
    "Section 5.1",
)


def _run(context: Context) -> xr.Dataset:
    setup = context.setup

    def curve(geometry: str) -> xr.Dataset:
        tasks = setup.tasks(geometry)
        return along(
            "examples",
            setup.examples,
            (context.measurements.on(tasks, count) for count in setup.examples),
        )

    return setup.described(
        summarized(along("geometry", _GEOMETRIES, map(curve, _GEOMETRIES))[["generalization"]])
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, geometry in zip(axes, _GEOMETRIES, strict=True):
        plots.by_position(
            row,
            dataset.sel(geometry=geometry),
            "generalization",
            "examples",
            f"Task {{}}, {geometry}",
        )
        row[0].set_ylim(0, 2.6 * dataset.attrs["dims"])
        for panel in row:
            style.mark_clipped(panel)


def _misses(dataset: xr.Dataset) -> dict[str, Any]:
    errors = dataset.generalization_replicates
    return {
        str(name): claims.within(errors.sel(learner="theory"), errors.sel(learner=name), 0.1)
        for name in errors.learner.values[1:]
    }


def _claims(dataset: xr.Dataset) -> list[Claim]:
    errors = dataset.generalization_replicates
    unrelated = errors.sel(geometry="independent")
    later = errors.isel(position=slice(2, None)).mean("position", skipna=False)
    return [
        *FIRST_TASK.judge_each(
            unrelated.isel(position=0), lambda e: claims.falls(e, "examples", "M =")
        ),
        *PEAK.judge_each(
            later.sel(geometry="independent"), lambda e: claims.peaks(e, "examples", "M =")
        ),
        *PLATEAU.judge_each(
            unrelated.isel(examples=-1),
            lambda e: {"last minus first": e.isel(position=-1) - e.isel(position=0)},
        ),
        *_REPLAY.judge_each(
            later.isel(examples=-1),
            lambda e: {
                "unrelated minus clustered": e.sel(geometry="independent")
                - e.sel(geometry="clusters")
            },
        ),
        *(
            _THEORY.judge(name, contrasts, **miss)
            for name, (contrasts, miss) in _misses(dataset).items()
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    errors = {
        name: found["relative error"] for name, (_, found) in _misses(dataset).items() if found
    }
    values = xr.Dataset({"error": ("learner", list(errors.values()))}, {"learner": list(errors)})
    caption = (
        "The theory's relative error: sum |theory - measured| / sum measured, with sampling error"
    )
    return [
        table_of(
            caption, values, {"Learner": "learner"}, {"Relative error": number_cell("error", ".1%")}
        )
    ]


STUDY = Study(
    name="context_length",
    title="Error against the number of examples (Figure 1)",
    caption="The error at each task's own query. Above, every prompt draws unrelated tasks. "
    "Below, two orthogonal tasks alternate, which gives the paper's clusters {1, 3, 5} and {2, "
    "4}. An arrow marks a value off the scale.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (2, dataset.sizes["position"]),
    claims=_claims,
    tables=_tables,
    flags=(*MEASURING_FLAGS, "examples"),
)
