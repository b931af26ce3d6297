"""The conditions of an experiment, each as the blocks that precede a query."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.sampling import Split, lot
from iccl_jax._src.llm.data.template import Block, Message, Template, plain_text
from iccl_jax._src.llm.settings import LLMSettings

MAIN_CONDITIONS = ("alone", "in_sequence", "final")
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
    """One run's prompts. `length` measures a string, in tokens where a tokenizer is at hand."""

    splits: Sequence[Split]
    template: Template
    settings: LLMSettings
    length: Callable[[str], int]
    control_tokens: tuple[str, ...]

    @property
    def draws(self) -> int:
        return min(self.settings.draws, len(self.splits[0].queries))

    @functools.cached_property
    def _drawn(self) -> Callable[[int, int], list[Example]]:
        return functools.cache(lambda task, draw: self.splits[task].drawn(self.settings.seed, draw))

    def _count(self, task: int, examples: int) -> int:
        own = self.splits[task].task.examples
        return examples if own is None else own

    def _block(self, task: int, number: int | None, draw: int, count: int, skip: int = 0) -> Block:
        """The `count` demonstrations of a draw that follow its first `skip`, shuffled."""
        rows, own = self._drawn(task, draw), self.splits[task].task
        if skip + count > len(rows):
            raise InputError(
                f"{own.name} has {len(rows)} different texts that are no queries, but {skip + count} or more are "
                "needed as demonstrations. Lower --examples or --queries, drop same_length or reminders, or add rows."
            )
        chosen = sorted(rows[skip : skip + count], key=lambda row: lot(self.settings.seed, draw, count, row.text))
        safe = [Example(self.template.as_text(row.text, self.control_tokens), row.label) for row in chosen]
        return Block(number, own.name, own.instruction, tuple(safe))

    def _sequence(self, order: Order, examples: int, draw: int) -> tuple[Block, ...]:
        return tuple(self._block(task, n, draw, self._count(task, examples)) for n, task in enumerate(order, 1))

    def _refilled(self, blocks: Sequence[Block], task: int, draw: int) -> tuple[Block, ...]:
        """Replaces each other task's block by the block of this task's further rows that is nearest in length."""

        def size(block: Block) -> int:
            return self.length(
                plain_text(self.template.messages([block], block._replace(number=None, examples=()), ""))
            )

        result, used = list(blocks), len(blocks[task].examples)
        for index, block in enumerate(blocks):
            if index != task:
                target, fillers = size(block), [self._block(task, task + 1, draw, 0)]
                while size(fillers[-1]) < target:
                    fillers = [fillers[-1], self._block(task, task + 1, draw, len(fillers[-1].examples) + 1, used)]
                result[index] = min(fillers, key=lambda filler: abs(size(filler) - target))
                used += len(result[index].examples)
        return tuple(result)

    def _with_shuffled_labels(self, block: Block, draw: int) -> Block:
        """A shuffle that left every label in place would control nothing, so it is drawn again."""
        true, seed = [row.label for row in block.examples], self.settings.seed
        labels, salt = true, "labels"
        while labels == true and len(set(true)) > 1:
            labels = [
                label for _, label in sorted((lot(seed, salt, draw, text), label) for text, label in block.examples)
            ]
            salt += "+"
        return block._replace(
            examples=tuple(Example(row.text, label) for row, label in zip(block.examples, labels, strict=True))
        )

    def _conditions(self, task: int, examples: int, draw: int) -> Iterator[tuple[str, Sequence[Block], Block]]:
        blocks = self._sequence(tuple(range(len(self.splits))), examples, draw)
        own, asked = blocks[task], blocks[task]._replace(examples=())
        # Alone, a task is the first of its prompt, and its heading says so.
        first, asked_first = own._replace(number=1), asked._replace(number=1)
        yield "alone", [first], asked_first
        yield "in_sequence", blocks[: task + 1], asked
        yield "final", blocks, asked
        if examples not in (self.settings.control_examples or self.settings.examples):
            return
        controls = {
            "same_length": lambda: (self._refilled(blocks, task, draw), asked),
            "no_header": lambda: (blocks, asked._replace(number=None)),
            "no_demonstrations": lambda: ((), asked_first),
            "shuffled_labels": lambda: ([self._with_shuffled_labels(first, draw)], asked_first),
        }
        for name in self.settings.controls:
            # With a single label among the demonstrations there is nothing to shuffle.
            if name != "shuffled_labels" or self._count(task, examples) > 1:
                yield name, *controls[name]()
        for count in self.settings.reminders:
            reminder = self._block(task, task + 1, draw, count, len(own.examples))
            yield f"reminded_{count}", blocks, reminder
            yield f"unseen_{count}", (*blocks[:task], *blocks[task + 1 :]), reminder

    def _share(self, queries: Sequence[Example], draw: int) -> tuple[tuple[int, Example], ...]:
        return tuple(enumerate(queries))[draw % self.draws :: self.draws]

    def groups(self) -> Iterator[Group]:
        """Yields the main conditions, the controls and the reminders."""
        for draw in range(self.draws):
            for examples in self.settings.examples:
                for task, split in enumerate(self.splits):
                    for name, blocks, asked in self._conditions(task, examples, draw):
                        yield Group(
                            task, name, examples, draw, (), tuple(blocks), asked, self._share(split.queries, draw)
                        )

    def order_groups(self, orders: Sequence[Order], *, confirm: bool = False) -> Iterator[Group]:
        """Yields each task's final query under each order. To confirm, queries and demonstrations are both fresh."""
        for draw in range(self.draws, 2 * self.draws) if confirm else range(self.draws):
            for examples in self.settings.examples:
                for order in orders:
                    blocks = self._sequence(order, examples, draw)
                    for task, split in enumerate(self.splits):
                        asked = blocks[order.index(task)]._replace(examples=())
                        name, queries = ("confirmation", split.fresh) if confirm else ("ordered", split.queries)
                        yield Group(task, name, examples, draw, order, blocks, asked, self._share(queries, draw))

    def messages(self, group: Group, text: str) -> tuple[Message, ...]:
        return self.template.messages(group.blocks, group.asked, self.template.as_text(text, self.control_tokens))
