"""The training loop. A step depends only on the state and its number, so a resumed run equals an unbroken one."""

import contextlib
import dataclasses
import math
import os
import signal
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from iccl_jax._src.base import checks, devices
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.base.signals import Interrupted, deferred_signals
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.networks import custom
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.report.style import save_figure
from iccl_jax._src.storage import checkpoints, files, logs
from iccl_jax._src.storage.checkpoints import Checkpoint
from iccl_jax._src.storage.models import load_model, seed_runs
from iccl_jax._src.training.cohort import cohort, lone_run
from iccl_jax._src.training.curriculum import Stage
from iccl_jax._src.training.curves import training_curves, training_figure
from iccl_jax._src.training.monitor import Monitor
from iccl_jax._src.training.recipes import Recipe, make_recipe, make_stepper
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.resolving import resolve
from iccl_jax._src.training.run_folder import Recording, begun_as, claimed_run, prune, seed_folders
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.step import State, choose_precision

# Losses are read, and signals heeded, only this often, so that the devices need not wait for the host.
_STEPS_PER_READ = 10


def _starting_point(folder: Path, step: int, seed: int, run: ResolvedRun, recipe: Recipe) -> tuple[State, int]:
    """Returns the state after `step` steps, and the longest prompt that it has been trained for."""
    if step:
        shapes = abstract_params(run.architecture)
        abstract = State(shapes, jax.eval_shape(recipe.optimizer.init, shapes))
        trees, trained_points = checkpoints.load(Checkpoint(folder, step), abstract._asdict())
        return State(**trees), trained_points
    if run.init_from is None:
        params, trained_points = recipe.initial_params(seed, run.architecture), 0
    else:
        parent = load_model(run.init_from, network=run.own_network)
        params, trained_points = parent.params, parent.trained_points
    return State(params, jax.jit(recipe.optimizer.init)(params)), trained_points


