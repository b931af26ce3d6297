"""An experiment before it runs: its prompts, their sizes, and what a user should know about them."""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.backends.backend import Backend, Encoder, Request, pretrained
from iccl_jax._src.llm.data import account, sampling
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.data.tasks import TaskFile
from iccl_jax._src.llm.grading import Grader
from iccl_jax._src.llm.protocol import Group, HaystackProtocol, Order, Protocol
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings
from iccl_jax._src.tasks.orders import parse_orders

MAX_PROMPTS = 2_000_000
_HAYSTACK_ORDERS = 5


def digest(prompt: str) -> bytes:
    return hashlib.blake2b(prompt.encode(), digest_size=16).digest()


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """`orders` is empty if none are compared. In a search for the best, it begins with the given order.

    Attributes:
        lengths: Each prompt that has been measured, by its digest, with its length in the encoder's unit.
    """

    settings: LLMSettings
    task_file: TaskFile
    encoder: Encoder
    protocol: Protocol
    grader: Grader
    orders: tuple[Order, ...]
    context_tokens: int | None
    lengths: dict[bytes, int] = dataclasses.field(default_factory=dict)

    @property
    def searches_orders(self) -> bool:
        return bool(self.orders) and not self.task_file.is_haystack

    def groups(self) -> Iterator[Group]:
        yield from self.protocol.groups()
        yield from self.protocol.order_groups(self.orders, "ordered")

    def confirmation(self, orders: Sequence[Order]) -> list[Group]:
        """Returns the groups that try these orders on fresh queries and fresh demonstrations."""
        if not (orders and self.searches_orders):
            return []
        splits = sampling.split_rows(self.task_file.tasks, self.settings.queries, self.settings.seed, fresh=True)
        settings = dataclasses.replace(self.settings, draws=self.protocol.draws)
        fresh = dataclasses.replace(self.protocol, splits=splits, settings=settings, first_draw=self.protocol.draws)
        return list(fresh.order_groups(orders, "confirmation"))

    def prompts(self, group: Group) -> list[str]:
        return [self.protocol.prompt(group, query) for _, query in group.queries]

    def scorings(self, task: int) -> tuple[str, ...]:
        """Free text has no labels to compare, so it is always generated."""
        return self.settings.scoring if self.task_file.tasks[task].words else ("generation",)

    def request(self, task: int, prompts: Sequence[str] = ()) -> Request:
        candidates = list(self.grader.continuations[task].values()) if "likelihood" in self.scorings(task) else []
        return Request(prompts, candidates, "generation" in self.scorings(task), self.grader.stops[task])

    @functools.cached_property
    def answer_tokens(self) -> list[int]:
        requests = map(self.request, range(len(self.task_file.tasks)))
        return [
            max([r.generate * self.settings.max_new_tokens, *map(self.encoder.length, r.candidates)]) for r in requests
        ]

    def measured(self, groups: Iterable[Group]) -> Iterator[tuple[Group, list[str], list[int]]]:
        """Yields each group with its prompts and their lengths, and refuses one that is past the context."""
        for group in groups:
            prompts, answer = self.prompts(group), self.answer_tokens[group.task]
            if new := [prompt for prompt in prompts if digest(prompt) not in self.lengths]:
                self.lengths.update(zip(map(digest, new), self.encoder.prompt_lengths(new), strict=True))
            lengths = [self.lengths[digest(prompt)] for prompt in prompts]
            if self.context_tokens and max(lengths) + answer > self.context_tokens:
                raise InputError(
                    f"A prompt of {self.task_file.tasks[group.task].name} ({group.condition}, M = {group.examples}) "
                    f"has {max(lengths):,} tokens and its answer up to {answer}, but the model's context "
                    f"holds {self.context_tokens:,}. Lower --examples, or shorten the texts."
                )
            yield group, prompts, lengths

    def backend(self, runtime: LLMRuntime) -> Backend:
        if self.settings.server:
            server = optional_module("iccl_jax._src.llm.backends.server", "llm")
            return server.ServerModel(self.settings, runtime, self.encoder)
        return local_backend().LocalModel(self.settings, runtime, self.encoder)

    @functools.cached_property
    def accounts(self) -> list[str]:
        """For each task, what was read and what became of it."""
        return [account.account(s, self.task_file.template, self.encoder.control_tokens) for s in self.protocol.splits]

    def warnings(self, of_unseen_labels: bool = True) -> Iterator[str]:
        for task, split in enumerate(() if self.task_file.is_haystack else self.protocol.splits):
            counts = [self.protocol.count(task, examples) for examples in self.settings.examples]
            yield from account.lone_labels(split.task)
            yield from account.unseen_labels(split, self.task_file.template, counts) if of_unseen_labels else ()
        if self.context_tokens is None and not self.settings.server:
            yield "The model's context is unknown, so no prompt is checked against it. Give --context_tokens."
        scores_labels = any("likelihood" in self.scorings(task) for task in range(len(self.task_file.tasks)))
        if scores_labels and self.encoder.is_chat and self.encoder.is_remote:
            yield "A server's chat endpoint cannot score labels, so a run will stop. Give --scoring=generation."
        if self.encoder.tokenizer is None:
            is_tuned = self.settings.names_model and re.search(
                r"instruct|chat|-it\b", self.settings.model, re.IGNORECASE
            )
        else:
            is_tuned = self.encoder.tokenizer.chat_template
        if is_tuned and not self.encoder.is_chat:
            yield (
                "This model looks instruction-tuned, but runs without its chat template, as in the paper. If you "
                "will use it in a chat, give --chat_template."
            )


