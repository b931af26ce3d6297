"""For `iccl evaluate`, what a model does with its context: influence, whom it resembles, and its kernel."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import is_clearly_positive
from iccl_jax._src.commands.testbed import Testbed, label
from iccl_jax._src.evaluation import resemblance
from iccl_jax._src.evaluation.calibration import calibrate
from iccl_jax._src.evaluation.influence import influence_on
from iccl_jax._src.evaluation.sampling import Sampling
from iccl_jax._src.evaluation.surrogate_fit import surrogate
from iccl_jax._src.predictors.fitted import direction_remark
from iccl_jax._src.predictors.predictor import HeldOutError
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit, noted
from iccl_jax._src.report.page import Section, Table, with_error
from iccl_jax._src.report.results import along
from iccl_jax._src.storage import kernels, surrogates
from iccl_jax._src.storage.models import StoredModel
from iccl_jax._src.tasks.distribution import TaskDistribution

_STRETCHES, _IGNORED_SHARE = 5, 0.2


def ignored_stretches(found: xr.Dataset, num_prompts: int) -> Iterator[tuple[int, int]]:
    """Yields the first and last example, from 1, of each stretch that clearly has under a fifth of an even share.

    Fifths of the prompt are tested, whose means are precise, and single examples, which a fifth's mean would hide.
    """
    shares, errors = found.influence.values, found.influence_se.values
    least = _IGNORED_SHARE * shares.mean()
    is_ignored = is_clearly_positive(least - shares, errors, num_prompts)
    for points in np.array_split(np.arange(len(shares)), min(_STRETCHES, len(shares))):
        error = np.linalg.norm(errors[points]) / len(points)
        is_ignored[points] |= is_clearly_positive(least - shares[points].mean(), float(error), num_prompts)
    edges = np.flatnonzero(np.diff(is_ignored, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        yield start + 1, stop


def _warning(stored: StoredModel, stretches: Sequence[tuple[int, int]]) -> str:
    shown = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in stretches)
    has_newest = stretches[-1][1] == stored.train_length
    if (stored.settings or {}).get("change_rate") and not has_newest:
        remark = "It was trained on changing tasks, so that may be by design."
    else:
        remark = "It cannot see what stands there" + (", which includes its newest example." if has_newest else ".")
    return f"{stored.name} nearly ignores the examples {shown} of {stored.train_length}. {remark}"


def influences(models: Sequence[StoredModel], distribution: TaskDistribution, sampling: Sampling) -> xr.Dataset:
    parts, warnings = [], []
    # Standard normal inputs, in the dimensions that were live in training.
    is_live = np.diag(distribution.tasks().covariance) > 0
    tasks = dataclasses.replace(distribution, covariance=tuple(is_live.astype(float)), noise_std=0.0).tasks()
    for one in models:
        found = influence_on(one.model, tasks, one.train_length, sampling.num_prompts, sampling.seed)
        parts.append(found)
        if stretches := list(ignored_stretches(found, sampling.num_prompts)):
            warnings.append(_warning(one, stretches))
            note(f"warning: {warnings[-1]}")
    return noted(along("model", [one.name for one in models], parts), *warnings)


def _looks(dataset: xr.Dataset) -> Iterator[tuple[str, style.Look]]:
    return zip(dataset.model.values, style.looks(map(label, dataset.model.values)).values(), strict=True)


def _draw_influence(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for name, look in _looks(dataset):
        curve = dataset.sel(model=name)
        style.draw(axes[0, 0], curve.point + 1, curve.influence, curve.influence_se, look)
    axes[0, 0].axhline(0, color=style.GREY, linewidth=1)
    axes[0, 0].set(xlabel="example's place in the prompt", ylabel="share of the task's weights")


def _draw_resemblance(dataset: xr.Dataset, axes: np.ndarray) -> None:
    places = np.arange(dataset.sizes["learner"])
    for name, look in _looks(dataset):
        found = dataset.sel(model=name)
        style.draw(axes[0, 0], places, found.share, found.share_se, look, joined=False)
    axes[0, 0].axhline(resemblance.FIT_THRESHOLD, color=style.GREY, linestyle="--", label="Counts as a fit")
    axes[0, 0].set_xticks(
        places, [style.look(str(name)).label for name in dataset.learner.values], rotation=15, ha="right"
    )
    axes[0, 0].set(ylabel="squared difference / squared prediction", ylim=(0, None))


def _resemblance_tables(dataset: xr.Dataset) -> Iterator[Table]:
    for name in dataset.model.values:
        found = dataset.sel(model=name)
        cells = (found.sel(learner=learner) for learner in found.sortby("share").learner.values)
        rows = [
            [
                style.look(c.learner.item()).label,
                "" if c.parameter == "none" else f"{c.parameter.item()} {float(c.tuned_value):.3g}",
                with_error(c.difference, c.difference_se),
                with_error(c.share, c.share_se),
            ]
            for c in cells
        ]
        nearest = resemblance.nearest(found)
        verdict = (
            "no learner fits" if nearest == resemblance.NONE_FITS else f"the nearest is {style.look(nearest).label}"
        )
        yield Table(f"{name}: {verdict}", ["Learner", "Tuned to", "Mean squared difference", "Share"], rows)


INFLUENCE = Exhibit(
    name="influence",
    title="Each example's influence",
    caption="One task with standard normal inputs, at the trained length, or at 2 d examples where that is not known. "
    "Least squares takes an equal share from every example; a model that ignores a stretch takes none from it.",
    draw=_draw_influence,
    panels=lambda _: (1, 1),
)
NEAREST_LEARNER = Exhibit(
    name="nearest_learner",
    title="Which learner it resembles",
    caption="Predictions at each task's own query, at the largest M and with true labels. Each classical learner's "
    "parameter is tuned for nearness on other prompts.",
    draw=_draw_resemblance,
    panels=lambda _: (1, 1),
    tables=lambda dataset: list(_resemblance_tables(dataset)),
)


def _fitted_section(kind: str, stored: StoredModel, caption: str, misses: Sequence[HeldOutError]) -> Section:
    caption += " Give it to `iccl plan` or `iccl sweep` as --predictor."
    if stored.measured_on.favours_directions:
        caption += f" {direction_remark(kind, stored.name)}"
    note(caption)
    rows = [[miss.geometries, *(f"{share:.1%}" for share in (miss.value, miss.noise, miss.median))] for miss in misses]
    header = ["Case", "Miss", "Sampling noise", "Median relative miss"]
    table = Table(
        "Its miss on cases that it was not fitted to: sum |predicted - measured| / sum measured", header, rows
    )
    return Section(kind, f"Its {kind}", caption, tables=[table], has_figure=False)


def surrogate_section(bed: Testbed, sampling: Sampling, folder: Path) -> Section:
    stored, lengths = bed.models[0], bed.lengths
    noise, points = (
        stored.measured_on.noise_std,
        min(lengths.usable_points, lengths.points(max(sampling.examples))),
    )
    sizes: dict[str, Any] = {"dims": stored.dims, "max_tasks": lengths.num_tasks, "max_points": points}
    fitted = surrogate(
        stored.model, **sizes, noise_std=noise, seed=sampling.seed, num_prompts=64 * sampling.num_prompts
    )
    surrogates.save_surrogate(fitted, folder / surrogates.NAME)
    caption = (
        f"{surrogates.NAME} predicts this model's errors on up to {lengths.num_tasks} linear tasks in up to {points} "
        f"points, with true labels and the noise {noise:g}."
    )
    return _fitted_section("surrogate", stored, caption, fitted.misses)


def calibration_section(bed: Testbed, sampling: Sampling, folder: Path) -> Section:
    stored, num_tasks, examples = bed.models[0], len(bed.plain), bed.examples[-1]
    noise = stored.measured_on.noise_std
    kernel = calibrate(
        stored.model,
        dims=stored.dims,
        num_tasks=num_tasks,
        num_examples=examples,
        noise_std=noise,
        seed=sampling.seed,
        num_prompts=32 * sampling.num_prompts,
    )
    kernels.save_kernel(kernel, folder / kernels.NAME)
    caption = (
        f"{kernels.NAME} predicts this model's errors on any {num_tasks} linear tasks of {examples} examples "
        f"each, with true labels and the noise {noise:g}."
    )
    return _fitted_section("kernel", stored, caption, kernel.misses)
