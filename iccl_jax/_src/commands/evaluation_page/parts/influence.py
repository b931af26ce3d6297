"""How much each example of a prompt counts."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import is_clearly_positive
from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed, label
from iccl_jax._src.measure.datasets import along, ci95, noted, summarized
from iccl_jax._src.measure.influence import influence_on
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.storage.models import StoredModel

_STRETCHES, _IGNORED_SHARE = 5, 0.2


def ignored_stretches(found: xr.Dataset, replicates: int) -> Iterator[tuple[int, int]]:
    """Yields the first and last example, from 1, of each stretch that clearly has under a fifth of an even share.

    Fifths of the prompt are tested, whose means are precise, and single examples, which a fifth's mean would hide.
    """
    shares, errors = found.influence.values, found.influence_se.values
    least = _IGNORED_SHARE * shares.mean()
    is_ignored = is_clearly_positive(least - shares, errors, replicates)
    for points in np.array_split(np.arange(len(shares)), min(_STRETCHES, len(shares))):
        error = np.linalg.norm(errors[points]) / len(points)
        is_ignored[points] |= is_clearly_positive(least - shares[points].mean(), float(error), replicates)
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


def _measure(testbed: Testbed) -> xr.Dataset:
    parts, warnings = [], []
    # Standard normal inputs, in the dimensions that were live in training.
    is_live = np.diag(testbed.tasks.covariance) > 0
    tasks = dataclasses.replace(testbed.distribution, covariance=tuple(is_live.astype(float)), noise_std=0.0).tasks()
    for one in testbed.models:
        counts = testbed.counts
        found = summarized(influence_on(one.model, tasks, one.train_length, counts["num_prompts"], counts["seed"]))
        parts.append(found)
        if stretches := list(ignored_stretches(found, found.sizes["replicate"])):
            warnings.append(_warning(one, stretches))
            note(f"warning: {warnings[-1]}")
    return noted(along("model", [one.name for one in testbed.models], parts), *warnings)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for name, look in zip(dataset.model.values, style.looks(map(label, dataset.model.values)).values(), strict=True):
        curve = dataset.sel(model=name)
        style.draw(axes[0, 0], curve.point + 1, curve.influence, ci95(curve, "influence"), look)
    axes[0, 0].axhline(0, color=style.GREY, linewidth=1)
    axes[0, 0].set(xlabel="example's place in the prompt", ylabel="share of the task's weights")


_EXHIBIT = Exhibit(
    name="influence",
    title="Each example's influence",
    caption="One task with standard normal inputs, at the trained length, or at 2 d examples where that is not known. "
    "Least squares takes an equal share from every example; a model that ignores a stretch takes none from it.",
    draw=_draw,
    panels=lambda _: (1, 1),
)
PART = Part(70, _EXHIBIT, _measure, applies=lambda testbed: testbed.has_family and not testbed.classes)
