"""Measuring a candidate on some queries. Every answer is written down at once, and none is asked twice."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from iccl_jax._src.llm import journal
from iccl_jax._src.llm.answering import Answers
from iccl_jax._src.llm.backends.backend import Answer, Request
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.experiment import Experiment
from iccl_jax._src.llm.prompting.candidates import Candidate, Writer

# For each task, some of its queries; and a score for each of those.
Queries = Sequence[Sequence[Example]]
Scores = list[np.ndarray]


def requests_a_query(experiment: Experiment, task: int) -> int:
    """A server scores each label in a request of its own."""
    request = experiment.request(task)
    return len(request.candidates) + request.generate if experiment.settings.server else 1


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer:
    """`bar` shows the progress, in queries."""

    writer: Writer
    answers: Answers
    folder: Path
    bar: Any

    def metric(self, candidate: Candidate, queries: Queries) -> Scores:
        """Returns the user's own metric, from 0 to 1."""
        return self._scores(candidate, queries, is_smooth=False)

    def smooth(self, candidate: Candidate, queries: Queries) -> Scores:
        """Returns the probability of the right answer, which is far less noisy. Where there is none, the metric."""
        return self._scores(candidate, queries, is_smooth=True)

    def _scores(self, candidate: Candidate, queries: Queries, *, is_smooth: bool) -> Scores:
        prompt = self.writer.prompt(candidate)
        texts = ([self.writer.text(prompt, task, query) for query in own] for task, own in enumerate(queries))
        return [self._of_task(task, own, queries[task], is_smooth) for task, own in enumerate(texts)]

    def _right_answer(self, task: int, query: Example) -> str:
        encoder = self.writer.experiment.encoder
        gap = self.writer.experiment.task_file.tasks[task].form.answer(is_chat=encoder.is_chat).partition("{label}")[0]
        return encoder.around_answer()[0] + gap + query.label

    def _of_task(self, task: int, texts: Sequence[str], queries: Sequence[Example], is_smooth: bool) -> np.ndarray:
        experiment, by_text = self.writer.experiment, dict(zip(texts, queries, strict=True))
        request, (scoring,) = experiment.request(task, texts), experiment.scorings(task)
        # Not every server can score a given text, and a local model always can.
        scores_free_text = is_smooth and not experiment.task_file.tasks[task].words and not experiment.settings.server
        if scores_free_text:
            right = {text: [self._right_answer(task, query)] for text, query in by_text.items()}
            request, scoring = Request(texts, [], False, own_candidates=right), "probability"

        def graded(answer: Answer, query: Example) -> dict[str, Any]:
            if scores_free_text:
                own = self._right_answer(task, query)
                return {"outcome": None, "score": math.exp((answer.scores or {})[own]), "scores": answer.scores}
            return getattr(experiment.grader, scoring)(task, query, answer)

        name = experiment.task_file.tasks[task].name
        for text in self.answers.ask_unknown(request):
            answer, query = self.answers[text], by_text[text]
            about = {"task": name, "scoring": scoring, "text": query.text, "label": query.label}
            journal.append(self.folder, [about | graded(answer, query) | {"prompt": text}])
        self.bar.update(len(texts))
        pairs = [(self.answers[text], query) for text, query in zip(texts, queries, strict=True)]
        if is_smooth and scoring == "likelihood":
            return np.array([self._share_of_right_label(task, *pair) for pair in pairs])
        return np.array([graded(*pair)["score"] for pair in pairs])

    def _share_of_right_label(self, task: int, answer: Answer, query: Example) -> float:
        experiment = self.writer.experiment
        labels, texts = list(experiment.task_file.tasks[task].words), experiment.grader.continuations[task]
        return float(softmax([(answer.scores or {})[texts[label]] for label in labels])[labels.index(query.label)])
