"""Whether `iccl prompt` works: how well a few orders predict the rest, and what its prompts gain."""

import collections
import dataclasses
import functools
import itertools
import zlib
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.stats import spearmanr

from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.base.statistics import SHOWN_LEVEL, Interval
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.prompting.objective import bounded_interval, means
from iccl_jax._src.llm.prompting.problem import KIND, Problem, problem, scoring_in
from iccl_jax._src.llm.prompting.score_model import fit_scores, latin_orders
from iccl_jax._src.llm.prompting.scoring import Scorer
from iccl_jax._src.llm.prompting.search import Search, first
from iccl_jax._src.llm.prompting.settings import PromptSettings
from iccl_jax._src.llm.settings import LLMRuntime
from iccl_jax._src.measure.datasets import along
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.tables import Table
from iccl_jax._src.storage import files
from iccl_jax._src.studies.study import Context, Study, made_with

_PROMPTS = {"plain": "Plain prompt", "random": "Random search", "planned": "iccl prompt"}
_TARGET, _CLEAR_CEILING = 0.8, 0.9


@dataclasses.dataclass(frozen=True)
class _Suite:
    """Some tasks, and how orders are ranked on them: with `examples` a task, and `queries` a task on either side.

    Attributes:
        only: Some of the file's tasks, by name. Empty for all.
        tested_orders: How many of the orders that were not fitted to are measured.
    """

    name: str
    settings: PromptSettings
    examples: int
    queries: int
    tested_orders: int
    seeds: int
    only: tuple[str, ...] = ()


_SMALL, _LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
_WORDS = _Suite(
    name="Words",
    settings=PromptSettings(model=_SMALL, tasks="iccl:words", budget_tokens=300, max_new_tokens=6, dtype="bfloat16"),
    examples=4,
    queries=10,
    tested_orders=60,
    seeds=3,
)
# In a pilot run, few tasks were done better than by their majority label. The study measures that again.
_HAYSTACK = _Suite(
    name="Task Haystack",
    settings=PromptSettings(model=_LARGER, budget_tokens=800, queries=64, search_tokens=2_000_000, dtype="bfloat16"),
    examples=2,
    queries=10,
    tested_orders=24,
    seeds=3,
    only=("fever", "rotten_tomatoes", "semeval_absa_restaurant", "senteval_cr", "trec"),
)
_RANKS = Statement(
    "few_orders_rank_the_rest",
    f"From a sixth of the orders, the model of scores ranks the others with a correlation of at least {_TARGET}.",
    OUR_SOURCE,
)
_BEATS = {
    "plain": Statement("search_beats_plain", "On unseen queries, the chosen prompt beats the plain one.", OUR_SOURCE),
    "random": Statement(
        "search_beats_random", "The chosen prompt beats a random search that sends as many tokens.", OUR_SOURCE
    ),
}


