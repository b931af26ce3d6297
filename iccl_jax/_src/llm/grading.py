"""From a model's answer to a predicted label, and the reason if it is wrong."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from iccl_jax._src.llm.backends.backend import Answer
from iccl_jax._src.llm.data.task_file import TextTask

OUTCOMES = ("correct", "wrong_label", "other_task", "unparsed", "cut_off")


def continuations(tasks: Sequence[TextTask], gap: str, ending: str) -> dict[str, str]:
    """Returns each label of any task as it is appended to a prompt.

    A label that begins another could never lose to it, so then all labels get `ending`.
    """
    labels = list(dict.fromkeys(label for task in tasks for label in task.words))
    is_nested = any(long != short and long.startswith(short) for long in labels for short in labels)
    return {label: gap + label + ending * is_nested for label in labels}


def _word_pattern(word: str) -> str:
    """Matches a whole word, or the start of one if it is long enough: Sports counts as Sport, but Note not as No."""
    start = r"(?<![A-Za-z0-9])" if word[0].isascii() and word[0].isalnum() else ""
    end = r"(?![A-Za-z0-9])" if word[-1].isascii() and (len(word) < 4 or word[-1].isdigit()) else ""
    pattern = start + r"[\s_*-]*".join(map(re.escape, re.split(r"(?<=\w)[\s_-]+(?=\w)", word))) + end
    # The label A is not the article a.
    return pattern if len(word) == 1 else f"(?i:{pattern})"


@dataclasses.dataclass(frozen=True, eq=False)
class Grader:
    tasks: Sequence[TextTask]
    continuations: Mapping[str, str]

    @functools.cached_property
    def _patterns(self) -> list[tuple[int, str, re.Pattern[str]]]:
        return [
            (index, label, re.compile(_word_pattern(word)))
            for index, task in enumerate(self.tasks)
            for label, words in task.words.items()
            for word in words
        ]

    def shares_labels(self, task: int) -> bool:
        """Whether another task uses one of its words, so that an answer cannot tell which task it is for."""
        words = [{word.casefold() for own in task.words.values() for word in own} for task in self.tasks]
        return any(words[task] & other for index, other in enumerate(words) if index != task)

    def generation(self, task: int, label: str, answer: Answer) -> dict[str, Any]:
        """The first label in the text counts; of those that overlap it, the longest."""
        matches = [
            (m, owner, name) for owner, name, pattern in self._patterns if (m := pattern.search(answer.output or ""))
        ]
        predicted, outcome = None, "cut_off" if answer.cut_off else "unparsed"
        if matches:
            first_end = min((match.start(), -match.end()) for match, *_ in matches)[1]
            overlapping = [entry for entry in matches if entry[0].start() < -first_end]
            _, owner, predicted = max(overlapping, key=lambda entry: (len(entry[0][0]), entry[1] == task))
            outcome = "other_task" if owner != task else "correct" if predicted == label else "wrong_label"
        return {"predicted": predicted, "outcome": outcome, "output": answer.output, "cut_off": answer.cut_off}

    def likelihood(self, task: int, label: str, answer: Answer) -> dict[str, Any]:
        """The likeliest of the task's own labels counts. Whether another task's would have won is told apart."""
        scores, own = answer.scores or {}, self.tasks[task].words
        predicted = max(own, key=lambda name: scores[self.continuations[name]])
        return {
            "predicted": predicted,
            "outcome": "correct" if predicted == label else "wrong_label",
            "other_task_wins": max(scores.values()) > scores[self.continuations[predicted]],
            "scores": scores,
        }
