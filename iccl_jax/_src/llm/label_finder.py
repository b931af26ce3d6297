"""Which label a generated reply gives as its answer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

# A letter or digit of a script that puts spaces between words.
IN_WORD = r"[^\W_\u0e00-\u0eff\u2e80-\U0002ffff]"
_BEFORE_LABEL = r"(?:[^\w-]|-(?!\d))*(?:(?:an?|the|[Oo]ption) +(?=\w))?"
_ANSWER_IS = re.compile(rf"(?i:answer[\s*]+is)\b{_BEFORE_LABEL}")
_CAPTION = re.compile(rf"(?:(?i:answer|label)[ *\"]*:|\\boxed){_BEFORE_LABEL}")
_NEGATION = re.compile(
    r"(?i)(?:\b(?:not|never|neither|nor|non|no)|n['\u2019]t)"
    r"[ *\"'-]+(?:(?:an?|the|be|very|really) +)*$"
)
_ALTERNATIVE = re.compile(r"[ *\"']*(?:/|,? or )[ *\"']*")


class Mention(NamedTuple):
    """A label of the task numbered `task`, from `start` to `end` in a reply."""

    task: int
    label: str
    start: int
    end: int


def _word_pattern(word: str, *, is_keyword: bool, keeps_case: bool) -> str:
    """A label matches a whole word or its plural, and a long keyword a word's start."""
    start = f"(?<!{IN_WORD})" if re.match(IN_WORD, word) else ""
    end = f"(?!{IN_WORD})"
    pattern = r"[\s_*-]*".join(map(re.escape, re.split(r"(?<=\w)[\s_-]+(?=\w)", word)))
    if len(word) == 1 and word.isalpha() and re.match(IN_WORD, word):
        # "A" and "I" before a word in small letters are English. A small letter counts only alone.
        is_english = r"(?!'| (?!(?:is|or|and|because)\b)[a-z])" if word in "AaI" else ""
        other_case = "" if keeps_case else rf"|(?i:{word})(?<![\w'].)(?=\W*$)"
        return f"{start}{word}{end}{is_english}{other_case}"
    # The label 5 is no part of the numbers 0.5 and 5,000.
    if word[0].isdigit():
        start += r"(?<!\d[.,])"
    if word[-1].isdigit():
        end = r"(?:\.0\b)?" + end + r"(?![.,]\d)"
    elif not re.match(IN_WORD, word[-1]) or (is_keyword and len(word) >= 4):
        end = ""
    else:
        pattern = pattern[:-1] + "(?:ys?|ies)" if word[-1] in "yY" else pattern + "(?:e?s)?"
    return f"(?{'' if keeps_case else 'i'}:{start}{pattern}{end})"


class LabelFinder:
    """`words` has, for each task, each label's own word and then its keywords."""

    def __init__(self, words: Sequence[Mapping[str, Sequence[str]]]) -> None:
        self._patterns = []
        for task, labels in enumerate(words):
            folded = [own[0].casefold() for own in labels.values()]
            for label, own in labels.items():
                keeps_case = folded.count(own[0].casefold()) > 1
                for place, word in enumerate(own):
                    pattern = _word_pattern(word, is_keyword=place > 0, keeps_case=keeps_case)
                    self._patterns.append((task, label, re.compile(pattern)))

    def _mentions(self, task: int, text: str) -> list[Mention]:
        """Returns the labels in a text. Of some that overlap, the longest, or the task's own."""
        found = [
            Mention(owner, label, *match.span())
            for owner, label, pattern in self._patterns
            for match in pattern.finditer(text)
        ]
        kept: list[Mention] = []
        for one in sorted(found, key=lambda one: (one.start - one.end, one.task != task)):
            if all(one.end <= other.start or other.end <= one.start for other in kept):
                kept.append(one)
        return sorted(kept, key=lambda one: one.start)

    def _opening(self, task: int, text: str) -> Mention | None:
        """Returns the label with which a text begins, unless another is offered in its place."""
        # The first word alone is tried too, where it may be a small letter.
        for part in (text, *re.findall(r"^a\b(?! \w)|^[A-Zb-z]\b", text)):
            mentions = self._mentions(task, part)
            if mentions and mentions[0].start == 0:
                first, *later = mentions
                is_undecided = later and _ALTERNATIVE.fullmatch(part, first.end, later[0].start)
                return None if is_undecided else first
        return None

    def _after(self, task: int, mark: re.Pattern[str], reply: str) -> Iterator[Mention | None]:
        for phrase in reversed(list(mark.finditer(reply))):
            yield self._opening(task, reply[phrase.end() :])

    def _marked(self, task: int, reply: str) -> Iterator[Mention | None]:
        """Yields the labels that a reply marks as its answer, the most telling first."""
        yield from self._after(task, _ANSWER_IS, reply)
        first_line = reply.strip().partition("\n")[0]
        for one in self._mentions(task, first_line):
            # A label on a line of its own is an answer in the demonstrations' form.
            if not re.search(r"[\w?]", first_line[: one.start] + first_line[one.end :]):
                yield one
        yield from self._after(task, _CAPTION, reply)

    def find(self, task: int, reply: str, *, is_cut_off: bool) -> Mention | None:
        """Returns the label that a reply marks as its answer, or else the only one it names."""
        if marked := next(filter(None, self._marked(task, reply)), None):
            return marked
        mentions = self._mentions(task, reply)
        is_negated = any(_NEGATION.search(reply, 0, one.start) for one in mentions)
        if is_negated or len({(one.task, one.label) for one in mentions}) != 1:
            return None
        # Further into a reply that was cut off, the model may still have been thinking aloud.
        return None if is_cut_off and re.search(r"\w", reply[: mentions[0].start]) else mentions[0]
