"""An experiment before it runs: its prompts, their sizes, and what identifies its model and its data."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.base.pytrees import short_hash
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm.backends.backend import Backend, Encoder, pretrained
from iccl_jax._src.llm.data.sampling import split_rows
from iccl_jax._src.llm.data.task_file import TaskFile, read_task_file
from iccl_jax._src.llm.grading import Grader, continuations
from iccl_jax._src.llm.protocol import Group, Order, Protocol
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings, StoredLLMSettings
from iccl_jax._src.tasks.orders import parse_orders

MAX_PROMPTS = 2_000_000
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """`orders` begins with the given order, or is empty if none are compared."""

    settings: LLMSettings
    task_file: TaskFile
    encoder: Encoder
    protocol: Protocol
    grader: Grader
    orders: tuple[Order, ...]
    context_tokens: int | None

    def groups(self) -> Iterator[Group]:
        yield from self.protocol.groups()
        yield from self.protocol.order_groups(self.orders)

    def prompts(self, group: Group) -> list[str]:
        return [self.encoder.prompt(self.protocol.messages(group, query.text)) for _, query in group.queries]

    @property
    def candidates(self) -> list[str]:
        return list(self.grader.continuations.values()) if "likelihood" in self.settings.scoring else []

    @functools.cached_property
    def _answer_tokens(self) -> int:
        generated = self.settings.max_new_tokens if "generation" in self.settings.scoring else 0
        return max(generated, *map(self.encoder.length, self.candidates), 0)

    def measured(self, groups: Iterable[Group]) -> Iterator[tuple[Group, list[str], list[int]]]:
        """Yields each group with its prompts and their lengths, and refuses one that is past the context."""
        for group in groups:
            prompts = self.prompts(group)
            lengths = self.encoder.prompt_lengths(prompts)
            if self.context_tokens and max(lengths) + self._answer_tokens > self.context_tokens:
                raise InputError(
                    f"A prompt of {self.task_file.tasks[group.task].name} ({group.condition}, M = {group.examples}) "
                    f"has {max(lengths):,} tokens and its answer up to {self._answer_tokens}, but the model's context "
                    f"holds {self.context_tokens:,}. Lower --examples, or shorten the texts."
                )
            yield group, prompts, lengths

    def backend(self, runtime: LLMRuntime) -> Backend:
        if self.settings.server:
            server = optional_module("iccl_jax._src.llm.backends.server", "llm")
            return server.ServerModel(self.settings, runtime, is_chat=self.encoder.is_chat)
        return _local_backend().LocalModel(self.settings, runtime, self.encoder)

    def identity(self, runtime: LLMRuntime) -> StoredLLMSettings:
        content = json.dumps([as_json(self.task_file.template), *map(vars, self.task_file.tasks)])
        stored = {name: value for name, value in vars(self.settings).items() if name != "tasks"}
        if not self.settings.server:
            stored["dtype"] = _local_backend().chosen_dtype(self.settings, runtime)
            stored["model_fingerprint"] = _model_fingerprint(self.settings.model)
        return StoredLLMSettings(**stored, data_fingerprint=short_hash(content.encode()))


def _local_backend() -> Any:
    return optional_module("iccl_jax._src.llm.backends.local", "llm")


def _model_fingerprint(name: str) -> str:
    """A hub model's revision, or a digest of a folder's files."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Path(optional_module("transformers", "llm").utils.cached_file(name, "config.json")).parent.name
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _orders(settings: LLMSettings, num_tasks: int) -> tuple[Order, ...]:
    if settings.orders is None:
        return ()
    orders = parse_orders(settings.orders, num_tasks, settings.seed)
    if orders.count > 5040:
        raise InputError(f"--orders asks for {orders.count:,} orders; the limit is 5,040. Use --orders=sample:N.")
    distinct = dict.fromkeys([tuple(range(num_tasks)), *map(tuple, orders.between(0, orders.count).tolist())])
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


def prepare(settings: LLMSettings) -> Experiment:
    """Reads the data and the tokenizer, but not the model's weights."""
    task_file = read_task_file(settings.tasks)
    tasks, template, orders = task_file.tasks, task_file.template, _orders(settings, len(task_file.tasks))
    splits = split_rows(tasks, settings.queries, settings.seed, confirm=bool(orders))
    conditions = 3 + len(settings.controls) + 2 * len(settings.reminders) + len(orders)
    if (count := conditions * len(settings.examples) * len(tasks) * len(splits[0].queries)) > MAX_PROMPTS:
        raise InputError(f"That makes {count:,} prompts; the limit is {MAX_PROMPTS:,}. Lower --queries or --orders.")
    described_by = settings.tokenizer if settings.server else settings.model
    optional_module("openai" if settings.server else "torch", "llm")
    context_tokens = _context_tokens(settings, described_by)
    tokenizer = pretrained("AutoTokenizer", described_by) if described_by else None
    encoder = Encoder(tokenizer, settings.chat_template or template.chat_turns, is_remote=bool(settings.server))
    if encoder.is_chat:
        gap, ending = "", getattr(tokenizer, "eos_token", None) or "\n"
    else:
        gap, ending = template.gap, (template.example.partition("{label}")[2] + template.separator + "\n")[0]
    protocol = Protocol(splits, template, settings, encoder.length, encoder.control_tokens)
    grader = Grader(tasks, continuations(tasks, gap, ending))
    return Experiment(settings, task_file, encoder, protocol, grader, orders, context_tokens)
