"""A predictor of one model's errors, fitted and saved beside the page."""

import functools
from collections.abc import Sequence
from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.commands.publishing import Job
from iccl_jax._src.fitting.calibration import MAX_TASKS, calibrate
from iccl_jax._src.fitting.surrogate_fit import surrogate
from iccl_jax._src.predictors.fitted import direction_remark
from iccl_jax._src.predictors.kernel import Kernel
from iccl_jax._src.predictors.predictor import HeldOutError
from iccl_jax._src.predictors.surrogate import Surrogate
from iccl_jax._src.report.page import Section
from iccl_jax._src.report.tables import Table
from iccl_jax._src.storage import kernels, surrogates
from iccl_jax._src.storage.models import StoredModel


def _fitted_section(
    kind: str, stored: StoredModel, caption: str, misses: Sequence[HeldOutError]
) -> Section:
    caption += " Give it to `iccl plan` or `iccl sweep` as --predictor."
    if stored.measured_on.favours_directions:
        caption += f" {direction_remark(kind, stored.name)}"
    note(caption)
    rows = [
        [miss.geometries, *(f"{share:.1%}" for share in (miss.value, miss.noise, miss.median))]
        for miss in misses
    ]
    header = ["Case", "Relative error", "Sampling error", "Its median over cases"]
    table = Table(
        "Its relative error on cases that it was not fitted to: sum |predicted - measured| / sum "
        "measured",
        header,
        rows,
    )
    return Section(kind, f"Its {kind}", caption, tables=[table], has_figure=False)


def _fit_surrogate(testbed: Testbed) -> Surrogate:
    return surrogate(
        testbed.models[0].model,
        dims=testbed.tasks.dims,
        max_tasks=len(testbed.tasks),
        max_points=max(testbed.lengths.points(testbed.examples[-1]), len(testbed.tasks) + 1),
        noise_std=testbed.distribution.noise_std,
        seed=testbed.counts["seed"],
        num_prompts=64 * testbed.counts["num_prompts"],
    )


def _publish_surrogate(testbed: Testbed, folder: Path, fitted: Surrogate) -> Section:
    surrogates.save_surrogate(fitted, folder / surrogates.NAME)
    caption = (
        f"{surrogates.NAME} predicts this model's errors on up to {fitted.max_tasks} linear tasks "
        f"in up to {fitted.max_points} points, with the noise {fitted.noise_std:g}."
    )
    return _fitted_section("surrogate", testbed.models[0], caption, fitted.misses)


def _fit_kernel(testbed: Testbed) -> Kernel:
    return calibrate(
        testbed.models[0].model,
        dims=testbed.tasks.dims,
        num_tasks=len(testbed.tasks),
        num_examples=testbed.examples[-1],
        noise_std=testbed.distribution.noise_std,
        seed=testbed.counts["seed"],
        num_prompts=32 * testbed.counts["num_prompts"],
    )


def _publish_kernel(testbed: Testbed, folder: Path, kernel: Kernel) -> Section:
    kernels.save_kernel(kernel, folder / kernels.NAME)
    caption = (
        f"{kernels.NAME} predicts this model's errors on any {len(kernel.num_examples)} linear "
        f"tasks of {kernel.num_examples[0]} examples each, with the noise {kernel.noise_std:g}."
    )
    return _fitted_section("kernel", testbed.models[0], caption, kernel.misses)


def fitting_jobs(testbed: Testbed, folder: Path) -> list[Job]:
    """Each job has the name of the setting that asks for it."""
    return [
        Job(
            "calibrate",
            functools.partial(_fit_kernel, testbed),
            functools.partial(_publish_kernel, testbed, folder),
            folder / kernels.NAME,
            kernels.load_kernel,
        ),
        Job(
            "surrogate",
            functools.partial(_fit_surrogate, testbed),
            functools.partial(_publish_surrogate, testbed, folder),
            folder / surrogates.NAME,
            surrogates.load_surrogate,
        ),
    ]


def require_fittable(testbed: Testbed, setting: str) -> None:
    if (
        len(testbed.models) != 1
        or not testbed.has_family
        or testbed.classes
        or len(testbed.tasks) > MAX_TASKS
    ):
        raise InputError(
            f"`{setting}` takes one `model` for regression, with at most {MAX_TASKS} tasks and no "
            "`data`."
        )
