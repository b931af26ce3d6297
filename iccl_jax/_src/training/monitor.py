"""What a run shows of itself: held-out errors, the two logs, and TensorBoard events."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.gpt2 import GPT2
from iccl_jax._src.storage import files, logs
from iccl_jax._src.tasks.tasks import Tasks
from iccl_jax._src.training.step import sample_batch

_BATCHES, _BATCH_SIZE = 32, 16


@functools.partial(jax.jit, static_argnames="points")
def _held_out_errors(model: GPT2, key: PRNGKeyArray, tasks: Tasks, points: int) -> Array:
    def errors(batch: Array) -> Array:
        xs, ys = sample_batch(key, tasks, batch, _BATCH_SIZE, points, tasks.dims)
        return (model(xs, ys) - ys) ** 2

    return jax.lax.map(errors, np.arange(_BATCHES)).reshape(-1, points)


@dataclasses.dataclass(frozen=True)
class Monitor:
    folder: Path
    tasks: Tasks
    seed: int
    events: Any = None

    def log_losses(self, rows: Sequence[tuple[int, float, int, int]]) -> None:
        logs.LOSS.append(self.folder, rows)
        self._add_events([("loss", loss, step) for step, loss, *_ in rows])

    def log_evaluation(self, step: int, model: GPT2) -> None:
        """Logs the error on the same held-out prompts each time, with all dimensions live and at full length."""
        points, dims = model.trained_points, model.dims
        errors = np.asarray(
            _held_out_errors(model, seeded_key(self.seed, Stream.EVALUATION), self.tasks, points), float
        )
        means, standard_errors = errors.mean(axis=0), errors.std(axis=0, ddof=1) / np.sqrt(len(errors))
        counts = sorted({count for count in (dims // 2, dims, 2 * dims, 5 * dims, points - 1) if count < points})
        logs.EVALUATION.append(self.folder, [(step, count, means[count], standard_errors[count]) for count in counts])
        self._add_events([(f"error/after_{count}_examples", means[count], step) for count in counts])

    def _add_events(self, scalars: list[tuple[str, float, int]]) -> None:
        if self.events is not None:
            with files.writing_to(self.folder / "tensorboard"):
                for tag, value, step in scalars:
                    self.events.add_scalar(tag, value, step)
                self.events.flush()
