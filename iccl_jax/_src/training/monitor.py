"""What a run shows of itself: held-out errors, the two logs, its figure, and TensorBoard events."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from iccl_jax._src.base import devices
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import Moments
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.positions import errors_of_prompts
from iccl_jax._src.networks.architecture import Params
from iccl_jax._src.report.style import save_figure
from iccl_jax._src.storage import files, logs
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.training.curriculum import Stage
from iccl_jax._src.training.curves import training_curves, training_figure
from iccl_jax._src.training.folders import Recording
from iccl_jax._src.training.resolved_run import ResolvedRun

HELD_OUT_PROMPTS = 512


@dataclasses.dataclass(frozen=True)
class Monitor:
    """All hosts call its methods together, and only the lead host writes."""

    folder: Path
    run: ResolvedRun
    events: Any = None

    def log(
        self, done: int, losses: np.ndarray, stages: Sequence[Stage], params: Params | None
    ) -> None:
        """Logs the losses of the steps up to `done`, and the held-out errors of `params` if there
        are any.
        """
        steps = range(done - len(stages) + 1, done + 1)
        rows = [
            (step, loss, stage.live_dims, stage.points)
            for step, loss, stage in zip(steps, losses.tolist(), stages, strict=True)
        ]
        with devices.together():
            if devices.is_lead_host():
                logs.LOSS.append(self.folder, rows)
                self._add_events([("loss", loss, step) for step, loss, *_ in rows])
                if params is not None:
                    self._log_evaluation(
                        done, TrainedModel(params, self.run.architecture, self.run.points)
                    )

    def complete(self, *, was_trained: bool) -> None:
        """Draws the figure. For a run that was finished before, it makes only what is missing."""
        with devices.together():
            if not devices.is_lead_host():
                return
            if not (self.folder / logs.EVALUATION.name).exists():
                logs.EVALUATION.rewind(self.folder, 0)
                self._log_evaluation(
                    self.run.steps, load_model(self.folder, network=self.run.own_network)
                )
            if was_trained or not (self.folder / "training.png").exists():
                self._draw()

    def _draw(self) -> None:
        try:
            figure = training_figure(
                training_curves(self.folder), self.run.architecture.label.loss_name
            )
        except logs.UnreadableLogError as error:
            note(f"{error} So training.png cannot be drawn.")
        else:
            save_figure(figure, self.folder / "training", formats=("png",))

    def _log_evaluation(self, step: int, model: TrainedModel) -> None:
        """Logs the error on the same held-out prompts each time, with all dimensions live and at
        full length.
        """
        points = model.trained_points
        moments = Moments()
        for errors in errors_of_prompts(
            {f"The model of step {step}": model},
            self.run.held_out_sampler(),
            points,
            num_prompts=HELD_OUT_PROMPTS,
            seed=self.run.seed,
        ):
            moments = moments.add(errors[:, 0, 0])
        dims = model.dims
        usual = (
            (dims // 2, dims, 2 * dims, 5 * dims)
            if self.run.source != "sampler"
            else (points // 8, points // 2)
        )
        counts = sorted({count for count in (*usual, points - 1) if count < points})
        rows = [
            (step, count, moments.mean[count], moments.standard_error[count]) for count in counts
        ]
        logs.EVALUATION.append(self.folder, rows)
        self._add_events(
            [(f"error/after_{count}_examples", moments.mean[count], step) for count in counts]
        )

    def _add_events(self, scalars: list[tuple[str, float, int]]) -> None:
        if self.events is not None:
            with files.writing_to(self.folder / "tensorboard"):
                for tag, value, step in scalars:
                    self.events.add_scalar(tag, value, step)
                self.events.flush()


@contextlib.contextmanager
def monitoring(
    folder: Path, run: ResolvedRun, done: int, recording: Recording
) -> Iterator[Monitor]:
    """Yields the monitor of a run that has taken `done` steps."""
    with contextlib.ExitStack() as stack:
        events = None
        if recording.tensorboard and done < run.steps and devices.is_lead_host():
            writer = optional_module("tensorboardX", "tensorboard").SummaryWriter
            with files.writing_to(folder / "tensorboard"):
                events = stack.enter_context(
                    writer(str(folder / "tensorboard"), purge_step=done + 1)
                )
        yield Monitor(folder, run, events)
