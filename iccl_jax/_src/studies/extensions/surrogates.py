"""How well a surrogate predicts each shipped model at any length, and what a plan made
by it gains.
"""

import dataclasses
import functools

import jax
import numpy as np
import xarray as xr

from iccl_jax._src.base.keys import Stream, derived_seed, seeded_key
from iccl_jax._src.base.metrics import LABEL_ERRORS, in_words
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.fitting.calibration import held_out_error
from iccl_jax._src.fitting.surrogate_fit import measured_case, unseen_cases
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.planning.budget import best_split, equal_shares
from iccl_jax._src.planning.order import best_order
from iccl_jax._src.predictors.surrogate import Surrogate
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    mean_cell,
    number_cell,
    table_of,
)
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.studies.fitted import FITS, TINY_FIT, Fit, fitted_surrogate
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.tasks.linear import linear_tasks

_TARGET = 0.08
_PLANNED_TASKS = 4


@dataclasses.dataclass(frozen=True)
class _Design:
    """Each fit with the prompts for one of its `cases`; and the sets of tasks that are planned,
    with their prompts.
    """

    fits: tuple[tuple[Fit, int], ...]
    cases: int
    plans: int
    plan_prompts: int


_FULL = _Design(tuple(zip(FITS.values(), (512, 512, 512, 1024, 768), strict=True)), 24, 6, 128)
_TINY = _Design(((TINY_FIT, 32),), 1, 1, 32)
_PREDICTS = Statement(
    "surrogate_predicts_any_length",
    "A surrogate predicts both errors at random lengths and norms to within 8% in all, noise "
    "included.",
    OUR_SOURCE,
)
_PLANS = Statement(
    "surrogate_plans_gain",
    "The order and the split that a surrogate plans beat equal shares, on the model itself.",
    OUR_SOURCE,
)


def _accuracy(model: Learner, fitted: Surrogate, repeats: int, count: int, seed: int) -> xr.Dataset:
    cases = unseen_cases(
        model, fitted, repeats=repeats, seed=derived_seed(seed, Stream.EVALUATION), count=count
    )
    predicted = np.concatenate(
        [case.predicted_by(fitted, fitted.noise_std) for case in cases], axis=-1
    )
    samples = np.concatenate([case.samples for case in cases], axis=-1)
    misses = [
        held_out_error("", predicted[index], samples[:, index])
        for index in range(len(LABEL_ERRORS))
    ]
    axes = ("metric", "query")
    means = samples.reshape(REPLICATES, -1, *predicted.shape).mean(axis=1)
    measured = xr.DataArray(means, dims=("replicate", *axes))
    gaps = (measured - xr.DataArray(predicted, dims=axes)) * xr.DataArray(
        np.sign(means.mean(axis=0) - predicted), dims=axes
    )
    variables = {
        name: ("metric", [getattr(miss, name) for miss in misses]) for name in ("noise", "median")
    }
    dataset = xr.Dataset(
        {"predicted": (axes, predicted), "measured": measured.mean("replicate"), **variables}
    )
    miss = summarized((gaps.sum("query") / dataset.measured.sum("query")).to_dataset(name="miss"))
    return dataset.merge(miss).assign_coords(
        metric=list(LABEL_ERRORS), query=np.arange(predicted.shape[1])
    )


