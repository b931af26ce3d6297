"""What a run shows of itself: held-out errors, the two logs, and TensorBoard events."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.statistics import Moments
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.monte_carlo import monte_carlo
from iccl_jax._src.storage import files, logs
from iccl_jax._src.tasks.tasks import Tasks
from iccl_jax._src.training.step import sample_batch

HELD_OUT_PROMPTS = 512
_BATCH_SIZE = 16


@jax.jit
def _held_out_errors(model: TrainedModel, key: PRNGKeyArray, tasks: Tasks, batch: int) -> Array:
    xs, ys = sample_batch(key, tasks, batch, _BATCH_SIZE, model.trained_points, tasks.dims)
    return tasks.loss(model(xs, ys), ys)


@dataclasses.dataclass(frozen=True)
class Monitor:
    folder: Path
    tasks: Tasks
    seed: int
    events: Any = None

    def log_losses(self, rows: Sequence[tuple[int, float, int, int]]) -> None:
        logs.LOSS.append(self.folder, rows)
        self._add_events([("loss", loss, step) for step, loss, *_ in rows])

    def log_evaluation(self, step: int, model: TrainedModel) -> None:
        """Logs the error on the same held-out prompts each time, with all dimensions live and at full length."""
        points, dims = model.trained_points, model.dims
        key, moments = seeded_key(self.seed, Stream.EVALUATION), Moments()

        def measure(first: int) -> dict[str, Array]:
            return {f"The model of step {step}": _held_out_errors(model, key, self.tasks, first // _BATCH_SIZE)}

        for errors in monte_carlo(measure, num_prompts=HELD_OUT_PROMPTS, size=_BATCH_SIZE):
            moments = moments.add(errors[:, 0])
        means, standard_errors = moments.mean, moments.standard_error
        counts = sorted({count for count in (dims // 2, dims, 2 * dims, 5 * dims, points - 1) if count < points})
        logs.EVALUATION.append(self.folder, [(step, count, means[count], standard_errors[count]) for count in counts])
        self._add_events([(f"error/after_{count}_examples", means[count], step) for count in counts])

    def _add_events(self, scalars: list[tuple[str, float, int]]) -> None:
        if self.events is not None:
            with files.writing_to(self.folder / "tensorboard"):
                for tag, value, step in scalars:
                    self.events.add_scalar(tag, value, step)
                self.events.flush()
