"""The search: measure random prompts, let the planner search a model of their scores, and race its picks."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from iccl_jax._src.base.keys import Stream
from iccl_jax._src.llm.prompting.candidates import DRAWS, Candidate, Writer
from iccl_jax._src.llm.prompting.objective import Objective, means
from iccl_jax._src.llm.prompting.schedule import Schedule
from iccl_jax._src.llm.prompting.score_model import ScoreModel, fit_scores, latin_orders
from iccl_jax._src.llm.prompting.scoring import Queries, Scorer
from iccl_jax._src.planning.search import search_orders

_SHARE_SPREAD, _INTERLEAVED, _SHARES_TRIED, _ORDERS_AT_ONCE = 0.4, 0.25, 24, 256


def first(queries: Queries, count: int) -> Queries:
    return [own[:count] for own in queries]


def _random_shares(generator: np.random.Generator, count: int) -> list[float]:
    return np.exp(generator.normal(0, _SHARE_SPREAD, count)).tolist()


def _fitting(writer: Writer, layout: Candidate, shares: Sequence[float]) -> Candidate:
    """A tight budget may have no room for other examples, or for a second round of headings."""
    simpler = writer.plain._replace(order=layout.order)
    return writer.filled(layout, shares) or writer.filled(simpler, shares) or writer.plain


def _random_candidates(writer: Writer, generator: np.random.Generator) -> Iterator[Candidate]:
    count = writer.num_tasks
    for order in latin_orders(generator, count):
        draws, is_interleaved = tuple(generator.integers(DRAWS, size=count).tolist()), generator.random() < _INTERLEAVED
        yield _fitting(
            writer, Candidate(order, writer.plain.counts, draws, is_interleaved), _random_shares(generator, count)
        )


def _planned(writer: Writer, model: ScoreModel, objective: Objective, generator: np.random.Generator) -> Candidate:
    """The model adds up its parts, so they can be chosen one after the other."""
    count, plain = writer.num_tasks, writer.plain
    by_draw = model.predict([plain._replace(draws=(draw,) * count) for draw in range(DRAWS)])
    layout = plain._replace(draws=tuple(by_draw.argmax(axis=0).tolist()))
    found = search_orders(
        lambda orders: -objective(model.in_orders(layout, orders)), count, batch=_ORDERS_AT_ONCE, with_worst=False
    )
    layout = layout._replace(order=tuple(found.best.tolist()))
    options = [
        _fitting(
            writer,
            layout._replace(is_interleaved=bool(number % 2)),
            [1] * count if number < 2 else _random_shares(generator, count),
        )
        for number in range(_SHARES_TRIED)
    ]
    return options[int(objective(model.predict(options)).argmax())]


@dataclasses.dataclass(frozen=True, eq=False)
class Explored:
    """Random candidates, and their `[candidates, T]` smooth scores."""

    candidates: list[Candidate]
    scores: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """One search, which sees only `queries`. The seed and the answers fix it, so it resumes by rerunning."""

    scorer: Scorer
    objective: Objective
    schedule: Schedule
    queries: Queries
    seed: int

    def explore(self) -> Explored:
        generator = np.random.default_rng([self.seed, int(Stream.ORDERS)])
        candidates = list(itertools.islice(_random_candidates(self.scorer.writer, generator), self.schedule.explored))
        asked = first(self.queries, self.schedule.exploring_queries)
        # In this order, prompts that begin alike follow each other, and a back end computes that part once.
        in_turn = sorted(set(candidates), key=lambda one: self.scorer.writer.prompt(one).prefix)
        scores = {one: means(self.scorer.smooth(one, asked)) for one in in_turn}
        return Explored(candidates, np.array([scores[one] for one in candidates]))

    def best_measured(self, explored: Explored) -> list[Candidate]:
        return [explored.candidates[index] for index in np.argsort(-self.objective(explored.scores), kind="stable")]

    def predicted_best(self, explored: Explored) -> list[Candidate]:
        """Returns the planner's pick, the best prompt so far, and the picks for refits to reweighted measurements."""
        generator, writer = np.random.default_rng([self.seed, int(Stream.TUNING)]), self.scorer.writer
        weights = [
            None,
            *(generator.exponential(size=len(explored.scores)) for _ in range(self.schedule.finalists - 3)),
        ]
        picks = [
            _planned(writer, fit_scores(explored.candidates, explored.scores, own), self.objective, generator)
            for own in weights
        ]
        best, *others = self.best_measured(explored)
        return [picks[0], best, *picks[1:], *others]

    def race(self, favourites: Sequence[Candidate]) -> tuple[Candidate, tuple[int, int]]:
        """Returns the winner on the user's own metric, and its worst task and the plain prompt's.

        The plain prompt comes first, so that another has to beat it.
        """
        plain = self.scorer.writer.plain
        rivals = [one for one in dict.fromkeys(favourites) if one != plain][: self.schedule.finalists - 1]
        running = [plain, *rivals]
        found: dict[Candidate, np.ndarray] = {}
        for count, queries in self.schedule.rounds():
            running = running[:count]
            found |= {one: means(self.scorer.metric(one, first(self.queries, queries))) for one in running}
            running.sort(key=lambda one: -round(float(self.objective(found[one])), 9))
        return running[0], (int(found[running[0]].argmin()), int(found[plain].argmin()))
