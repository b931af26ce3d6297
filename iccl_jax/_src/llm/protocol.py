"""The conditions of an experiment, each as the blocks that precede a query."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, Self

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.backends.formats import PromptFormat
from iccl_jax._src.llm.data import account, haystack_folder
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.sampling import TaskSample, distinct, sample_rows, seeded_key
from iccl_jax._src.llm.data.tasks import TaskFile, TextTask
from iccl_jax._src.llm.data.template import TaskBlock, Template, plain_text
from iccl_jax._src.llm.settings import DEFAULT_DRAWS, LLMSettings
from iccl_jax._src.tasks.orders import parse_orders

MAIN_CONDITIONS = ("alone", "in_sequence", "final")
# With a block's number, the rest of the matrix of every task after every block.
AFTER_BLOCK = "after_block_"
_MOST_ORDERS = 5040
_HAYSTACK_ORDERS = 5
Order = tuple[int, ...]


class QueryGroup(NamedTuple):
    """Queries of one task that share everything before their text.

    Attributes:
        order: Empty, unless orders are compared.
        queries: Each with its number, which leaves its draw when it is divided by the draws.
    """

    task: int
    condition: str
    examples: int
    draw: int
    order: Order
    blocks: tuple[TaskBlock, ...]
    asked: TaskBlock
    queries: tuple[tuple[int, Example], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class SequenceProtocol:
    """The prompts of a run that asks each task alone, and along the sequence of all tasks.

    Attributes:
        first_draw: The number of its first draw of demonstrations.
        rankings: The values of `rank_among` that it takes, the default first.
        scores_first_token: Whether a label's likelihood is only that of its first token.
    """

    rankings: ClassVar[tuple[str, ...]] = ("all", "own")
    scores_first_token: ClassVar[bool] = False

    samples: Sequence[TaskSample]
    template: Template
    settings: LLMSettings
    format: PromptFormat
    first_draw: int = 0

    @staticmethod
    def without_repeats(task: TextTask) -> TextTask:
        return dataclasses.replace(
            task, train=distinct(task, task.train), test=task.test and distinct(task, task.test)
        )

    @classmethod
    def of(
        cls,
        task_file: TaskFile,
        settings: LLMSettings,
        prompt_format: PromptFormat,
        *,
        is_nested: bool,
    ) -> Self:
        samples = sample_rows(task_file.tasks, settings.queries, settings.seed, is_nested=is_nested)
        return cls(samples, task_file.template, settings, prompt_format)

    @functools.cached_property
    def draws(self) -> int:
        return min(
            self.settings.draws or DEFAULT_DRAWS,
            max(len(sample.queries) for sample in self.samples),
        )

    def _parsed_orders(self, wanted: str) -> tuple[Order, ...]:
        orders = parse_orders(wanted, len(self.samples), self.settings.seed)
        if orders.count > _MOST_ORDERS:
            raise InputError(
                f"`orders` asks for {orders.count:,} orders; the limit is {_MOST_ORDERS:,}. Use "
                "`orders=sample:N`."
            )
        return tuple(map(tuple, orders.between(0, orders.count).tolist()))

    @functools.cached_property
    def orders(self) -> tuple[Order, ...]:
        """The orders that are compared, the given one first. Empty if none are."""
        if self.settings.orders is None:
            return ()
        orders = dict.fromkeys(
            [tuple(range(len(self.samples))), *self._parsed_orders(self.settings.orders)]
        )
        if len(orders) < 2:
            raise InputError(
                "`orders` holds no order but the given one, so there is nothing to compare."
            )
        return tuple(orders)

    @property
    def seeks_best_order(self) -> bool:
        return bool(self.orders)

    def most_prompts(self) -> int:
        settings = self.settings
        conditions = (
            len(MAIN_CONDITIONS)
            + len(settings.controls)
            + 2 * len(settings.reminders)
            + len(self.orders)
        )
        each = len(settings.examples) * conditions + len(self.samples)
        return each * sum(len(hand) for hands in self._hands for hand in hands)

    def warnings(self) -> Iterator[str]:
        for sample in self.samples:
            yield from account.lone_labels(sample.task)

    def warnings_of_grid(self) -> Iterator[str]:
        """Yields the warnings that depend on the grid of M."""
        for task, sample in enumerate(self.samples):
            counts = [self.count(task, examples) for examples in self.settings.examples]
            yield from account.unseen_labels(sample, self.template, counts)

    @functools.cached_property
    def drawn(self) -> Callable[[int, int], list[Example]]:
        """Gives a task's rows for demonstrations, in the order of a draw."""
        return functools.cache(
            lambda task, draw: self.samples[task].drawn(self.settings.seed, draw)
        )

    def count(self, task: int, examples: int) -> int:
        """Returns a task's number of demonstrations at M = `examples`."""
        own = self.samples[task].task.examples
        return examples if own is None else own

    def _arranged(self, rows: Sequence[Example], draw: int) -> Sequence[Example]:
        return sorted(
            rows, key=lambda row: seeded_key(self.settings.seed, draw, len(rows), row.text)
        )

    def block(
        self, task: int, number: int | None, draw: int, count: int, skip: int = 0
    ) -> TaskBlock:
        """The `count` demonstrations of a draw that follow its first `skip`."""
        rows = self.drawn(task, draw)
        own = self.samples[task].task
        if skip + count > len(rows):
            raise InputError(
                f"{own.name} has {len(rows)} different texts that are no queries, but "
                f"{skip + count} or more are needed as demonstrations. Lower `examples` or "
                "`queries`, drop same_length or `reminders`, or add rows."
            )
        chosen = self._arranged(rows[skip : skip + count], draw)
        safe = [self.template.as_text(row, own.form, self.format.control_tokens) for row in chosen]
        return TaskBlock(number, own.name, own.instruction, own.form, tuple(safe))

    def _sequence(self, order: Order, examples: int, draw: int) -> tuple[TaskBlock, ...]:
        return tuple(
            self.block(task, n, draw, self.count(task, examples)) for n, task in enumerate(order, 1)
        )

    def _size(self, block: TaskBlock) -> int:
        bare = block._replace(number=None, examples=())
        return self.format.length(
            plain_text(self.template.messages([block], bare, Example("", ""), is_chat=False))
        )

    def _filler(self, task: int, draw: int, skip: int, size: int) -> TaskBlock:
        """Returns the block of a task's further rows whose length is nearest to `size`."""
        shorter = longer = self.block(task, task + 1, draw, 0)
        while self._size(longer) < size:
            shorter = longer
            longer = self.block(task, task + 1, draw, len(shorter.examples) + 1, skip)
        return min(shorter, longer, key=lambda block: abs(self._size(block) - size))

    def _refilled(self, blocks: Sequence[TaskBlock], task: int, draw: int) -> list[TaskBlock]:
        """Replaces each other task's block by as long a block of this task."""
        refilled = list(blocks)
        used = len(blocks[task].examples)
        for index, block in enumerate(blocks):
            if index != task:
                refilled[index] = self._filler(task, draw, used, self._size(block))
                used += len(refilled[index].examples)
        return refilled

    def _with_shuffled_labels(self, block: TaskBlock, draw: int) -> TaskBlock:
        """A shuffle that left every label in place would control nothing, so it is drawn again."""
        labels = true = [row.label for row in block.examples]
        salt = "labels"
        while labels == true and len(set(true)) > 1:
            rows = sorted(
                block.examples, key=lambda row: seeded_key(self.settings.seed, salt, draw, row.text)
            )
            labels = [row.label for row in rows]
            salt += "+"
        return block._replace(
            examples=tuple(
                row._replace(label=label) for row, label in zip(block.examples, labels, strict=True)
            )
        )

    def _conditions(
        self, task: int, examples: int, draw: int
    ) -> Iterator[tuple[str, Sequence[TaskBlock], TaskBlock]]:
        """Yields each condition's name, its blocks, and the block that ends with the query."""
        blocks = self._sequence(tuple(range(len(self.samples))), examples, draw)
        own = blocks[task]
        asked = own._replace(examples=())
        # Alone, a task is the first of its prompt, and its heading says so.
        first = own._replace(number=1)
        asked_first = asked._replace(number=1)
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

    @functools.cached_property
    def _hands(self) -> list[list[list[Example]]]:
        """Each task's queries in each draw."""
        return [sample.dealt(self.draws) for sample in self.samples]

    def _queries(self, task: int, draw: int) -> tuple[tuple[int, Example], ...]:
        place = draw - self.first_draw
        return tuple(
            (index * self.draws + place, row) for index, row in enumerate(self._hands[task][place])
        )

    def _cells(self) -> Iterator[tuple[int, int, int]]:
        """Yields each draw, M and task. A task with few queries has none in the later draws."""
        for place, examples, task in itertools.product(
            range(self.draws), self.settings.examples, range(len(self.samples))
        ):
            if self._hands[task][place]:
                yield self.first_draw + place, examples, task

    def _order_groups(self, orders: Sequence[Order], condition: str) -> Iterator[QueryGroup]:
        """Yields each task's final query under each order."""
        sequence = functools.lru_cache(len(orders))(self._sequence)
        for (draw, examples, task), order in itertools.product(self._cells(), orders):
            blocks = sequence(order, examples, draw)
            asked = blocks[order.index(task)]._replace(examples=())
            yield QueryGroup(
                task, condition, examples, draw, order, blocks, asked, self._queries(task, draw)
            )

    def groups(self) -> Iterator[QueryGroup]:
        """Yields the main conditions, the matrix, the controls, the reminders and the orders."""
        for draw, examples, task in self._cells():
            for name, blocks, asked in self._conditions(task, examples, draw):
                yield QueryGroup(
                    task, name, examples, draw, (), tuple(blocks), asked, self._queries(task, draw)
                )
        yield from self._order_groups(self.orders, "ordered")

    def confirmation(self, orders: Sequence[Order]) -> list[QueryGroup]:
        """Returns the groups that try these orders on fresh queries and fresh demonstrations."""
        if not (orders and self.seeks_best_order):
            return []
        tasks = [sample.task for sample in self.samples]
        settings = dataclasses.replace(self.settings, draws=self.draws)
        samples = sample_rows(
            tasks, settings.queries, settings.seed, is_nested=self.samples[0].is_nested, fresh=True
        )
        fresh = dataclasses.replace(self, samples=samples, settings=settings, first_draw=self.draws)
        return list(fresh._order_groups(orders, "confirmation"))

    def prompts(self, group: QueryGroup) -> list[str]:
        control_tokens = self.format.control_tokens
        safe = (
            self.template.as_text(query, group.asked.form, control_tokens)
            for _, query in group.queries
        )
        chats = (
            self.template.messages(group.blocks, group.asked, one, is_chat=self.format.is_chat)
            for one in safe
        )
        return list(map(self.format.prompt, chats))


