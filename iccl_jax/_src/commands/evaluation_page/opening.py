"""From the settings to a testbed.

Every mistake in the models and the table shows here, before any work.
"""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.commands.evaluation_page.settings import STANDARD, EvaluateSettings
from iccl_jax._src.commands.evaluation_page.testbed import Testbed, label
from iccl_jax._src.learners.external import ExternalLearner, TracedFunction
from iccl_jax._src.learners.interface import Learner, fingerprint, spec_of
from iccl_jax._src.measure import continual
from iccl_jax._src.measure.grids import GridRuns
from iccl_jax._src.measure.groups import Groups
from iccl_jax._src.measure.lengths import Lengths
from iccl_jax._src.measure.positions import require_takes_prompts, sampler_for
from iccl_jax._src.measure.shifts import checked_shifts
from iccl_jax._src.storage import garg, grids, user_code
from iccl_jax._src.storage.models import (
    StoredModel,
    diverged_at,
    grid_runs,
    is_complete,
    open_models,
)
from iccl_jax._src.tables.preparation import prepared, row_tasks, scale_remarks
from iccl_jax._src.tables.rows import TaskRows, read_rows
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.labels import Number
from iccl_jax._src.tasks.own_sampler import prompt_shapes
from iccl_jax._src.tasks.prompts import USUAL_PAST_QUERIES
from iccl_jax._src.tasks.samplers import SamplerFunction
from iccl_jax._src.tasks.spec import MAX_POINTS, Spec, require_a_cue_each, require_fit
from iccl_jax._src.tasks.tasks import Tasks
from iccl_jax._src.training.own_prompts import USUAL_SAMPLER_POINTS
from iccl_jax._src.training.resolved_run import ResolvedRun

_SMALL_SHARE = 0.1


def _group_name(names: Sequence[str]) -> str:
    sources = {re.sub(r"[/\\]seed_\d+$|\[\d+\]$", "", name) for name in names}
    return (
        names[0]
        if len(names) == 1
        else f"{sources.pop() if len(sources) == 1 else ', '.join(names)} ({len(names)} seeds)"
    )


def _groups(models: Sequence[StoredModel]) -> Groups:
    by_recipe: dict[str, dict[Any, str]] = {}
    for stored in models:
        settings = stored.settings or {"name": re.sub(r"\[\d+\]$", "", stored.name)}
        # A setting that is newer than a run has its default.
        settings = {
            name: one for name, one in settings.items() if one != getattr(ResolvedRun, name, None)
        }
        recipe = json.dumps(
            [stored.step, {name: one for name, one in settings.items() if name != "seed"}],
            sort_keys=True,
        )
        # Two cells of a grid may end with the same weights, but their recipes keep them apart.
        by_recipe.setdefault(recipe, {}).setdefault(
            fingerprint(stored.model, stored.dims), label(stored.name)
        )
    groups = [list(members.values()) for members in by_recipe.values()]
    titles = list(map(_group_name, groups))
    # One folder's seeds make two groups if some have been trained further.
    return {
        title if titles.count(title) == 1 else ", ".join(names): names
        for title, names in zip(titles, groups, strict=True)
    }


def _opened(settings: EvaluateSettings) -> tuple[list[StoredModel], TaskRows | None]:
    def read(has_classes: bool) -> TaskRows:
        return read_rows(settings, max_tasks=continual.MAX_TASKS, has_classes=has_classes)

    dims = settings.dims
    are_functions = all(user_code.names_python_file(os.fspath(name)) for name in settings.model)
    if settings.data and settings.model and are_functions and dims is None and not settings.project:
        dims = len(read(settings.classify).features)
    options = {"allow_longer": settings.allow_longer, "dims": dims, "network": settings.network}
    models = open_models(settings.model, **options) if settings.model else []  # type: ignore[arg-type]
    classes = {spec_of(one.model).classes for one in models} | (
        {None} if not settings.classify and not models else set()
    )
    if settings.classify and any(
        one.is_function and not spec_of(one.model).classes for one in models
    ):
        raise InputError(
            "A `model=file.py:function` is for regression. Give your classifier to iccl.evaluate "
            "in Python."
        )
    if len(classes) > 1 or (settings.classify and None in classes):
        raise InputError(
            "The models must all be for regression, or all for the same number of classes, as "
            "`classify` is."
        )
    if not settings.data:
        return models, None
    has_networks = not all(one.is_function for one in models)
    dims = models[0].dims if models else dims
    return models, prepared(read(None not in classes), settings, dims, for_networks=has_networks)


