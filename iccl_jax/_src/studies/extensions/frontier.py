"""The frontier between adapting and remembering, by exact theory, with the trained networks placed
on it.
"""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import xarray as xr

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.metrics import LABEL_ERRORS, in_words
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.fitting.calibration import errors_on, predicted_errors
from iccl_jax._src.fitting.closest_theory import DELTA_GRID, closest
from iccl_jax._src.fitting.geometries import held_out_geometries, rotated
from iccl_jax._src.learners.cue_adapters import tasks_for
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure import ranking
from iccl_jax._src.measure.datasets import along, ci95, summarized
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.ranking import DIMS, EXAMPLES, NOISE, TASKS
from iccl_jax._src.predictors.delta_layer import delta_layer
from iccl_jax._src.predictors.least_squares import pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.predictors.predictor import Predictor, predict
from iccl_jax._src.predictors.tunable import tunable_of, with_values
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table, columns_along, mean_cell, number_cell, table_of
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.studies.extensions import networks
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints, trained
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.theory.limits import final_error_floor
from iccl_jax._src.training.settings import TrainSettings

_CURVE_POINTS = 60
_TOLERANCE = 0.1
_LENGTHS = {"train_length": np.geomspace(1, 1e4, 41)}
_LAYER = one_layer(train_length=1, past_queries="labelled")
_DELTA = delta_layer(1.0, past_queries="labelled")
_THEORIES: dict[str, tuple[Predictor, dict[str, np.ndarray]]] = {
    "attention": (_LAYER, _LENGTHS),
    "decayed_attention": (
        _LAYER,
        _LENGTHS | {"decay": 1 - np.append(0, np.geomspace(1e-3, 0.5, 40))},
    ),
    "delta_rule": (_DELTA, DELTA_GRID),
    "least_squares": (pooled_least_squares(past_queries="labelled"), {}),
}
_LABELS = {
    "attention": "masked layer, over N",
    "decayed_attention": "decayed layer, over N and decay",
    "delta_rule": "delta rule, over rate and decay",
    "least_squares": "least squares",
}


@dataclasses.dataclass(frozen=True)
class _Design:
    """The networks of the study `networks`, a gated DeltaNet of one layer, and shipped models."""

    networks: networks.Design
    one_layer: TrainSettings
    shipped: dict[str, str]
    theories: tuple[str, ...] = tuple(_THEORIES)


_ONE_LAYER = dataclasses.replace(
    networks.FULL.training, network="gated_deltanet", layers=1, heads=1, noise_std=NOISE
)
_FULL = _Design(
    networks.FULL,
    _ONE_LAYER,
    {"task_sequences": ranking.MODELS["task_sequences"], "cued": "iccl:cued-d5"},
)
_TINY = _Design(
    dataclasses.replace(networks.TINY, networks=()), networks.TINY.training, {}, ("least_squares",)
)
_FOLLOWS = Statement(
    "deltanet_follows_its_theory",
    "A trained gated DeltaNet of one layer follows the delta rule's theory, at its best-fitting "
    "rate and decay, to within 10% in all.",
    OUR_SOURCE,
)


