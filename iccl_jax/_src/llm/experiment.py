"""An experiment before it runs: its prompts, their sizes, and what a user should know."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.backends.language_model import LanguageModel
from iccl_jax._src.llm.backends.registry import language_model
from iccl_jax._src.llm.data import account
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.data.tasks import TaskFile, TextTask
from iccl_jax._src.llm.grading import Grader
from iccl_jax._src.llm.protocol import PROTOCOLS, QueryGroup, SequenceProtocol
from iccl_jax._src.llm.replies import Request
from iccl_jax._src.llm.settings import DEFAULT_DRAWS, LLMRuntime, LLMSettings

_MOST_PROMPTS = 2_000_000


def digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def shown_tasks(group: QueryGroup) -> set[str]:
    """Returns the names of the tasks whose demonstrations the group's prompts hold."""
    return {block.name for block in group.blocks if block.examples}


@dataclasses.dataclass(frozen=True, eq=False)
class Experiment:
    """Some tasks, a model, and the protocol by which it is asked."""

    task_file: TaskFile
    model: LanguageModel
    protocol: SequenceProtocol
    grader: Grader
    _lengths: dict[bytes, int] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> LLMSettings:
        """The settings, with `draws` and `rank_among` filled in."""
        return self.protocol.settings

    @property
    def tasks(self) -> tuple[TextTask, ...]:
        return self.task_file.tasks

    def requests(self, group: QueryGroup) -> list[Request]:
        request = self.grader.request(group.task, shown_tasks(group))
        return [request._replace(prompt=prompt) for prompt in self.protocol.prompts(group)]

    def widest_request(self, task: int) -> Request:
        """Returns what is asked where a prompt shows all tasks."""
        return self.grader.request(task, self.task_file.labels)

    @functools.cached_property
    def answer_tokens(self) -> list[int]:
        """For each task, the most that its answer adds to a prompt."""
        requests = map(self.widest_request, range(len(self.tasks)))
        return [
            max(
                [
                    request.stops.max_new_tokens if request.stops else 0,
                    *map(self.model.format.length, request.candidates),
                ]
            )
            for request in requests
        ]

    def length(self, prompt: str) -> int:
        """Returns the length of a prompt that `measured` has yielded."""
        return self._lengths[digest(prompt)]

    def measured(self, groups: Iterable[QueryGroup]) -> Iterator[tuple[QueryGroup, list[Request]]]:
        """Yields each group with its requests, and refuses a prompt that is past the context."""
        context = self.model.context_tokens
        for group in groups:
            requests = self.requests(group)
            if new := [
                request.prompt
                for request in requests
                if digest(request.prompt) not in self._lengths
            ]:
                self._lengths.update(
                    zip(map(digest, new), self.model.count_tokens(new), strict=True)
                )
            longest = max(self.length(request.prompt) for request in requests)
            answer = self.answer_tokens[group.task]
            if context and longest + answer > context:
                raise InputError(
                    f"A prompt of {self.tasks[group.task].name} ({group.condition}, M = "
                    f"{group.examples}) has {longest:,} tokens and its answer up to {answer}, but "
                    f"the model's context holds {context:,}. Lower `examples`, or shorten the "
                    "texts."
                )
            yield group, requests

    @functools.cached_property
    def accounts(self) -> list[str]:
        """For each task, what was read and what became of it."""
        template = self.task_file.template
        control_tokens = self.model.format.control_tokens
        read = [
            account.account(sample, template, control_tokens) for sample in self.protocol.samples
        ]
        return [*read, *self.task_file.skipped]

    def warnings(self) -> Iterator[str]:
        """Yields what holds for any number of examples."""
        yield from self.protocol.warnings()
        scores_labels = any(
            "likelihood" in self.grader.scorings(task) for task in range(len(self.tasks))
        )
        yield from self.model.warnings(scores_labels=scores_labels)

    def announce(self, *more_warnings: str) -> None:
        """Says what was read, and what a user should know before the run."""
        for line in self.accounts:
            note(line)
        for warning in (*more_warnings, *self.warnings()):
            note(f"warning: {warning}")


def without_repeats(task_file: TaskFile) -> TaskFile:
    tasks = map(PROTOCOLS[task_file.protocol].without_repeats, task_file.tasks)
    return dataclasses.replace(task_file, tasks=tuple(tasks))


def experiment_of(
    settings: LLMSettings, runtime: LLMRuntime, task_file: TaskFile, *, is_nested: bool = True
) -> Experiment:
    """Reads the tokenizer, but not the model's weights. `task_file` has no repeats."""
    protocol_class = PROTOCOLS[task_file.protocol]
    rank_among = settings.rank_among or protocol_class.rankings[0]
    if rank_among not in protocol_class.rankings:
        raise InputError(
            "These tasks have a protocol of their own, which does not take "
            f"`rank_among={rank_among}`."
        )
    settings = dataclasses.replace(
        settings, draws=settings.draws or DEFAULT_DRAWS, rank_among=rank_among
    )
    model = language_model(
        settings, runtime, is_chat=settings.chat_template or task_file.template.chat_turns
    )
    protocol = protocol_class.of(task_file, settings, model.format, is_nested=is_nested)
    if (count := protocol.most_prompts()) > _MOST_PROMPTS:
        raise InputError(
            f"That makes {count:,} prompts; the limit is {_MOST_PROMPTS:,}. Lower `queries` or "
            "`orders`."
        )
    return Experiment(task_file, model, protocol, Grader(protocol))


def prepare(
    settings: LLMSettings,
    runtime: LLMRuntime | None = None,
    task_file: TaskFile | None = None,
    *,
    is_nested: bool = True,
) -> Experiment:
    """Returns the experiment of `iccl llm`, and says what it read."""
    task_file = without_repeats(task_file or read_task_file(settings.tasks))
    experiment = experiment_of(settings, runtime or LLMRuntime(), task_file, is_nested=is_nested)
    experiment.announce(*experiment.protocol.warnings_of_grid())
    return experiment
