"""Getting every prompt of an experiment answered once, and written down at once.

An answer belongs to its prompt and to nothing else. The rest of a journal's line is made anew whenever it is read.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.llm import journal
from iccl_jax._src.llm.backends.backend import Answer, Backend, Request
from iccl_jax._src.llm.experiment import Experiment, digest
from iccl_jax._src.llm.protocol import Group
from iccl_jax._src.llm.settings import LLMRuntime


def _key(group: Group, index: int) -> tuple:
    return group.task, group.condition, group.examples, group.order, group.queries[index][0]


class Answers:
    """Every answer so far, and the model that gives new ones. `check_backend` may refuse each of those."""

    def __init__(self, experiment: Experiment, runtime: LLMRuntime, check_backend: Callable[[Backend], None]) -> None:
        self._experiment, self._runtime, self._check_backend = experiment, runtime, check_backend
        self._answers: dict[bytes, Answer] = {}

    def __len__(self) -> int:
        return len(self._answers)

    def __getitem__(self, prompt: str) -> Answer:
        return self._answers.get(digest(prompt), Answer())

    def _learn(self, prompt: str, new: Answer) -> None:
        old = self[prompt]
        scores, written = (old.scores or {}) | (new.scores or {}), old if new.output is None else new
        self._answers[digest(prompt)] = Answer(
            scores, written.output, written.cut_off, new.prompt_tokens or old.prompt_tokens
        )

    def learn_from(self, record: dict[str, Any]) -> None:
        known = {field.name: record[field.name] for field in dataclasses.fields(Answer) if field.name in record}
        self._learn(record["prompt"], Answer(**known))

    @functools.cached_property
    def _backend(self) -> Backend:
        return self._experiment.backend(self._runtime)

    def knows(self, request: Request, prompt: str) -> bool:
        answer = self[prompt]
        has_scores = set(request.candidates_of(prompt)) <= set(answer.scores or ())
        return has_scores and not (request.generate and answer.output is None)

    def ask_unknown(self, request: Request) -> Iterator[str]:
        """Asks the prompts that have no answer yet, and yields each once it has."""
        unknown = [prompt for prompt in dict.fromkeys(request.prompts) if not self.knows(request, prompt)]
        for prompt, answer in self._backend.answer(dataclasses.replace(request, prompts=unknown)) if unknown else ():
            self._check_backend(self._backend)
            self._learn(prompt, answer)
            yield prompt


class Answering:
    """Conditions often share a prompt, such as the first task's `alone` and `in_sequence`; it is asked only once."""

    def __init__(
        self, experiment: Experiment, runtime: LLMRuntime, folder: Path, check_backend: Callable[[Backend], None]
    ) -> None:
        self._experiment, self._folder, self._answers = experiment, folder, Answers(experiment, runtime, check_backend)
        self._written: set[tuple] = set()
        confirmed = {}
        for record in journal.read(folder):
            self._answers.learn_from(record)
            if record.get("condition") == "confirmation":
                confirmed[tuple(record["order"])] = True
        self._regrade(
            [*experiment.groups(), *experiment.confirmation([o for o in experiment.orders if o in confirmed])]
        )

    def _regrade(self, groups: Iterable[Group]) -> None:
        reused: set[bytes] = set()

        def records() -> Iterator[dict[str, Any]]:
            for group, prompts, _ in self._experiment.measured(groups if self._answers else ()):
                for index, prompt in enumerate(prompts):
                    if self._answers.knows(self._experiment.request(group.task), prompt):
                        reused.add(digest(prompt))
                        yield from self._new_records(group, index, prompt)

        unused, beside = journal.rewrite(self._folder, records(), lambda prompt: digest(prompt) in reused)
        if self._answers:
            kept = f" {unused:,} lines are for prompts that do not, and are kept in {beside}." if unused else ""
            note(f"Resuming {self._folder}: reusing the answers to {len(reused):,} prompts that still occur.{kept}")

    def _new_records(self, group: Group, index: int, prompt: str) -> Iterator[dict[str, Any]]:
        if _key(group, index) in self._written:
            return
        self._written.add(_key(group, index))
        experiment, answer, (number, query) = self._experiment, self._answers[prompt], group.queries[index]
        has_tokenizer = experiment.encoder.tokenizer is not None
        for scoring in experiment.scorings(group.task):
            yield {
                "task": experiment.task_file.tasks[group.task].name,
                "condition": group.condition,
                "examples": group.examples,
                "order": list(group.order) or None,
                "scoring": scoring,
                "draw": group.draw,
                "query": number,
                "text": query.text,
                "label": query.label,
                **getattr(experiment.grader, scoring)(group.task, query, answer),
                "prompt_tokens": experiment.lengths[digest(prompt)] if has_tokenizer else answer.prompt_tokens,
                "prompt": prompt,
            }

    def _in_asking_order(self, groups: Iterable[Group]) -> list[Group]:
        """The longest prompts go first, so that a problem with them shows at once. Then shared prefixes go together."""
        measured = [(max(lengths), prompts[0], group) for group, prompts, lengths in self._experiment.measured(groups)]
        _, _, longest = max(measured, key=lambda entry: entry[0])
        measured.sort(key=lambda entry: (entry[2].draw != longest.draw, entry[2].draw, entry[1]))
        return [longest, *(group for *_, group in measured if group is not longest)]

    def complete(self, groups: Iterable[Group]) -> None:
        groups = self._in_asking_order(groups)
        with progress((), "asking", total=sum(len(group.queries) for group in groups), unit="query") as bar:
            for group in groups:
                indices = collections.defaultdict(list)
                for index, prompt in enumerate(self._experiment.prompts(group)):
                    indices[prompt].append(index)
                request = self._experiment.request(group.task, list(indices))
                known = [prompt for prompt in indices if self._answers.knows(request, prompt)]
                for prompt in itertools.chain(known, self._answers.ask_unknown(request)):
                    if new := [line for index in indices[prompt] for line in self._new_records(group, index, prompt)]:
                        journal.append(self._folder, new)
                    bar.update(len(indices[prompt]))
