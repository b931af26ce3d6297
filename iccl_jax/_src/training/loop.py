"""The training loop. A step depends only on the state and its number, so a resumed run equals an unbroken one."""

import contextlib
import dataclasses
import math
import os
import signal
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from iccl_jax._src.base import devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.base.signals import Interrupted, deferred_signals
from iccl_jax._src.learners.gpt2 import GPT2
from iccl_jax._src.learners.interface import fingerprint
from iccl_jax._src.networks.gpt2 import abstract_params
from iccl_jax._src.report.style import save_figure
from iccl_jax._src.storage import checkpoints, files, logs
from iccl_jax._src.storage.checkpoints import Checkpoint
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.training.curves import training_curves, training_figure
from iccl_jax._src.training.monitor import Monitor
from iccl_jax._src.training.recipes import Recipe, make_recipe, make_stepper
from iccl_jax._src.training.run_folder import Recording, claimed_run, prune
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.step import State, choose_precision

# Losses are read, and signals heeded, only this often, so that the devices need not wait for the host.
_STEPS_PER_READ = 10


def _replicated(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.make_array_from_callback(leaf.shape, devices.sharding(), lambda _: leaf), tree)


def _starting_point(folder: Path, step: int, settings: Any, recipe: Recipe) -> tuple[State, int]:
    """Returns the state after `step` steps, and the longest prompt that it has been trained on."""
    if step:
        shapes = abstract_params(settings.architecture)
        abstract = State(shapes, jax.eval_shape(recipe.optimizer.init, shapes))
        trees, trained_points = checkpoints.load(Checkpoint(folder, step), abstract._asdict())
        return _replicated(State(**trees)), trained_points
    if settings.init_from is None:
        params, trained_points = recipe.initial_params(settings.seed, settings.architecture), 0
    else:
        parent = load_model(settings.init_from)
        params, trained_points = parent.params, parent.trained_points
    state = State(params, jax.jit(recipe.optimizer.init)(params))
    return _replicated(jax.tree.map(np.array, state)), trained_points


def _diverged(folder: Path, step: int) -> InputError:
    saved = checkpoints.saved_steps(folder)
    kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "No checkpoint had been saved"
    return InputError(
        f"The loss or the weights stopped being finite at step {step}. {kept}. "
        "Check the family's labels, or lower --learning_rate in a new --out."
    )


def _save(folder: Path, state: State, step: int, trained_points: int, *, keep: bool, finished: bool) -> None:
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(state)):
        raise _diverged(folder, step)
    # Nothing resumes from the last step, so it needs no optimiser state.
    trees = {"params": state.params} if finished else state._asdict()
    checkpoints.save(Checkpoint(folder, step), trees, trained_points=trained_points, keep=keep)
    with devices.together():
        if devices.is_lead_host():
            prune(folder)


def _run_steps(settings: Any, recording: Recording, monitor: Monitor, first_step: int, signals: list[int]) -> None:
    folder, shape, recipe = monitor.folder, settings.architecture, make_recipe(settings)
    stepper, tasks = make_stepper(settings, recipe), settings.training_tasks()
    state, trained_points = _starting_point(folder, first_step, settings, recipe)
    key = seeded_key(settings.seed, Stream.TRAINING)
    unread = []
    bar = progress(range(first_step + 1, settings.steps + 1), "training", initial=first_step, total=settings.steps)
    for step in bar:
        stage = recipe.curriculum.stage(step - 1)
        state, loss = stepper.step(state, key, tasks, step, *stage)
        trained_points = max(trained_points, stage.points)
        unread.append((step, loss, stage))
        finished = step == settings.steps
        save, evaluate = (finished or step % n == 0 for n in (recording.checkpoint_every, recording.evaluate_every))
        if not (save or evaluate or step % _STEPS_PER_READ == 0):
            continue
        rows = [(number, float(loss), stage.live_dims, stage.points) for number, loss, stage in unread]
        unread.clear()
        for number, value, *_ in rows:
            if not math.isfinite(value):
                raise _diverged(folder, number)
        bar.set_postfix(loss=f"{rows[-1][1]:.3g}", refresh=False)
        stop = devices.on_any_host(bool(signals))
        with devices.together():
            if devices.is_lead_host():
                # The logs come first: a checkpoint vouches for them up to its step.
                monitor.log_losses(rows)
                if evaluate:
                    monitor.log_evaluation(step, GPT2(jax.tree.map(np.asarray, state.params), shape, settings.points))
        if save or stop:
            _save(folder, state, step, trained_points, keep=recording.keeps(step), finished=finished)
        if stop and not finished:
            message = f"Saved step {step} of {settings.steps}. Run the same command again to resume."
            raise Interrupted(message, signals[0] if signals else signal.SIGTERM)


