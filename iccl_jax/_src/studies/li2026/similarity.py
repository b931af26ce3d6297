"""Figure 2 of Li et al. (2026): each task's error against the angle between the tasks."""

import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.report import claims, plots
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.studies.study import MEASURING_FLAGS, Context, Study

_SIMILARITY = Statement(
    "similarity_lowers_error",
    "The later tasks' error rises with the angle between the tasks.",
    "Table 1; section 5.2",
)
POSITIVE = Statement(
    "positive_transfer", "At the smallest angle, earlier tasks help the later ones.", "Section 5.2"
)
NEGATIVE = Statement(
    "negative_transfer", "At the widest angle, earlier tasks hurt the later ones.", "Section 5.2"
)


def _run(context: Context) -> xr.Dataset:
    setup = context.setup
    angles = context.settings.degrees
    measured = along(
        "degrees",
        angles,
        (context.measurements.at_angle(angle, setup.fixed_examples) for angle in angles),
    )
    return setup.described(summarized(measured[["generalization", "error_alone", "transfer"]]))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    title = f"Task {{}}, M = {dataset.attrs['fixed_examples']}"
    for row, metric in zip(axes, ("generalization", "transfer"), strict=True):
        plots.by_position(row, dataset, metric, "degrees", title)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    later = dataset.isel(position=slice(1, None)).mean("position", skipna=False)
    widest_first = later.generalization_replicates.isel(degrees=slice(None, None, -1))
    return [
        *_SIMILARITY.judge_each(
            widest_first, lambda errors: claims.falls(errors, "degrees", "angle")
        ),
        *POSITIVE.judge_each(
            later.transfer_replicates.isel(degrees=0),
            lambda gain: {"alone minus in sequence": gain},
        ),
        *NEGATIVE.judge_each(
            later.transfer_replicates.isel(degrees=-1),
            lambda gain: {"in sequence minus alone": -gain},
        ),
    ]


STUDY = Study(
    name="similarity",
    title="Error against task similarity (Figure 2)",
    caption="The same base vectors serve every angle. The transfer, below, is a task's error "
    "alone minus its error in the sequence: positive where the earlier tasks help.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (2, dataset.sizes["position"]),
    claims=_claims,
    flags=(*MEASURING_FLAGS, "degrees", "fixed_examples"),
)
