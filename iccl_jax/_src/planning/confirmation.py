"""Trying layouts of equal length on the model itself, and confirming the winner on
fresh prompts.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from iccl_jax._src.base import statistics
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import Interval, Verdict
from iccl_jax._src.learners.cue_adapters import tasks_for
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.tasks.prompts import require_drawable, schedule_layout
from iccl_jax._src.tasks.tasks import Tasks

GIVEN = "given layout"
_PROBES = 8


class BlockSequence(NamedTuple):
    """The task and the examples of each block."""

    tasks: tuple[int, ...]
    examples: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Trial:
    """`costs` holds each layout's measured cost and standard error.

    `gain` is the winner's, with its 95% interval.
    """

    layouts: Mapping[str, BlockSequence]
    costs: Mapping[str, tuple[float, float]]
    winner: str
    gain: Interval | None = None
    is_confirmed: bool = False


def candidate_layouts(
    counts: np.ndarray, order: np.ndarray, split: np.ndarray | None, past_queries: str
) -> dict[str, BlockSequence]:
    """Returns different layouts with the same number of points.

    `split` holds other counts, along `order`.
    """
    own = counts[order].astype(int)
    layouts = {GIVEN: (np.arange(len(order)), counts), "best order": (order, own)}
    if split is not None:
        layouts["best order, other split"] = (order, split)
    # A second block brings a second query, which takes the place of an example.
    spare = own - (past_queries != "dropped")
    if len(order) > 1 and spare.min() >= 2:
        for name, later in (
            ("interleaved", spare // 2),
            ("with reminders", np.maximum(spare // 4, 1)),
        ):
            layouts[name] = (np.tile(order, 2), np.concatenate([spare - later, later]))
    names: dict[BlockSequence, str] = {}
    for name, parts in layouts.items():
        names.setdefault(BlockSequence(*(tuple(map(int, part)) for part in parts)), name)
    return {name: schedule for schedule, name in names.items()}


def _drawable(
    tasks: Tasks, layouts: Mapping[str, BlockSequence], past_queries: str
) -> dict[str, BlockSequence]:
    """A planned split may give a task more examples than it has real rows."""
    kept = {}
    for name, schedule in layouts.items():
        try:
            require_drawable(tasks, schedule_layout(*schedule, past_queries=past_queries), _PROBES)
            kept[name] = schedule
        except InputError:
            if name == GIVEN:
                raise
            note(f"The layout `{name}` is not tried: some task has too few rows for it.")
    return kept


def try_layouts(
    learner: Learner,
    tasks: Tasks,
    layouts: Mapping[str, BlockSequence],
    *,
    objective: str,
    past_queries: str,
    num_prompts: int,
    seed: int,
) -> Trial:
    def replicates(name: str, seed: int, prompts: int) -> np.ndarray:
        layout = schedule_layout(*layouts[name], past_queries=past_queries)
        found = evaluate(
            {name: learner},
            tasks_for(learner, tasks),
            layout,
            num_prompts=prompts,
            num_probes=_PROBES,
            transfer=False,
            seed=seed,
        )
        return found.replicates[objective].sum(["learner", "position"], skipna=False).values

    layouts = _drawable(tasks, layouts, past_queries)
    samples = {name: replicates(name, seed, num_prompts) for name in layouts}
    costs = {
        name: (float(values.mean()), float(statistics.standard_error(values)))
        for name, values in samples.items()
    }
    winner = min(costs, key=lambda name: costs[name][0])
    if winner == GIVEN:
        return Trial(layouts, costs, winner)
    # The winner's own measurement flatters it, so the gain comes from prompts that had no part in
    # the choice.
    fresh = derived_seed(seed, Stream.CONFIRMATION)
    gains = replicates(GIVEN, fresh, 2 * num_prompts) - replicates(winner, fresh, 2 * num_prompts)
    interval_at = functools.partial(statistics.interval, gains)
    return Trial(
        layouts, costs, winner, interval_at(), statistics.verdict(interval_at) == Verdict.HOLDS
    )
