"""What a model takes and gives, or what a source of prompts offers; and the check that two such
fit.
"""

import dataclasses

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tasks.labels import Class, LabelKind

MAX_POINTS = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The form of a prompt. None stands for "any", as with a function that does not say.

    Attributes:
        dims: d, the coordinates of an input without its cue.
        cue_dims: The coordinates of the cue that follows them.
        label: The kind of label.
        max_points: The longest prompt.
    """

    dims: int | None = None
    cue_dims: int = 0
    label: LabelKind | None = None
    max_points: int = MAX_POINTS

    @property
    def input_size(self) -> int | None:
        return None if self.dims is None else self.dims + self.cue_dims

    @property
    def classes(self) -> int | None:
        return self.label.count if isinstance(self.label, Class) else None


def require_fit(name: str, taken: Spec, offered: Spec) -> None:
    """Refuses the prompts that are `offered` to the learner `name`, unless they are of the form
    that it takes.
    """
    if taken.label and offered.label and taken.label != offered.label:
        raise InputError(
            f"{name} predicts {taken.label.description} at each point, but these tasks need "
            f"{offered.label.description}."
        )
    # A learner that expects a cue of another size would take features for it.
    if taken.cue_dims not in (0, offered.cue_dims):
        raise InputError(
            f"{name} takes cues of {taken.cue_dims} coordinates, but these tasks' have "
            f"{offered.cue_dims}. See with_cues, and the size of task_cues."
        )
    if taken.input_size and offered.input_size and taken.input_size != offered.input_size:
        remedy = " See ignoring_cues." if offered.cue_dims > taken.cue_dims else ""
        raise InputError(
            f"{name} takes inputs of {taken.input_size} dimensions, but these have "
            f"{offered.input_size}.{remedy}"
        )
    if taken.max_points < offered.max_points < MAX_POINTS:
        raise InputError(
            f"The prompts have up to {offered.max_points} points, but {name} takes "
            f"{taken.max_points}."
        )


def require_a_cue_each(name: str, taken: Spec, num_tasks: int) -> None:
    """For a learner whose tasks are to get one-hot cues, if it takes any."""
    if 0 < taken.cue_dims < num_tasks:
        raise InputError(
            f"{name} has only {taken.cue_dims} cues, too few for {num_tasks} tasks. Use fewer "
            "tasks."
        )
