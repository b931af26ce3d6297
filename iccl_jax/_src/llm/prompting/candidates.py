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
from iccl_jax._src.llm.data.template import Block, Message, Opening, plain_text
from iccl_jax._src.llm.experiment import Experiment

# Each task's examples come from one of this many draws.
DRAWS = 3
# Where no tokenizer is at hand. English has about four bytes a token, so this errs towards short prompts.
BYTES_A_TOKEN = 3
_MARK = "\u2063{}\u2063"


class Candidate(NamedTuple):
    """`counts` and `draws` have one value a task, in the file's order. Interleaved, the order runs through twice."""

    order: tuple[int, ...]
    counts: tuple[int, ...]
    draws: tuple[int, ...]
    is_interleaved: bool = False


@dataclasses.dataclass(frozen=True)
class Prompt:
    """A candidate as it is measured and exported.

    Attributes:
        prefix: The text that all queries share.
        queries: For each task, the `str.format` template of what follows it.
        messages: For a chat, the shared messages. The last is the user's, which `chat_queries` continue.
    """

    prefix: str
    queries: tuple[str, ...]
    tokens: int
    messages: tuple[Message, ...] = ()
    chat_queries: tuple[str, ...] = ()


def field_name(task: TextTask, field: str) -> str:
    """Returns the column's own name. `str.format` would read a dot as an attribute, and a number as a position."""
    column = str(task.text_columns[int(field[5:])]) if re.fullmatch(r"text#\d+", field) else field
    return f"column_{column}" if column.isdigit() else re.sub(r"[.\[\]!:{}]", "_", column)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@dataclasses.dataclass(frozen=True, eq=False)
class Writer:
    """Makes one search's candidates, and their texts."""

    experiment: Experiment
    budget: int

    @property
    def num_tasks(self) -> int:
        return len(self.experiment.task_file.tasks)

    def length(self, text: str) -> int:
        encoder = self.experiment.encoder
        return math.ceil(len(text.encode()) / BYTES_A_TOKEN) if encoder.tokenizer is None else encoder.length(text)

    @functools.cached_property
    def _most(self) -> list[int]:
        """A task's own `examples` in its file is the most that it gets."""
        splits, seed = self.experiment.protocol.splits, self.experiment.settings.seed
        rows = [min(len(split.drawn(seed, draw)) for draw in range(DRAWS)) for split in splits]
        return [
            min(count, split.task.examples or count, self.budget) for count, split in zip(rows, splits, strict=True)
        ]

    def _blocks(self, candidate: Candidate) -> list[Block]:
        whole = [
            self.experiment.protocol.block(task, number, candidate.draws[task], candidate.counts[task])
            for number, task in enumerate(candidate.order, 1)
        ]
        if not candidate.is_interleaved:
            return whole
        return [block._replace(examples=block.examples[turn::2]) for turn in range(2) for block in whole]

    def _shared(self, blocks: Sequence[Block]) -> tuple[Opening, str, int]:
        """Returns the shared part as messages and as the model's text, and its tokens."""
        encoder = self.experiment.encoder
        opening = self.experiment.task_file.template.shared_part(blocks, is_chat=encoder.is_chat)
        messages = [*opening.messages, Message("user", opening.pending + _MARK)]
        text = (plain_text(messages) if encoder.is_remote else encoder.prompt(messages)).rpartition(_MARK)[0]
        if encoder.is_chat and encoder.is_remote and encoder.tokenizer is not None:
            # The server adds its chat template, whose tokens count too.
            sent = encoder.prompt([*opening.messages, Message("user", opening.pending)])
            return opening, text, encoder.prompt_lengths([sent])[0]
        return opening, text, self.length(text)

    def tokens(self, candidate: Candidate) -> int:
        return self._shared(self._blocks(candidate))[2]

    def filled(self, layout: Candidate, shares: Sequence[float], budget: int | None = None) -> Candidate | None:
        """Gives `layout` as many examples as fit, in proportion to `shares`. None if not even one a task fits."""
        turns = (
            [(count / share, task) for count in range(2, most + 1)]
            for task, (share, most) in enumerate(zip(shares, self._most, strict=True))
        )
        further = [task for _, task in itertools.islice(heapq.merge(*turns), self.budget)]

        def with_first(added: int) -> Candidate:
            counts = tuple(1 + further[:added].count(task) for task in range(self.num_tasks))
            # With one example a task, nothing is left for a second round.
            return layout._replace(counts=counts, is_interleaved=layout.is_interleaved and added > 0)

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
                f"A budget of {self.budget} tokens cannot hold one example of each of {count} tasks. The least that "
                f"works is --budget_tokens={self.tokens(least)}."
            )
        return found

    def _question(self, task: int, block: Block) -> str:
        """Returns the template of a query. Like an example's, a field of several lines starts below its caption."""
        own = self.experiment.task_file.tasks[task]
        form, rows = block.form, own.train.examples
        names = [name for name, _ in rows[0].fields]
        is_long = {
            name: 2 * sum("\n" in dict(row.fields)[name] for row in rows[:100]) > len(rows[:100]) for name in names
        }
        slots = tuple((name, _MARK.format(index) + ("\n" if is_long[name] else "")) for index, name in enumerate(names))
        text = _escaped(
            form.write(form.user if self.experiment.encoder.is_chat else form.question, Example("", "", slots))
        )
        for name, slot in slots:
            text = text.replace(slot, f"{{{field_name(own, name)}}}")
        return text

    def prompt(self, candidate: Candidate) -> Prompt:
        template, encoder, blocks = self.experiment.task_file.template, self.experiment.encoder, self._blocks(candidate)
        opening, prefix, tokens = self._shared(blocks)
        tails = []
        for task in range(self.num_tasks):
            # A task that the prompt lacks would come next.
            number = (*candidate.order, task).index(task) + 1
            asked = self.experiment.protocol.block(task, number, 0, 0)
            heading = template.before_query(blocks, asked, is_chat=encoder.is_chat).pending[len(opening.pending) :]
            tails.append(_escaped(heading) + self._question(task, asked))
        if not encoder.is_chat:
            return Prompt(prefix, tuple(tails), tokens)
        messages = (*opening.messages, Message("user", opening.pending))
        if encoder.is_remote:
            return Prompt(prefix, tuple(tails), tokens, messages, tuple(tails))
        closing = self._closing(opening, "")
        if self._closing(opening, "\n") == closing:
            # This chat template trims a message, so the exported text must be trimmed too.
            tails = [tail.rstrip() for tail in tails]
        return Prompt(prefix, tuple(tail + _escaped(closing) for tail in tails), tokens, messages, tuple(tails))

    def _closing(self, opening: Opening, ending: str) -> str:
        """Returns what the chat template makes of a last message's `ending`, with all that it puts after that."""
        text = self.experiment.encoder.prompt([*opening.messages, Message("user", _MARK + ending)])
        return text.rpartition(_MARK)[2]

    def text(self, prompt: Prompt, task: int, query: Example) -> str:
        """Returns what is sent for a query. It is made from the exported pieces alone."""
        experiment, encoder = self.experiment, self.experiment.encoder
        safe = experiment.task_file.template.as_text(
            query, experiment.task_file.tasks[task].form, encoder.control_tokens
        )
        fields = {field_name(experiment.task_file.tasks[task], name): value for name, value in safe.fields}
        if not (encoder.is_chat and encoder.is_remote):
            return prompt.prefix + prompt.queries[task].format(**fields)
        *earlier, last = prompt.messages
        return encoder.prompt([*earlier, Message("user", last.content + prompt.chat_queries[task].format(**fields))])
