"""Whether `iccl prompt` works: what its prompts gain on queries that it never saw."""

import dataclasses
import functools
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.base.statistics import SHOWN_LEVEL, Interval, SeedErrors, standard_error
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.prompting.scoring import Scorer
from iccl_jax._src.llm.prompting.search import RandomSearch
from iccl_jax._src.llm.prompting.settings import PromptSettings
from iccl_jax._src.llm.prompting.setup import SearchSetup, scoring_in, search_setup
from iccl_jax._src.llm.settings import LLMRuntime
from iccl_jax._src.measure.datasets import along
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table
from iccl_jax._src.studies.study import Context, Study, made_with

_PROMPTS = {"plain": "Plain prompt", "chosen": "Chosen prompt"}
_BEATS_PLAIN = Statement(
    "search_beats_plain", "On unseen queries, the chosen prompt beats the plain one.", OUR_SOURCE
)


@dataclasses.dataclass(frozen=True)
class _TaskSet:
    """A search, and the seeds that repeat it. `only` names some of its tasks; empty for all."""

    name: str
    settings: PromptSettings
    seeds: int = 10
    only: tuple[str, ...] = ()


_WORDS = _TaskSet(
    name="Words",
    settings=PromptSettings(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        tasks="iccl:words",
        budget_tokens=300,
        max_new_tokens=6,
        dtype="bfloat16",
    ),
)
# In a pilot run, few tasks beat their majority label. The study measures that again.
_HAYSTACK = _TaskSet(
    name="Task Haystack",
    settings=PromptSettings(
        model="HuggingFaceTB/SmolLM2-360M-Instruct",
        budget_tokens=800,
        queries=64,
        search_tokens=2_000_000,
        dtype="bfloat16",
    ),
    only=("fever", "rotten_tomatoes", "semeval_absa_restaurant", "senteval_cr", "trec"),
)


def _before_and_after(setup: SearchSetup, scorer: Scorer) -> xr.Dataset:
    search = RandomSearch(setup, scorer)
    chosen, _ = search.race(search.explore())
    scores = [
        np.concatenate(scorer.metric(one, setup.held_out)) for one in (setup.writer.plain, chosen)
    ]
    texts = [f"{task} {query.text}" for task, own in enumerate(setup.held_out) for query in own]
    variables = {
        "score": (("prompt", "query"), scores),
        "text": ("query", [zlib.crc32(text.encode()) >> 1 for text in texts]),
    }
    return xr.Dataset(variables, {"prompt": list(_PROMPTS), "query": range(len(texts))})


def _alone(setup: SearchSetup, scorer: Scorer) -> xr.Dataset:
    """Each task's accuracy after only its block of the plain prompt, and a constant answer's."""
    accuracies = []
    majorities = []
    for task, queries in enumerate(setup.held_out):
        asked = [own if other == task else [] for other, own in enumerate(setup.held_out)]
        accuracies.append(
            scorer.metric(setup.writer.plain._replace(order=(task,)), asked)[task].mean()
        )
        majorities.append(
            np.mean([setup.experiment.grader.majority_score(task, query) for query in queries])
        )
    variables = {"alone": accuracies, "majority": majorities, "task_name": setup.names}
    return xr.Dataset({name: ("task", values) for name, values in variables.items()})


def _measure(
    context: Context, task_set: _TaskSet, index: int, fingerprints: dict[str, str]
) -> xr.Dataset:
    settings = dataclasses.replace(
        task_set.settings, seed=derived_seed(context.settings.seed, Stream.RUNS, index)
    )
    task_file = read_task_file(settings.tasks)
    kept = tuple(
        task for task in task_file.tasks if task.name in task_set.only or not task_set.only
    )
    setup = search_setup(
        settings, LLMRuntime(batch_size=40), dataclasses.replace(task_file, tasks=kept)
    )
    folder = (
        context.folder
        / "runs"
        / f"prompt_{Path(settings.tasks).name.removeprefix('iccl:')}_{index}"
    )
    with scoring_in(folder, setup, kept_defaults={}) as scorer:
        stored = scorer.folder.settings
        fingerprints |= {
            settings.model: stored["model_fingerprint"],
            task_set.name: stored["data_fingerprint"],
        }
        return xr.merge([_alone(setup, scorer), _before_and_after(setup, scorer)])


def _task_sets(context: Context) -> list[_TaskSet]:
    if not (folder := context.settings.haystack_tasks):
        return [_WORDS]
    return [
        _WORDS,
        dataclasses.replace(
            _HAYSTACK, settings=dataclasses.replace(_HAYSTACK.settings, tasks=folder)
        ),
    ]


