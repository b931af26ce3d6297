"""Candidate prompts: what can vary, how a budget is filled, and the text that results."""

import bisect
import dataclasses
import functools
import heapq
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.tasks import TextTask
from iccl_jax._src.llm.data.template import Message, TaskBlock
from iccl_jax._src.llm.experiment import Experiment

# Each task's examples come from one of this many draws.
DRAWS = 3
# Without a tokenizer. English has about four bytes a token, so this errs towards short prompts.
BYTES_A_TOKEN = 3
_ROWS_LOOKED_AT = 100
_MARK = "\u2063{}\u2063"


class Candidate(NamedTuple):
    """`counts` and `draws` are in the file's order. Interleaved, `order` runs through twice."""

    order: tuple[int, ...]
    counts: tuple[int, ...]
    draws: tuple[int, ...]
    is_interleaved: bool = False


@dataclasses.dataclass(frozen=True)
class ExportedPrompt:
    """A candidate as it is measured and exported.

    Attributes:
        prefix: The text that all queries share.
        queries: For each task, the `str.format` template of what follows it.
        messages: The same as messages. The last is the user's, which `chat_queries` continue.
    """

    prefix: str
    queries: tuple[str, ...]
    tokens: int
    messages: tuple[Message, ...]
    chat_queries: tuple[str, ...]


def field_name(task: TextTask, field: str) -> str:
    """Returns the column's name. To `str.format`, a dot or a number would mean something else."""
    column = str(task.text_columns[int(field[5:])]) if re.fullmatch(r"text#\d+", field) else field
    return f"column_{column}" if column.isdigit() else re.sub(r"[.\[\]!:{}]", "_", column)


def _estimated_tokens(text: str) -> int:
    return math.ceil(len(text.encode()) / BYTES_A_TOKEN)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@dataclasses.dataclass(frozen=True, eq=False)
