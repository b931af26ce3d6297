"""One verdict for each task: does the whole prompt hurt it?"""

import dataclasses
import math

import numpy as np
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Verdict
from iccl_jax._src.llm import accuracy
from iccl_jax._src.llm.accuracy import Cell
from iccl_jax._src.llm.outcomes import of_task

# Without --max_drop: the drop that about 200 queries can rule out.
_USUAL_MARGIN = 0.1
# Worst first. A task gets the worst verdict of any M.
_KINDS = ("hurt", "too_few_queries", "not_hurt")


@dataclasses.dataclass(frozen=True)
class TaskVerdict:
    """Whether a task's accuracy after all tasks is below its accuracy alone.

    Attributes:
        verdict: `hurt`, `not_hurt` by more than the margin, or `too_few_queries` to tell.
        examples: The M that decides it, at which `drop` was measured.
        queries_needed: With too few queries, about how many would do.
        fails_gate: Whether at some M it is hurt, and the drop's 95% interval lies above `max_drop`.
    """

    task: str
    verdict: str
    examples: int
    drop: float
    queries_needed: int | None
    fails_gate: bool
    sentence: str


def _rounded_up(count: float) -> int:
    step = 10 ** max(len(str(int(count))) - 2, 1)
    return math.ceil(count / step) * step


def _at_one_size(task: str, examples: int, cells: dict[str, Cell], measure: str, max_drop: float | None) -> TaskVerdict:
    alone, final, margin = cells["alone"], cells["final"], _USUAL_MARGIN if max_drop is None else max_drop
    interval_at, queries, needed = accuracy.difference(alone, final), len(alone["score"]), None
    shown, strict = interval_at(), interval_at(level=statistics.VERDICT_LEVEL)
    is_hurt = statistics.verdict(interval_at) is Verdict.HOLDS
    fails_gate = is_hurt and max_drop is not None and shown.low > max_drop
    before, after = (f"{cell['score'].mean():.2f}" for cell in (alone, final))
    measured = (
        f"with M = {examples} examples a task, its {measure} is {before} alone and {after} after all tasks (95% "
        f"interval of the change: {0 - shown.high:+.2f} to {0 - shown.low:+.2f})"
    )
    if strict.high <= margin:
        kind, sentence = "not_hurt", f"{task} is not hurt by more than {margin:g}: {measured}."
    elif is_hurt:
        kind, sentence = "hurt", f"{task} is hurt: {measured}."
    else:
        # An interval narrows with the root of the queries. This one must leave out either 0 or the margin.
        shrinkage = (strict.high - strict.low) / 2 / max(shown.value, margin - shown.value, 0.01)
        kind, needed = "too_few_queries", _rounded_up(queries * max(shrinkage**2, 1.5))
        sentence = (
            f"{task} has too few queries ({queries:,}) to show or rule out a drop of {margin:g}, and about {needed:,} "
            f"would do, over more draws: {measured}."
        )
    if alone["score"].mean() <= np.nan_to_num(accuracy.baselines(alone)["majority"]) and kind != "hurt":
        sentence = f"{sentence[:-1]}, but even alone it does no better than a constant answer."
    return TaskVerdict(task, kind, int(examples), shown.value, needed, fails_gate, sentence)


def verdicts(dataset: xr.Dataset, max_drop: float | None) -> list[TaskVerdict]:
    found = []
    for task in dataset.task.values:
        own = of_task(dataset, task)
        measure, scoring = "F1" if own.metric == "f1" else "accuracy", own.scoring.values[0]
        each = [_at_one_size(task, m, accuracy.cells(own, scoring, m), measure, max_drop) for m in own.examples.values]
        found.append(
            min(each, key=lambda one: (not one.fails_gate, _KINDS.index(one.verdict), -one.drop, -one.examples))
        )
    return found


def gate_sentence(found: list[TaskVerdict], max_drop: float) -> str:
    if failed := [one.task for one in found if one.fails_gate]:
        return f"The gate fails: the drop is shown to exceed {max_drop:g} for {', '.join(failed)}."
    open_ = [one.task for one in found if one.verdict != "not_hurt"]
    doubt = f" But such a drop is not ruled out for {', '.join(open_)}." if open_ else ""
    return f"The gate passes: no task's drop is shown to exceed {max_drop:g}.{doubt}"