def _test_distribution(
    settings: EvaluateSettings, models: Sequence[StoredModel]
) -> TaskDistribution:
    standard = TaskDistribution(dims=models[0].dims)
    if settings.test_tasks == STANDARD:
        chosen = standard
    elif settings.test_tasks is not None:
        chosen = open_models([settings.test_tasks], dims=standard.dims, network=settings.network)[
            0
        ].measured_on
    else:
        trained_on = {one.measured_on: one.name for one in models if one.distribution is not None}
        if len(trained_on) > 1:
            listing = "; ".join(
                f"{name} on {tasks.description}" for tasks, name in trained_on.items()
            )
            raise InputError(
                f"The models were trained on different tasks: {listing}. Say whose to measure "
                f"them all on, as in `test_tasks={min(trained_on.values())}`, or give "
                f"`test_tasks={STANDARD}`."
            )
        chosen = next(iter(trained_on), standard)
    for one in models:
        require_fit(
            one.name,
            Spec(label=spec_of(one.model).label or Number()),
            Spec(label=chosen.tasks().spec.label),
        )
    return chosen


def _remarks(
    everyone: Sequence[StoredModel], kept: Sequence[StoredModel], source: object
) -> Iterator[str]:
    for one in everyone:
        if one.name not in {other.name for other in kept}:
            yield f"{one.name} repeats another model's weights, and is left out."
        elif (
            isinstance(source, TaskDistribution)
            and one.distribution is not None
            and one.measured_on != source
        ):
            yield f"{one.name} was trained on other tasks than these."
        if one.lost_pool_size:
            yield garg.pool_remark(one.name, one.lost_pool_size)


def _num_tasks(wanted: int, models: Sequence[StoredModel]) -> int:
    """Models with equally few cues get as many tasks.

    Beside others, that would move the others' numbers.
    """
    cues = {spec_of(one.model).cue_dims for one in models}
    fewest = min(filter(None, cues), default=wanted)
    if fewest < wanted and len(cues) > 1:
        raise InputError(
            f"A model has only {fewest} cues, too few for {wanted} tasks. Give "
            f"`num_tasks={fewest}`."
        )
    return min(wanted, fewest)


def _row_tasks(rows: TaskRows, models: Sequence[StoredModel]) -> Tasks:
    for one in models:
        require_a_cue_each(one.name, spec_of(one.model), len(rows.names))
    if not rows.classes:
        return row_tasks(rows)
    return row_tasks(rows, spec_of(models[0].model).classes if models else len(rows.classes))


def _within_rows(
    rows: TaskRows, tasks: Tasks, examples: list[int], num_probes: int
) -> tuple[list[int], list[str]]:
    """Returns the values of M that the tasks have enough rows for, and remarks on them."""
    # A task also gives its probes, and the last one the final query.
    needs = num_probes + (np.arange(len(tasks)) == len(tasks) - 1)
    tasks.require_points(needs + examples[0])
    sizes = np.array(list(map(len, rows.ys)))
    most = int((sizes - needs).min())
    remarks = (
        [f"Dropped M above {most}: some task has too few rows for more."]
        if examples[-1] > most
        else []
    )
    examples = [count for count in examples if count <= most]
    if not rows.classes and (share := examples[-1] / sizes.min()) > _SMALL_SHARE:
        remarks.append(
            f"A prompt takes up to {share:.0%} of a task's rows, without replacement. The theory "
            "draws with replacement, so it departs from the simulated layer there, most of all "
            "for forgetting."
        )
    return examples, remarks


