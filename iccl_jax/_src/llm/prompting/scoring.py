"""Measuring a candidate on some queries. Every answer is written down at once."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import softmax

from iccl_jax._src.llm import journal
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.folder import AnswerFolder
from iccl_jax._src.llm.prompting.candidates import Candidate, PromptWriter
from iccl_jax._src.llm.replies import Answer, Request

# For each task, some of its queries; and a score for each of those.
Queries = Sequence[Sequence[Example]]
Scores = list[np.ndarray]
# The scoring of free text by the probability of its right answer.
_PROBABILITY = "probability"


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """`bar` shows the progress, in queries."""

    writer: PromptWriter
    folder: AnswerFolder
    bar: Any

    def metric(self, candidate: Candidate, queries: Queries) -> Scores:
        """Returns the user's own metric, from 0 to 1."""
        return self._scores(candidate, queries, is_smooth=False)

    def smooth(self, candidate: Candidate, queries: Queries) -> Scores:
        """Returns the right answer's probability, which is far less noisy, or else the metric."""
        return self._scores(candidate, queries, is_smooth=True)

    def _scoring(self, task: int, *, is_smooth: bool) -> str:
        experiment = self.writer.experiment
        if is_smooth and not experiment.tasks[task].words and experiment.model.scores_any_text:
            return _PROBABILITY
        return experiment.grader.scorings(task)[0]

    def _right_answer(self, task: int, query: Example) -> str:
        experiment = self.writer.experiment
        return (
            experiment.model.format.around_answer[0]
            + experiment.grader.answer_pattern(task)[0]
            + query.label
        )

    def _grade(
        self, scoring: str, task: int, shown: set[str], query: Example, answer: Answer
    ) -> dict[str, Any]:
        if scoring == _PROBABILITY:
            return {
                "outcome": None,
                "score": math.exp(answer.scores[self._right_answer(task, query)]),
            }
        return self.writer.experiment.grader.grade(scoring, task, shown, query, answer)

    def _share_of_right_labels(
        self, task: int, shown: set[str], query: Example, answer: Answer
    ) -> float:
        experiment = self.writer.experiment
        scores = experiment.grader.label_scores(task, shown, answer.scores)
        labels = list(
            experiment.tasks[task].words if experiment.settings.rank_among == "own" else scores
        )
        shares = softmax([scores[label] for label in labels])
        return float(
            sum(
                share for label, share in zip(labels, shares, strict=True) if label in query.answers
            )
        )

    def _scores(self, candidate: Candidate, queries: Queries, *, is_smooth: bool) -> Scores:
        experiment = self.writer.experiment
        prompt = self.writer.exported(candidate)
        shown = {experiment.tasks[task].name for task in candidate.order}
        scorings = [self._scoring(task, is_smooth=is_smooth) for task in range(len(queries))]
        scores = [np.zeros(len(own)) for own in queries]

        def receive(task: int, index: int, text: str, is_new: bool, answer: Answer) -> None:
            query = queries[task][index]
            scoring = scorings[task]
            grade = self._grade(scoring, task, shown, query, answer)
            if is_new:
                about = {
                    "task": experiment.tasks[task].name,
                    "scoring": scoring,
                    "text": query.text,
                    "label": query.label,
                }
                record = about | grade | journal.answer_fields(answer, scoring) | {"prompt": text}
                journal.append(self.folder.path / journal.NAME, [record])
            is_share = is_smooth and scoring == "likelihood"
            scores[task][index] = (
                self._share_of_right_labels(task, shown, query, answer)
                if is_share
                else grade["score"]
            )
            self.bar.update()

        batches = []
        for task, own in enumerate(queries):
            usual = experiment.grader.request(task, shown)
            batch = []
            for index, query in enumerate(own):
                request = usual._replace(prompt=self.writer.text(prompt, task, query))
                if scorings[task] == _PROBABILITY:
                    request = Request(request.prompt, (self._right_answer(task, query),))
                is_new = self.folder.cache.missing(request) is not None
                batch.append(
                    (request, functools.partial(receive, task, index, request.prompt, is_new))
                )
            batches.append(batch)
        self.folder.cache.ask(batches)
        return scores
