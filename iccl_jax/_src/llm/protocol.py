"""The conditions of an experiment, each as the blocks that precede a query."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.backends.backend import Encoder
from iccl_jax._src.llm.data import haystack_folder
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.sampling import Split, lot
from iccl_jax._src.llm.data.template import Block, Template, plain_text
from iccl_jax._src.llm.settings import LLMSettings

MAIN_CONDITIONS = ("alone", "in_sequence", "final")
# With a block's number, the rest of the matrix of every task after every block.
AFTER_BLOCK = "after_block_"
Order = tuple[int, ...]


class Group(NamedTuple):
    """Queries of one task that share everything before their text. `order` is empty outside a search over orders."""

    task: int
    condition: str
    examples: int
    draw: int
    order: Order
    blocks: tuple[Block, ...]
    asked: Block
    queries: tuple[tuple[int, Example], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Protocol:
    """One run's prompts. Its draws of demonstrations are numbered from `first_draw`."""

    splits: Sequence[Split]
    template: Template
    settings: LLMSettings
    encoder: Encoder
    first_draw: int = 0

    @property
    def draws(self) -> int:
        return min(self.settings.draws, max(len(split.queries) for split in self.splits))

    @functools.cached_property
    def _drawn(self) -> Callable[[int, int], list[Example]]:
        return functools.cache(lambda task, draw: self.splits[task].drawn(self.settings.seed, draw))

    def count(self, task: int, examples: int) -> int:
        """Returns a task's number of demonstrations at M = `examples`."""
        own = self.splits[task].task.examples
        return examples if own is None else own

    def _arranged(self, rows: Sequence[Example], draw: int) -> Sequence[Example]:
        return sorted(rows, key=lambda row: lot(self.settings.seed, draw, len(rows), row.text))

    def block(self, task: int, number: int | None, draw: int, count: int, skip: int = 0) -> Block:
        """The `count` demonstrations of a draw that follow its first `skip`."""
        rows, own = self._drawn(task, draw), self.splits[task].task
        if skip + count > len(rows):
            raise InputError(
                f"{own.name} has {len(rows)} different texts that are no queries, but {skip + count} or more are "
                "needed as demonstrations. Lower --examples or --queries, drop same_length or reminders, or add rows."
            )
        chosen = self._arranged(rows[skip : skip + count], draw)
        safe = [self.template.as_text(row, own.form, self.encoder.control_tokens) for row in chosen]
        return Block(number, own.name, own.instruction, own.form, tuple(safe))

    def _sequence(self, order: Order, examples: int, draw: int) -> tuple[Block, ...]:
        return tuple(self.block(task, n, draw, self.count(task, examples)) for n, task in enumerate(order, 1))

    def _refilled(self, blocks: Sequence[Block], task: int, draw: int) -> tuple[Block, ...]:
        """Replaces each other task's block by the block of this task's further rows that is nearest in length."""

        def size(block: Block) -> int:
            bare = block._replace(number=None, examples=())
            return self.encoder.length(
                plain_text(self.template.messages([block], bare, Example("", ""), is_chat=False))
            )

        result, used = list(blocks), len(blocks[task].examples)
        for index, block in enumerate(blocks):
            if index != task:
                target, fillers = size(block), [self.block(task, task + 1, draw, 0)]
                while size(fillers[-1]) < target:
                    fillers = [fillers[-1], self.block(task, task + 1, draw, len(fillers[-1].examples) + 1, used)]
                result[index] = min(fillers, key=lambda filler: abs(size(filler) - target))
                used += len(result[index].examples)
        return tuple(result)

    def _with_shuffled_labels(self, block: Block, draw: int) -> Block:
        """A shuffle that left every label in place would control nothing, so it is drawn again."""
        true, seed = [row.label for row in block.examples], self.settings.seed
        labels, salt = true, "labels"
        while labels == true and len(set(true)) > 1:
            labels = [row.label for row in sorted(block.examples, key=lambda row: lot(seed, salt, draw, row.text))]
            salt += "+"
        return block._replace(
            examples=tuple(row._replace(label=label) for row, label in zip(block.examples, labels, strict=True))
        )

    def _conditions(self, task: int, examples: int, draw: int) -> Iterator[tuple[str, Sequence[Block], Block]]:
        blocks = self._sequence(tuple(range(len(self.splits))), examples, draw)
        own, asked = blocks[task], blocks[task]._replace(examples=())
        # Alone, a task is the first of its prompt, and its heading says so.
        first, asked_first = own._replace(number=1), asked._replace(number=1)
        yield "alone", [first], asked_first
        yield "in_sequence", blocks[: task + 1], asked
        yield "final", blocks, asked
        controlled = self.settings.control_examples or self.settings.examples
        if examples not in controlled:
            return
        for seen in range(1, len(blocks)) if examples == controlled[-1] else ():
            if seen != task + 1:
                yield f"{AFTER_BLOCK}{seen}", blocks[:seen], asked
        controls = {
            "same_length": lambda: (self._refilled(blocks, task, draw), asked),
            "no_header": lambda: (blocks, asked._replace(number=None)),
            "no_demonstrations": lambda: ((), asked_first),
            "shuffled_labels": lambda: ([self._with_shuffled_labels(first, draw)], asked_first),
        }
        for name in self.settings.controls:
            # With a single label among the demonstrations there is nothing to shuffle.
            if name != "shuffled_labels" or self.count(task, examples) > 1:
                yield name, *controls[name]()
        for count in self.settings.reminders:
            reminder = self.block(task, task + 1, draw, count, len(own.examples))
            yield f"reminded_{count}", blocks, reminder
            yield f"unseen_{count}", (*blocks[:task], *blocks[task + 1 :]), reminder

    def _share(self, task: int, draw: int) -> tuple[tuple[int, Example], ...]:
        return tuple(enumerate(self.splits[task].queries))[draw - self.first_draw :: self.draws]

    def _cells(self) -> Iterator[tuple[int, int, int]]:
        """Yields each draw, M and task. A task with few queries has none in the later draws."""
        draws = range(self.first_draw, self.first_draw + self.draws)
        for draw, examples, task in itertools.product(draws, self.settings.examples, range(len(self.splits))):
            if self._share(task, draw):
                yield draw, examples, task

    def groups(self) -> Iterator[Group]:
        """Yields the main conditions, the matrix, the controls and the reminders."""
        for draw, examples, task in self._cells():
            for name, blocks, asked in self._conditions(task, examples, draw):
                yield Group(task, name, examples, draw, (), tuple(blocks), asked, self._share(task, draw))

    def order_groups(self, orders: Sequence[Order], condition: str) -> Iterator[Group]:
        """Yields each task's final query under each order."""
        sequence = functools.lru_cache(len(orders))(self._sequence)
        for (draw, examples, task), order in itertools.product(self._cells(), orders):
            blocks = sequence(order, examples, draw)
            asked = blocks[order.index(task)]._replace(examples=())
            yield Group(task, condition, examples, draw, order, blocks, asked, self._share(task, draw))

    def prompt(self, group: Group, query: Example) -> str:
        safe = self.template.as_text(query, group.asked.form, self.encoder.control_tokens)
        return self.encoder.prompt(
            self.template.messages(group.blocks, group.asked, safe, is_chat=self.encoder.is_chat)
        )


class HaystackProtocol(Protocol):
    """Task Haystack's: M counts examples a class, rows keep their file's order, and every draw asks every query."""

    @property
    def draws(self) -> int:
        return min(self.settings.draws, haystack_folder.DRAWS)

    def count(self, task: int, examples: int) -> int:
        return examples * len(self.splits[task].task.words)

    def _arranged(self, rows: Sequence[Example], draw: int) -> Sequence[Example]:
        return rows

    def _share(self, task: int, draw: int) -> tuple[tuple[int, Example], ...]:
        return tuple((index * self.draws + draw, row) for index, row in enumerate(self.splits[task].queries))

    def _conditions(self, task: int, examples: int, draw: int) -> Iterator[tuple[str, Sequence[Block], Block]]:
        # Alone, the query follows the demonstrations directly.
        block = self.block(task, 1, draw, self.count(task, examples))
        yield "alone", [], block