class PromptWriter:
    """Makes one search's candidates, and their texts."""

    experiment: Experiment
    budget: int

    @property
    def num_tasks(self) -> int:
        return len(self.experiment.tasks)

    @property
    def is_estimated(self) -> bool:
        """Whether tokens are guessed from bytes, for want of a tokenizer."""
        return self.experiment.model.format.tokenizer is None

    def lengths(self, prompts: Sequence[str]) -> list[int]:
        return (
            list(map(_estimated_tokens, prompts))
            if self.is_estimated
            else self.experiment.model.count_tokens(prompts)
        )

    def length(self, text: str) -> int:
        return (
            _estimated_tokens(text)
            if self.is_estimated
            else self.experiment.model.format.length(text)
        )

    @functools.cached_property
    def _most(self) -> list[int]:
        """A task's own `examples` in its file is the most that it gets."""
        drawn = self.experiment.protocol.drawn
        return [
            min(
                *(len(drawn(index, draw)) for draw in range(DRAWS)),
                task.examples or self.budget,
                self.budget,
            )
            for index, task in enumerate(self.experiment.tasks)
        ]

    def _blocks(self, candidate: Candidate) -> list[TaskBlock]:
        whole = [
            self.experiment.protocol.block(
                task, number, candidate.draws[task], candidate.counts[task]
            )
            for number, task in enumerate(candidate.order, 1)
        ]
        if not candidate.is_interleaved:
            return whole
        return [
            block._replace(examples=block.examples[turn::2]) for turn in range(2) for block in whole
        ]

    def _shared_messages(self, blocks: Sequence[TaskBlock]) -> tuple[Message, ...]:
        is_chat = self.experiment.model.format.is_chat
        opening = self.experiment.task_file.template.shared_part(blocks, is_chat=is_chat)
        return (*opening.messages, Message("user", opening.pending))

    def tokens(self, candidate: Candidate) -> int:
        messages = self._shared_messages(self._blocks(candidate))
        prompt_format = self.experiment.model.format
        if self.is_estimated:
            return _estimated_tokens(prompt_format.beginning(messages))
        return prompt_format.beginning_length(messages)

    def filled(
        self, layout: Candidate, shares: Sequence[float], budget: int | None = None
    ) -> Candidate | None:
        """Gives `layout` the examples that fit, by `shares`. None if not even one a task does."""
        turns = (
            [(count / share, task) for count in range(2, most + 1)]
            for task, (share, most) in enumerate(zip(shares, self._most, strict=True))
        )
        further = [task for _, task in itertools.islice(heapq.merge(*turns), self.budget)]

        def with_first(added: int) -> Candidate:
            counts = tuple(1 + further[:added].count(task) for task in range(self.num_tasks))
            # With one example a task, nothing is left for a second round.
            return layout._replace(
                counts=counts, is_interleaved=layout.is_interleaved and added > 0
            )

        def is_too_long(added: int) -> bool:
            return self.tokens(with_first(added)) > (budget or self.budget)

        # Doubling first, so that no text is made that is far longer than the budget.
        reach = 1
        while reach <= len(further) and not is_too_long(reach):
            reach *= 2
        fitting = bisect.bisect_left(range(min(reach, len(further) + 1)), True, key=is_too_long)
        return with_first(fitting - 1) if fitting and not is_too_long(fitting - 1) else None

    @functools.cached_property
    def plain(self) -> Candidate:
        """The file's order, with equally many examples of each task."""
        count = self.num_tasks
        least = Candidate(tuple(range(count)), (1,) * count, (0,) * count)
        if (found := self.filled(least, [1] * count)) is None:
            raise InputError(
                f"A budget of {self.budget} tokens cannot hold one example of each of {count} "
                f"tasks. The least that works is `budget_tokens={self.tokens(least)}`."
            )
        return found

    def _question(self, task: TextTask) -> str:
        """Returns a query's template. As in an example, several lines start below a caption."""
        rows = [dict(row.fields) for row in task.train.examples[:_ROWS_LOOKED_AT]]
        slots = {}
        for index, name in enumerate(rows[0]):
            is_long = 2 * sum("\n" in row[name] for row in rows) > len(rows)
            slots[name] = _MARK.format(index) + ("\n" if is_long else "")
        pattern = task.form.user if self.experiment.model.format.is_chat else task.form.question
        text = _escaped(task.form.write(pattern, Example("", "", tuple(slots.items()))))
        for name, slot in slots.items():
            text = text.replace(slot, f"{{{field_name(task, name)}}}")
        return text

    def exported(self, candidate: Candidate) -> ExportedPrompt:
        experiment = self.experiment
        prompt_format = experiment.model.format
        blocks = self._blocks(candidate)
        messages = self._shared_messages(blocks)
        tails = []
        for index, task in enumerate(experiment.tasks):
            # A task that the prompt lacks would come next.
            number = (*candidate.order, index).index(index) + 1
            asked = experiment.protocol.block(index, number, 0, 0)
            opening = experiment.task_file.template.before_query(
                blocks, asked, is_chat=prompt_format.is_chat
            )
            heading = opening.pending.removeprefix(messages[-1].content)
            tails.append(_escaped(heading) + self._question(task))
        closing = prompt_format.closing(messages[:-1])
        if prompt_format.closing(messages[:-1], "\n") == closing:
            # This chat template trims a message, so the exported text must be trimmed too.
            tails = [tail.rstrip() for tail in tails]
        queries = tuple(tail + _escaped(closing) for tail in tails)
        return ExportedPrompt(
            prompt_format.beginning(messages),
            queries,
            self.tokens(candidate),
            messages,
            tuple(tails),
        )

    def text(self, prompt: ExportedPrompt, task: int, query: Example) -> str:
        """Returns what is sent for a query. It is made from the exported pieces alone."""
        own = self.experiment.tasks[task]
        prompt_format = self.experiment.model.format
        safe = self.experiment.task_file.template.as_text(
            query, own.form, prompt_format.control_tokens
        )
        fields = {field_name(own, name): value for name, value in safe.fields}
        *earlier, last = prompt.messages
        ending = prompt.chat_queries[task].format(**fields)
        return prompt_format.prompt([*earlier, Message("user", last.content + ending)])
