"""What `iccl evaluate` measures on: the models, their tasks, the baselines that suit those, and the theory."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iccl_jax._src.base.devices import float64_on_host
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.evaluation import continual
from iccl_jax._src.evaluation.beside_theory import solvable_like
from iccl_jax._src.evaluation.groups import Groups
from iccl_jax._src.evaluation.lengths import Lengths
from iccl_jax._src.evaluation.sampling import Sampling
from iccl_jax._src.evaluation.single_task import class_baselines
from iccl_jax._src.learners import baselines
from iccl_jax._src.learners.cue_adapters import ignoring_cues
from iccl_jax._src.learners.interface import Learner, classes_of, cue_dims_of, fingerprint
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.predictors.one_layer import OneLayer, one_layer
from iccl_jax._src.report import style
from iccl_jax._src.storage import garg, user_code
from iccl_jax._src.storage.models import StoredModel, open_models
from iccl_jax._src.tables.preparation import Preparation, offset_remarks, prepared, row_tasks, scale_remarks
from iccl_jax._src.tables.task_tables import Rows, read_rows
from iccl_jax._src.tasks.cues import task_cues, with_cues
from iccl_jax._src.tasks.rows import row_moments
from iccl_jax._src.tasks.tasks import Tasks, pretraining_covariance
from iccl_jax._src.training.resolved_run import ResolvedRun

_LEAST_PENALTY, _SMALL_SHARE = 1e-3, 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class TestbedSettings(Preparation, Sampling):
    model: tuple[str, ...] = setting(
        (), help="Shipped names, runs' folders, folders of --seeds, or file.py:function. With --data, none is needed."
    )
    network: str | None = setting(None, help=user_code.NETWORK_HELP)
    classify: bool = setting(False, help="--data: the target holds classes. A classifier among the models implies it.")

    def __post_init__(self) -> None:
        Preparation.__post_init__(self)
        Sampling.__post_init__(self)
        self.require_data()
        if not (self.model or self.data):
            raise InputError("Give --model, --data or both.")


def label(name: str) -> str:
    """Keeps a folder named like one of our learners apart from it."""
    return f"./{name}" if name in style.LEARNERS else name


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
        settings = {name: one for name, one in settings.items() if one != getattr(ResolvedRun, name, None)}
        recipe = json.dumps(
            [stored.step, {name: one for name, one in settings.items() if name != "seed"}], sort_keys=True
        )
        by_recipe.setdefault(recipe, {}).setdefault(fingerprint(stored.model, stored.dims), label(stored.name))
    groups = [list(members.values()) for members in by_recipe.values()]
    titles = list(map(_group_name, groups))
    # One folder's seeds make two groups if some have been trained further.
    return {
        title if titles.count(title) == 1 else ", ".join(names): names
        for title, names in zip(titles, groups, strict=True)
    }


@dataclasses.dataclass(frozen=True)
class Testbed:
    """`plain` are the tasks without cues: those of `rows` if there are any, or else those of `host`'s training."""

    models: Sequence[StoredModel]
    groups: Groups
    host: StoredModel | None
    rows: Rows | None
    plain: Tasks
    examples: Sequence[int]
    remarks: Sequence[str]

    @property
    def cue_dims(self) -> int:
        return max((cue_dims_of(one.model) for one in self.models), default=0)

    @property
    def classes(self) -> int | None:
        return getattr(self.plain.loss, "classes", None)

    @property
    def live_dims(self) -> int:
        """Least squares is wild near this many points."""
        return self.host.measured_on.live_dims if self.host and not self.rows else self.plain.dims

    @property
    def lengths(self) -> Lengths:
        return Lengths(len(self.plain), [one.model for one in self.models])

    @property
    def train_length(self) -> int:
        return self.host.train_length if self.host else 2 * self.plain.dims

    @property
    def tasks(self) -> Tasks:
        return with_cues(self.plain, task_cues(len(self.plain), size=self.cue_dims)) if self.cue_dims else self.plain

    def learners(self, past_queries: str) -> dict[str, Learner]:
        """The models and the baselines, each of which sees as much of a cue as it takes."""
        learners: dict[str, Learner] = {label(one.name): one.model for one in self.models}
        if past_queries != "zero":
            learners |= self._baselines()
        if self.rows and not self.classes:
            weights = optimal_weights(pretraining_covariance(self.plain), train_length=self.train_length)
            learners["attention"] = linear_attention(*weights)
        return {name: ignoring_cues(one, self.cue_dims - cue_dims_of(one)) for name, one in learners.items()}

    def _baselines(self) -> dict[str, Learner]:
        if self.classes:
            return class_baselines(self.classes)
        if self.rows:
            # Real rows are noisy, so least squares is wild near d points, and no fit of one task alone is a limit.
            found, by_cue, penalty = {"ridge": baselines.ridge(1.0)}, "ridge_by_cue", 1.0
        else:
            found, by_cue = {"least_squares": baselines.least_squares()}, "cued_ridge"
            penalty = max(float(self.plain.noise_std[0]) ** 2, _LEAST_PENALTY)
        if self.cue_dims:
            found[by_cue] = baselines.cued_ridge(penalty, cue_dims=self.cue_dims)
        return found

    def theory(self, past_queries: str) -> tuple[OneLayer, Tasks] | None:
        """The one-layer theory without cues, and tasks for it: for the paper's layout, and for real rows in any."""
        if self.classes:
            return None
        if self.rows:
            layer = one_layer(
                train_length=self.train_length,
                train_covariance=pretraining_covariance(self.plain),
                past_queries=past_queries,
            )
            with float64_on_host():
                return layer, row_moments(self.plain)  # type: ignore[arg-type]
        tasks = solvable_like(self.host.measured_on, len(self.plain)) if self.host and past_queries == "zero" else None
        return None if tasks is None else (one_layer(train_length=self.train_length), tasks)

    @property
    def introduction(self) -> str:
        is_on_rows = self.rows is not None or self.host is None
        sentences = [self._source]
        if not self.classes:
            sentences.append(f"The theory is for one layer, pretrained with N = {self.train_length}.")
        if is_on_rows and not self.classes:
            sentences.append(
                "It was pretrained on your features' second moment, and is exact for rows drawn with replacement."
            )
        if self.cue_dims:
            sentences.append("Each task has a one-hot cue, which only the learners that take cues can see.")
        if not self.classes:
            sentences.append("Errors are not divided by d.")
        return " ".join(sentences)

    @property
    def _source(self) -> str:
        if self.rows or self.host is None:
            return "All learners get the same prompts of your own rows, none of which comes twice in a prompt."
        is_known, family = self.host.distribution is not None, self.host.measured_on.family
        tasks = f"the tasks that {self.host.name} was trained on" if is_known else "standard tasks"
        return f"All models get the same prompts, drawn from {tasks}: the family {family}, at d = {self.plain.dims}."