class HaystackProtocol(SequenceProtocol):
    """M counts examples a class, rows keep their order, and each draw asks each query."""

    rankings = ("own",)
    scores_first_token = True

    @staticmethod
    def without_repeats(task: TextTask) -> TextTask:
        """The draws repeat the rows of a rare class on purpose."""
        return dataclasses.replace(task, test=task.test and distinct(task, task.test))

    @classmethod
    def of(
        cls,
        task_file: TaskFile,
        settings: LLMSettings,
        prompt_format: PromptFormat,
        *,
        is_nested: bool,
    ) -> Self:
        if (
            settings.controls
            or settings.reminders
            or settings.max_drop is not None
            or settings.draws == 1
        ):
            raise InputError(
                "Task Haystack has a protocol and a test of its own. It takes no `controls`, "
                "`reminders` or `max_drop`, and needs at least 2 `draws`."
            )
        return super().of(task_file, settings, prompt_format, is_nested=False)

    @functools.cached_property
    def draws(self) -> int:
        return min(self.settings.draws or DEFAULT_DRAWS, haystack_folder.DRAWS)

    @functools.cached_property
    def orders(self) -> tuple[Order, ...]:
        usual = f"sample:{min(_HAYSTACK_ORDERS, math.factorial(len(self.samples)))}"
        return self._parsed_orders(self.settings.orders or usual)

    @property
    def seeks_best_order(self) -> bool:
        return False

    def warnings_of_grid(self) -> Iterator[str]:
        yield from ()

    def count(self, task: int, examples: int) -> int:
        return examples * len(self.samples[task].task.words)

    def _arranged(self, rows: Sequence[Example], draw: int) -> Sequence[Example]:
        return rows

    @functools.cached_property
    def _hands(self) -> list[list[list[Example]]]:
        return [[list(sample.queries)] * self.draws for sample in self.samples]

    def _conditions(
        self, task: int, examples: int, draw: int
    ) -> Iterator[tuple[str, Sequence[TaskBlock], TaskBlock]]:
        # Alone, the query follows the demonstrations directly.
        yield "alone", [], self.block(task, 1, draw, self.count(task, examples))


PROTOCOLS: dict[str, type[SequenceProtocol]] = {
    TaskFile.protocol: SequenceProtocol,
    haystack_folder.PROTOCOL: HaystackProtocol,
}