def _frontier(predictor: Predictor, grid: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the mean generalization and final error at those values that no others beat in both,
    padded with NaN.
    """

    def errors(values: jax.Array) -> list[jax.Array]:
        varied = with_values(predictor, **dict(zip(grid, values, strict=True)))
        return [
            predict(varied, name, ranking.independent_tasks(), EXAMPLES).total.mean()
            for name in LABEL_ERRORS
        ]

    points = np.array(list(itertools.product(*grid.values())))
    found = np.transpose(jax.jit(lambda points: jax.lax.map(errors, points))(points))
    found = found[found[:, 0].argsort()]
    best = found[found[:, 1] <= np.minimum.accumulate(found[:, 1])]
    best = best[np.unique(np.linspace(0, len(best) - 1, _CURVE_POINTS).astype(int))]
    return np.pad(best, ((0, _CURVE_POINTS - len(best)), (0, 0)), constant_values=np.nan)


def _placed(model: TrainedModel, context: Context) -> xr.Dataset:
    tasks = tasks_for(model, ranking.independent_tasks())
    counts = ranking.more_prompts(context.settings)
    found = evaluate(
        {"": model}, tasks, EXAMPLES, past_queries="labelled", transfer=False, **counts
    ).replicates
    return found[list(LABEL_ERRORS)].mean(["learner", "position"])


def _against_theory(model: TrainedModel, context: Context) -> xr.Dataset:
    """Fits the rate and the decay on five geometries, and predicts five others."""
    seed = context.settings.seed
    repeats = 4 * context.settings.num_prompts
    generator = np.random.default_rng([seed, int(Stream.TASKS)])
    layout = sequence_layout(TASKS, EXAMPLES, past_queries="labelled")
    weights = DIMS**0.5 * held_out_geometries(generator, TASKS, DIMS)
    turned = rotated(generator, np.broadcast_to(weights, (repeats, *weights.shape)))
    samples = errors_on(
        model, turned, key=seeded_key(seed, Stream.EVALUATION), noise_std=NOISE, layout=layout
    )
    theory = closest(
        _DELTA, DELTA_GRID, weights[::2], NOISE, EXAMPLES, samples.mean(axis=0)[::2, 0]
    )
    axes = ("geometry", "metric", "position")
    replicates = samples[:, 1::2].reshape(REPLICATES, -1, *samples[0, 1::2].shape).mean(axis=1)
    predicted = np.asarray(predicted_errors(theory, weights[1::2], NOISE, EXAMPLES))
    variables = {
        "measured_replicates": (("replicate", *axes), replicates),
        "predicted": (axes, predicted),
    }
    return xr.Dataset({**variables, **tunable_of(theory)}, {"metric": list(LABEL_ERRORS)})


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    seeds = design.networks.seeds
    models = networks.trained_networks(context, design.networks)
    models["one_layer_deltanet"] = trained(context, "one_layer_deltanet", design.one_layer, seeds)
    placed = {name: [_placed(model, context) for model in own] for name, own in models.items()}
    placed |= {
        name: [_placed(load_model(shipped), context)] * seeds
        for name, shipped in design.shipped.items()
    }
    dataset = summarized(
        along("learner", placed, (along("seed", range(seeds), own) for own in placed.values()))
    )
    curves = np.stack([_frontier(*_THEORIES[name]) for name in design.theories])
    dataset = dataset.merge(
        along(
            "seed",
            range(seeds),
            (_against_theory(one, context) for one in models["one_layer_deltanet"]),
        )
    )
    dataset["frontier"] = xr.DataArray(
        curves, {"theory": list(design.theories)}, ("theory", "place", "metric")
    )
    dataset["floor"] = float(final_error_floor(ranking.independent_tasks()))
    shipped = {name: digest(load_model(name).params) for name in design.shipped.values()}
    return made_with(dataset, design, fingerprints(models) | shipped)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    trade, fit = axes[0]
    for name in dataset.theory.values:
        curve = dataset.frontier.sel(theory=name).dropna("place").values
        marker = "." if len(curve) > 4 else style.look(name).marker
        trade.plot(
            *curve.T,
            marker=marker,
            markersize=3 if marker == "." else 6,
            color=style.look(name).color,
            label=f"Theory: {_LABELS[name]}",
        )
    for name, look in style.looks(dataset.learner.values).items():
        own = dataset.sel(learner=name)
        spreads = ci95(own, "final_error"), ci95(own, "generalization")
        trade.errorbar(
            own.generalization,
            own.final_error,
            *spreads,
            fmt=look.marker,
            color=look.color,
            markersize=7,
            label=look.label,
        )
    trade.axhline(
        float(dataset.floor),
        color=style.BLACK,
        linestyle="--",
        linewidth=1,
        label=style.look("floor").label,
    )
    trade.set(
        xlabel=plots.LABELS["generalization"],
        ylabel=plots.LABELS["final_error"],
        title="Down remembers, and left adapts",
    )
    look = style.look("one_layer_deltanet")
    measured = dataset.measured_replicates.mean("replicate")
    fit.axline((0, 0), slope=1, color=style.GREY, linewidth=0.8)
    fit.plot(
        measured.values.ravel(),
        dataset.predicted.transpose(*measured.dims).values.ravel(),
        look.marker,
        color=look.color,
        markersize=3,
    )
    fit.set(
        xlabel="measured MSE",
        ylabel="MSE by the delta rule's theory",
        title="One layer of gated DeltaNet, on unseen geometries",
    )


def _misses(dataset: xr.Dataset, metric: str) -> list[tuple[claims.Contrasts, dict[str, float]]]:
    seeds = (dataset.sel(seed=seed, metric=metric) for seed in dataset.seed.values)
    return [claims.within(own.predicted, own.measured_replicates, _TOLERANCE) for own in seeds]


def _claims(dataset: xr.Dataset) -> list[Claim]:
    contrasts = {}
    for metric in LABEL_ERRORS:
        by_seed = [found for found, _ in _misses(dataset, metric)]
        for name in by_seed[0]:
            contrasts[f"{name}, {in_words(metric)}"] = xr.concat(
                [xr.DataArray(one[name]) for one in by_seed], "seed"
            )
    return [_FOLLOWS.judge("one_layer_deltanet", contrasts)]


def _relative_error(row: xr.Dataset) -> str:
    _, evidence = claims.within(row.predicted, row.measured_replicates, _TOLERANCE)
    return f"{evidence['relative error']:.1%}"


def _tables(dataset: xr.Dataset) -> list[Table]:
    placed = {in_words(name).capitalize(): mean_cell(name) for name in LABEL_ERRORS}
    fitted = {
        "Fitted rate": number_cell("rate", ".3g"),
        "Fitted decay": number_cell("decay", ".3g"),
    }
    fitted |= columns_along(dataset, "metric", _relative_error, "Relative error of {}")
    return [
        table_of("MSE, with its 95% interval", dataset, {"Model": "learner"}, placed),
        table_of(
            "One layer of gated DeltaNet against its theory", dataset, {"Seed": "seed"}, fitted
        ),
    ]


def _finding(dataset: xr.Dataset) -> str:
    misses = [
        miss["relative error"] for metric in LABEL_ERRORS for _, miss in _misses(dataset, metric)
    ]
    adapting, its_final = dataset.frontier.sel(theory="delta_rule").values[0]
    return (
        "Without a cue, adapting costs remembering: the delta rule's best generalization, "
        f"{adapting:.2f}, comes with the final error {its_final:.1f}. On a trained layer of gated "
        f"DeltaNet its exact theory has a relative error of {min(misses):.0%} to "
        f"{max(misses):.0%}."
    )


STUDY = Study(
    name="frontier",
    title="The frontier between adapting and remembering",
    caption=f"Three unrelated tasks of {EXAMPLES + 1} points at d = {DIMS}, with the noise "
    f"{NOISE} and true labels. A line joins the settings of one exact theory that no other "
    "setting beats in both errors. Large markers are trained networks, on single tasks unless "
    "their name says otherwise; bars are 95% intervals over five seeds and their prompts. On the "
    "right, the rate and the decay are fitted to the generalization on five geometries, and both "
    "errors on five others are shown.",
    run=_run,
    draw=_draw,
    panels=lambda _: (1, 2),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
