"""How much of each stage a search does, within the tokens that it may send."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.prompting.candidates import Writer
from iccl_jax._src.llm.prompting.scoring import Queries, requests_a_query

# The smaller budgets, as shares, at which the page also shows both prompts.
CURVE = (1 / 3, 2 / 3)
_EXPLORED_A_TASK, _FEWEST_EXPLORED, _MOST_EXPLORED, _EXPLORING_QUERIES, _FINALISTS = 6, 12, 512, 12, 8


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Queries are counted for each task, which has fewer if its rows run out.

    Attributes:
        explored: Random prompts, to which the model of scores is fitted.
        finalists: Prompts in the race, the plain one among them. Each round keeps half, and asks more queries.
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
            yield math.ceil(self.finalists / 2**number), math.ceil(self.racing_queries * (number + 1) / count)

    def cost(self, searching: list[np.ndarray], held_out: list[np.ndarray]) -> int:
        """Returns the most that it costs, given each task's cost for each query."""

        def of_first(costs: list[np.ndarray], count: int) -> int:
            return int(sum(own[:count].sum() for own in costs))

        total, before = self.explored * of_first(searching, self.exploring_queries), 0
        for prompts, queries in self.rounds():
            total, before = total + prompts * (of_first(searching, queries) - before), of_first(searching, queries)
        return total + 2 * (1 + len(CURVE)) * of_first(held_out, self.held_out_queries)


def token_costs(writer: Writer, queries: Queries) -> list[np.ndarray]:
    """Returns the most tokens that each query can cost, and refuses one that would not fit the model's context."""
    experiment, prompt, costs = writer.experiment, writer.prompt(writer.plain), []
    for task, own in enumerate(queries):
        texts = [writer.text(prompt, task, query) for query in own]
        has_tokenizer = experiment.encoder.tokenizer is not None
        lengths = experiment.encoder.prompt_lengths(texts) if has_tokenizer else list(map(writer.length, texts))
        # Another candidate may fill the budget to the brim, and give the task another number in its heading.
        longest = np.array(lengths) - prompt.tokens + writer.budget + 2
        if experiment.context_tokens and longest.max() + experiment.answer_tokens[task] > experiment.context_tokens:
            spare = experiment.context_tokens - experiment.answer_tokens[task] - (longest.max() - writer.budget)
            remedy = f"The most that fits is --budget_tokens={spare}." if spare > 0 else "No budget would fit."
            raise InputError(
                f"With a query of {experiment.task_file.tasks[task].name} and its answer, the budget passes the "
                f"model's context of {experiment.context_tokens:,} tokens. {remedy}"
            )
        label = max(map(writer.length, experiment.request(task).candidates), default=0)
        costs.append((longest + label) * requests_a_query(experiment, task))
    return costs


def fitting_schedule(searching: list[np.ndarray], held_out: list[np.ndarray], most_tokens: int | None) -> Schedule:
    """Returns the usual schedule, or the largest like it that `most_tokens` pay for."""
    racing, reporting = max(map(len, searching)), max(map(len, held_out))

    def scaled(size: float) -> Schedule:
        # Below the usual size, prompts and queries shrink alike. Above it, only more prompts are explored.
        share = min(size, 1) ** 0.5
        explored = round(max(_EXPLORED_A_TASK * len(searching), _FEWEST_EXPLORED) * size / share)
        return Schedule(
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
    raise InputError(f"{most_tokens:,} tokens pay for no search. The least that works is --search_tokens={least}.")
