"""How much a network can remember: the final error of cued tasks, by their age."""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.learners.baselines import cued_ridge
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.schedules import Queries, errors_along
from iccl_jax._src.report import plots, style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import (
    Table,
    mean_cell,
    table_of,
)
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints, late_improvement, trained
from iccl_jax._src.tasks.cues import with_cues
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.theory.limits import final_error_floor
from iccl_jax._src.training.settings import TrainSettings

_DIMS = 3
_NOISE = 0.1
_POINTS_A_TASK = 7
_FIXED_STATES = ("mamba2", "gated_deltanet")
# Forgetting by age means that the oldest task ends worse than the newest by this share of what
# guessing costs.
_MARGIN = 0.05


@dataclasses.dataclass(frozen=True)
class _Design:
    training: TrainSettings
    seeds: int
    networks: tuple[str, ...] = ("llama", *_FIXED_STATES)


_TRAINING = TrainSettings(
    dims=_DIMS, noise_std=_NOISE, tokens="paired", cues=8, points=60, steps=6000, batch_size=32
)
_FULL = _Design(_TRAINING, 5)
_TINY = _Design(
    dataclasses.replace(_TRAINING, cues=2, points=15, layers=1, width=8, steps=1, batch_size=2),
    1,
    ("mamba2",),
)
_ATTENTION = Statement(
    "attention_keeps_old_tasks", "With cues, attention does not forget by age.", OUR_SOURCE
)
_FIXED_STATE = Statement(
    "fixed_state_forgets", "With cues, a state of fixed size forgets by age.", OUR_SOURCE
)


def _by_age(learner: Learner, context: Context, most: int) -> xr.Dataset:
    """A prompt of fewer tasks is the beginning of one with more, so one pass gives every number of
    them.
    """
    tasks = prior_tasks(np.zeros((most, _DIMS), np.float32), noise_std=_NOISE)
    layout = sequence_layout(most, _POINTS_A_TASK, past_queries="dropped")

    def with_first_cue(cue: int) -> xr.DataArray:
        return errors_along(
            {"": learner},
            with_cues(tasks, np.roll(np.eye(most), cue, axis=1)),
            {"": Queries(layout, layout.query_position)},
            num_prompts=context.settings.num_prompts,
            num_probes=2,
            seed=derived_seed(context.settings.seed, Stream.EVALUATION, cue),
        )

    # A network may keep some cues better than others, so each cue takes each age in turn.
    errors = (
        xr.concat(map(with_first_cue, range(most)), "cue").mean("cue").squeeze("learner", drop=True)
    )
    ages = (
        errors.isel(block=last, task=slice(last, None, -1), drop=True) for last in range(1, most)
    )
    parts = (
        own.rename(task="age")
        .assign_coords(age=range(own.sizes["task"]))
        .to_dataset(name="final_error")
        for own in ages
    )
    return along("tasks", range(2, most + 1), parts)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    most = design.training.cues or 0
    seeds = range(design.seeds)
    models = {
        name: trained(
            context,
            f"cued_{name}",
            dataclasses.replace(design.training, network=name),
            design.seeds,
        )
        for name in design.networks
    }
    measured = {
        name: [_by_age(model, context, most) for model in own] for name, own in models.items()
    }
    measured["cued_ridge"] = [
        _by_age(cued_ridge(_NOISE**2, cue_dims=most), context, most)
    ] * design.seeds
    dataset = summarized(
        along("learner", measured, (along("seed", seeds, own) for own in measured.values()))
    )
    improvements = [late_improvement(context, f"cued_{name}", design.seeds) for name in models]
    floors = (
        final_error_floor(prior_tasks(np.zeros((count, _DIMS)), noise_std=_NOISE))
        for count in dataset.tasks.values
    )
    dataset["late_improvement"] = ("learner", "seed"), [*improvements, [np.nan] * design.seeds]
    dataset["floor"] = "tasks", list(map(float, floors))
    return made_with(dataset, design, fingerprints(models))