def _gains(model: Learner, fitted: Surrogate, design: _Design, seed: int) -> xr.Dataset:
    """Independent tasks from N(0, I), with the whole prompt as their budget."""
    count = min(_PLANNED_TASKS, fitted.max_tasks)
    generator = np.random.default_rng([seed, int(Stream.TASKS)])
    budget = fitted.max_points - count - 1
    costs = []
    for number in range(design.plans):
        weights = generator.normal(size=(fitted.max_tasks, fitted.dims)).astype(np.float32)
        equal = equal_shares(budget, count)
        tasks = linear_tasks(weights[:count], noise_std=fitted.noise_std)
        order = best_order(tasks, equal, predictor=fitted).order
        split = best_split(tasks[order], budget, predictor=fitted, at_least=1).num_examples
        planned = np.concatenate([weights[order], weights[count:]])
        key = jax.random.fold_in(seeded_key(seed, Stream.ORDERS), number)
        found = (
            measured_case(model, fitted, own, counts, key, generator, design.plan_prompts)
            for own, counts in ((weights, equal), (planned, split))
        )
        costs.append(
            [
                case.samples[:, 0].mean(axis=-1).reshape(REPLICATES, -1).mean(axis=1)
                for case in found
            ]
        )
    given, planned = xr.DataArray(np.mean(costs, axis=0), dims=("layout", "replicate"))
    return summarized(
        xr.Dataset({"equal_shares": given, "planned": planned, "gain": given - planned})
    )


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    parts = []
    fingerprints = {}
    seed = context.settings.seed
    for fit, repeats in design.fits:
        model = load_model(fit.model)
        fitted = fitted_surrogate(context, fit)
        fingerprints[fit.model] = fitted.fingerprint
        parts.append(
            _accuracy(model, fitted, repeats, design.cases, seed).merge(
                _gains(model, fitted, design, seed)
            )
        )
    return made_with(along("learner", fingerprints, parts), design, fingerprints)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, name in zip(axes[0], dataset.learner.values, strict=True):
        own = dataset.sel(learner=name)
        ends = [float(own.measured.min()), float(own.measured.max())]
        panel.plot(ends, ends, color=style.GREY, linewidth=0.8)
        for metric, color, marker in zip(
            LABEL_ERRORS, (style.RED, style.INDIGO), "^o", strict=True
        ):
            cells = own.sel(metric=metric)
            panel.plot(
                cells.measured,
                cells.predicted,
                marker,
                color=color,
                markersize=2.5,
                label=in_words(metric).capitalize(),
            )
        panel.set(
            title=name, xlabel="measured MSE", ylabel="predicted MSE" if panel is axes[0, 0] else ""
        )
        for which in "xy":
            style.log_scale(panel, which)


def _claims(dataset: xr.Dataset) -> list[Claim]:
    return [
        *_PREDICTS.judge_each(
            dataset.miss_replicates,
            lambda miss: {
                f"{_TARGET:g} minus the relative error of {in_words(name)}": _TARGET
                - miss.sel(metric=name)
                for name in LABEL_ERRORS
            },
        ),
        *_PLANS.judge_each(
            dataset.gain_replicates, lambda gain: {"equal shares minus the plan": gain}
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    errors = {
        "Relative error": number_cell("miss", ".1%"),
        "Sampling error": number_cell("noise", ".1%"),
        "Its median over cases": number_cell("median", ".1%"),
    }
    gains = {
        "Equal shares": mean_cell("equal_shares"),
        "Planned": mean_cell("planned"),
        "Gain": mean_cell("gain"),
    }
    of_errors = "The relative error: sum |predicted - measured| / sum measured"
    of_gains = "Mean generalization of four tasks that fill the prompt, measured on the model"
    return [
        table_of(of_errors, dataset, {"Model": "learner", "Error": "metric"}, errors),
        table_of(of_gains, dataset, {"Model": "learner"}, gains),
    ]


def _finding(dataset: xr.Dataset) -> str:
    gains = dataset.gain / dataset.equal_shares
    best = dataset.sel(learner=gains.idxmax("learner"))
    worst = dataset.sel(learner=gains.idxmin("learner"))

    def change(own: xr.Dataset) -> str:
        return (
            f"{own.learner.item()} from {mean_cell('equal_shares')(own)} to "
            f"{mean_cell('planned')(own)}"
        )

    return (
        f"A surrogate, fitted once, predicts {dataset.sizes['learner']} shipped models at any "
        f"length with a relative error of {float(dataset.miss.min()):.0%} to "
        f"{float(dataset.miss.max()):.0%}. Against equal shares, its plans at best take the error "
        f"of {change(best)}, and at worst that of {change(worst)}."
    )


STUDY = Study(
    name="surrogates",
    title="Predicting a trained model at any length",
    caption="Each model's default surrogate, on 24 cases that it never saw: 2 to 5 tasks, random "
    "lengths and Gaussian norms, each turned at random for 512 to 1,024 prompts. The cued model "
    "has 2 to 4 tasks, with a one-hot cue each. Plans are for six sets of four unrelated tasks, "
    "and are measured on fresh prompts.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (1, dataset.sizes["learner"]),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
