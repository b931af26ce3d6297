"""Which part of a generated text is the reply: not the thinking before it, nor a further example after it."""

import dataclasses
import re

_OPENS, _CLOSES = re.compile(r"<think(ing)?>|\[THINK\]"), re.compile(r"(?s).*(</think(ing)?>|\[/THINK\])")
_LINE_AFTER_TEXT = re.compile(r"\s*\S[^\n]*(?=\n)")


def _reply_span(text: str) -> tuple[int, int]:
    """A template may open the thinking itself, so only its end need be there. Unfinished thinking ends the reply."""
    start = closed.end() if (closed := _CLOSES.match(text)) else 0
    return start, opened.start() if (opened := _OPENS.search(text, start)) else len(text)


@dataclasses.dataclass(frozen=True)
class Stops:
    """What ends a reply: the first line break after some text, or one of the marks that begin an example."""

    at_line_break: bool = False
    marks: tuple[str, ...] = ()

    def ended(self, text: str) -> str | None:
        """Returns the text as far as it had to be written, or None if the reply may still go on."""
        start, stop = _reply_span(text)
        if self.at_line_break and (line := _LINE_AFTER_TEXT.match(text, start, stop)):
            return text[: line.end()]
        return text if any(mark in text[start:stop] for mark in self.marks) else None

    def reply(self, text: str) -> str:
        """Returns what is to be graded."""
        text = self.ended(text) or text
        reply = text[slice(*_reply_span(text))]
        for mark in self.marks:
            reply = reply.partition(mark)[0]
        return reply
