"""Learners with and without cues on the same prompts."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners import interface
from iccl_jax._src.learners.interface import Learner, ProbingLearner, spec_of
from iccl_jax._src.tasks.cues import CuedTasks, task_cues, with_cues
from iccl_jax._src.tasks.prompts import past_queries_of
from iccl_jax._src.tasks.spec import Spec
from iccl_jax._src.tasks.tasks import Tasks


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class _Adapted(ProbingLearner):
    """Takes `dropped` coordinates off every input, and appends the first of `added`
    one-hot cues.
    """

    learner: Learner
    dropped: int = dataclasses.field(metadata={"static": True})
    added: int = dataclasses.field(metadata={"static": True})

    @property
    def spec(self) -> Spec:
        inner = spec_of(self.learner)
        return dataclasses.replace(inner, cue_dims=inner.cue_dims + self.dropped - self.added)

    @property
    def past_queries(self) -> str:
        return past_queries_of(self.learner)

    def __call__(self, xs: Numeric, ys: Numeric) -> Array:
        inputs, labels = interface.checked_prompts(xs, ys, Spec(label=self.spec.label))
        return interface.call(self.learner, self._adapted(inputs), labels)

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        return interface.predict_probes(
            self.learner, self._adapted(xs), ys, positions, self._adapted(probes)
        )

    def _adapted(self, points: Array) -> Array:
        cue = jnp.broadcast_to(
            jnp.arange(self.added) == 0, (*points.shape[:-1], self.added)
        ).astype(points.dtype)
        return jnp.concatenate(
            [points[..., : interface.uncued_dims(points, self.dropped)], cue], axis=-1
        )


def ignoring_cues(learner: Learner, cue_dims: int) -> Learner:
    """Returns the learner for tasks with cues, of which it is not shown the last `cue_dims`
    coordinates.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> learner = iccl.ignoring_cues(iccl.averaging(), 2)
        >>> learner(np.ones((1, 3, 3)), [[2.0, 4.0, 0.0]]).tolist()
        [[0.0, 2.0, 3.0]]
    """
    dropped = checks.whole_number("cue_dims", cue_dims, 0)
    return _Adapted(interface.as_pytree(learner), dropped, 0) if dropped else learner


def under_one_cue(learner: Learner) -> Learner:
    """Returns a learner for prompts of a single task.

    If it takes cues, every point gets the first.
    """
    added = spec_of(learner).cue_dims
    return _Adapted(interface.as_pytree(learner), 0, added) if added else learner


def tasks_for(learner: Learner, tasks: Tasks) -> Tasks:
    """Gives each task a one-hot cue of its own if the learner takes cues, and the
    tasks have none.
    """
    if not spec_of(learner).cue_dims or isinstance(tasks, CuedTasks):
        return tasks
    return with_cues(tasks, task_cues(len(tasks), size=spec_of(learner).cue_dims))


def without_adapters(learner: Learner) -> Learner:
    return without_adapters(learner.learner) if isinstance(learner, _Adapted) else learner
