"""The training loop.

A step depends only on the state and its number, so a resumed run equals an unbroken one.
"""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from iccl_jax._src.base import devices
from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.base.signals import Interrupted, deferred_signals
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.networks import custom
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.storage import checkpoints
from iccl_jax._src.storage.checkpoints import Checkpoint
from iccl_jax._src.storage.models import diverged_at, load_model
from iccl_jax._src.training import folders
from iccl_jax._src.training.cohort import (
    Cohort,
    fresh_state,
    is_worth_dealing_out,
    make_stepper,
    program_of,
)
from iccl_jax._src.training.folders import Recording
from iccl_jax._src.training.monitor import Monitor, monitoring
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolved_run import ResolvedRun
from iccl_jax._src.training.resolving import resolve
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax._src.training.step import MOST_STEPS_AT_ONCE, State, Stepper

# A signal is heeded only between dispatches. Where steps are slow, a dispatch therefore takes few.
_FEW_STEPS = 10
_SLOW_STEP_SECONDS = 0.05
# Each run holds a lock and a state, so a larger group is trained in parts.
_MOST_AT_ONCE = 256


def _first_state(run: ResolvedRun) -> tuple[State, int]:
    """Returns the state before any step, and the longest prompt that it has been trained for."""
    if run.init_from is None:
        return fresh_state(run, make_recipe(run).initial_params(run.seed, run.architecture)), 0
    parent = load_model(run.init_from, network=run.own_network)
    return fresh_state(run, parent.params), parent.trained_points


def _stored_state(monitor: Monitor, step: int) -> tuple[State, int]:
    run = monitor.run
    abstract = jax.eval_shape(
        lambda params: fresh_state(run, params), abstract_params(run.architecture)
    )
    trees, trained_points = checkpoints.load(Checkpoint(monitor.folder, step), abstract._asdict())
    return State(**trees), trained_points


def _steps_to_take(done: int, run: ResolvedRun, recording: Recording, at_once: int) -> int:
    """A dispatch ends wherever something is to be saved or evaluated."""
    intervals = (recording.checkpoint_every, recording.evaluate_every)
    return min(at_once, run.steps - done, *(interval - done % interval for interval in intervals))


def _is_finite(state: State) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def _run_steps(
    monitors: Sequence[Monitor],
    recording: Recording,
    done: int,
    signals: list[int],
    *,
    is_dealt_out: bool,
) -> None:
    """Trains a cohort from `done` steps to its end.

    A run that diverges is marked, and the others go on.
    """
    starts = [_stored_state(one, done) if done else _first_state(one.run) for one in monitors]
    cohort = Cohort(
        [one.run for one in monitors], [state for state, _ in starts], is_dealt_out=is_dealt_out
    )
    trained_points = [points for _, points in starts]
    steps = monitors[0].run.steps
    living = dict(enumerate(monitors))
    at_once = _FEW_STEPS
    with progress(None, "training", initial=done, total=steps) as bar:
        while living and done < steps:
            count = _steps_to_take(done, monitors[0].run, recording, at_once)
            began = time.monotonic()
            losses = cohort.advance(done, count)
            is_slow = devices.on_any_host(time.monotonic() - began > count * _SLOW_STEP_SECONDS)
            at_once = _FEW_STEPS if is_slow else MOST_STEPS_AT_ONCE
            stages = cohort.stages(done, count)
            done += count
            stop = devices.on_any_host(bool(signals))
            save = stop or done == steps or done % recording.checkpoint_every == 0
            evaluate = done == steps or done % recording.evaluate_every == 0
            states = cohort.states() if save or evaluate else []
            for index, monitor in list(living.items()):
                is_lost = ~np.isfinite(losses[index])
                if is_lost.any() or (states and not _is_finite(states[index])):
                    first_lost = int(is_lost.argmax()) + 1 if is_lost.any() else count
                    folders.mark_diverged(monitor.folder, done - count + first_lost)
                    del living[index]
                    continue
                longest = min(max(stage.points for stage in stages), monitor.run.points)
                trained_points[index] = max(trained_points[index], longest)
                # The logs come first: a checkpoint vouches for them up to its step.
                monitor.log(done, losses[index], stages, states[index].params if evaluate else None)
                if save:
                    folders.save(
                        monitor.folder, states[index], done, steps, trained_points[index], recording
                    )
            bar.set_postfix(loss=f"{np.median(losses[:, -1]):.3g}", refresh=False)
            bar.update(count)
            if stop and done < steps:
                message = f"Saved step {done} of {steps}. Run the same command again to resume."
                raise Interrupted(message, signals[0] if signals else signal.SIGTERM)