def _shown_counts(dataset: xr.Dataset) -> list[int]:
    return sorted(
        {2, *(count for count in (4,) if count in dataset.tasks), int(dataset.tasks.max())}
    )


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    *by_age, by_count = axes[0]
    floor = {
        "color": style.BLACK,
        "linestyle": "--",
        "linewidth": 1,
        "label": "Floor for the mean without cues",
    }
    for panel, count in zip(by_age, _shown_counts(dataset), strict=True):
        own = dataset.sel(tasks=count).isel(age=slice(count))
        plots.learners_against(panel, own, "final_error", "age", f"{count} tasks")
        panel.axhline(float(own.floor), **floor)
        panel.set(xlabel="age: the tasks that came after it", xticks=own.age)
    plots.learners_against(
        by_count, dataset.sel(age=dataset.tasks - 1), "final_error", "tasks", "The oldest task"
    )
    by_count.plot(dataset.tasks, dataset.floor, **floor)
    by_count.set(xlabel="tasks in the prompt", xticks=dataset.tasks)
    for panel in axes[0]:
        panel.set_ylim(0.7 * float(dataset.final_error.min()), 2 * _DIMS)
        style.log_scale(panel)
    for panel in axes[0, 1:]:
        panel.set_ylabel("")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    errors = dataset.final_error_replicates.isel(tasks=-1)
    oldest = errors.isel(age=-1)
    ageing = oldest - errors.isel(age=0)
    margin = _MARGIN * _DIMS
    half_the_floor = dataset.floor[-1].item() / 2
    keeps = {
        f"{margin:g} minus (oldest minus newest)": margin - ageing.sel(learner="llama"),
        # A network that learned nothing would not forget either.
        "half the floor without cues, minus the oldest": half_the_floor
        - oldest.sel(learner="llama"),
    }
    return [
        _ATTENTION.judge("llama", keeps),
        *_FIXED_STATE.judge_each(
            ageing.sel(learner=list(_FIXED_STATES)),
            lambda own: {f"oldest minus newest, minus {margin:g}": own - margin},
        ),
    ]


def _late_fall(row: xr.Dataset) -> str:
    fall = float(row.late_improvement.mean())
    return "n/a" if np.isnan(fall) else f"{fall:.1%}"


def _tables(dataset: xr.Dataset) -> list[Table]:
    most = dataset.isel(tasks=-1)
    columns = {
        "Newest task": mean_cell("final_error", age=0),
        "Oldest task": mean_cell("final_error", age=most.age[-1]),
        "Fall of the loss in the last tenth of training": _late_fall,
    }
    caption = (
        f"Final error among {most.tasks.item()} tasks: means with 95% intervals over seeds and "
        "prompts"
    )
    return [table_of(caption, most, {"Learner": "learner"}, columns)]


def _finding(dataset: xr.Dataset) -> str:
    errors = dataset.final_error.isel(tasks=-1)

    def oldest(name: str) -> str:
        return mean_cell("final_error", 2, learner=name)(dataset.isel(tasks=-1, age=-1))

    return (
        f"Among {errors.tasks.item()} cued tasks, the oldest ends with the error "
        f"{oldest('llama')} under attention, {oldest('mamba2')} under Mamba-2 and "
        f"{oldest('gated_deltanet')} under gated DeltaNet, where guessing costs {_DIMS}. Every "
        f"network ends the newest with {float(errors.isel(age=0).max()):.2f} or less."
    )


STUDY = Study(
    name="memory",
    title="How much can a network remember?",
    caption=f"Cued tasks of {_POINTS_A_TASK} examples at d = {_DIMS}, with the noise {_NOISE}. "
    "Each cue takes each age equally often. Every network has three layers, and the same "
    f"{_TRAINING.steps:,} steps of training in each of five seeds. A recurrent head has 32 key "
    "coordinates. To forget by age means that among eight "
    f"tasks the oldest ends over {_MARGIN * _DIMS:.2f} worse than the newest. The table says how "
    "fast the loss still fell, though a falling learning rate can hide that. Longer runs may "
    "change the verdicts.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (1, len(_shown_counts(dataset)) + 1),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