def _run(context: Context, task_sets: list[_TaskSet] | None = None) -> xr.Dataset:
    task_sets = task_sets or _task_sets(context)
    fingerprints: dict[str, str] = {}
    parts = [
        along(
            "seed",
            range(one.seeds),
            (_measure(context, one, index, fingerprints) for index in range(one.seeds)),
        )
        for one in task_sets
    ]
    return made_with(
        along("learner", [one.name for one in task_sets], parts), task_sets, fingerprints
    )


def _trial(context: Context) -> xr.Dataset:
    settings = PromptSettings(
        model=context.settings.language_model,
        tasks="iccl:words",
        budget_tokens=200,
        queries=4,
        max_new_tokens=1,
        search_tokens=30_000,
    )
    return _run(context, [_TaskSet("Words", settings, seeds=1)])


def _by_text(own: xr.Dataset) -> pd.DataFrame:
    """Each prompt's scores over all seeds. A text that several of them asked counts once."""
    scores = own.score.to_series().unstack("prompt")[list(_PROMPTS)]
    return scores.assign(text=own.text.to_series()).dropna().groupby("text").mean()


def _gain(own: xr.Dataset, level: float = SHOWN_LEVEL) -> Interval:
    """Each seed finds another prompt, and the seeds share their texts. Both add to the error."""
    by_seed = (own.score.sel(prompt="chosen") - own.score.sel(prompt="plain")).mean("query")
    scores = _by_text(own)
    by_text = scores.chosen - scores.plain
    errors = SeedErrors(
        standard_error(by_seed), standard_error(by_text), len(by_seed), len(by_text)
    )
    return errors.interval(float(by_seed.mean()), level)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for panel, name in zip(axes[0], dataset.learner.values, strict=True):
        accuracies = dataset.score.sel(learner=name).mean("query")
        prompts = dataset.prompt.values
        for _, own in accuracies.groupby("seed"):
            panel.plot(prompts, own.squeeze(), color=style.GREY, linewidth=0.8, label="One seed")
        panel.plot(
            prompts, accuracies.mean("seed"), color=style.BLACK, marker="o", label="Their mean"
        )
        panel.set(
            title=f"{name}: on unseen queries", xlabel="prompt", ylabel="mean accuracy", xmargin=0.3
        )


def _claims(dataset: xr.Dataset) -> list[Claim]:
    return [
        _BEATS_PLAIN.judge_intervals(
            name, {"gain": functools.partial(_gain, dataset.sel(learner=name))}
        )
        for name in dataset.learner.values
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    gains = []
    alone = []
    for name in dataset.learner.values:
        own = dataset.sel(learner=name)
        accuracies = [f"{value:.3f}" for value in own.score.mean(["seed", "query"]).values]
        gains.append([name, *accuracies, *(f"{end:+.3f}" for end in _gain(own))])
        for index, task in enumerate(own.task_name.values[0]):
            alone.append(
                [
                    name,
                    str(task),
                    *(f"{own[part][:, index].mean():.2f}" for part in ("alone", "majority")),
                ]
            )
    return [
        Table(
            "Accuracy, over the seeds",
            ["Tasks", *_PROMPTS.values(), "Gain", "95% interval, from", "to"],
            gains,
        ),
        Table(
            "Each task alone, over the seeds",
            ["Tasks", "Task", "Accuracy", "Its commonest answer's"],
            alone,
        ),
    ]


def _finding(dataset: xr.Dataset) -> str:
    gain = _gain(dataset.isel(learner=0))
    return (
        "iccl prompt chooses the order of the tasks and their examples. In the same number of "
        "tokens, that changes a real language model's accuracy on five word tasks by "
        f"{gain.value:+.2f} (95% interval {gain.low:+.2f} to {gain.high:+.2f}) against the plain "
        "prompt."
    )


STUDY = Study(
    name="prompt_search",
    title="Searching for a language model's prompt",
    caption="SmolLM2-135M-Instruct on the five model-written tasks of iccl:words, within 300 "
    "tokens. With --haystack_tasks, a second panel has SmolLM2-360M-Instruct on five tasks of "
    "Task Haystack (Xu, Ye and Ren 2024), within 800 tokens, each ranked among its own options. "
    "Both models compute in bfloat16. Each seed searches anew. Intervals cover the seeds and the "
    "texts, and count each text once.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (1, dataset.sizes["learner"]),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("haystack_tasks", "seed"),
    is_recorded=True,
    trial=_trial,
)
