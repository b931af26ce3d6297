"""Claims, and verdicts computed from a run's own numbers.

A claim is put as contrasts that are all positive if it is true. Each contrast comes as replicates:
its value on disjoint groups of prompts, perhaps for each of several seeds. Their spread gives a
paired standard error; an exact value has none.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Interval

OUR_SOURCE = "This project"

Contrasts = Mapping[str, xr.DataArray | float]


def _by_seed(contrast: xr.DataArray | float) -> np.ndarray:
    """Returns `[seeds, replicates]`.

    A contrast without seeds is about one learner, which counts as one.
    """
    if isinstance(contrast, xr.DataArray) and "seed" in contrast.dims:
        return (
            contrast.transpose("seed", ...).values.reshape(contrast.sizes["seed"], -1).astype(float)
        )
    return np.ravel(contrast).astype(float)[None]


@dataclasses.dataclass(frozen=True)
class Claim:
    """One row of `claims.json`.

    `reason` names, for a claim that fails, the number that goes against it.
    """

    id: str
    statement: str
    source: str
    learner: str
    verdict: str
    evidence: Mapping[str, float | str]
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Statement:
    id: str
    text: str
    source: str

    def undecided(self, learner: str, reason: str) -> Claim:
        return Claim(self.id, self.text, self.source, learner, "inconclusive", {"reason": reason})

    def judge(self, learner: str, contrasts: Contrasts, **context: float | str) -> Claim:
        """It holds if every contrast is clearly positive, and fails if one is clearly negative or
        exactly 0.
        """
        samples = {name: _by_seed(values) for name, values in contrasts.items()}
        if not samples or not all(np.isfinite(values).all() for values in samples.values()):
            return self.undecided(learner, "This run lacks a measurement that the claim needs.")
        evidence = dict(context)
        for name, values in samples.items():
            evidence[name] = float(f"{values.mean():.5g}")
            evidence[f"{name} (standard error)"] = float(
                f"{statistics.SeedErrors.of(values).standard_error:.3g}"
            )
        intervals = {
            name: functools.partial(statistics.interval_over_seeds, one)
            for name, one in samples.items()
        }
        return self._claim(learner, intervals, evidence)

    def judge_intervals(
        self, learner: str, contrasts: Mapping[str, Callable[..., Interval]]
    ) -> Claim:
        """As `judge`, for contrasts that come as functions from a confidence `level` to their
        interval.
        """
        shown = "{:+.3f}, 95% interval {:+.3f} to {:+.3f}"
        evidence = {name: shown.format(*interval_at()) for name, interval_at in contrasts.items()}
        return self._claim(learner, contrasts, evidence)

    def _claim(
        self,
        learner: str,
        intervals: Mapping[str, Callable[..., Interval]],
        evidence: Mapping[str, float | str],
    ) -> Claim:
        weakest = min(intervals, key=lambda name: statistics.verdict(intervals[name]))
        verdict = statistics.verdict(intervals[weakest]).name.lower()
        reason = ""
        if verdict == "fails":
            reason = (
                f"“{weakest}” would have to be positive, and is {intervals[weakest]().value:.2g}."
            )
        return Claim(self.id, self.text, self.source, learner, verdict, evidence, reason)

    def judge_each(
        self, replicates: xr.DataArray, contrasts: Callable[[xr.DataArray], Contrasts]
    ) -> list[Claim]:
        """Judges every learner of `replicates` by the same contrasts."""
        return [
            self.judge(str(name), contrasts(replicates.sel(learner=name)))
            for name in replicates.learner.values
        ]


def falls(values: xr.DataArray, dim: str, symbol: str) -> Contrasts:
    """The drops from the first value along `dim` to the middle one, and from there to the last."""
    values = values.dropna(dim)
    if values.sizes[dim] < 2:
        return {}
    steps = values[dim].values[sorted({0, values.sizes[dim] // 2, values.sizes[dim] - 1})]
    return {
        f"at {symbol} {early:g} minus at {late:g}": values.sel({dim: early})
        - values.sel({dim: late})
        for early, late in itertools.pairwise(steps)
    }


def halves(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Returns the mean of half the replicates, to choose by, and the other half, to test the choice
    on.
    """
    return values.isel(replicate=slice(0, None, 2)).mean("replicate"), values.isel(
        replicate=slice(1, None, 2)
    )


def peaks(values: xr.DataArray, dim: str, symbol: str) -> Contrasts:
    """How far the highest inner value along `dim` lies above both ends."""
    values = values.dropna(dim)
    if values.sizes[dim] < 3:
        return {}
    inner = values.isel({dim: slice(1, -1)})
    top = inner.isel({dim: chosen_by_others(inner, dim)})
    return {
        f"the peak minus at {symbol} {end:g}": top - values.sel({dim: end}, drop=True)
        for end in values[dim].values[[0, -1]]
    }


def chosen_by_others(values: xr.DataArray, dim: str) -> xr.DataArray:
    """Returns for each replicate the index along `dim` at which the other replicates' mean is
    highest.
    """
    return (values.sum("replicate") - values).fillna(-np.inf).argmax(dim)  # type: ignore[return-value]


def magnitude(difference: xr.DataArray, dims: Sequence[str] = ("replicate",)) -> xr.DataArray:
    """Returns replicates of the absolute value of the mean."""
    return difference * np.sign(difference.mean(dims))


def within(
    predicted: xr.DataArray, measured: xr.DataArray, tolerance: float
) -> tuple[Contrasts, dict[str, float]]:
    """The claim that sum |predicted - measured| / sum measured is below `tolerance`,
    and that relative error.
    """
    cells = [dim for dim in measured.dims if dim != "replicate"]
    gaps = magnitude(predicted - measured)
    miss = gaps.sum(cells) / measured.where(gaps.notnull()).mean("replicate").sum()
    if gaps.isnull().all():
        return {}, {}
    return {f"{tolerance:g} minus the relative error": tolerance - miss}, {
        "relative error": round(float(miss.mean()), 4)
    }
