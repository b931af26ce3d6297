"""One verdict for each task: does the whole prompt hurt it? And the gate over all of them."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import VERDICT_LEVEL, Verdict
from iccl_jax._src.llm import accuracy, sample_size
from iccl_jax._src.llm.accuracy import IntervalAt, QueryOutcomes
from iccl_jax._src.llm.grading import OUTCOMES
from iccl_jax._src.llm.outcomes import of_task
from iccl_jax._src.llm.sample_size import SampleSize
from iccl_jax._src.llm.settings import LLMSettings

# Without `max_drop`: the drop that about 200 queries can rule out.
_USUAL_MARGIN = 0.1
# With fewer, Student's t is so wide that more queries would hardly help.
_FEWEST_DRAWS_ADVISED = 10
# Worst first. A task gets the worst verdict of any M.
_VERDICTS = ("hurt", "unparsed", "no_better_than_baseline", "too_few_queries", "not_hurt")


@dataclasses.dataclass(frozen=True)
class TaskVerdict:
    """Whether a task's accuracy after all tasks is below its accuracy alone.

    Attributes:
        verdict: `hurt`, or `not_hurt` by more than the margin. Or why that cannot be told:
            `too_few_queries` or draws, many `unparsed` replies, or `no_better_than_baseline` alone.
        examples: The M that decides it, at which `drop` was measured.
        queries_needed: Where more would settle it, about how many, over `draws_needed` draws.
        gate: With `max_drop`: `safe`, `hurt` or `cannot_tell`.
    """

    task: str
    verdict: str
    examples: int
    drop: float
    queries_needed: int | None
    draws_needed: int | None
    gate: str | None
    sentence: str

    @property
    def fails_gate(self) -> bool:
        """Whether there is a gate, and the task is not shown to be safe."""
        return self.gate not in (None, "safe")


def _count(outcomes: QueryOutcomes, outcome: str) -> int:
    return int((outcomes["outcome"] == OUTCOMES.index(outcome)).sum())


def _at_best(outcomes: QueryOutcomes) -> QueryOutcomes:
    """Takes each reply that could not be read to be right."""
    is_unread = np.isin(
        outcomes["outcome"], [OUTCOMES.index("unparsed"), OUTCOMES.index("cut_off")]
    )
    return outcomes | {"score": np.where(is_unread, 1, outcomes["score"])}


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What a task's queries show at one M. A verdict must hold whatever unread replies meant."""

    alone: QueryOutcomes
    final: QueryOutcomes
    max_drop: float | None

    @property
    def margin(self) -> float:
        return _USUAL_MARGIN if self.max_drop is None else self.max_drop

    @property
    def size(self) -> SampleSize:
        return SampleSize(len(self.alone["draw"]), len(np.unique(self.alone["draw"])))

    def _drop(self, alone: QueryOutcomes, final: QueryOutcomes) -> IntervalAt:
        is_one_prompt = accuracy.have_same_prompts(alone, final)
        return accuracy.difference(alone, alone if is_one_prompt else final)

    @functools.cached_property
    def least_drop(self) -> IntervalAt:
        return self._drop(self.alone, _at_best(self.final))

    @functools.cached_property
    def most_drop(self) -> IntervalAt:
        return self._drop(_at_best(self.alone), self.final)

    @property
    def _leads(self) -> np.ndarray:
        """Each query's score alone, less that of the most common answer."""
        return self.alone["score"] - np.nan_to_num(self.alone["majority_score"])

    @functools.cached_property
    def beats_baseline(self) -> bool:
        lead = functools.partial(statistics.grouped_interval, self._leads, self.alone["draw"])
        return statistics.verdict(lead) is Verdict.HOLDS

    @property
    def unread(self) -> dict[str, int]:
        """The replies without an answer, by the cause, in the condition that has more of them."""
        counts = [
            {name: _count(one, name) for name in ("unparsed", "cut_off")}
            for one in (self.alone, self.final)
        ]
        return max(counts, key=lambda own: sum(own.values()))

    @functools.cached_property
    def _fewest_draws(self) -> int:
        if accuracy.have_same_prompts(self.alone, self.final):
            return 1
        return sample_size.least_draws(self.most_drop().value, self.margin)

    @functools.cached_property
    def _is_within_margin(self) -> bool:
        return (
            self.size.draws >= self._fewest_draws
            and self.most_drop(level=VERDICT_LEVEL).high <= self.margin
        )

    @functools.cached_property
    def verdict(self) -> str:
        if not self._is_within_margin and statistics.verdict(self.least_drop) is Verdict.HOLDS:
            return "hurt"
        if sum(self.unread.values()) > self.size.queries * self.margin / 2:
            return "unparsed"
        if self._leads.mean() <= 0:
            return "no_better_than_baseline"
        return "not_hurt" if self._is_within_margin and self.beats_baseline else "too_few_queries"

    @property
    def gate(self) -> str | None:
        if self.max_drop is None:
            return None
        if self.verdict == "hurt" and self.least_drop().low > self.max_drop:
            return "hurt"
        return "safe" if self.verdict == "not_hurt" else "cannot_tell"

    @functools.cached_property
    def needed(self) -> SampleSize | None:
        """About the size that would settle it, if the answers went on as they began."""
        if self.verdict != "too_few_queries" and (self.verdict, self.gate) != (
            "hurt",
            "cannot_tell",
        ):
            return None
        draws = self.alone["draw"]
        gaps = self.alone["score"] - self.final["score"]
        room_if_safe = self.margin - self.most_drop().value
        room_if_hurt = self.least_drop().value - (self.max_drop or 0)
        if room_if_hurt > room_if_safe:
            sizes = [sample_size.enough_for(gaps, draws, room_if_hurt, _FEWEST_DRAWS_ADVISED)]
        else:
            sizes = [
                sample_size.enough_for(self._leads, draws, self._leads.mean(), self._fewest_draws)
            ]
            if not self._is_within_margin:
                sizes.append(sample_size.enough_for(gaps, draws, room_if_safe, self._fewest_draws))
        queries, num_draws = map(max, zip(*sizes, strict=True))
        if (queries, num_draws) == self.size:
            queries = sample_size.rounded_up(1.5 * queries)
        return SampleSize(queries, num_draws)


