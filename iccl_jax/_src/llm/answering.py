"""Getting every prompt of an experiment answered once, graded, and written down at once."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.llm import journal
from iccl_jax._src.llm.answers import AnswerCache
from iccl_jax._src.llm.experiment import Experiment, digest, shown_tasks
from iccl_jax._src.llm.protocol import QueryGroup
from iccl_jax._src.llm.replies import Answer
from iccl_jax._src.storage import files


def _content(record: journal.Record) -> bytes:
    """Is the same for lines that hold the same answer to the same prompt."""
    return digest(
        repr([record["prompt"], record.get("scores"), record.get("output"), record.get("stops")])
    )


class Answering:
    """Keeps `predictions.jsonl` to one experiment's lines, which it first grades anew."""

    def __init__(self, experiment: Experiment, folder: Path, cache: AnswerCache) -> None:
        self._experiment = experiment
        self._path = folder / journal.NAME
        self._cache = cache
        self._written: set[tuple] = set()
        self._regrade(folder)

    def _known_records(self) -> Iterator[journal.Record]:
        protocol = self._experiment.protocol
        for group, requests in self._experiment.measured(protocol.groups() if self._cache else ()):
            for index, request in enumerate(requests):
                if self._cache.missing(request) is None:
                    yield from self._new_records(
                        group, index, request.prompt, self._cache.known(request)
                    )

    def _regrade(self, folder: Path) -> None:
        """The other lines are set aside before the file is replaced, so that a crash loses none."""
        unused = folder / journal.UNUSED
        with files.atomic(self._path) as scratch:
            journal.write(scratch, self._known_records())
            prompts = {digest(record["prompt"]) for record in journal.read(scratch)}
            kept = {_content(record) for path in (scratch, unused) for record in journal.read(path)}
            others = {
                key: record
                for record in journal.read(self._path)
                if (key := _content(record)) not in kept
            }
            if others:
                journal.write(unused, [*journal.read(unused), *others.values()])
        if self._cache:
            note(
                f"Resuming {folder}: reusing the answers to {len(prompts):,} prompts that still "
                "occur."
            )

    def _new_records(
        self, group: QueryGroup, index: int, prompt: str, answer: Answer
    ) -> Iterator[journal.Record]:
        number, query = group.queries[index]
        key = (group.task, group.condition, group.examples, group.order, number)
        if key in self._written:
            return
        self._written.add(key)
        experiment = self._experiment
        grader = experiment.grader
        has_tokenizer = experiment.model.format.tokenizer is not None
        for scoring in grader.scorings(group.task):
            yield {
                "task": experiment.tasks[group.task].name,
                "condition": group.condition,
                "examples": group.examples,
                "order": list(group.order) or None,
                "scoring": scoring,
                "draw": group.draw,
                "query": number,
                "text": query.text,
                "label": query.label,
                **grader.grade(scoring, group.task, shown_tasks(group), query, answer),
                "majority_score": grader.majority_score(group.task, query),
                **journal.answer_fields(answer, scoring),
                "prompt_tokens": experiment.length(prompt)
                if has_tokenizer
                else answer.prompt_tokens,
                "prompt": prompt,
            }

    def _in_asking_order(self, groups: Iterable[QueryGroup]) -> list[QueryGroup]:
        """The longest goes first, to show a problem at once. Shared prefixes go together."""
        experiment = self._experiment
        measured = [
            (
                max(experiment.length(request.prompt) for request in requests),
                requests[0].prompt,
                group,
            )
            for group, requests in experiment.measured(groups)
        ]
        _, _, longest = max(measured, key=lambda entry: entry[0])
        measured.sort(key=lambda entry: (entry[2].draw != longest.draw, entry[2].draw, entry[1]))
        return [longest, *(group for *_, group in measured if group is not longest)]

    def complete(self, groups: Iterable[QueryGroup]) -> None:
        groups = self._in_asking_order(groups)
        with progress(
            (), "asking", total=sum(len(group.queries) for group in groups), unit="query"
        ) as bar:

            def write(group: QueryGroup, index: int, prompt: str, answer: Answer) -> None:
                if records := list(self._new_records(group, index, prompt, answer)):
                    journal.append(self._path, records)
                bar.update()

            self._cache.ask(
                [
                    (request, functools.partial(write, group, index, request.prompt))
                    for index, request in enumerate(self._experiment.requests(group))
                ]
                for group in groups
            )

    def records(self) -> Iterator[journal.Record]:
        return journal.read(self._path)
