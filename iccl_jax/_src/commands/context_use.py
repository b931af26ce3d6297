"""For `iccl evaluate`, what a model does with its context: influence, whom it resembles, and its kernel."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import is_clearly_positive
from iccl_jax._src.evaluation import resemblance
from iccl_jax._src.evaluation.calibration import calibrate
from iccl_jax._src.evaluation.influence import influence
from iccl_jax._src.evaluation.sampling import Sampling
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit, noted
from iccl_jax._src.report.page import Section, Table, with_error
from iccl_jax._src.report.results import along
from iccl_jax._src.storage import kernels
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
    for one in models:
        found = influence(
            one.model,
            dims=one.dims,
            num_examples=one.train_length,
            family=distribution.function_family(),
            num_prompts=sampling.num_prompts,
            seed=sampling.seed,
        )
        parts.append(found)
        if stretches := list(ignored_stretches(found, sampling.num_prompts)):
            warnings.append(_warning(one, stretches))
            note(f"warning: {warnings[-1]}")
    return noted(along("model", [one.name for one in models], parts), *warnings)


def _draw_influence(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for index, name in enumerate(dataset.model.values):
        curve = dataset.sel(model=name)
        style.draw(axes[0, 0], curve.point + 1, curve.influence, curve.influence_se, style.look(f"{name} ", index))
    axes[0, 0].axhline(0, color=style.GREY, linewidth=1)
    axes[0, 0].set(xlabel="example's place in the prompt", ylabel="share of the task's weights")


def _draw_resemblance(dataset: xr.Dataset, axes: np.ndarray) -> None:
    places = np.arange(dataset.sizes["learner"])
    for index, name in enumerate(dataset.model.values):
        found = dataset.sel(model=name)
        style.draw(axes[0, 0], places, found.share, found.share_se, style.look(f"{name} ", index))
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


def calibration_section(stored: StoredModel, sampling: Sampling, examples: int, folder: Path) -> Section:
    noise = stored.measured_on.noise_std or 0.0
    kernel = calibrate(
        stored.model,
        dims=stored.dims,
        num_tasks=sampling.num_tasks,
        num_examples=examples,
        noise_std=noise,
        seed=sampling.seed,
        num_prompts=32 * sampling.num_prompts,
    )
    kernels.save_kernel(kernel, folder / kernels.NAME)
    caption = (
        f"{kernels.NAME} predicts this model's errors on any {sampling.num_tasks} linear tasks of {examples} examples "
        f"each, with true labels and the noise {noise:g}. Give it to `iccl plan` or `iccl sweep` as --predictor."
    )
    note(caption)
    rows = [[miss.geometries, f"{miss.value:.1%}", f"{miss.noise:.1%}"] for miss in kernel.misses]
    table = Table("Its miss on ten geometries that it was not fitted to", ["Case", "Miss", "Sampling noise"], rows)
    return Section("kernel", "Its kernel", caption, tables=[table], has_figure=False)
