"""`iccl prompt`: the best prompt for some tasks within a budget of tokens."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.base import statistics
from iccl_jax._src.base.statistics import Interval, Verdict
from iccl_jax._src.llm import migrations
from iccl_jax._src.llm.folder import earlier_manifest
from iccl_jax._src.llm.prompting import page
from iccl_jax._src.llm.prompting.candidates import Candidate
from iccl_jax._src.llm.prompting.interference import interference
from iccl_jax._src.llm.prompting.objective import bounded_interval, means
from iccl_jax._src.llm.prompting.scoring import Scorer, Scores
from iccl_jax._src.llm.prompting.search import RandomSearch
from iccl_jax._src.llm.prompting.settings import PromptSettings, llm_settings
from iccl_jax._src.llm.prompting.setup import KIND, SearchSetup, scoring_in, search_setup
from iccl_jax._src.llm.prompting.stages import CURVE
from iccl_jax._src.llm.settings import LLMRuntime
from iccl_jax._src.storage import files

NAME = "prompt.json"


@dataclasses.dataclass(frozen=True, eq=False)
class PromptResult:
    """What a search found. But for the interference, all is from queries that it never saw.

    Attributes:
        prompt: The content of `prompt.json`.
        gain: The objective's gain over the plain prompt, with the ends of its 95% interval.
        shows_gain: Whether that is three standard errors. A prompt that is no better gets this
            at most about once in 700 runs.
        headline: The sentence with which the page opens.
        dataset: The numbers of the page's figure and tables.
    """

    prompt: Mapping[str, Any]
    gain: Interval
    shows_gain: bool
    headline: str
    dataset: xr.Dataset


def _content(setup: SearchSetup, candidate: Candidate, model_name: str) -> dict[str, Any]:
    """Returns what `prompt.json` holds."""
    names = setup.names
    prompt = setup.writer.exported(candidate)
    content: dict[str, Any] = {
        "prefix": prompt.prefix,
        "queries": dict(zip(names, prompt.queries, strict=True)),
        "tokens": prompt.tokens,
    }
    if setup.experiment.model.format.is_chat:
        content["messages"] = [message._asdict() for message in prompt.messages]
        content["chat_queries"] = dict(zip(names, prompt.chat_queries, strict=True))
    return content | {
        "tokens_are_estimated": setup.writer.is_estimated,
        "order": [names[task] for task in candidate.order],
        "examples": dict(zip(names, candidate.counts, strict=True)),
        "interleaved": candidate.is_interleaved,
        "model": model_name,
        "budget_tokens": setup.settings.budget_tokens,
        "labels": setup.experiment.task_file.labels,
        "format_version": files.FORMAT_VERSION,
    }


def _curve(setup: SearchSetup, scorer: Scorer, candidate: Candidate) -> list[tuple[float, float]]:
    """Returns the tokens and the objective of one layout in smaller budgets, and the whole."""
    writer = setup.writer
    cuts = (
        writer.filled(candidate, candidate.counts, max(1, round(share * writer.budget)))
        for share in CURVE
    )
    return [
        (writer.tokens(one), float(setup.objective(means(scorer.metric(one, setup.held_out)))))
        if one
        else (np.nan, np.nan)
        for one in (*cuts, candidate)
    ]


def _dataset(
    setup: SearchSetup,
    scorer: Scorer,
    explored: Mapping[Candidate, np.ndarray],
    scores: Mapping[Candidate, Scores],
    chosen: Candidate,
) -> xr.Dataset:
    plain = setup.writer.plain
    both = (plain, chosen)
    curves = np.array([_curve(setup, scorer, one) for one in both])
    accuracies = [[bounded_interval(own, (0, 1)) for own in scores[one]] for one in both]
    changes = [
        bounded_interval(new - old, (-1, 1))
        for old, new in zip(scores[plain], scores[chosen], strict=True)
    ]
    variables = {
        "accuracy": (("prompt", "task", "part"), accuracies),
        "change": (("task", "part"), changes),
        "examples": (("prompt", "task"), np.array([one.counts for one in both], np.int32)),
        "queries": ("task", np.array(list(map(len, setup.held_out)), np.int32)),
        "tokens": (("prompt", "budget"), curves[..., 0]),
        "objective": (("prompt", "budget"), curves[..., 1]),
        "interference": (("task", "follower", "part"), interference(explored)),
    }
    coords = {
        "prompt": ["plain", "chosen"],
        "task": setup.names,
        "follower": setup.names,
        "part": [*Interval._fields],
    }
    return xr.Dataset(
        variables,
        coords,
        {"objective_name": setup.objective.name, "model": scorer.folder.model_name},
    )


def _headline(dataset: xr.Dataset, gain: Interval, shows_gain: bool, is_plain: bool) -> str:
    name = dataset.attrs["objective_name"]
    before, after = dataset.objective.isel(budget=-1).values
    if is_plain:
        return (
            f"No gain: no prompt beat the plain one, so that is saved. Its {name} on unseen "
            f"queries is {before:.3f}."
        )
    measured = (
        f"On {int(dataset.queries.sum()):,} queries that the search never saw, the {name} goes "
        f"from {before:.3f} with the plain prompt to {after:.3f} with the chosen one: "
        f"{gain.value:+.3f}, with the 95% interval {gain.low:+.3f} to {gain.high:+.3f}."
    )
    if shows_gain:
        return f"A gain is shown. {measured}"
    if gain.high < 0:
        return f"No gain: the search's choice did worse, so the plain prompt is saved. {measured}"
    remark = (
        "That falls short of three standard errors; more queries may settle it."
        if gain.low > 0
        else ""
    )
    return f"No gain is shown. {measured} {remark or 'The plain prompt may be as good, or better.'}"


def _search(setup: SearchSetup, scorer: Scorer) -> PromptResult:
    search = RandomSearch(setup, scorer)
    explored = search.explore()
    chosen, suspects = search.race(explored)
    plain = setup.writer.plain
    scores = {one: scorer.metric(one, setup.held_out) for one in (plain, chosen)}
    gain_at = functools.partial(setup.objective.gain, scores[chosen], scores[plain], suspects)
    shows_gain = statistics.verdict(gain_at) == Verdict.HOLDS
    gain = Interval(0.0, 0.0, 0.0) if chosen == plain else gain_at()
    dataset = _dataset(setup, scorer, explored, scores, chosen)
    content = _content(setup, plain if gain.high < 0 else chosen, scorer.folder.model_name)
    return PromptResult(
        content, gain, shows_gain, _headline(dataset, gain, shows_gain, chosen == plain), dataset
    )


def best_prompt(
    out: str | os.PathLike, settings: PromptSettings, runtime: LLMRuntime | None = None
) -> PromptResult:
    """Searches for the best prompt within a budget of tokens.

    It chooses the order of the tasks, how many examples each gets and which, and whether to
    interleave them.

    Args:
        out: Gets `prompt.json`, `index.html` and every answer. Those that it already holds are
            reused, so it is bound to one model.
        settings: The model, the tasks and the budget.
        runtime: How the model is run.

    Examples:
        >>> import pathlib
        >>> import iccl_jax as iccl
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> settings = iccl.PromptSettings(
        ...     model=model, tasks="iccl:demo", budget_tokens=150, queries=4
        ... )
        >>> _ = iccl.best_prompt("search", settings)
        >>> pathlib.Path("search/prompt.json").exists()
        True
    """
    path = files.local_path(out)
    kept = migrations.kept_defaults(path, earlier_manifest(path, KIND), llm_settings(settings))
    setup = search_setup(dataclasses.replace(settings, **kept), runtime)
    with scoring_in(path, setup, kept) as scorer:
        result = _search(setup, scorer)
        files.write_json(path / NAME, result.prompt)
        introduction = [
            result.headline,
            *setup.experiment.warnings(),
            *setup.warnings,
            *scorer.folder.caveats,
        ]
        page.write(
            path,
            introduction,
            result.prompt,
            result.dataset,
            setup.experiment.accounts,
            scorer.folder.shown_settings,
        )
    return result


def preview_prompt(settings: PromptSettings) -> str:
    """Returns what a search would cost at the most, and the plain prompt. No model is loaded.

    Args:
        settings: As for the run itself.

    Examples:
        >>> import iccl_jax as iccl
        >>> model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        >>> settings = iccl.PromptSettings(
        ...     model=model, tasks="iccl:demo", budget_tokens=150, queries=4
        ... )
        >>> "Label:" in iccl.preview_prompt(settings)
        True
    """
    setup = search_setup(settings)
    stages = setup.stages
    prompt = setup.writer.exported(setup.writer.plain)
    totals = [
        f"The search explores {stages.explored} prompts on up to {stages.exploring_queries} "
        f"queries a task, races {stages.finalists} on up to {stages.racing_queries}, and reports "
        f"on up to {stages.held_out_queries} others.",
        f"It asks at most {setup.most_queries:,} queries, of {setup.most_tokens:,} tokens in all "
        "before any prefix is shared. `search_tokens` sets another bound.",
        *setup.experiment.model.remarks_on_cost(),
    ]
    first = setup.writer.text(prompt, 0, setup.searching[0][0])
    title = f"The plain prompt, of {prompt.tokens:,} shared tokens, with a query"
    return f"{' '.join(totals)}\n\n===== {title} =====\n{first}"
