"""How much of each stage a search does, within the tokens that it may send."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.prompting.candidates import PromptWriter
from iccl_jax._src.llm.prompting.scoring import Queries

# The smaller budgets, as shares, at which the page also shows both prompts.
CURVE = (1 / 3, 2 / 3)
_EXPLORED_A_TASK = 6
_FEWEST_EXPLORED = 12
_MOST_EXPLORED = 512
_EXPLORING_QUERIES = 12
_FINALISTS = 8


@dataclasses.dataclass(frozen=True)
class SearchStages:
    """Queries are counted for each task, which has fewer if its rows run out.

    Attributes:
        explored: Random prompts, the best of which go into the race.
        finalists: Prompts in the race, the plain one among them. Each round keeps half.
    """

    explored: int
    exploring_queries: int
    finalists: int
    racing_queries: int
    held_out_queries: int

    def rounds(self) -> Iterator[tuple[int, int]]:
        """Yields each round's prompts, and the queries that each has had by its end."""
        count = math.ceil(math.log2(self.finalists))
        for number in range(count):
            yield (
                math.ceil(self.finalists / 2**number),
                math.ceil(self.racing_queries * (number + 1) / count),
            )

    def cost(self, searching: list[np.ndarray], held_out: list[np.ndarray]) -> int:
        """Returns the most that it costs, given each task's cost for each query."""

        def of_first(costs: list[np.ndarray], count: int) -> int:
            return int(sum(own[:count].sum() for own in costs))

        total = self.explored * of_first(searching, self.exploring_queries)
        asked_before = 0
        for prompts, queries in self.rounds():
            total += prompts * (of_first(searching, queries) - of_first(searching, asked_before))
            asked_before = queries
        return total + 2 * (1 + len(CURVE)) * of_first(held_out, self.held_out_queries)


def token_costs(writer: PromptWriter, queries: Queries) -> list[np.ndarray]:
    """Returns the most tokens that each query can cost, and refuses one past the context."""
    experiment = writer.experiment
    context = experiment.model.context_tokens
    prompt = writer.exported(writer.plain)
    costs = []
    for task, own in enumerate(queries):
        lengths = writer.lengths([writer.text(prompt, task, query) for query in own])
        # Another candidate may fill the budget to the brim, and give the task another number.
        longest = np.array(lengths) - prompt.tokens + writer.budget + 2
        excess = longest.max() + experiment.answer_tokens[task] - (context or np.inf)
        if excess > 0:
            spare = int(writer.budget - excess)
            remedy = (
                f"The most that fits is `budget_tokens={spare}`."
                if spare > 0
                else "No budget would fit."
            )
            raise InputError(
                f"With a query of {experiment.tasks[task].name} and its answer, the budget passes "
                f"the model's context of {context:,} tokens. {remedy}"
            )
        request = experiment.widest_request(task)
        label = max(map(writer.length, request.candidates), default=0)
        costs.append((longest + label) * experiment.model.times_sent(request))
    return costs


def fitting_stages(
    searching: list[np.ndarray], held_out: list[np.ndarray], most_tokens: int | None
) -> SearchStages:
    """Returns the usual stages, or the largest like them that `most_tokens` pay for."""
    racing = max(map(len, searching))
    reporting = max(map(len, held_out))

    def scaled(size: float) -> SearchStages:
        # Below the usual size, prompts and queries shrink alike. Above it, only prompts grow.
        share = min(size, 1) ** 0.5
        explored = round(max(_EXPLORED_A_TASK * len(searching), _FEWEST_EXPLORED) * size / share)
        return SearchStages(
            int(np.clip(explored, 4, _MOST_EXPLORED)),
            max(2, round(_EXPLORING_QUERIES * share)),
            max(2, round(_FINALISTS * share)),
            max(2, round(racing * share)),
            max(2, round(reporting * min(1, 2 * size) ** 0.75)),
        )

    if most_tokens is None:
        return scaled(1)
    for size in 2.0 ** np.arange(5, -12, -0.125):
        if scaled(size).cost(searching, held_out) <= most_tokens:
            return scaled(size)
    least = scaled(size).cost(searching, held_out)
    raise InputError(
        f"{most_tokens:,} tokens pay for no search. The least that works is "
        f"`search_tokens={least}`."
    )
