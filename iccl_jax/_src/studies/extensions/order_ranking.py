"""How well each predictor ranks all orders of four tasks, as a trained model really
does on them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.statistics import half_width, standard_error
from iccl_jax._src.fitting.calibration import calibrate
from iccl_jax._src.fitting.geometries import rotated
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.ranking import DIMS, MODELS, NOISE
from iccl_jax._src.predictors.kernel import Kernel
from iccl_jax._src.predictors.least_squares import pooled_least_squares
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.report import claims, style
from iccl_jax._src.report.tables import (
    Table,
    table_of,
    with_error,
)
from iccl_jax._src.storage.models import load_model, open_model
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.tasks.linear import linear_tasks


@dataclasses.dataclass(frozen=True)
class _Case:
    model: str
    degrees: tuple[float, ...] | None
    examples: tuple[int, ...]
    num_prompts: int = 512
    calibration_prompts: int = 4096


_FULL = {
    "Single-task model, M = 20, 8, 8, 8": _Case(MODELS["single_task"], None, (20, 8, 8, 8)),
    "Sequence model, 0, 20, 160 and 180 degrees": _Case(
        MODELS["task_sequences"], (0, 20, 160, 180), (9,) * 4
    ),
    "Single-task model, M = 9": _Case(MODELS["single_task"], None, (9,) * 4),
}
_PREDICTORS = ("one_layer", "pooled_least_squares", "kernel")
_TINY = {
    "Two tasks": _Case(
        MODELS["single_task"], (0, 20), (7, 7), num_prompts=32, calibration_prompts=256
    )
}


def _measure(case: _Case, seed: int) -> xr.Dataset:
    generator = np.random.default_rng(seed)
    stored = open_model(case.model)
    counts = np.array(case.examples)
    weights = generator.normal(size=(len(counts), DIMS))
    if case.degrees:
        turns = np.radians(case.degrees)
        weights = rotated(
            generator,
            np.pad(np.stack([np.cos(turns), np.sin(turns)], axis=1), ((0, 0), (0, DIMS - 2))),
        )
    tasks = linear_tasks(
        DIMS**0.5 * weights / np.linalg.norm(weights, axis=1, keepdims=True), noise_std=NOISE
    )
    layer = one_layer(
        train_length=stored.train_length, train_noise_std=NOISE, past_queries="labelled"
    )

    @functools.cache
    def kernel(examples: tuple[int, ...]) -> Kernel:
        # A kernel holds for one layout, so each place of the long task needs its own.
        return calibrate(
            stored.model,
            dims=DIMS,
            num_tasks=len(counts),
            num_examples=examples,
            noise_std=NOISE,
            past_queries="labelled",
            seed=seed,
            num_prompts=case.calibration_prompts,
        )

    orders = np.array(list(itertools.permutations(range(len(counts)))))
    measured = []
    predicted = []
    for order in orders:
        found = evaluate(
            {case.model: stored.model},
            tasks[order],
            counts[order],
            past_queries="labelled",
            num_prompts=case.num_prompts,
            num_probes=8,
            transfer=False,
            seed=seed,
        )
        measured.append(found.replicates.generalization.sum(["learner", "position"]).values)
        predictors = (
            layer,
            pooled_least_squares(past_queries="labelled"),
            kernel(tuple(counts[order].tolist())),
        )
        predicted.append(
            [
                float(one.generalization(tasks[order], counts[order]).total.sum())
                for one in predictors
            ]
        )
    dataset = summarized(xr.Dataset({"measured": (("order", "replicate"), measured)}))
    return dataset.assign(predicted=(("order", "predictor"), predicted)).assign_coords(
        order=["".join(map(str, o)) for o in orders], predictor=list(_PREDICTORS)
    )


def _run(context: Context, design: Mapping[str, _Case] = _FULL) -> xr.Dataset:
    dataset = along(
        "case", list(design), (_measure(case, context.settings.seed) for case in design.values())
    )
    return made_with(
        dataset,
        design,
        {case.model: digest(load_model(case.model).params) for case in design.values()},
    )


def _above_mean(costs: xr.DataArray) -> xr.DataArray:
    """A ranking rests on the differences between orders, which the predictors' very different
    levels would hide.
    """
    return 100 * (costs - costs.mean("order")) / costs.mean()


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, case in zip(axes[0], dataset.case.values, strict=True):
        part = dataset.sel(case=case).sortby("measured")
        ranks = np.arange(1, part.sizes["order"] + 1)
        paired = _above_mean(part.measured_replicates)
        error = half_width(
            standard_error(paired, axis=paired.get_axis_num("replicate")), paired.sizes["replicate"]
        )
        look = style.Look("Measured", style.RED, "_")
        for name in _PREDICTORS:
            style.draw(
                panel,
                ranks,
                _above_mean(part.predicted.sel(predictor=name)),
                None,
                style.look(name),
            )
        style.draw(panel, ranks, paired.mean("replicate"), error, look, joined=True)
        panel.set(
            xlabel="order, by its measured rank",
            ylabel="cost above the mean order's (%)",
            title=str(case),
        )


def _measured_costs(row: xr.Dataset) -> str:
    return f"{float(row.measured.min()):.2f} to {float(row.measured.max()):.2f}"


def _spearman(first: xr.DataArray, second: xr.DataArray) -> float:
    return pd.Series(first.values).rank().corr(pd.Series(second.values).rank())


def _correlation(row: xr.Dataset) -> str:
    return f"{_spearman(row.predicted, row.measured):.2f}"


def _ceiling(row: xr.Dataset) -> str:
    first, second = claims.halves(row.measured_replicates)
    agreement = max(0.0, _spearman(first, second.mean("replicate")))
    return f"{np.sqrt(2 * agreement / (1 + agreement)):.2f}"


def _regret(row: xr.Dataset) -> str:
    replicates = row.measured_replicates
    # The best order is chosen without the replicate that it is scored on, or noise alone would give
    # a regret.
    best = replicates.isel(order=claims.chosen_by_others(-replicates, "order"))
    regret = 100 * (replicates.isel(order=int(row.predicted.argmin("order"))) - best) / best.mean()
    return with_error(regret.mean(), half_width(standard_error(regret), regret.size), 1)


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = {
        "Measured costs": _measured_costs,
        "Rank correlation": _correlation,
        "Ceiling from noise": _ceiling,
        "Regret of its pick (%)": _regret,
    }
    return [table_of("All 24 orders", dataset, {"Case": "case", "Predictor": "predictor"}, columns)]


STUDY = Study(
    name="order_ranking",
    title="Does a predictor pick the right order?",
    caption="All orders of four tasks of equal norm at d = 5, each measured on the same "
    f"{_Case.num_prompts} prompts with true labels. A cost is the summed generalization. The rank "
    "correlation is Spearman's. Its ceiling is sqrt(2r / (1 + r)), for the correlation r between "
    "two halves of the measurement.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (1, dataset.sizes["case"]),
    tables=_tables,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
