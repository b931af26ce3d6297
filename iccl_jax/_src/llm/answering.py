"""Getting every prompt of an experiment answered once, and written down at once."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base.progress import progress
from iccl_jax._src.llm import journal
from iccl_jax._src.llm.backends.backend import Answer, Backend, Request
from iccl_jax._src.llm.experiment import Experiment
from iccl_jax._src.llm.protocol import Group
from iccl_jax._src.llm.settings import LLMRuntime

_IDENTITY = ("scoring", "task", "condition", "examples", "order", "query")


def digest(prompt: str) -> bytes:
    return hashlib.blake2b(prompt.encode(), digest_size=16).digest()


def _identity(record: dict[str, Any]) -> str:
    return repr([record.get(name) for name in _IDENTITY])


class Answering:
    """Conditions often share a prompt, such as the first task's `alone` and `in_sequence`; it is asked only once."""

    def __init__(self, experiment: Experiment, runtime: LLMRuntime, folder: Path) -> None:
        self._experiment, self._runtime, self._folder = experiment, runtime, folder
        self._written: set[str] = set()
        self._answers: dict[bytes, Answer] = collections.defaultdict(Answer)
        for record in journal.read(folder):
            self._written.add(_identity(record))
            known = {field.name: record[field.name] for field in dataclasses.fields(Answer) if field.name in record}
            key = digest(record["prompt"])
            self._answers[key] = dataclasses.replace(self._answers[key], **known)
        journal.drop_torn_line(folder)

    @functools.cached_property
    def _backend(self) -> Backend:
        return self._experiment.backend(self._runtime)

    def _is_known(self, prompt: str) -> bool:
        answer, scoring = self._answers.get(digest(prompt), Answer()), self._experiment.settings.scoring
        return all((answer.scores if name == "likelihood" else answer.output) is not None for name in scoring)

    def _ask(self, prompts: Iterable[str]) -> Iterator[str]:
        """Yields each prompt once it has its answer."""
        unknown = []
        for prompt in prompts:
            if self._is_known(prompt):
                yield prompt
            else:
                unknown.append(prompt)
        if unknown:
            generate = "generation" in self._experiment.settings.scoring
            for prompt, answer in self._backend.answer(Request(unknown, self._experiment.candidates, generate)):
                self._answers[digest(prompt)] = answer
                yield prompt

    def _records(self, group: Group, index: int, prompt: str) -> Iterator[dict[str, Any]]:
        number, query = group.queries[index]
        for scoring in self._experiment.settings.scoring:
            yield {
                "task": self._experiment.task_file.tasks[group.task].name,
                "condition": group.condition,
                "examples": group.examples,
                "order": list(group.order) or None,
                "scoring": scoring,
                "draw": group.draw,
                "query": number,
                **query._asdict(),
                **getattr(self._experiment.grader, scoring)(group.task, query.label, self._answers[digest(prompt)]),
                "prompt": prompt,
            }

    def try_first(self, prompt: str) -> None:
        """Asks one prompt ahead of its turn, so that a refusal comes before the run."""
        collections.deque(self._ask([prompt]), maxlen=0)

    def complete(self, groups: Iterable[Group]) -> None:
        groups = list(groups)
        with progress((), "asking", total=sum(len(group.queries) for group in groups), unit="query") as bar:
            for group in groups:
                indices = collections.defaultdict(list)
                for index, prompt in enumerate(self._experiment.prompts(group)):
                    indices[prompt].append(index)
                for prompt in self._ask(indices):
                    records = (record for index in indices[prompt] for record in self._records(group, index, prompt))
                    if new := [record for record in records if _identity(record) not in self._written]:
                        journal.append(self._folder, new)
                    bar.update(len(indices[prompt]))
