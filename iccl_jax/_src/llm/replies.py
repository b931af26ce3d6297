"""What a model is asked and what it answers, and which part of a generated text is the reply."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple

_OPENS_THINKING = re.compile(r"<think(ing)?>|\[THINK\]")
_CLOSES_THINKING = re.compile(r"(?s).*(</think(ing)?>|\[/THINK\])")
_LINE_AFTER_TEXT = re.compile(r"\s*\S[^\n]*(?=\n)")


def is_thinking_mark(token: str) -> bool:
    return bool(_OPENS_THINKING.fullmatch(token) or _CLOSES_THINKING.fullmatch(token))


def _reply_span(text: str) -> tuple[int, int]:
    """A template may open the thinking itself, so only its end need be there."""
    closed = _CLOSES_THINKING.match(text)
    start = closed.end() if closed else 0
    opened = _OPENS_THINKING.search(text, start)
    return start, opened.start() if opened else len(text)


@dataclasses.dataclass(frozen=True)
class Stops:
    """What ends a generated text.

    Attributes:
        at_line_break: Whether the first line break after some text does.
        marks: The beginnings of a further example, which a model may go on to write.
    """

    max_new_tokens: int
    at_line_break: bool = False
    marks: tuple[str, ...] = ()

    def ended(self, text: str) -> str | None:
        """Returns the text as far as it had to be written, or None if the reply may still go on."""
        start, stop = _reply_span(text)
        if self.at_line_break and (line := _LINE_AFTER_TEXT.match(text, start, stop)):
            return text[: line.end()]
        return text if any(mark in text[start:stop] for mark in self.marks) else None

    def reply(self, text: str) -> str:
        """Returns what is to be graded: neither the thinking, nor a further example."""
        text = self.ended(text) or text
        reply = text[slice(*_reply_span(text))]
        for mark in self.marks:
            reply = reply.partition(mark)[0]
        return reply


@dataclasses.dataclass(frozen=True)
class Generated:
    """A text that a model wrote under `stops`. `cut_off` says that the limit of tokens ended it."""

    text: str
    cut_off: bool
    stops: Stops

    @property
    def is_empty(self) -> bool:
        """Whether it holds nothing but spaces and thinking."""
        return not self.text[slice(*_reply_span(self.text))].strip()

    def under(self, stops: Stops) -> "Generated":
        """Returns it as far as `stops` let it go on."""
        ended = stops.ended(self.text)
        return Generated(ended or self.text, self.cut_off and ended is None, stops)

    def serves(self, stops: Stops) -> bool:
        """Whether the model would give the same reply under other stops."""
        more_tokens = stops.max_new_tokens - self.stops.max_new_tokens
        would_be_as_long = more_tokens == 0 or (more_tokens > 0 and not self.cut_off)
        met_marks = {mark for mark in self.stops.marks if mark in self.text}
        would_go_on = self.stops.at_line_break > stops.at_line_break or not met_marks <= set(
            stops.marks
        )
        return would_be_as_long and not would_go_on and not self.is_empty


class Request(NamedTuple):
    """Asks to score `candidates` after a prompt, if there are any, and with `stops` to generate."""

    prompt: str
    candidates: tuple[str, ...] = ()
    stops: Stops | None = None


class Answer(NamedTuple):
    """`scores` are the candidates' summed log-probabilities. A server may count `prompt_tokens`."""

    scores: Mapping[str, float]
    generated: Generated | None = None
    prompt_tokens: int | None = None
