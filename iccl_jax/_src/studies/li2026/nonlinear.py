"""Table 3 of Li et al. (2026): sparse and ReLU tasks, and the control that explains its jump."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base.compiling import formula_jit, light_jit
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.beside_theory import replicates
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.lengths import Lengths
from iccl_jax._src.predictors.one_layer import generalization
from iccl_jax._src.report import claims, plots, style
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    columns_along,
    mean_cell,
    table_of,
)
from iccl_jax._src.storage.models import load_model, open_model
from iccl_jax._src.studies.study import RECORDED, Context, Study
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.families import ReluFamily
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.relu import relu_tasks

_NAMES = {"sparse": "sparse", "relu": "ReLU"}
_TASKS = 5
_DIMS = 20
_TRAIN_LENGTH = 40
_SHORT_POINTS = 41
_BEFORE_JUMP = 7
_CONTROL = Statement(
    "jump_is_untrained_length",
    "The jump in the sparse half of Table 3 can come from the prompt's length alone: a model "
    "trained on 41 points jumps, and past 41 points it is worse than one trained to full length, "
    "which does not jump.",
    "This project's control for Table 3",
)


def _printed() -> xr.DataArray:
    table = pd.read_csv(RECORDED / "li_2026_table_3.csv", comment="#", index_col=[0, 1])
    return (
        table.rename(columns=int)
        .rename_axis(columns="position")
        .stack()
        .to_xarray()
        .sel(family=list(_NAMES))
    )


@functools.partial(light_jit, static_argnames=("units", "draws"))
def _relu_theory(key: PRNGKeyArray, counts: Array, units: int, draws: int) -> Array:
    def errors(key: PRNGKeyArray) -> Array:
        networks = jax.vmap(lambda key: ReluFamily(units).weights(key, _DIMS))(
            jax.random.split(key, _TASKS)
        )
        tasks = relu_tasks(*networks)
        return jax.vmap(
            lambda count: generalization(tasks, count, train_length=_TRAIN_LENGTH).total
        )(counts)

    return jax.lax.map(errors, jax.random.split(key, draws))


def _theory(distribution: TaskDistribution, counts: np.ndarray, context: Context) -> np.ndarray:
    """Returns replicates of the exact error, averaged over the family."""
    if distribution.family == "relu":
        key = seeded_key(context.settings.seed, Stream.TASKS)
        draws = np.asarray(
            _relu_theory(key, counts, distribution.hidden_units, context.settings.num_prompts)
        )
        return draws.reshape(REPLICATES, -1, len(counts), _TASKS).mean(axis=1)
    # The error is quadratic in the weights, so Gaussian ones of the same covariance give the same
    # mean.
    tasks = prior_tasks(
        np.zeros((_TASKS, _DIMS)), weight_covariance=np.eye(_DIMS) * distribution.sparsity / _DIMS
    )
    exact = formula_jit(
        jax.vmap(lambda count: generalization(tasks, count, train_length=_TRAIN_LENGTH).total)
    )(counts)
    return np.broadcast_to(exact, (REPLICATES, *exact.shape))


def _short_model() -> TrainedModel:
    """The weights that were trained on 41 points, let run to full length.

    So they share the other model's programs.
    """
    return dataclasses.replace(
        load_model("iccl:sparse"), params=load_model("iccl:sparse-41").params
    )


def _measure(family: str, counts: np.ndarray, context: Context) -> xr.Dataset:
    stored = open_model(f"iccl:{family}")
    layer = linear_attention(*optimal_weights(np.eye(_DIMS), train_length=_TRAIN_LENGTH))
    control = {"gpt2_short": _short_model()} if family == "sparse" else {}
    by_layout: dict[str, Any] = {
        "zero": {"attention": layer, "gpt2": stored.model, **control},
        "labelled": {"gpt2_labelled": stored.model},
    }
    tasks = stored.measured_on.tasks(_TASKS)

    def at(count: int) -> xr.Dataset:
        # Padded as the other studies' prompts are by default, which shares their compilations.
        layouts = {name: Lengths(_TASKS, [], name).layout(count, largest=20) for name in by_layout}
        return xr.concat(
            [
                replicates(by_layout[n], tasks, layouts[n], context.settings.counts)
                for n in by_layout
            ],
            "learner",
        )

    errors = along("examples", counts.tolist(), map(at, counts.tolist())).generalization
    template = errors.isel(learner=0).transpose("replicate", "examples", "position")
    theory = template.copy(data=_theory(stored.measured_on, counts, context)).assign_coords(
        learner="theory"
    )
    return xr.concat([theory.expand_dims("learner"), errors], "learner").to_dataset()


def _run(context: Context) -> xr.Dataset:
    printed = _printed()
    parts = [_measure(family, printed.examples.values, context) for family in _NAMES]
    dataset = summarized(along("family", list(_NAMES), parts).sel(learner=parts[0].learner))
    cells = ("examples", "position")
    low = dataset.generalization.min(cells)
    high = dataset.generalization.max(cells)
    scaled = (dataset.generalization - low) / (high - low)
    return dataset.assign(
        scaled=scaled, scaled_se=dataset.generalization_se / (high - low), printed=printed
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for (raw, scaled), (family, name) in zip(axes.reshape(2, 2, -1), _NAMES.items(), strict=True):
        part = dataset.sel(family=family)
        plots.by_position(raw, part, "generalization", "examples", f"Task {{}}, {name}")
        plots.by_position(
            scaled, part.drop_sel(learner=["attention", "gpt2_labelled"]), "scaled", "examples", ""
        )
        scaled[0].set(ylabel="min-max scaled")
        for position, panel in enumerate(scaled):
            style.draw(
                panel,
                part.examples,
                part.printed.sel(position=position),
                None,
                style.look("printed"),
            )
            limit = _SHORT_POINTS / (position + 1) - 1
            for marked in (
                (panel, raw[position]) if family == "sparse" and limit < part.examples.max() else ()
            ):
                marked.axvline(
                    limit,
                    color=style.GREY,
                    linestyle="--",
                    linewidth=1,
                    label="The query passes point 41",
                )


def _jump(errors: xr.DataArray) -> xr.DataArray:
    last = errors.isel(position=-1)
    return last.isel(examples=-1) - 1.25 * last.sel(examples=_BEFORE_JUMP)


def _is_past(cells: xr.DataArray) -> xr.DataArray:
    return (cells.position + 1) * (cells.examples + 1) > _SHORT_POINTS


def _across_limit(errors: xr.DataArray) -> xr.DataArray:
    """The mean error past point 41 minus that at the last M before it, over the tasks whose query
    gets there.
    """
    before = errors.isel(examples=(~_is_past(errors)).sum("examples") - 1, drop=True)
    return (errors.where(_is_past(errors)).mean("examples") - before).mean("position")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    found = []
    for family, name in _NAMES.items():
        errors = dataset.generalization_replicates.sel(family=family).dropna("learner", how="all")
        first = Statement(
            f"{family}_first_task_improves",
            f"More examples lower the first {name} task's error.",
            "Section 5.4",
        )
        rise = Statement(
            f"{family}_error_jumps",
            f"The fifth {name} task's error rises sharply with M; here, by over a quarter from M "
            "= 7 to 19.",
            "Section 5.4; Table 3",
        )
        found += first.judge_each(
            errors.isel(position=0), lambda e: claims.falls(e, "examples", "M =")
        )
        found += rise.judge_each(errors, lambda e: {"at M = 19 minus 1.25 of that at 7": _jump(e)})
    short, full = (
        dataset.generalization_replicates.sel(family="sparse", learner=n)
        for n in ("gpt2_short", "gpt2")
    )
    is_past = _is_past(short)
    past, inside = (
        (short - full).where(cells).mean(("examples", "position")) for cells in (is_past, ~is_past)
    )
    contrasts = {
        "the short model's rise across point 41": _across_limit(short),
        "the full model's fall across it": -_across_limit(full),
        "the short model's excess past 41 points, minus that within": past - inside,
    }
    sparse = dataset.sel(family="sparse")
    matches = {
        f"correlation of the {kind} model with the printed table": round(
            float(xr.corr(sparse.scaled.sel(learner=n), sparse.printed)), 3
        )
        for kind, n in (("short", "gpt2_short"), ("full", "gpt2"))
    }
    return [*found, _CONTROL.judge("gpt2_short", contrasts, **matches)]


def _finding(dataset: xr.Dataset) -> str:
    errors = dataset.generalization.sel(family="sparse")
    short, full = (
        float(_across_limit(errors.sel(learner=name))) for name in ("gpt2_short", "gpt2")
    )
    return (
        "The jump in the sparse half of Table 3 sits where a query passes point 41. Across that "
        f"point, the error of a model trained on 41 points changes by {short:+.2f}, and that of "
        f"one trained to full length by {full:+.2f}."
    )


def _scaled_and_raw(cell: xr.Dataset) -> str:
    if cell.learner == "printed":
        return f"{float(cell.printed):.2f}"
    return f"{float(cell.scaled):.2f} ({mean_cell('generalization', 1)(cell)})"


def _tables(dataset: xr.Dataset) -> list[Table]:
    tables = []
    for family, name in _NAMES.items():
        sources = ["printed", "gpt2", "theory", *(["gpt2_short"] if family == "sparse" else [])]
        part = dataset.sel(family=family).reindex(learner=sources)
        columns = columns_along(part, "position", _scaled_and_raw, "Task {}")
        caption = f"Table 3, {name} tasks in the paper's layout: min-max scaled (raw MSE)"
        tables.append(table_of(caption, part, {"M": "examples", "Source": "learner"}, columns))
    return tables


STUDY = Study(
    name="nonlinear",
    title="Sparse and ReLU tasks (Table 3), with a control",
    caption="The shipped models of each family, at d = 20 and N = 40, on five unrelated tasks. "
    "The paper scales each family's table to run from 0 to 1, so raw errors come first and scaled "
    "ones below them. Garg et al. (2022), whose procedure the paper follows, train their sparse "
    "model on 41 points; iccl:sparse-41 was trained to that length, and gets the same prompts as "
    "iccl:sparse.",
    run=_run,
    draw=_draw,
    panels=lambda _: (4, _TASKS),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
)
