"""Figure 5 of Li et al. (2026): forgetting against M and against the angle."""

import numpy as np
import xarray as xr

from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.report import claims, plots
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.studies.study import MEASURING_FLAGS, Context, Study

_LARGE_EXAMPLES = (1e4, 1e5)
_RATE = Statement(
    "forgetting_variance_decays",
    "The variance part of forgetting falls as 1/M, while the mean part of misaligned tasks stays.",
    "Table 1; Theorem 4.4",
)
_FALLS = Statement(
    "examples_reduce_forgetting",
    "Among aligned tasks, going from the middle M to the largest lowers the mean forgetting.",
    "Appendix G.1",
)
_PERSISTS = Statement(
    "misaligned_forgetting_persists",
    "At the largest M, misaligned tasks keep over half the mean forgetting that they had at the "
    "middle M.",
    "Table 1; Appendix G.1",
)
_SIMILAR = Statement(
    "similar_tasks_amplify_forgetting",
    "Later tasks that resemble the first make it forget more than orthogonal ones do.",
    "Table 1; Appendix G.2",
)


def _run(context: Context) -> xr.Dataset:
    setup = context.setup
    angles = context.settings.degrees
    ends = {"aligned": angles[0], "misaligned": angles[-1]}
    curves = (
        along(
            "examples",
            setup.examples,
            (context.measurements.at_angle(a, m, transfer=False) for m in setup.examples),
        )
        for a in ends.values()
    )
    parts = {
        "by_examples": along("tasks", list(ends), curves).forgetting,
        "by_degrees": along(
            "degrees",
            angles,
            (
                context.measurements.at_angle(a, setup.fixed_examples, transfer=False)
                for a in angles
            ),
        ).forgetting,
    }
    measured = xr.Dataset(
        {f"first_{name}": values.isel(position=0, drop=True) for name, values in parts.items()}
        | {f"mean_{name}": values.mean("position", skipna=False) for name, values in parts.items()}
    )
    dataset = summarized(measured)
    tasks = setup.tasks(setup.angle_geometry, angles[-1])
    large = [setup.layer_theory.forgetting(tasks, count).mean() for count in _LARGE_EXAMPLES]
    dataset["variance_part"] = ("large_examples", [float(f.variance) for f in large])
    dataset["mean_part"] = ("large_examples", [float(f.total - f.variance) for f in large])
    return setup.described(dataset.assign_coords(large_examples=list(_LARGE_EXAMPLES)))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, (which, name) in zip(
        axes, {"first": "First task", "mean": "Mean over tasks"}.items(), strict=True
    ):
        for panel, tasks, angle in zip(
            row, dataset.tasks.values, dataset.degrees.values[[0, -1]], strict=False
        ):
            curves = dataset.sel(tasks=tasks)
            plots.learners_against(
                panel, curves, f"{which}_by_examples", "examples", f"{name}, {angle:g} degrees"
            )
        title = f"{name}, M = {dataset.attrs['fixed_examples']}"
        plots.learners_against(row[2], dataset, f"{which}_by_degrees", "degrees", title)
        for panel in row:
            panel.set(ylabel=plots.LABELS["forgetting"])


def _from_middle(values: xr.DataArray, share: float) -> claims.Contrasts:
    """Returns the value at the largest M minus `share` of that at the middle one."""
    if values.sizes["examples"] < 3:
        return {}
    middle = values.isel(examples=values.sizes["examples"] // 2)
    last = values.isel(examples=-1)
    return {
        f"at M = {last.examples.item()} minus {share:g} of that at {middle.examples.item()}": last
        - share * middle
    }


def _claims(dataset: xr.Dataset) -> list[Claim]:
    by_examples = dataset.mean_by_examples_replicates
    with np.errstate(divide="ignore", invalid="ignore"):
        variance, mean = (
            float(np.diff(np.log(dataset[name]))[0] / np.diff(np.log(dataset.large_examples))[0])
            for name in ("variance_part", "mean_part")
        )
    slopes = {
        "0.01 minus |variance's exponent + 1|": 0.01 - abs(variance + 1),
        "0.01 minus |mean's|": 0.01 - abs(mean),
    }
    later_half = by_examples.sel(tasks="aligned").isel(
        examples=sorted({dataset.sizes["examples"] // 2, dataset.sizes["examples"] - 1})
    )
    return [
        _RATE.judge("theory", slopes),
        *_FALLS.judge_each(later_half, lambda values: claims.falls(values, "examples", "M =")),
        *_PERSISTS.judge_each(
            by_examples.sel(tasks="misaligned"), lambda values: _from_middle(values, 0.5)
        ),
        *_SIMILAR.judge_each(
            dataset.first_by_degrees_replicates.isel(
                degrees=sorted({0, dataset.sizes["degrees"] - 1})
            ),
            lambda values: claims.falls(values, "degrees", "angle"),
        ),
    ]


STUDY = Study(
    name="forgetting",
    title="Forgetting against the examples and the angle (Figure 5)",
    caption="Identical tasks have forgetting too: the later examples improve the prediction, and "
    "that is a change.",
    run=_run,
    draw=_draw,
    panels=lambda _: (2, 3),
    claims=_claims,
    flags=(*MEASURING_FLAGS, "examples", "degrees", "fixed_examples"),
)