def _remarks(everyone: Sequence[StoredModel], kept: Sequence[StoredModel], host: StoredModel | None) -> Iterator[str]:
    for one in everyone:
        if one.name not in {other.name for other in kept}:
            yield f"{one.name} repeats another model's weights, and is left out."
        elif host and one.distribution is not None and one.measured_on != host.measured_on:
            yield f"{one.name} was trained on other tasks than these."
        if one.lost_pool_size:
            yield garg.pool_remark(one.name, one.lost_pool_size)


def _opened(settings: TestbedSettings) -> tuple[list[StoredModel], Rows | None]:
    def read(has_classes: bool) -> Rows:
        return read_rows(settings, max_tasks=continual.MAX_TASKS, has_classes=has_classes)

    dims, are_functions = settings.dims, all(user_code.names_python_file(os.fspath(name)) for name in settings.model)
    if settings.data and settings.model and are_functions and dims is None and not settings.project:
        dims = len(read(settings.classify).features)
    options = {"allow_longer": settings.allow_longer, "dims": dims, "network": settings.network}
    models = open_models(settings.model, **options) if settings.model else []  # type: ignore[arg-type]
    classes = {classes_of(one.model) for one in models} | ({None} if not settings.classify and not models else set())
    if settings.classify and any(one.is_function and not classes_of(one.model) for one in models):
        raise InputError(
            "A --model=file.py:function is for regression. Give your classifier to iccl.evaluate in Python."
        )
    if len(classes) > 1 or (settings.classify and None in classes):
        raise InputError(
            "The models must all be for regression, or all for the same number of classes, as --classify is."
        )
    if not settings.data:
        return models, None
    return models, prepared(read(None not in classes), settings, models[0].dims if models else dims)


def testbed(settings: TestbedSettings) -> Testbed:
    """Opens the models and the table. Every mistake in them shows here, before any work is done."""
    everyone, rows = _opened(settings)
    host = next((one for one in everyone if one.distribution is not None), everyone[0] if everyone else None)
    groups = _groups(everyone)
    kept = [one for one in everyone if any(label(one.name) in members for members in groups.values())]
    remarks = list(_remarks(everyone, kept, None if rows else host))
    cues = min(filter(None, (cue_dims_of(one.model) for one in kept)), default=None)
    if rows:
        plain = row_tasks(rows, rows.classes and (classes_of(kept[0].model) if kept else len(rows.classes)))  # type: ignore[arg-type]
        remarks += [rows.summary, *(scale_remarks(rows) if kept or rows.classes else ()), *offset_remarks(rows)]
        if cues and cues < len(plain):
            raise InputError(f"{settings.data} has {len(plain)} tasks, but a model has only {cues} cues.")
    elif host:
        plain = host.measured_on.tasks(min(settings.num_tasks, cues or settings.num_tasks))
        if len(plain) < settings.num_tasks:
            remarks.append(f"A prompt holds {cues} tasks, as a model has only {cues} cues.")
    lengths = Lengths(len(plain), [one.model for one in kept])
    examples, remarks = lengths.fitting(settings.examples), remarks + lengths.notes(settings.examples)
    if rows:
        # A task also gives its own query and its probes, and the last one the final query.
        needs = settings.num_probes + 1 + (np.arange(len(plain)) == len(plain) - 1)
        plain.require_points(needs + examples[0])
        most = int((np.array(list(map(len, rows.ys))) - needs).min())
        if examples[-1] > most:
            remarks.append(f"Dropped M above {most}: some task has too few rows for more.")
        examples = [count for count in examples if count <= most]
        if not rows.classes and (share := (examples[-1] + 1) / min(map(len, rows.ys))) > _SMALL_SHARE:
            remarks.append(
                f"A prompt takes up to {share:.0%} of a task's rows, without replacement. The theory draws with "
                "replacement, so it departs from the simulated layer there, most of all for forgetting."
            )
    return Testbed(kept, groups, host, rows, plain, examples, remarks)