def _measured(evidence: Evidence, examples: int, measure: str) -> str:
    change = accuracy.difference(evidence.final, evidence.alone)()
    return (
        f"with M = {examples} examples a task, its {measure} is "
        f"{evidence.alone['score'].mean():.2f} alone and {evidence.final['score'].mean():.2f} "
        f"after all tasks (95% interval of the change: {change.low:+.2f} to {change.high:+.2f})"
    )


def _finding(evidence: Evidence) -> str:
    margin = f"{evidence.margin:g}"
    size = evidence.size
    unread = sum(evidence.unread.values())
    return {
        "hurt": f"is hurt, but not shown to lose more than {margin}"
        if evidence.needed
        else "is hurt",
        "unparsed": f"cannot be judged, as {unread:,} of {size.queries:,} replies give no answer",
        "no_better_than_baseline": (
            "cannot be judged, as even alone it does no better than a constant answer"
        ),
        "too_few_queries": (
            f"has too few queries or draws ({size.queries:,} over {size.draws:,}) to show or rule "
            f"out a drop of {margin}"
        ),
        "not_hurt": f"is not hurt by more than {margin}",
    }[evidence.verdict]


def _advice(evidence: Evidence, most_queries: float) -> str:
    majority = evidence.alone["majority_score"].mean()
    baseline = (
        "What a constant answer scores is unknown"
        if np.isnan(majority)
        else f"A constant answer scores {majority:.2f}"
    )
    if evidence.verdict == "unparsed" and evidence.unread["cut_off"] > evidence.unread["unparsed"]:
        return "They were cut off: raise `max_new_tokens`."
    if evidence.verdict == "unparsed":
        return (
            "They name no label or several, or miss its pattern: give the task an instruction or "
            "another pattern."
        )
    if evidence.verdict == "no_better_than_baseline":
        return f"{baseline}. Give the task more `examples`, an instruction or a better model."
    if evidence.needed is None:
        return ""
    queries, draws = evidence.needed
    advice = f"About {queries:,} queries over {draws:,} draws would do"
    if queries > most_queries:
        advice += f", but its file allows only {most_queries:,}"
    doubt = (
        ""
        if evidence.beats_baseline
        else f"{baseline}, and the task is not yet shown to beat that. "
    )
    return f"{doubt}{advice}."


def _task_verdict(own: xr.Dataset, examples: int, max_drop: float | None) -> TaskVerdict:
    conditions = accuracy.by_condition(own, examples)
    evidence = Evidence(conditions["alone"], conditions["final"], max_drop)
    task = own.task.item()
    measured = _measured(evidence, examples, "F1" if own.metric == "f1" else "accuracy")
    advice = _advice(evidence, own.most_queries.item() if "most_queries" in own.coords else np.inf)
    queries, draws = evidence.needed or (None, None)
    return TaskVerdict(
        task=task,
        verdict=evidence.verdict,
        examples=int(examples),
        drop=accuracy.difference(evidence.alone, evidence.final)().value,
        queries_needed=queries,
        draws_needed=draws,
        gate=evidence.gate,
        sentence=f"{task} {_finding(evidence)}: {measured}. {advice}".strip(),
    )


def _severity(one: TaskVerdict) -> tuple:
    return (
        one.gate == "hurt",
        -_VERDICTS.index(one.verdict),
        one.queries_needed or 0,
        one.drop,
        one.examples,
    )


def verdicts(dataset: xr.Dataset, max_drop: float | None) -> list[TaskVerdict]:
    tasks = (of_task(dataset, task) for task in dataset.task.values)
    return [
        max((_task_verdict(own, m, max_drop) for m in own.examples.values), key=_severity)
        for own in tasks
    ]


def gate_of(found: Sequence[TaskVerdict]) -> str | None:
    """Returns the worst of the tasks' gates."""
    gates = {one.gate for one in found}
    return next((gate for gate in ("hurt", "cannot_tell", "safe") if gate in gates), None)


def gate_sentence(found: Sequence[TaskVerdict], max_drop: float) -> str:
    gate = gate_of(found)
    tasks = ", ".join(one.task for one in found if one.gate == gate)
    if gate == "hurt":
        return f"The gate fails: the drop is shown to exceed {max_drop:g} for {tasks}."
    if gate == "cannot_tell":
        return (
            f"The gate cannot tell: a drop of {max_drop:g} is neither shown nor ruled out for "
            f"{tasks}."
        )
    return f"The gate passes: every task is shown to lose less than {max_drop:g}."


def larger_settings(
    settings: LLMSettings, dataset: xr.Dataset, found: Sequence[TaskVerdict]
) -> LLMSettings | None:
    """Returns the settings that should settle the open verdicts, if the tasks have more to give."""
    asked = dataset.text.count("query").values
    queries = draws = 0
    for one, count, most in zip(found, asked, dataset.most_queries.values, strict=True):
        if one.queries_needed and one.draws_needed:
            if count < min(one.queries_needed, most):
                queries = max(queries, one.queries_needed, int(asked.max()))
            if one.queries_needed <= most:
                draws = max(draws, one.draws_needed)
    larger = dataclasses.replace(
        settings, queries=queries or settings.queries, draws=max(draws, settings.draws or 0)
    )
    return None if larger == settings else larger
