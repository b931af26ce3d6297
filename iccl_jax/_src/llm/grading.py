"""From a model's answer to a score, and the reason if it is wrong."""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from iccl_jax._src.llm.backends.backend import Answer, Encoder
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.tasks import TaskFile, TextTask
from iccl_jax._src.llm.replies import Stops

OUTCOMES = ("correct", "wrong_label", "other_task", "unparsed", "cut_off")
_ANSWER_IS = re.compile(r"(?i:answer[\s*]+is)\b(?:[^\w-]|-(?!\d))*(?:(?:an?|the|[Oo]ption) +(?=\w))?")
_WRAPPING = " \t*`\"'\u201c\u201d\u2018\u2019"
# A letter or digit of a script that puts spaces between words.
_IN_WORD = r"[^\W_\u0e00-\u0eff\u2e80-\U0002ffff]"


def _word_pattern(word: str, *, is_keyword: bool) -> str:
    """A label matches a whole word or its plural. A keyword of four letters or more matches the start of a word."""
    start, end = (f"(?<!{_IN_WORD})" if re.match(_IN_WORD, word) else "", f"(?!{_IN_WORD})")
    pattern = r"[\s_*-]*".join(map(re.escape, re.split(r"(?<=\w)[\s_-]+(?=\w)", word)))
    if len(word) == 1 and word.isalpha() and re.match(_IN_WORD, word):
        # "A" and "I" before a word in small letters are English. A small letter counts only if it stands alone.
        is_english = r"(?!'| (?!(?:is|or|and|because)\b)[a-z])" if word in "AaI" else ""
        return rf"{start}{word}{end}{is_english}|(?i:{word})(?<![\w'].)(?=\W*$)"
    if not re.match(_IN_WORD, word[-1]) or (is_keyword and len(word) >= 4 and not word[-1].isdigit()):
        end = ""
    elif word[-1].isalpha():
        pattern = pattern[:-1] + "(?:ys?|ies)" if word[-1] in "yY" else pattern + "(?:e?s)?"
    return f"(?i:{start}{pattern}{end})"


def _normalized(text: str, *, keeps_case: bool) -> str:
    text = (
        " ".join(unicodedata.normalize("NFC", text).split()).strip(_WRAPPING).rstrip(".").strip(_WRAPPING)
        or text.strip()
    )
    return text if keeps_case else text.casefold()


def _f1(answer: str, right: str) -> float:
    """The harmonic mean of precision and recall over words (Rajpurkar et al. 2016), with articles counted too."""
    found, wanted = (
        collections.Counter(re.findall(rf"(?<!\w)-?\d+(?:[.,]\d+)*\b|{_IN_WORD}+|[^\W_]", text))
        for text in (answer, right)
    )
    return 2 * (found & wanted).total() / (found.total() + wanted.total()) if wanted else float(answer == right)