def _diverged(folder: Path, step: int) -> InputError:
    saved = checkpoints.saved_steps(folder)
    kept = f"The checkpoint of step {saved[-1]} is kept" if saved else "No checkpoint had been saved"
    return InputError(
        f"The loss or the weights of {folder} stopped being finite at step {step}. {kept}. "
        "Check the family's labels, or lower `learning_rate` in a new `out`."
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


def _run_steps(
    run: ResolvedRun,
    recording: Recording,
    monitors: Sequence[Monitor],
    first_step: int,
    signals: list[int],
    *,
    is_alone: bool,
) -> None:
    recipe, seeds = make_recipe(run), [monitor.seed for monitor in monitors]
    states, lengths = zip(
        *(_starting_point(one.folder, first_step, one.seed, run, recipe) for one in monitors), strict=True
    )
    stepper, tasks, trained_points = make_stepper(run, recipe), run.training_tasks(), lengths[0]
    runs = lone_run(stepper, tasks, seeds[0], states[0]) if is_alone else cohort(stepper, tasks, seeds, states)
    unread = []
    bar = progress(range(first_step + 1, run.steps + 1), "training", initial=first_step, total=run.steps)
    for step in bar:
        stage = recipe.curriculum.stage(step - 1)
        unread.append((step, runs.advance(step, stage), stage))
        trained_points = max(trained_points, min(stage.points, run.points))
        finished = step == run.steps
        save, evaluate = (finished or step % n == 0 for n in (recording.checkpoint_every, recording.evaluate_every))
        if not (save or evaluate or step % _STEPS_PER_READ == 0):
            continue
        rows = [_loss_rows(monitor.folder, unread, index) for index, monitor in enumerate(monitors)]
        unread.clear()
        bar.set_postfix(loss=f"{np.mean([own[-1][1] for own in rows]):.3g}", refresh=False)
        stop = devices.on_any_host(bool(signals))
        on_host = runs.states() if save or evaluate or stop else []
        for index, monitor in enumerate(monitors):
            with devices.together():
                if devices.is_lead_host():
                    # The logs come first: a checkpoint vouches for them up to its step.
                    monitor.log_losses(rows[index])
                    if evaluate:
                        model = TrainedModel(on_host[index].params, run.architecture, run.points)
                        monitor.log_evaluation(step, model)
            if save or stop:
                keep = recording.keeps(step)
                _save(monitor.folder, on_host[index], step, trained_points, keep=keep, finished=finished)
        if stop and not finished:
            message = f"Saved step {step} of {run.steps}. Run the same command again to resume."
            raise Interrupted(message, signals[0] if signals else signal.SIGTERM)


def _loss_rows(folder: Path, unread: Sequence[tuple[int, Any, Stage]], run: int) -> list[tuple[int, float, int, int]]:
    rows = [(step, float(np.hstack(jax.device_get(losses))[run]), *stage[:2]) for step, losses, stage in unread]
    for step, loss, *_ in rows:
        if not math.isfinite(loss):
            raise _diverged(folder, step)
    return rows


def _complete(monitor: Monitor, steps: int, model: TrainedModel, *, was_trained: bool) -> None:
    """Draws the figure. For a run that was finished before, it makes only what is missing."""
    folder = monitor.folder
    if not (folder / logs.EVALUATION.name).exists():
        logs.EVALUATION.rewind(folder, 0)
        monitor.log_evaluation(steps, model)
    if was_trained or not (folder / "training.png").exists():
        try:
            figure = training_figure(training_curves(folder), "log-loss" if model.classes else "mean squared error")
            save_figure(figure, folder / "training", formats=("png",))
        except logs.UnreadableLogError as error:
            note(f"{error} So training.png cannot be drawn.")


def trajectories(
    settings: TrainSettings, seeds: Sequence[int], steps: Collection[int]
) -> Iterator[tuple[int, int, TrainedModel]]:
    """Trains as `train_seeds` does but stores nothing. Yields each seed's model after each of `steps`, 0 allowed."""
    resolved = resolve(settings)
    recipe = make_recipe(resolved)
    states = [_starting_point(Path(), 0, seed, resolved, recipe)[0] for seed in seeds]
    runs = cohort(make_stepper(resolved, recipe), resolved.training_tasks(), seeds, states)
    for step in progress(range(max(steps) + 1), "training"):
        if step:
            runs.advance(step, recipe.curriculum.stage(step - 1))
        if step in steps:
            for seed, state in zip(seeds, runs.states(), strict=True):
                yield seed, step, TrainedModel(state.params, resolved.architecture, resolved.points)


def _train(
    folders: Mapping[int, Path], settings: TrainSettings, recording: Recording, others: Sequence[Path] | None
) -> dict[int, TrainedModel]:
    """Trains or resumes each seed in its folder. `others` are a group's earlier seeds; None for a lone run."""
    resolved = resolve(settings, begun_as([*folders.values(), *(others or ())]))
    shape, network = resolved.architecture, resolved.own_network
    if resolved.init_from is not None:
        note(f"Starting from {resolved.init_from}. The tasks are {resolved.description}.")
    if network:
        custom.require_causal(network, shape.width, shape.tokens_per_point * resolved.training_points)
    writer = optional_module("tensorboardX", "tensorboard").SummaryWriter if recording.tensorboard else None
    precision = choose_precision(resolved.precision, resolved.recipe, shape, jax.local_devices()[0])
    held_out = resolved.held_out_tasks()
    with contextlib.ExitStack() as stack:
        # A stop between two seeds' saves, or a seed that is added later, leaves runs at different steps.
        cohorts: dict[tuple[int, str], list[Monitor]] = {}
        for seed, folder in folders.items():
            begun_in = stack.enter_context(
                claimed_run(folder, dataclasses.replace(resolved, seed=seed), precision.dtype)
            )
            step, events = max(checkpoints.saved_steps(folder), default=0), None
            if step:
                note(
                    f"Resuming {folder} after step {step}."
                    if step < resolved.steps
                    else f"{folder} is already trained."
                )
            if writer and step < resolved.steps and devices.is_lead_host():
                with files.writing_to(folder / "tensorboard"):
                    events = stack.enter_context(writer(str(folder / "tensorboard"), purge_step=step + 1))
            cohorts.setdefault((step, begun_in), []).append(Monitor(folder, held_out, seed, events))
        models = {}
        for (step, begun_in), monitors in cohorts.items():
            if step < resolved.steps:
                with deferred_signals() as signals:
                    as_begun = dataclasses.replace(resolved, precision=begun_in)
                    _run_steps(as_begun, recording, monitors, step, signals, is_alone=others is None)
            for monitor in monitors:
                model = models[monitor.seed] = load_model(monitor.folder, network=network)
                with devices.together():
                    if devices.is_lead_host():
                        _complete(monitor, resolved.steps, model, was_trained=step < resolved.steps)
        return {seed: models[seed] for seed in folders}


def train(out: str | os.PathLike, settings: TrainSettings, recording: Recording | None = None) -> TrainedModel:
    """Trains a network to learn in context, or resumes the run in `out`, and returns the model.

    It uses every device, and every host once `jax.distributed` is initialised. Ctrl-C and SIGTERM save first, and
    then raise `KeyboardInterrupt`.

    Args:
        out: The run's folder, which `load_model` opens. Other settings than it was begun with are refused.
        settings: The tasks, the model and the recipe. `family` may be your own function `(key, xs) -> ys`, and
            `network` your own Flax NNX module's class.
        recording: How often to save and to evaluate.
    """
    seed = checks.whole_number("seed", settings.seed, 0, checks.MAX_SEED)
    return _train({seed: files.local_path(out)}, settings, recording or Recording(), None)[seed]


def train_seeds(
    out: str | os.PathLike, settings: TrainSettings, seeds: Iterable[int], recording: Recording | None = None
) -> dict[int, TrainedModel]:
    """`train` for several seeds at once, in one compiled program that deals them out among the devices.

    Each seed has the folder `out/seed_<seed>`, and equals that seed's run alone but for rounding.
    """
    if settings.seed != TrainSettings.seed:
        raise InputError("Give seed or seeds, not both.")
    parent = files.local_path(out)
    return _train(seed_folders(parent, seeds), settings, recording or Recording(), seed_runs(parent))