def local_backend() -> Any:
    return optional_module("iccl_jax._src.llm.backends.local", "llm")


def _orders(settings: LLMSettings, task_file: TaskFile) -> tuple[Order, ...]:
    count, wanted = len(task_file.tasks), settings.orders
    if task_file.is_haystack:
        wanted = wanted or f"sample:{min(_HAYSTACK_ORDERS, math.factorial(count))}"
    if wanted is None:
        return ()
    orders = parse_orders(wanted, count, settings.seed)
    if orders.count > 5040:
        raise InputError(f"--orders asks for {orders.count:,} orders; the limit is 5,040. Use --orders=sample:N.")
    listed = tuple(map(tuple, orders.between(0, orders.count).tolist()))
    if task_file.is_haystack:
        return listed
    distinct = dict.fromkeys([tuple(range(count)), *listed])
    if len(distinct) < 2:
        raise InputError("--orders holds no order but the given one, so there is nothing to compare.")
    return tuple(distinct)


def _context_tokens(settings: LLMSettings, described_by: str | None) -> int | None:
    if described_by is None:
        if settings.context_tokens:
            raise InputError("--context_tokens needs --tokenizer, to count a server's tokens.")
        return None
    config = pretrained("AutoConfig", described_by).get_text_config()
    return settings.context_tokens or getattr(config, "max_position_embeddings", None)


def without_repeats(task_file: TaskFile) -> TaskFile:
    tasks = (
        dataclasses.replace(
            task, train=sampling.distinct(task, task.train), test=task.test and sampling.distinct(task, task.test)
        )
        for task in task_file.tasks
    )
    return dataclasses.replace(task_file, tasks=tuple(tasks))


def _check_haystack(settings: LLMSettings) -> None:
    if settings.controls or settings.reminders or settings.max_drop is not None or settings.draws < 2:
        raise InputError(
            "Task Haystack has a protocol and a test of its own. It takes no --controls, --reminders or --max_drop, "
            "and needs at least 2 --draws."
        )


def prepare(settings: LLMSettings, task_file: TaskFile | None = None, *, says_unseen_labels: bool = True) -> Experiment:
    """Reads the data and the tokenizer, but not the model's weights, and says what it read."""
    task_file = task_file or read_task_file(settings.tasks)
    if task_file.is_haystack:
        _check_haystack(settings)
    else:
        task_file = without_repeats(task_file)
    tasks, template, orders = task_file.tasks, task_file.template, _orders(settings, task_file)
    described_by = settings.tokenizer if settings.server else settings.model
    optional_module("openai" if settings.server else "torch", "llm")
    context_tokens = _context_tokens(settings, described_by)
    tokenizer = pretrained("AutoTokenizer", described_by) if described_by else None
    encoder = Encoder(tokenizer, settings.chat_template or template.chat_turns, is_remote=bool(settings.server))
    splits = sampling.split_rows(tasks, settings.queries, settings.seed)
    protocol = (HaystackProtocol if task_file.is_haystack else Protocol)(splits, template, settings, encoder)
    conditions = 3 + len(settings.controls) + 2 * len(settings.reminders) + len(orders)
    each = len(settings.examples) * conditions * (protocol.draws if task_file.is_haystack else 1) + len(tasks)
    if (count := each * sum(len(split.queries) for split in splits)) > MAX_PROMPTS:
        raise InputError(f"That makes {count:,} prompts; the limit is {MAX_PROMPTS:,}. Lower --queries or --orders.")
    grader = Grader(task_file, encoder, settings.stop_at_line_break)
    experiment = Experiment(settings, task_file, encoder, protocol, grader, orders, context_tokens)
    for line in (*experiment.accounts, *(f"warning: {warning}" for warning in experiment.warnings(says_unseen_labels))):
        note(line)
    return experiment
