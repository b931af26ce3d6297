"""What a run takes from a user's `sampler` or `tasks`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.networks.architecture import CUSTOM
from iccl_jax._src.storage import user_code
from iccl_jax._src.tasks import own_sampler
from iccl_jax._src.tasks.distribution import FAMILY_SETTINGS
from iccl_jax._src.tasks.labels import Vector
from iccl_jax._src.tasks.own_sampler import OwnSampler
from iccl_jax._src.tasks.samplers import Sampler, TaskStream
from iccl_jax._src.tasks.spec import Spec
from iccl_jax._src.tasks.switching import Revisiting, Switching, SwitchingAmong
from iccl_jax._src.tasks.tasks import Tasks, require_tasks
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.settings import TrainSettings

USUAL_SAMPLER_POINTS = 64
_OF_A_FAMILY = {
    "family",
    "noise_std",
    "covariance",
    "cues",
    "vary_scale",
    "vary_skew",
    *FAMILY_SETTINGS,
} - {"classes"}
_FOREIGN = {
    "tasks": _OF_A_FAMILY,
    "sampler": {*_OF_A_FAMILY, "tasks", "change_rate", "return_rate"},
}


def source_of(settings: TrainSettings) -> str:
    if settings.sampler is not None:
        return "sampler"
    return "family" if settings.tasks is None else "tasks"


class OwnPrompts:
    """Opens and checks a user's prompts once for all the runs of a call, which then share their
    programs.
    """

    def __init__(self) -> None:
        self._function = functools.cache(user_code.sampler)
        self._checked = functools.cache(own_sampler.checked_sampler)
        self._checksums = functools.cache(own_sampler.checksums)

    def _sampler(self, settings: TrainSettings, points: int, classes: int | None) -> OwnSampler:
        return self._checked(self._function(settings.sampler), points, classes)

    def implied_settings(
        self, settings: TrainSettings, given: Mapping[str, Any], points: int
    ) -> dict[str, Any]:
        """Returns the settings that follow from the prompts, and refuses any that say otherwise."""
        source = source_of(settings)
        for name in sorted(_FOREIGN[source] & given.keys()):
            raise InputError(
                f"`{source}` makes the prompts, so `{name}` would change nothing. Leave it unset."
            )
        if source == "sampler":
            spec = self._sampler(settings, points, given.get("classes")).spec
        else:
            spec = _trainable_spec(require_tasks(settings.tasks))
        label_size = spec.label.length if isinstance(spec.label, Vector) else None
        implied = {
            "dims": spec.dims,
            "cues": spec.cue_dims,
            "classes": spec.classes,
            "label_size": label_size,
        }
        for name in implied.keys() & given.keys():
            if given[name] != implied[name]:
                raise InputError(
                    f"`{source}` has {name}={implied[name]}, not {given[name]}. Leave `{name}` "
                    "unset."
                )
        return implied | {"family": CUSTOM, "source": source}

    def attached(
        self, run: ResolvedRun, settings: TrainSettings, begun_as: ResolvedRun | None
    ) -> ResolvedRun:
        """Returns the run with its sampler.

        Checksums that differ only by rounding stay those that it began with.
        """
        sampler: Sampler
        if settings.tasks is None:
            sampler = self._sampler(settings, run.training_points, run.classes)
            checksums = self._checksums(sampler, run.training_points)
        else:
            sampler = _stream_of(settings.tasks, run)
            # A few prompts show only some of a table's rows, so the tasks' own numbers count too.
            checksums = (
                *own_sampler.checksums(sampler, run.training_points),
                *own_sampler.sums_of(settings.tasks),
            )
        if begun_as is not None and own_sampler.are_alike(checksums, begun_as.checksums or ()):
            checksums = begun_as.checksums or ()
        return dataclasses.replace(run, own_sampler=sampler, checksums=checksums)


def _trainable_spec(tasks: Tasks) -> Spec:
    if tasks.spec.label is None:
        raise InputError(
            "These tasks' loss takes predictions that are neither numbers nor logits. Write a "
            "`sampler`."
        )
    return tasks.spec


def _stream_of(tasks: Tasks, run: ResolvedRun) -> TaskStream:
    # Any one task may have to fill a prompt.
    for own in np.eye(len(tasks), dtype=int):
        tasks.require_points(own * run.training_points)
    if run.cues and not run.change_rate:
        return TaskStream(tasks, Revisiting(len(tasks), run.points_per_cued_task))
    if run.change_rate and len(tasks) == 1:
        raise InputError("`change_rate` needs at least two `tasks` to change between.")
    return TaskStream(
        tasks, SwitchingAmong(len(tasks), Switching(run.change_rate, run.return_rate))
    )
