"""`iccl prompt`: the best prompt for some tasks within a budget of tokens."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.base.statistics import Interval, Verdict
from iccl_jax._src.llm.prompting import page
from iccl_jax._src.llm.prompting.candidates import Candidate, Prompt
from iccl_jax._src.llm.prompting.objective import bounded_interval, means
from iccl_jax._src.llm.prompting.problem import ESTIMATED, Problem, problem, scoring_in
from iccl_jax._src.llm.prompting.schedule import CURVE
from iccl_jax._src.llm.prompting.score_model import interference
from iccl_jax._src.llm.prompting.scoring import Scorer, Scores
from iccl_jax._src.llm.prompting.search import Explored, Search
from iccl_jax._src.llm.prompting.settings import PromptSettings
from iccl_jax._src.llm.settings import LLMRuntime
from iccl_jax._src.storage import files

NAME = "prompt.json"


@dataclasses.dataclass(frozen=True, eq=False)
class PromptResult:
    """What a search found. Every number is from queries that the search never saw, but for the interference.

    Attributes:
        prompt: The content of `prompt.json`.
        gain: The objective's gain over the plain prompt, with the ends of its 95% interval.
        shows_gain: Whether that is at least three standard errors. A prompt that is no better gets this at most about
            once in 700 runs.
        headline: The sentence with which the page opens.
        dataset: The numbers of the page's figure and tables.
    """

    prompt: Mapping[str, Any]
    gain: Interval
    shows_gain: bool
    headline: str
    dataset: xr.Dataset


def _exported(found: Problem, candidate: Candidate, prompt: Prompt) -> dict[str, Any]:
    names = found.names
    content: dict[str, Any] = {
        "prefix": prompt.prefix,
        "queries": dict(zip(names, prompt.queries, strict=True)),
        "tokens": prompt.tokens,
    }
    if prompt.messages:
        content["messages"] = [message._asdict() for message in prompt.messages]
        content["chat_queries"] = dict(zip(names, prompt.chat_queries, strict=True))
    return content | {
        "tokens_are_estimated": found.is_estimated,
        "order": [names[task] for task in candidate.order],
        "examples": dict(zip(names, candidate.counts, strict=True)),
        "interleaved": candidate.is_interleaved,
        "format_version": files.FORMAT_VERSION,
    }


def _curve(found: Problem, scorer: Scorer, candidate: Candidate) -> list[tuple[float, float]]:
    """Returns the tokens and the objective of the same layout in smaller budgets, and in the whole."""
    cuts = (
        found.writer.filled(candidate, candidate.counts, max(1, round(share * found.writer.budget))) for share in CURVE
    )
    return [
        (found.writer.tokens(one), float(found.objective(means(scorer.metric(one, found.held_out)))))
        if one
        else (np.nan, np.nan)
        for one in (*cuts, candidate)
    ]


def _dataset(
    found: Problem, scorer: Scorer, explored: Explored, scores: Mapping[Candidate, Scores], chosen: Candidate
) -> xr.Dataset:
    both, ends = (found.writer.plain, chosen), list(Interval._fields)
    curves = np.array([_curve(found, scorer, one) for one in both])
    changes = [bounded_interval(new - old, (-1, 1)) for old, new in zip(*map(scores.get, both), strict=True)]  # type: ignore[call-overload]
    variables = {
        "accuracy": (
            ("prompt", "task", "part"),
            [[bounded_interval(own, (0, 1)) for own in scores[one]] for one in both],
        ),
        "change": (("task", "part"), changes),
        "examples": (("prompt", "task"), np.array([one.counts for one in both], np.int32)),
        "queries": ("task", np.array(list(map(len, found.held_out)), np.int32)),
        "tokens": (("prompt", "budget"), curves[..., 0]),
        "objective": (("prompt", "budget"), curves[..., 1]),
        "interference": (("task", "follower", "part"), interference(explored.candidates, explored.scores)),
    }
    coords = {"prompt": ["plain", "chosen"], "task": found.names, "follower": found.names, "part": ends}
    return xr.Dataset(variables, coords, {"objective_name": found.objective.name})


def _headline(dataset: xr.Dataset, gain: Interval, shows_gain: bool, is_plain: bool) -> str:
    name, (before, after) = dataset.attrs["objective_name"], dataset.objective.isel(budget=-1).values
    if is_plain:
        return f"No gain: no prompt beat the plain one, so that is saved. Its {name} on unseen queries is {before:.3f}."
    measured = (
        f"On {int(dataset.queries.sum()):,} queries that the search never saw, the {name} goes from {before:.3f} with "
        f"the plain prompt to {after:.3f} with the chosen one: {gain.value:+.3f}, with the 95% interval "
        f"{gain.low:+.3f} to {gain.high:+.3f}."
    )
    if shows_gain:
        return f"A gain is shown. {measured}"
    if gain.high < 0:
        return f"No gain: the search's choice did worse, so the plain prompt is saved. {measured}"
    remark = "That falls short of three standard errors; more --queries may settle it." if gain.low > 0 else ""
    return f"No gain is shown. {measured} {remark or 'The plain prompt may be as good, or better.'}"


def best_prompt(out: str | os.PathLike, settings: PromptSettings, runtime: LLMRuntime | None = None) -> PromptResult:
    """Searches for the best prompt within a budget of tokens, or resumes the search in `out`.

    It chooses the order of the tasks, how many examples each gets and which, and whether to interleave them.

    Args:
        out: Gets `prompt.json`, `index.html` and every answer. With another budget or objective, answers are reused.
        settings: The model, the tasks and the budget.
        runtime: How the model is run.
    """
    folder, found = files.local_path(out), problem(settings)
    with scoring_in(folder, found, runtime or LLMRuntime()) as (scorer, served):
        search = Search(scorer, found.objective, found.schedule, found.searching, settings.seed)
        explored, plain = search.explore(), found.writer.plain
        chosen, suspects = search.race(search.predicted_best(explored))
        scores = {one: scorer.metric(one, found.held_out) for one in (plain, chosen)}
        gain_at = functools.partial(found.objective.gain, scores[chosen], scores[plain], suspects)
        shows_gain = statistics.verdict(gain_at) == Verdict.HOLDS
        dataset = _dataset(found, scorer, explored, scores, chosen)
        gain = Interval(0.0, 0.0, 0.0) if chosen == plain else gain_at()
        headline = _headline(dataset, gain, shows_gain, chosen == plain)
        saved = plain if gain.high < 0 else chosen
        content = _exported(found, saved, found.writer.prompt(saved))
        files.write_json(folder / NAME, content)
        remarks = [*found.writer.experiment.warnings(False), *served.caveats]
        if found.is_estimated:
            remarks.append(ESTIMATED)
        title = f"A prompt for {served.name(found.writer.experiment.settings)}"
        page.write(
            folder, title, [headline, *remarks], content, dataset, found.writer.experiment.accounts, as_json(settings)
        )
    return PromptResult(content, gain, shows_gain, headline, dataset)


def preview_prompt(settings: PromptSettings) -> str:
    """Returns what a search would cost at the most, and the plain prompt. No model is loaded."""
    found = problem(settings)
    schedule, prompt = found.schedule, found.writer.prompt(found.writer.plain)
    stages = (
        f"The search explores {schedule.explored} prompts on up to {schedule.exploring_queries} queries a task, races "
        f"{schedule.finalists} on up to {schedule.racing_queries}, and reports on up to {schedule.held_out_queries} "
        "others."
    )
    cost = (
        f"It asks at most {found.most_queries:,} queries, of {found.most_tokens:,} tokens in all before any prefix is "
        "shared. --search_tokens sets another bound."
    )
    if settings.server:
        cost += " A few more requests check that the server keeps prompts whole."
    first = found.writer.text(prompt, 0, found.searching[0][0])
    return f"{stages} {cost}\n\n===== The plain prompt, of {prompt.tokens:,} shared tokens, with a query =====\n{first}"