def _complete(folder: Path, settings: Any, *, was_trained: bool) -> None:
    """Draws the figure. For a run that was finished before, it makes only what is missing."""
    if not (folder / logs.EVALUATION.name).exists():
        logs.EVALUATION.rewind(folder, 0)
        Monitor(folder, settings.tasks(), settings.seed).log_evaluation(settings.steps, load_model(folder))
    if was_trained or not (folder / "training.png").exists():
        try:
            save_figure(training_figure(training_curves(folder)), folder / "training", formats=("png",))
        except logs.UnreadableLogError as error:
            note(f"{error} So training.png cannot be drawn.")


def trajectories(
    settings: TrainSettings, seeds: Sequence[int], steps: Collection[int]
) -> Iterator[tuple[int, int, GPT2]]:
    """Trains as `train` does but stores nothing. Yields each seed's model after each of `steps`, which may hold 0."""
    resolved: Any = settings.resolved()
    recipe, tasks = make_recipe(resolved), resolved.training_tasks()
    stepper = make_stepper(resolved, recipe)
    for seed in seeds:
        state, _ = _starting_point(Path(), 0, dataclasses.replace(resolved, seed=seed), recipe)
        key = seeded_key(seed, Stream.TRAINING)
        for step in progress(range(max(steps) + 1), f"training seed {seed}"):
            if step:
                state, _ = stepper.step(state, key, tasks, step, *recipe.curriculum.stage(step - 1))
            if step in steps:
                yield seed, step, GPT2(jax.tree.map(np.array, state.params), resolved.architecture, resolved.points)


def train(out: str | os.PathLike, settings: TrainSettings, recording: Recording | None = None) -> GPT2:
    """Trains a GPT-2 on in-context regression, or resumes the run in `out`, and returns the model.

    It uses every device, and every host once `jax.distributed` is initialised. Ctrl-C and SIGTERM save first, and
    then raise `KeyboardInterrupt`.

    Args:
        out: The run's folder, which `load_model` opens. Other settings than it was begun with are refused.
        settings: The tasks, the model and the recipe. `family` may be your own function `(key, xs) -> ys`.
        recording: How often to save and to evaluate.
    """
    folder, recording = files.local_path(out), recording or Recording()
    resolved: Any = settings.resolved()
    stored = resolved.to_json()
    if resolved.init_from is not None:
        stored["init_from_weights"] = fingerprint(load_model(resolved.init_from), resolved.dims)
    writer = optional_module("tensorboardX", "tensorboard").SummaryWriter if recording.tensorboard else None
    precision = choose_precision(resolved.precision, resolved.recipe, resolved.architecture, jax.local_devices()[0])
    with claimed_run(folder, stored, precision.dtype) as begun_in, contextlib.ExitStack() as stack:
        resolved = dataclasses.replace(resolved, precision=begun_in)
        step = max(checkpoints.saved_steps(folder), default=0)
        if step:
            note(f"Resuming {folder} after step {step}." if step < resolved.steps else f"{folder} is already trained.")
        if step < resolved.steps:
            events = None
            if writer and devices.is_lead_host():
                with files.writing_to(folder / "tensorboard"):
                    events = stack.enter_context(writer(str(folder / "tensorboard"), purge_step=step + 1))
            with deferred_signals() as signals:
                _run_steps(resolved, recording, Monitor(folder, resolved.tasks(), resolved.seed, events), step, signals)
        with devices.together():
            if devices.is_lead_host():
                _complete(folder, resolved, was_trained=step < resolved.steps)
        return load_model(folder)
