"""Three predictors against every shipped model of linear tasks."""

import functools
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.evaluation.calibration import calibrate, errors_on, predicted_errors
from iccl_jax._src.evaluation.evaluate import REPLICATES
from iccl_jax._src.evaluation.geometries import held_out_geometries, rotated
from iccl_jax._src.predictors.kernel import KERNEL_METRICS
from iccl_jax._src.predictors.least_squares import pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import claims, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.page import Table
from iccl_jax._src.report.results import summarized
from iccl_jax._src.report.study import Study
from iccl_jax._src.storage.models import open_model
from iccl_jax._src.studies.li2026.setup import Bench, along
from iccl_jax._src.tasks.prompts import sequence_layout

_LAYOUTS = {"iccl:linear": (5, 19), "iccl:single-task-d5": (4, 9), "iccl:task-sequences-d5": (4, 9)}
_NAMES = {
    "one_layer": "The one-layer theory",
    "one_layer_fitted": "The one-layer theory at its best-fitting N",
    "pooled_least_squares": "The least-squares theory",
    "kernel": "The calibrated kernel",
}
_REPEATS = {5: 2048, 20: 512}


def _compare(name: str, seed: int) -> xr.Dataset:
    stored, (count, examples) = open_model(name), _LAYOUTS[name]
    model, noise, generator = (
        stored.model,
        stored.distribution.noise_std or 0.0,
        np.random.default_rng([seed, int(Stream.TASKS)]),
    )
    kernel = calibrate(model, dims=model.dims, num_tasks=count, num_examples=examples, noise_std=noise, seed=seed)
    weights = model.dims**0.5 * held_out_geometries(generator, count, model.dims)
    layout, turned = (
        sequence_layout(count, examples, past_queries="labelled"),
        rotated(generator, np.broadcast_to(weights, (_REPEATS[model.dims], *weights.shape))),
    )
    samples = errors_on(model, turned, key=seeded_key(seed, Stream.EVALUATION), noise_std=noise, layout=layout)
    layer = functools.partial(one_layer, train_noise_std=noise, past_queries="labelled")
    lengths = np.append(np.geomspace(1, 1000, 61), np.inf)
    gaps = [
        np.abs(predicted_errors(layer(train_length=n), weights, noise, examples) - samples.mean(axis=0))[:, 0].sum()
        for n in lengths
    ]
    fitted = lengths[np.argmin(gaps)]
    predictors = [layer(train_length=stored.train_length), layer(train_length=fitted), pooled_least_squares(), kernel]
    dims = ("geometry", "metric", "position")
    coords = {
        "metric": list(KERNEL_METRICS),
        "position": np.arange(count),
        "predictor": list(_NAMES),
        "case": [miss.geometries for miss in kernel.misses],
    }
    measured = xr.Dataset(
        {"measured": (("replicate", *dims), samples.reshape(REPLICATES, -1, *samples.shape[1:]).mean(axis=1))}, coords
    )
    return (
        summarized(measured)
        .assign_coords(coords)
        .assign(
            predicted=(
                ("predictor", *dims),
                np.stack([predicted_errors(one, weights, noise, examples) for one in predictors]),
            ),
            train_length=stored.train_length,
            fitted_length=fitted,
            kernel_miss=("case", [miss.value for miss in kernel.misses]),
            kernel_noise=("case", [miss.noise for miss in kernel.misses]),
        )
    )


def _run(bench: Bench) -> xr.Dataset:
    return along("learner", list(_LAYOUTS), (_compare(name, bench.settings.seed) for name in _LAYOUTS))


def _draw(dataset: xr.Dataset, axes: Any) -> None:
    for row, metric in zip(axes, KERNEL_METRICS, strict=True):
        for panel, name in zip(row, dataset.learner.values, strict=True):
            part = dataset.sel(learner=name, metric=metric)
            diagonal = np.linspace(float(part.measured.min()), float(part.measured.max()))
            panel.plot(diagonal, diagonal, color=style.GREY, linewidth=0.8)
            for predictor in ("one_layer", "pooled_least_squares", "kernel"):
                look, predicted = style.look(predictor), part.predicted.sel(predictor=predictor).values.ravel()
                panel.errorbar(
                    part.measured.values.ravel(),
                    predicted,
                    xerr=part.measured_se.values.ravel(),
                    fmt=look.marker,
                    color=look.color,
                    label=look.label,
                    markersize=3,
                    linewidth=0.7,
                    alpha=0.8,
                )
            panel.set(xlabel="measured MSE", ylabel="predicted MSE", title=f"{name}, {metric.replace('_', ' ')}")
            # On a linear axis, a predictor that is far off would flatten the others.
            if part.predicted.max() > 10 * part.measured.max():
                style.log_scale(panel)


def _within(
    dataset: xr.Dataset, name: str, predictor: str, metric: str = "generalization"
) -> tuple[claims.Contrasts, dict[str, float]]:
    part = dataset.sel(learner=name, metric=metric)
    return claims.within(part.predicted.sel(predictor=predictor), part.measured_replicates, 0.1)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    return [
        Statement(
            f"{predictor}_predicts_model",
            f"{text} predicts a model's generalization on unseen geometries to within 10% in all.",
            OUR_SOURCE,
        ).judge(name, contrasts, **miss)
        for predictor, text in _NAMES.items()
        for name in _LAYOUTS
        for contrasts, miss in [_within(dataset, name, predictor)]
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    misses = [
        [
            f"{style.look(predictor).label}",
            *(
                "; ".join(f"{_within(dataset, name, predictor, metric)[1]['miss']:.1%}" for metric in KERNEL_METRICS)
                for name in _LAYOUTS
            ),
        ]
        for predictor in _NAMES
    ]
    lengths = [
        "N in training; best-fitting N",
        *(
            f"{own:g}; {fitted:.3g}"
            for own, fitted in zip(dataset.train_length.values, dataset.fitted_length.values, strict=True)
        ),
    ]
    own = [
        [
            str(case),
            *(
                f"{miss:.1%} ({noise:.1%})"
                for miss, noise in zip(
                    dataset.kernel_miss.sel(case=case).values, dataset.kernel_noise.sel(case=case).values, strict=True
                )
            ),
        ]
        for case in dataset.case.values
    ]
    return [
        Table(
            "Sum |predicted - measured| / sum measured: generalization; final error",
            ["Predictor", *_LAYOUTS],
            [*misses, lengths],
        ),
        Table("Each kernel's own check: its miss (and what sampling alone would give)", ["Case", *_LAYOUTS], own),
    ]


def _finding(dataset: xr.Dataset) -> str:
    def span(predictor: str) -> str:
        misses = [_within(dataset, name, predictor)[1]["miss"] for name in _LAYOUTS]
        return f"{min(misses):.0%} to {max(misses):.0%}"

    return (
        f"The one-layer theory misses three trained GPT-2s' errors by {span('one_layer')}. A kernel, measured once "
        f"for each, misses by {span('kernel')}."
    )


STUDY = Study(
    name="predictors",
    title="Which theory describes a trained model",
    caption="Ten geometries of equal norm that no kernel was fitted to, each turned at random for hundreds of prompts, "
    "with true labels and each model's training noise: five tasks of 19 examples at d = 20, and four of 9 at d = 5. "
    "The one-layer theory gets the same layout and the model's training length; its best-fitting N is fitted to these "
    "very measurements.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (len(KERNEL_METRICS), dataset.sizes["learner"]),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
)