def _grid_of(settings: EvaluateSettings) -> tuple[GridRuns | None, list[str]]:
    """Returns the grid among the models, and remarks on those of its runs that are left out."""
    found = [runs for name in settings.model if (runs := grid_runs(os.fspath(name)))]
    if not found:
        return None, []
    if len(found) > 1:
        raise InputError("`model` names several grids. Evaluate one at a time.")
    values = {run: grids.cell_values(run.parent.name) for run in found[0]}
    if len({tuple(own) for own in values.values()}) > 1:
        raise InputError(
            f"The cells of {found[0][0].parents[1]} vary different settings, so they form no grid."
        )
    places = {
        label(str(run)): (*own.values(), int(run.name.removeprefix("seed_")))
        for run, own in values.items()
    }
    remarks = [
        f"{run} diverged at step {step}."
        if (step := diverged_at(run))
        else f"{run} is unfinished, and is left out."
        for run in values
        if not is_complete(run)
    ]
    grid = GridRuns(list(values[found[0][0]]), places)
    if len(places) < math.prod(len(grid.axis(index)) for index in range(len(grid.settings) + 1)):
        remarks.append(
            "Some cells lack a seed that others have, and so have no mean. Train them with all "
            "the seeds."
        )
    return grid, remarks


def _sampler_testbed(settings: EvaluateSettings, function: SamplerFunction) -> Testbed:
    dims = settings.dims
    if dims is None and all(
        user_code.names_python_file(os.fspath(name)) for name in settings.model
    ):
        dims = prompt_shapes(function, settings.points or USUAL_SAMPLER_POINTS)[0].shape[1]
    models = open_models(
        settings.model, allow_longer=settings.allow_longer, dims=dims, network=settings.network
    )
    longest = min(one.model.trained_points for one in models)
    points = settings.points or (longest if longest < MAX_POINTS else USUAL_SAMPLER_POINTS)
    checks.whole_number("points", points, most=MAX_POINTS - 1)
    plain: dict[str, Learner] = {
        one.name: one.model.function.plain if isinstance(one.model, ExternalLearner) else one.model
        for one in models
    }
    sampler = sampler_for(plain, function, points, None)

    def for_its_labels(one: StoredModel) -> StoredModel:
        if sampler.spec.label == Number() or not isinstance(one.model, ExternalLearner):
            return one
        return dataclasses.replace(one, model=TracedFunction(plain[one.name], sampler.spec))

    models = list(map(for_its_labels, models))
    for one in models:
        require_takes_prompts(one.name, one.model, sampler, points)
    groups = _groups(models)
    kept = [one for one in models if any(label(one.name) in members for members in groups.values())]
    grid, remarks = _grid_of(settings)
    remarks += _remarks(models, kept, sampler)
    return Testbed(kept, groups, sampler, None, [points - 1], settings.counts, [], remarks, grid)


def open_testbed(settings: EvaluateSettings) -> Testbed:
    if settings.sampler is not None:
        return _sampler_testbed(settings, user_code.sampler(settings.sampler))
    everyone, rows = _opened(settings)
    groups = _groups(everyone)
    kept = [
        one for one in everyone if any(label(one.name) in members for members in groups.values())
    ]
    source = rows or _test_distribution(settings, everyone)
    grid, remarks = _grid_of(settings)
    remarks += _remarks(everyone, kept, source)
    if isinstance(source, TaskRows):
        tasks = _row_tasks(source, kept)
        shifts = []
        remarks += [source.summary, *(scale_remarks(source) if kept or source.classes else ())]
    else:
        tasks = source.tasks(_num_tasks(settings.num_tasks, kept))
        shifts = checked_shifts(settings.shifts, source) if settings.shifts else []
        if len(tasks) < settings.num_tasks:
            remarks.append(f"A prompt holds {len(tasks)} tasks, as there are only so many cues.")
    lengths = Lengths(len(tasks), [one.model for one in kept], USUAL_PAST_QUERIES)
    examples = lengths.fitting(settings.examples)
    remarks += lengths.notes(settings.examples)
    if rows:
        examples, on_rows = _within_rows(rows, tasks, examples, settings.num_probes)
        remarks += on_rows
    return Testbed(
        kept,
        groups,
        source,
        tasks,
        examples,
        settings.counts,
        shifts,
        remarks,
        grid,
        settings.examples,
    )
