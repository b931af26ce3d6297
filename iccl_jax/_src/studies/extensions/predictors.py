"""Every predictor against the shipped GPT-2s of linear tasks, at equal norms and one length."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import xarray as xr

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.metrics import LABEL_ERRORS, in_words
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.fitting.calibration import calibrate, errors_on, predicted_errors
from iccl_jax._src.fitting.closest_theory import DELTA_GRID, closest
from iccl_jax._src.fitting.geometries import held_out_geometries, rotated
from iccl_jax._src.measure.datasets import along, ci95, summarized
from iccl_jax._src.predictors.delta_layer import delta_layer
from iccl_jax._src.predictors.least_squares import pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.tunable import tunable_of
from iccl_jax._src.report import claims, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table, columns_along, number_cell, table_of
from iccl_jax._src.storage.models import load_model, open_model
from iccl_jax._src.studies.fitted import FITS, TINY_FIT, Fit, fitted_surrogate
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.tasks.prompts import sequence_layout


@dataclasses.dataclass(frozen=True)
class _Case:
    """A model, its layout, the prompts of its calibration, and those for each geometry that it is
    tested on.
    """

    model: str
    num_tasks: int
    num_examples: int
    calibration_prompts: int
    repeats: int
    fit: Fit


_FULL = (
    _Case("iccl:linear", 5, 19, 8192, 512, FITS["iccl:linear"]),
    _Case("iccl:single-task-d5", 4, 9, 8192, 1024, FITS["iccl:single-task-d5"]),
    _Case("iccl:task-sequences-d5", 4, 9, 8192, 1024, FITS["iccl:task-sequences-d5"]),
)
_TINY = (_Case("iccl:single-task-d5", 2, 7, 256, 32, TINY_FIT),)
_NAMES = {
    "one_layer": "The one-layer theory",
    "one_layer_fitted": "The one-layer theory at its best-fitting N",
    "pooled_least_squares": "The least-squares theory",
    "delta_layer": "The delta rule's theory at its best-fitting rate and decay",
    "kernel": "The calibrated kernel",
    "surrogate": "The surrogate",
}


def _compare(case: _Case, context: Context) -> xr.Dataset:
    seed = context.settings.seed
    stored = open_model(case.model)
    count = case.num_tasks
    examples = case.num_examples
    model = stored.model
    dims = stored.dims
    noise = stored.measured_on.noise_std
    kernel = calibrate(
        model,
        dims=dims,
        num_tasks=count,
        num_examples=examples,
        noise_std=noise,
        past_queries="labelled",
        seed=seed,
        num_prompts=case.calibration_prompts,
    )
    generator = np.random.default_rng([seed, int(Stream.TASKS)])
    weights = dims**0.5 * held_out_geometries(generator, count, dims)
    turned = rotated(generator, np.broadcast_to(weights, (case.repeats, *weights.shape)))
    layout = sequence_layout(count, examples, past_queries="labelled")
    samples = errors_on(
        model, turned, key=seeded_key(seed, Stream.EVALUATION), noise_std=noise, layout=layout
    )
    layer = one_layer(
        train_length=stored.train_length, train_noise_std=noise, past_queries="labelled"
    )
    nearest = functools.partial(
        closest,
        weights=weights,
        noise_std=noise,
        examples=examples,
        measured=samples.mean(axis=0)[:, 0],
    )
    best_layer = nearest(layer, {"train_length": np.append(np.geomspace(1, 1000, 61), np.inf)})
    best_rule = nearest(delta_layer(1.0, past_queries="labelled"), DELTA_GRID)
    closed_forms = [layer, best_layer, pooled_least_squares(past_queries="labelled"), best_rule]
    predictors = [*closed_forms, kernel, fitted_surrogate(context, case.fit)]
    axes = ("geometry", "metric", "position")
    coords = {
        "metric": list(LABEL_ERRORS),
        "position": np.arange(count),
        "predictor": list(_NAMES),
        "case": [miss.geometries for miss in kernel.misses],
    }
    measured = xr.Dataset(
        {
            "measured": (
                ("replicate", *axes),
                samples.reshape(REPLICATES, -1, *samples.shape[1:]).mean(axis=1),
            )
        },
        coords,
    )
    return (
        summarized(measured)
        .assign_coords(coords)
        .assign(
            predicted=(
                ("predictor", *axes),
                np.stack([predicted_errors(one, weights, noise, examples) for one in predictors]),
            ),
            train_length=stored.train_length,
            fitted_length=tunable_of(best_layer)["train_length"],
            kernel_miss=("case", [miss.value for miss in kernel.misses]),
            kernel_noise=("case", [miss.noise for miss in kernel.misses]),
        )
    )


def _run(context: Context, design: Sequence[_Case] = _FULL) -> xr.Dataset:
    names = [case.model for case in design]
    dataset = along("learner", names, (_compare(case, context) for case in design))
    return made_with(dataset, design, {name: digest(load_model(name).params) for name in names})


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for row, metric in zip(axes, LABEL_ERRORS, strict=True):
        for panel, name in zip(row, dataset.learner.values, strict=True):
            part = dataset.sel(learner=name, metric=metric)
            diagonal = np.linspace(float(part.measured.min()), float(part.measured.max()))
            panel.plot(diagonal, diagonal, color=style.GREY, linewidth=0.8)
            for predictor in (
                "one_layer",
                "pooled_least_squares",
                "delta_layer",
                "kernel",
                "surrogate",
            ):
                look = style.look(predictor)
                predicted = part.predicted.sel(predictor=predictor).values.ravel()
                panel.errorbar(
                    part.measured.values.ravel(),
                    predicted,
                    xerr=ci95(part, "measured").values.ravel(),
                    fmt=look.marker,
                    color=look.color,
                    label=look.label,
                    markersize=3,
                    linewidth=0.7,
                    alpha=0.8,
                )
            panel.set(
                xlabel="measured MSE",
                ylabel="predicted MSE",
                title=f"{name}, {metric.replace('_', ' ')}",
            )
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
        for name in dataset.learner.values
        for contrasts, miss in [_within(dataset, name, predictor)]
    ]


def _relative_error(row: xr.Dataset) -> str:
    return f"{claims.within(row.predicted, row.measured_replicates, 0.1)[1]['relative error']:.1%}"


def _tables(dataset: xr.Dataset) -> list[Table]:
    by_model = columns_along(dataset, "learner", _relative_error)
    errors = [
        table_of(
            f"The relative error of {in_words(metric)}: sum |predicted - measured| / sum measured",
            dataset.sel(metric=metric),
            {"Predictor": "predictor"},
            by_model,
        )
        for metric in LABEL_ERRORS
    ]
    lengths = {
        "In training": number_cell("train_length", "g"),
        "Best-fitting": number_cell("fitted_length", ".3g"),
    }
    checks = {
        "Relative error": number_cell("kernel_miss", ".1%"),
        "Sampling error": number_cell("kernel_noise", ".1%"),
    }
    return [
        *errors,
        table_of("The one-layer theory's N", dataset, {"Model": "learner"}, lengths),
        table_of("Each kernel's own check", dataset, {"Model": "learner", "Case": "case"}, checks),
    ]


def _finding(dataset: xr.Dataset) -> str:
    def span(predictor: str) -> str:
        misses = [
            _within(dataset, name, predictor)[1]["relative error"]
            for name in dataset.learner.values
        ]
        return f"{min(misses):.0%} to {max(misses):.0%}"

    return (
        "On three trained GPT-2s' generalization, the one-layer theory has a relative error of "
        f"{span('one_layer')}. At equal norms and one length, a kernel has {span('kernel')}, and "
        f"a surrogate {span('surrogate')}."
    )


STUDY = Study(
    name="predictors",
    title="Which theory describes a trained model",
    caption="Ten geometries of equal norm that no kernel or surrogate saw, each turned at random "
    "for hundreds of prompts, with true labels and each model's training noise: five tasks of 19 "
    "examples at d = 20, and four of 9 at d = 5. The one-layer theory gets the same layout and "
    "the model's training length; its best-fitting N, and the delta rule's rate and decay, are "
    "fitted to these very measurements of generalization. For a trained model choose the "
    "surrogate, which holds at any length. The closed forms are exact for their own learners, and "
    "a kernel holds for one layout.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (len(LABEL_ERRORS), dataset.sizes["learner"]),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
