"""From a model's answer to a score, and the reason if it is wrong.

A generated text is graded in these steps:

1. Thinking, as between `<think>` and `</think>`, is removed. If nothing is left, the run stops.
2. A further example that the model goes on to write is removed.
3. A task's own `pattern` picks out the answer, in a reply and in a right answer alike.
4. A label that is marked as the answer wins: after "answer is", alone on the first line, or after
   "Answer:" or "Label:".
5. Otherwise the reply must name exactly one label, and not negate it: "Not Angry. Happy" is
   unparsed. A reply that was cut off must begin with that label, as it may be thinking aloud.

A label matches a whole word or its plural, in any case; of labels that overlap, the longest counts.
A keyword of four letters or more matches the start of a word. The label `A` is not the article in
"A good question", and a small letter counts only where it stands alone.

Free text is graded on its first line, against the best of several right answers. F1 counts the
articles too. In a chat, a label's likelihood includes what the model's template puts before it, and
the token that ends the turn.
"""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.labels import label_key, single_spaced
from iccl_jax._src.llm.data.tasks import TextTask
from iccl_jax._src.llm.label_finder import IN_WORD, LabelFinder
from iccl_jax._src.llm.protocol import SequenceProtocol
from iccl_jax._src.llm.replies import Answer, Generated, Request, Stops

OUTCOMES = ("correct", "wrong_label", "other_task", "unparsed", "cut_off")
_WRAPPING = " \t*`\"'\u201c\u201d\u2018\u2019"


def _normalized(text: str, *, keeps_case: bool) -> str:
    bare = (
        single_spaced(unicodedata.normalize("NFC", text))
        .strip(_WRAPPING)
        .rstrip(".")
        .strip(_WRAPPING)
    )
    bare = bare or text.strip()
    return bare if keeps_case else bare.casefold()


def _word_counts(text: str) -> collections.Counter[str]:
    return collections.Counter(re.findall(rf"(?<!\w)-?\d+(?:[.,]\d+)*\b|{IN_WORD}+|[^\W_]", text))


def _f1(answer: str, right: str) -> float:
    """The harmonic mean of precision and recall over words (Rajpurkar et al. 2016)."""
    found = _word_counts(answer)
    wanted = _word_counts(right)
    return (
        2 * (found & wanted).total() / (found.total() + wanted.total())
        if wanted
        else float(answer == right)
    )


def _picked(task: TextTask, text: str) -> str | None:
    """Returns what the task's pattern picks out of a text, if it has one that matches."""
    found = task.pattern and task.pattern.search(text)
    return next(filter(None, found.groups()), found[0]) if found else None


def _right_answers(task: TextTask, query: Example) -> list[str]:
    if task.metric == "label":
        return list(query.answers)
    return [
        _normalized(_picked(task, answer) or answer, keeps_case=task.form.verbatim)
        for answer in query.answers
    ]