@dataclasses.dataclass(frozen=True, eq=False)
class Grader:
    task_file: TaskFile
    encoder: Encoder
    stops_at_line_break: bool = False

    @property
    def _tasks(self) -> Sequence[TextTask]:
        return self.task_file.tasks

    @functools.cached_property
    def continuations(self) -> list[dict[str, str]]:
        """For each task, every task's labels as they would follow its query. Free text has none."""
        return [self._continuations(task) if task.words else {} for task in self._tasks]

    def _continuations(self, task: TextTask) -> dict[str, str]:
        # Task Haystack scores the first token of each of the task's own options.
        rivals = [task] if self.task_file.is_haystack else self._tasks
        labels = list(dict.fromkeys(label for other in rivals for label in other.words))
        before, after = self.encoder.around_answer()
        gap, _, rest = task.form.answer(is_chat=self.encoder.is_chat).partition("{label}")
        if self.task_file.is_haystack:
            starts = {label: before + self.encoder.first_token(gap + label) for label in labels}
            if len(set(starts.values())) == len(labels):
                return starts
        if not self.encoder.is_chat:
            # A label that begins another could never lose to it, so then all labels get the character that ends them.
            is_nested = any(long != short and long.startswith(short) for long in labels for short in labels)
            rest = (rest + self.task_file.template.separator + "\n")[0] * is_nested
        return {label: before + gap + label + rest + after for label in labels}

    @functools.cached_property
    def stops(self) -> list[Stops]:
        """For each task, what ends a generated reply."""
        marks = () if self.encoder.is_chat else self.task_file.template.beginnings([task.form for task in self._tasks])
        return [Stops(self.stops_at_line_break or self._answers_in_one_line(task), marks) for task in self._tasks]

    def _answers_in_one_line(self, task: TextTask) -> bool:
        texts = (task.form.answer(is_chat=self.encoder.is_chat).strip(), *(row.label for row in task.train.examples))
        return not task.words and task.pattern is None and not any("\n" in text for text in texts)

    @functools.cached_property
    def _patterns(self) -> list[tuple[int, str, re.Pattern[str]]]:
        return [
            (index, label, re.compile(_word_pattern(word, is_keyword=place > 0)))
            for index, task in enumerate(self._tasks)
            for label, words in task.words.items()
            for place, word in enumerate(words)
        ]

    def shares_labels(self, task: int) -> bool:
        """Whether another task uses one of its words, so that an answer cannot tell which task it is for."""
        words = [{word.casefold() for own in task.words.values() for word in own} for task in self._tasks]
        return any(words[task] & other for index, other in enumerate(words) if index != task)

    def _first_label(self, task: int, text: str, *, at_start: bool = False) -> tuple[int, str] | None:
        """Returns the first label in the text, with its task; of those that overlap it, the longest."""
        found = [(m, owner, name) for owner, name, pattern in self._patterns if (m := pattern.search(text))]
        start, end = min(((match.start(), -match.end()) for match, *_ in found), default=(-1, 0))
        if start < 0 or (at_start and start > 0):
            return None
        overlapping = [entry for entry in found if entry[0].start() < -end]
        return max(overlapping, key=lambda entry: (len(entry[0][0]), entry[1] == task))[1:]

    def _named_label(self, task: int, reply: str) -> tuple[int, str] | None:
        for phrase in reversed(list(_ANSWER_IS.finditer(reply))):
            rest = reply[phrase.end() :]
            # The first word alone is tried too, where it may be a small letter.
            for text in (rest, *re.findall(r"^a\b(?! \w)|^[A-Zb-z]\b", rest)):
                if found := self._first_label(task, text, at_start=True):
                    return found
        return self._first_label(task, reply)

    def _reply(self, task: int, output: str) -> str:
        """Returns the answer, without the thinking, and without the template's words round it."""
        own, reply = self._tasks[task], unicodedata.normalize("NFC", self.stops[task].reply(output)).strip()
        if own.pattern is not None:
            found = own.pattern.search(reply)
            return "" if found is None else next(filter(None, found.groups()), found[0])
        before, _, after = own.form.answer(is_chat=self.encoder.is_chat).partition("{label}")
        reply = reply.removeprefix(before.strip())
        return reply.partition(after.strip())[0] if after.strip() and own.metric != "label" else reply

    def _free_text(self, task: TextTask, query: Example, reply: str) -> tuple[str | None, str | None, float]:
        if not any("\n" in answer for answer in (query.label, *query.other_answers)):
            reply = reply.strip().partition("\n")[0]
        answer, *right = (
            _normalized(t, keeps_case=task.form.verbatim) for t in (reply, query.label, *query.other_answers)
        )
        score = max(_f1(answer, one) if task.metric == "f1" else float(answer == one) for one in right)
        return answer or None, ("correct" if score == 1 else "wrong_label") if answer else None, score

    def generation(self, task: int, query: Example, answer: Answer) -> dict[str, Any]:
        reply, predicted, outcome, score = self._reply(task, answer.output or ""), None, None, 0.0
        if self._tasks[task].metric != "label":
            predicted, outcome, score = self._free_text(self._tasks[task], query, reply)
        elif found := self._named_label(task, reply):
            owner, predicted = found
            score = float(owner == task and predicted in (query.label, *query.other_answers))
            outcome = "other_task" if owner != task else "correct" if score else "wrong_label"
        outcome = outcome or ("cut_off" if answer.cut_off else "unparsed")
        return {
            "predicted": predicted,
            "outcome": outcome,
            "score": score,
            "output": answer.output,
            "cut_off": answer.cut_off,
        }

    def likelihood(self, task: int, query: Example, answer: Answer) -> dict[str, Any]:
        """The likeliest of the task's own labels counts. Whether another task's would have won is told apart."""
        texts = self.continuations[task]
        scores = {text: (answer.scores or {})[text] for text in texts.values()}
        predicted = max(self._tasks[task].words, key=lambda name: scores[texts[name]])
        is_right = predicted in (query.label, *query.other_answers)
        return {
            "predicted": predicted,
            "outcome": "correct" if is_right else "wrong_label",
            "score": float(is_right),
            "other_task_wins": max(scores.values()) > scores[texts[predicted]],
            "scores": scores,
        }
