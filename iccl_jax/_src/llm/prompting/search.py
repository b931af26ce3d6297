"""The search: measure random prompts on a few queries, and race the best of them."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from iccl_jax._src.base.keys import Stream
from iccl_jax._src.llm.prompting.candidates import DRAWS, Candidate, PromptWriter
from iccl_jax._src.llm.prompting.objective import means
from iccl_jax._src.llm.prompting.scoring import Queries, Scorer
from iccl_jax._src.llm.prompting.setup import SearchSetup

# The standard deviation of the logarithm of a task's share of the examples.
_SHARE_SPREAD = 0.4
_CHANCE_OF_INTERLEAVING = 0.25


def _first(queries: Queries, count: int) -> Queries:
    return [own[:count] for own in queries]


def _latin_orders(generator: np.random.Generator, num_tasks: int) -> Iterator[tuple[int, ...]]:
    """Yields the rows of random Latin squares, so that every task soon stands in every place."""
    while True:
        tasks, rows, columns = (generator.permutation(num_tasks) for _ in range(3))
        yield from map(tuple, tasks[(rows[:, None] + columns[None]) % num_tasks].tolist())


def _random_candidates(writer: PromptWriter, generator: np.random.Generator) -> Iterator[Candidate]:
    plain = writer.plain
    for order in _latin_orders(generator, writer.num_tasks):
        draws = tuple(generator.integers(DRAWS, size=len(order)).tolist())
        is_interleaved = generator.random() < _CHANCE_OF_INTERLEAVING
        shares = np.exp(generator.normal(0, _SHARE_SPREAD, len(order))).tolist()
        layout = Candidate(order, plain.counts, draws, is_interleaved)
        # A tight budget may have no room for other examples, or for a second round of headings.
        yield (
            writer.filled(layout, shares)
            or writer.filled(plain._replace(order=order), shares)
            or plain
        )


@dataclasses.dataclass(frozen=True, eq=False)
class RandomSearch:
    """It sees no held-out query. The seed and the answers fix it, so a rerun resumes it."""

    setup: SearchSetup
    scorer: Scorer

    def explore(self) -> dict[Candidate, np.ndarray]:
        """Returns random candidates, each with its tasks' smooth scores."""
        writer = self.setup.writer
        stages = self.setup.stages
        generator = np.random.default_rng([self.setup.settings.seed, int(Stream.ORDERS)])
        candidates = dict.fromkeys(
            itertools.islice(_random_candidates(writer, generator), stages.explored)
        )
        asked = _first(self.setup.searching, stages.exploring_queries)
        # In this order, prompts that begin alike follow each other, and that part is computed once.
        in_turn = sorted(candidates, key=lambda one: writer.exported(one).prefix)
        scores = {one: means(self.scorer.smooth(one, asked)) for one in in_turn}
        return {one: scores[one] for one in candidates}

    def race(self, explored: Mapping[Candidate, np.ndarray]) -> tuple[Candidate, tuple[int, int]]:
        """Returns the winner on the user's own metric, and its worst task and the plain prompt's.

        The plain prompt comes first, so that another has to beat it.
        """
        plain = self.setup.writer.plain
        objective = self.setup.objective
        favourites = sorted(explored, key=lambda one: -objective(explored[one]))
        running = list(dict.fromkeys([plain, *favourites]))
        found: dict[Candidate, np.ndarray] = {}
        for count, queries in self.setup.stages.rounds():
            running = running[:count]
            found |= {
                one: means(self.scorer.metric(one, _first(self.setup.searching, queries)))
                for one in running
            }
            running.sort(key=lambda one: -round(float(objective(found[one])), 9))
        return running[0], (int(found[running[0]].argmin()), int(found[plain].argmin()))