def _score(task: TextTask, query: Example, answer: str) -> float:
    return max(
        _f1(answer, right) if task.metric == "f1" else float(answer == right)
        for right in _right_answers(task, query)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Grader:
    """Says what to ask of a model for each query, and grades what it answers."""

    protocol: SequenceProtocol

    @functools.cached_property
    def _tasks(self) -> Sequence[TextTask]:
        return [sample.task for sample in self.protocol.samples]

    def answer_pattern(self, task: int) -> tuple[str, str]:
        """Returns what the task's template writes after a query: before the label, and after it."""
        before, _, after = (
            self._tasks[task].form.answer(is_chat=self.protocol.format.is_chat).partition("{label}")
        )
        return before, after

    @functools.cached_property
    def _continuations(self) -> list[dict[str, str]]:
        """For each task, the labels that may rival its own, as they would follow its query."""
        return [
            self._continuations_of(index) if task.words else {}
            for index, task in enumerate(self._tasks)
        ]

    def _continuations_of(self, task: int) -> dict[str, str]:
        prompt_format = self.protocol.format
        rivals = self._tasks if "all" in self.protocol.rankings else [self._tasks[task]]
        labels = list(dict.fromkeys(label for other in rivals for label in other.words))
        opening, closing = prompt_format.around_answer
        gap, rest = self.answer_pattern(task)
        if self.protocol.scores_first_token:
            starts = {label: opening + prompt_format.first_token(gap + label) for label in labels}
            if len(set(starts.values())) == len(labels):
                return starts
        if not prompt_format.is_chat:
            # A label that begins another could never lose to it, so each gets its ending.
            is_nested = any(
                long != short and long.startswith(short) for long in labels for short in labels
            )
            rest = (rest + self.protocol.template.separator + "\n")[0] if is_nested else ""
        return {label: opening + gap + label + rest + closing for label in labels}

    @functools.cached_property
    def _labels_in_every_prompt(self) -> set[str]:
        template = self.protocol.template
        opening = f"{template.system}\n{template.preamble}"
        labels = {label for task in self._tasks for label in task.words}
        return {
            label for label in labels if re.search(rf"(?<!\w){re.escape(label)}(?!\w)", opening)
        }

    def candidates(self, task: int, shown: Collection[str]) -> dict[str, str]:
        """Returns the labels in a prompt that shows the tasks of these names, as continuations."""
        in_prompt = {label for other in self._tasks if other.name in shown for label in other.words}
        in_prompt |= {*self._tasks[task].words, *self._labels_in_every_prompt}
        return {
            label: text for label, text in self._continuations[task].items() if label in in_prompt
        }

    @functools.cached_property
    def stops(self) -> list[Stops]:
        """For each task, what ends a generated reply."""
        settings = self.protocol.settings
        forms = [task.form for task in self._tasks]
        marks = () if self.protocol.format.is_chat else self.protocol.template.beginnings(forms)
        return [
            Stops(
                settings.max_new_tokens,
                settings.stop_at_line_break or self._answers_in_one_line(task),
                marks,
            )
            for task in self._tasks
        ]

    def _answers_in_one_line(self, task: TextTask) -> bool:
        form = task.form.answer(is_chat=self.protocol.format.is_chat).strip()
        texts = (form, *(row.label for row in task.train.examples))
        return not task.words and task.pattern is None and not any("\n" in text for text in texts)

    def scorings(self, task: int) -> tuple[str, ...]:
        """Free text has no labels to compare, so it is always generated."""
        return self.protocol.settings.scoring if self._tasks[task].words else ("generation",)

    def request(self, task: int, shown: Collection[str]) -> Request:
        """Returns what to ask, but for the prompt, where that shows the tasks of these names."""
        scorings = self.scorings(task)
        candidates = (
            tuple(self.candidates(task, shown).values()) if "likelihood" in scorings else ()
        )
        return Request("", candidates, self.stops[task] if "generation" in scorings else None)

    def shares_labels(self, task: int) -> bool:
        """Whether another task uses one of its words, so that an answer may be meant for either."""
        words = [
            {word.casefold() for own in task.words.values() for word in own} for task in self._tasks
        ]
        return any(words[task] & other for index, other in enumerate(words) if index != task)

    @functools.cached_property
    def _commonest_answers(self) -> list[str]:
        answers = (
            sorted(_right_answers(sample.task, query)[0] for query in sample.queries)
            for sample in self.protocol.samples
        )
        return [collections.Counter(own).most_common(1)[0][0] for own in answers]

    def majority_score(self, task: int, query: Example) -> float:
        """Returns what a model scores that always gives the task's most common answer."""
        return _score(self._tasks[task], query, self._commonest_answers[task])

    @functools.cached_property
    def _finder(self) -> LabelFinder:
        return LabelFinder(
            [
                {
                    label: (_picked(task, label) or label, *words[1:])
                    for label, words in task.words.items()
                }
                for task in self._tasks
            ]
        )

    def _reply(self, task: int, generated: Generated) -> str:
        """Returns the answer, without the thinking, and without the template's words round it."""
        own = self._tasks[task]
        reply = unicodedata.normalize("NFC", generated.stops.reply(generated.text)).strip()
        if own.pattern is not None:
            return _picked(own, reply) or ""
        before, after = self.answer_pattern(task)
        reply = reply.removeprefix(before.strip())
        return (
            reply.partition(after.strip())[0] if after.strip() and own.metric != "label" else reply
        )

    def _free_text(self, task: int, query: Example, generated: Generated) -> dict[str, Any] | None:
        own = self._tasks[task]
        reply = self._reply(task, generated)
        if not any("\n" in answer for answer in query.answers):
            reply = reply.strip().partition("\n")[0]
        answer = _normalized(reply, keeps_case=own.form.verbatim)
        if not answer:
            return None
        score = _score(own, query, answer)
        may_become_right = own.metric == "f1" or any(
            right.startswith(answer) for right in _right_answers(own, query)
        )
        wrong = "cut_off" if generated.cut_off and may_become_right else "wrong_label"
        return {"predicted": answer, "outcome": "correct" if score == 1 else wrong, "score": score}

    def _named_label(
        self, task: int, query: Example, generated: Generated
    ) -> dict[str, Any] | None:
        found = self._finder.find(task, self._reply(task, generated), is_cut_off=generated.cut_off)
        return found and _of_label(query, found.label, is_own=found.task == task)

    def generation(self, task: int, query: Example, generated: Generated) -> dict[str, Any]:
        read = self._named_label if self._tasks[task].metric == "label" else self._free_text
        unread = {
            "predicted": None,
            "outcome": "cut_off" if generated.cut_off else "unparsed",
            "score": 0.0,
        }
        return read(task, query, generated) or unread

    def label_scores(
        self, task: int, shown: Collection[str], scores: Mapping[str, float]
    ) -> dict[str, float]:
        """Returns each label's score. Another task's spelling of a label counts for it."""
        own = {label_key(label): label for label in self._tasks[task].words}
        found: dict[str, float] = {}
        for label, text in self.candidates(task, shown).items():
            name = own.get(label_key(label), label)
            found[name] = max(scores[text], found.get(name, scores[text]))
        return found

    def likelihood(
        self, task: int, query: Example, label_scores: Mapping[str, float]
    ) -> dict[str, Any]:
        """The right label must beat the others, so a tie is lost."""

        def likeliest(labels: Collection[str]) -> str:
            return max(labels, key=lambda label: (label_scores[label], label not in query.answers))

        own = self._tasks[task].words
        among_own = likeliest(own)
        among_all = likeliest([*own, *label_scores])
        predicted = among_own if self.protocol.settings.rank_among == "own" else among_all
        return _of_label(query, predicted, is_own=predicted in own) | {
            "right_among_own": among_own in query.answers,
            "other_task_wins": among_all not in own,
        }

    def grade(
        self, scoring: str, task: int, shown: Collection[str], query: Example, answer: Answer
    ) -> dict[str, Any]:
        """Returns the `predicted` answer, the `outcome` and the `score`."""
        if scoring == "likelihood":
            return self.likelihood(task, query, self.label_scores(task, shown, answer.scores))
        assert answer.generated is not None
        return self.generation(task, query, answer.generated.under(self.stops[task]))


def _of_label(query: Example, label: str, *, is_own: bool) -> dict[str, Any]:
    is_right = is_own and label in query.answers
    wrong = "wrong_label" if is_own else "other_task"
    return {
        "predicted": label,
        "outcome": "correct" if is_right else wrong,
        "score": float(is_right),
    }