def _ranking(found: Problem, scorer: Scorer, suite: _Suite) -> xr.Dataset:
    """Fits on the search's queries, and tests on held-out ones, so that no query's luck is in both."""
    count, generator = found.writer.num_tasks, np.random.default_rng([found.settings.seed, int(Stream.ORDERS)])
    every, base = (
        list(itertools.permutations(range(count))),
        found.writer.plain._replace(counts=(suite.examples,) * count),
    )
    fitted: dict[tuple[int, ...], None] = {}
    for order in itertools.takewhile(lambda _: len(fitted) < max(1, len(every) // 6), latin_orders(generator, count)):
        fitted[order] = None
    others = [every[index] for index in generator.permutation(len(every)) if every[index] not in fitted]
    known, unknown = (
        [base._replace(order=order) for order in sorted(part)] for part in (fitted, others[: suite.tested_orders])
    )
    model = fit_scores(
        known, np.array([means(scorer.smooth(one, first(found.searching, suite.queries))) for one in known])
    )
    scores = np.array([scorer.smooth(one, first(found.held_out, suite.queries)) for one in unknown]).mean(axis=1)
    predicted, measured = model.predict(unknown).mean(axis=1), scores.mean(axis=1)
    # What a perfect predictor would reach, from the agreement of random halves of the queries (Spearman and Brown).
    halves = (np.array_split(generator.permutation(scores.shape[1]), 2) for _ in range(32))
    agreement = np.mean([spearmanr(*(scores[:, half].mean(axis=1) for half in pair)).statistic for pair in halves])
    ceiling = np.sqrt(2 * agreement / (1 + agreement)) if agreement > 0 else 0.0
    variables = {"predicted": ("order", predicted), "measured": ("order", measured), "ceiling": ceiling}
    return xr.Dataset(
        {**variables, "correlation": spearmanr(predicted, measured).statistic}, {"order": range(len(unknown))}
    )


def _searches(found: Problem, scorer: Scorer) -> xr.Dataset:
    """Random search measures the same random prompts, and races the best of those in place of the planner's picks."""
    search = Search(scorer, found.objective, found.schedule, found.searching, found.settings.seed)
    explored = search.explore()
    winners = (search.race(favourites(explored))[0] for favourites in (search.best_measured, search.predicted_best))
    scores = [np.concatenate(scorer.metric(one, found.held_out)) for one in (found.writer.plain, *winners)]
    texts = [f"{task} {query.text}" for task, own in enumerate(found.held_out) for query in own]
    variables = {
        "score": (("prompt", "query"), scores),
        "text": ("query", [zlib.crc32(text.encode()) >> 1 for text in texts]),
    }
    return xr.Dataset(variables, {"prompt": list(_PROMPTS), "query": range(len(texts))})


def _alone(found: Problem, scorer: Scorer) -> xr.Dataset:
    """Each task's accuracy after its own block of the plain prompt and no other, beside its commonest answer's."""
    plain, accuracies, majorities = found.writer.plain, [], []
    for task, queries in enumerate(found.held_out):
        asked = [own if other == task else [] for other, own in enumerate(found.held_out)]
        accuracies.append(scorer.metric(plain._replace(order=(task,)), asked)[task].mean())
        majorities.append(max(collections.Counter(query.label for query in queries).values()) / len(queries))
    variables = {"alone": accuracies, "majority": majorities, "task_name": found.names}
    return xr.Dataset({name: ("task", values) for name, values in variables.items()})


def _measure(context: Context, suite: _Suite, index: int, fingerprints: dict[str, str]) -> xr.Dataset:
    settings = dataclasses.replace(suite.settings, seed=derived_seed(context.settings.seed, Stream.RUNS, index))
    task_file = read_task_file(settings.tasks)
    kept = tuple(task for task in task_file.tasks if task.name in suite.only or not suite.only)
    found = problem(settings, dataclasses.replace(task_file, tasks=kept))
    folder = context.folder / "runs" / f"prompt_{Path(settings.tasks).name.removeprefix('iccl:')}_{index}"
    with scoring_in(folder, found, LLMRuntime(batch_size=40)) as (scorer, _):
        dataset = xr.merge([_alone(found, scorer), _searches(found, scorer), _ranking(found, scorer, suite)])
    stored = files.read_manifest(folder, KIND)["settings"]
    fingerprints |= {settings.model: stored["model_fingerprint"], suite.name: stored["data_fingerprint"]}
    return dataset


def _suites(context: Context) -> list[_Suite]:
    if not (folder := context.settings.haystack_tasks):
        return [_WORDS]
    return [_WORDS, dataclasses.replace(_HAYSTACK, settings=dataclasses.replace(_HAYSTACK.settings, tasks=folder))]


def _run(context: Context, suites: list[_Suite] | None = None) -> xr.Dataset:
    suites = suites or _suites(context)
    fingerprints: dict[str, str] = {}
    parts = [
        along("seed", range(one.seeds), (_measure(context, one, index, fingerprints) for index in range(one.seeds)))
        for one in suites
    ]
    return made_with(along("learner", [one.name for one in suites], parts), suites, fingerprints)


def _trial(context: Context) -> xr.Dataset:
    settings = PromptSettings(
        model=context.settings.language_model,
        tasks="iccl:words",
        budget_tokens=200,
        queries=4,
        max_new_tokens=1,
        search_tokens=30_000,
    )
    return _run(context, [_Suite("Words", settings, 1, 2, 3, 1)])


def _gain(own: xr.Dataset, rival: str, level: float = SHOWN_LEVEL) -> Interval:
    """Over all seeds. A text that several of them asked counts once, with its mean."""
    changes = (own.score.sel(prompt="planned") - own.score.sel(prompt=rival)).to_dataframe(name="change")
    by_text = changes.assign(text=own.text.to_series()).dropna().groupby("text").change.mean()
    return bounded_interval(by_text.to_numpy(), (-1, 1), level)


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    for (ranks, gains), name in zip(axes, dataset.learner.values, strict=True):
        for seed in dataset.seed.values:
            own, look = dataset.sel(learner=name, seed=seed), style.look(f"Seed {seed}", int(seed))
            ranks.plot(
                own.predicted - own.predicted.mean(),
                own.measured - own.measured.mean(),
                look.marker,
                color=look.color,
                label=look.label,
            )
            gains.plot(list(_PROMPTS.values()), own.score.mean("query"), marker=look.marker, color=look.color)
        ranks.set(
            title=f"{name}: orders that were not fitted to",
            xlabel="predicted score, from the mean",
            ylabel="measured score, from the mean",
        )
        gains.set(title=f"{name}: on unseen queries", ylabel="mean accuracy")


def _claims(dataset: xr.Dataset) -> list[Claim]:
    found = []
    for name in dataset.learner.values:
        own = dataset.sel(learner=name)
        clear = own.correlation.values[own.ceiling.values > _CLEAR_CEILING]
        if len(clear) > 1:
            found.append(_RANKS.judge(name, {f"the correlation minus {_TARGET}": clear - _TARGET}))
        else:
            found.append(
                _RANKS.undecided(name, f"Noise allows a correlation above {_CLEAR_CEILING} in under two seeds.")
            )
        found += [
            one.judge_intervals(name, {"gain": functools.partial(_gain, own, rival)}) for rival, one in _BEATS.items()
        ]
    return found


def _tables(dataset: xr.Dataset) -> list[Table]:
    seeds = [
        [name, str(seed), *(f"{value:.2f}" for value in (own.correlation.item(), own.ceiling.item()))]
        + [f"{value:.3f}" for value in own.score.mean("query").values]
        for name in dataset.learner.values
        for seed in dataset.seed.values
        for own in [dataset.sel(learner=name, seed=seed)]
    ]
    gains = [
        [name, _PROMPTS[rival], *(f"{end:+.3f}" for end in _gain(dataset.sel(learner=name), rival))]
        for name in dataset.learner.values
        for rival in _BEATS
    ]
    alone = [
        [name, str(own.task_name.values[0]), *(f"{float(own[part].mean()):.2f}" for part in ("alone", "majority"))]
        for name in dataset.learner.values
        for task in range(dataset.sizes["task"])
        for own in [dataset.sel(learner=name).isel(task=task)]
    ]
    header = ["Tasks", "Seed", "Rank correlation", "Its ceiling", *(f"Accuracy: {name}" for name in _PROMPTS.values())]
    return [
        Table("Each seed", header, seeds),
        Table("The chosen prompts' gain", ["Tasks", "Over", "Gain", "95% interval, from", "to"], gains),
        Table("Each task alone, over the seeds", ["Tasks", "Task", "Accuracy", "Its commonest answer's"], alone),
    ]


def _finding(dataset: xr.Dataset) -> str:
    plain, random = (_gain(dataset.isel(learner=0), rival) for rival in _BEATS)
    return (
        "iccl prompt chooses the order of the tasks and their examples. In the same number of tokens, that changes a "
        f"real language model's accuracy on five word tasks by {plain.value:+.2f} (95% interval "
        f"{plain.low:+.2f} to {plain.high:+.2f}) against the plain prompt, and by {random.value:+.2f} "
        f"({random.low:+.2f} to {random.high:+.2f}) against random search."
    )


STUDY = Study(
    name="prompt_search",
    title="Searching for a language model's prompt",
    caption="SmolLM2-135M-Instruct on the five model-written tasks of iccl:words, within 300 tokens. On the left, a "
    "model of the probability of the right answer is fitted to 20 of the 120 orders, with four examples a task. It is "
    "tested on 60 others (24 below), with other queries. The ceiling is the correlation that the noise of those "
    "ten queries a task allows. Intervals count each text once, and hold for these three seeds' prompts. "
    "With `haystack_tasks`, a second row has SmolLM2-360M-Instruct on five tasks of Task Haystack (Xu, Ye and Ren "
    "2024), in 800 tokens, with two examples a task on the left. Both models compute in bfloat16.",
    run=_run,
    draw=_draw,
    panels=lambda dataset: (dataset.sizes["learner"], 2),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("haystack_tasks", "seed"),
    is_recorded=True,
    trial=_trial,
)