def _train_together(
    runs: Mapping[Path, ResolvedRun], recording: Recording, *, is_dealt_out: bool
) -> None:
    """Trains or resumes runs of one program."""
    with contextlib.ExitStack() as stack:
        # A stop between two runs' saves, or a run that is added later, leaves them at different
        # steps.
        cohorts: dict[tuple[int, str], list[Monitor]] = {}
        for folder, run in runs.items():
            begun_in = stack.enter_context(
                folders.claimed_run(folder, run, make_stepper(run).precision.dtype)
            )
            done = max(checkpoints.saved_steps(folder), default=0)
            if done:
                note(
                    f"Resuming {folder} after step {done}."
                    if done < run.steps
                    else f"{folder} is already trained."
                )
            as_begun = dataclasses.replace(run, precision=begun_in)
            monitor = stack.enter_context(monitoring(folder, as_begun, done, recording))
            cohorts.setdefault((done, begun_in), []).append(monitor)
        for (done, _), monitors in cohorts.items():
            is_unfinished = done < monitors[0].run.steps
            if is_unfinished:
                with deferred_signals() as signals:
                    _run_steps(monitors, recording, done, signals, is_dealt_out=is_dealt_out)
            for monitor in monitors:
                if diverged_at(monitor.folder) is None:
                    monitor.complete(was_trained=is_unfinished)


def train_runs(runs: Mapping[Path, ResolvedRun], recording: Recording) -> None:
    """Trains or resumes each run in its folder.

    Those that can share a program are trained together.
    """
    if any(run.own_network or run.teacher or callable(run.family) for run in runs.values()):
        # What a user's code reads may have changed since it was last compiled.
        Stepper.advance.clear_cache()  # type: ignore[attr-defined]
    by_program: dict[Hashable, list[Path]] = {}
    for folder, run in runs.items():
        by_program.setdefault(program_of(run), []).append(folder)
    for group in by_program.values():
        first = runs[group[0]]
        if network := first.own_network:
            custom.require_causal(
                network, first.width, first.architecture.tokens_per_point * first.training_points
            )
        is_dealt_out = is_worth_dealing_out(len(group))
        for start in range(0, len(group), _MOST_AT_ONCE):
            part = {folder: runs[folder] for folder in group[start : start + _MOST_AT_ONCE]}
            _train_together(part, recording, is_dealt_out=is_dealt_out)


def trajectories(
    settings: TrainSettings, seeds: Sequence[int], steps: Collection[int]
) -> Iterator[tuple[int, int, TrainedModel]]:
    """Trains as `train_seeds` does but stores nothing.

    Yields each seed's model after each of `steps`, 0 allowed.
    """
    resolved = resolve(settings)
    runs = [dataclasses.replace(resolved, seed=seed) for seed in seeds]
    cohort = Cohort(runs, [_first_state(run)[0] for run in runs], is_dealt_out=True)
    done = 0
    for step in progress(sorted(steps), "training"):
        while done < step:
            count = min(step - done, MOST_STEPS_AT_ONCE)
            cohort.advance(done, count)
            done += count
        for seed, state in zip(seeds, cohort.states(), strict=True):
            yield seed, step, TrainedModel(state.params, resolved.architecture, resolved.points)
