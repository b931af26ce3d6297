"""From blocks of demonstrations and a query to a prompt."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example

_FIELD = re.compile(r"\{(\w+)\}")
# What the control tokens of common chat models look like, for servers whose tokenizer is not at hand.
_CONTROL_TOKENS = r"<[|\uff5c][^<>\s]{1,40}>|</?s>|<(?:bos|eos|start_of_turn|end_of_turn)>|\[/?INST\]"


class Message(NamedTuple):
    role: str
    content: str


class Block(NamedTuple):
    """One task's demonstrations. `number` is what its heading calls the task; None leaves the heading out."""

    number: int | None
    name: str
    instruction: str
    examples: Sequence[Example]


def _filled(pattern: str, **values: object) -> str:
    # One pass, so that braces in a user's text are never read as fields.
    return _FIELD.sub(lambda field: str(values.get(field[1], field[0])), pattern)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Template:
    """The `[prompt]` table of a task file. The defaults are the template of Li et al. (2026, Appendix G.5)."""

    system: str = ""
    preamble: str = "You are an expert text classifier. Read the examples and classify the final text accordingly."
    heading: str = "--- Task {number}: {name} ---"
    example: str = "Text: {text}\nLabel: {label}"
    separator: str = "\n\n"
    chat_turns: bool = False

    def __post_init__(self) -> None:
        if _FIELD.findall(self.example) != ["text", "label"]:
            raise InputError(f"[prompt] example must hold {{text}} and then {{label}}, but is {self.example!r}.")
        if unknown := set(_FIELD.findall(self.heading)) - {"number", "name"}:
            raise InputError(f"[prompt] heading may hold {{number}} and {{name}}, but holds {{{unknown.pop()}}}.")

    @property
    def _question(self) -> str:
        # A space before the label belongs to the label's first token.
        return self.example.partition("{label}")[0].rstrip(" ")

    @property
    def gap(self) -> str:
        """What stands between the end of a plain prompt and its label."""
        return self.example.partition("{label}")[0][len(self._question) :]

    def as_text(self, text: str, control_tokens: tuple[str, ...] = ()) -> str:
        """Breaks up whatever in a one-line text would read as a part of the prompt or as a control token."""
        return _markers(self.example + self.separator, control_tokens).sub(_broken_up, text)

    def _opening(self, block: Block) -> str:
        if block.number is None:
            return ""
        lines = (_filled(self.heading, number=block.number, name=block.name), block.instruction)
        return "".join(f"{line}\n" for line in lines if line)

    def messages(self, blocks: Sequence[Block], asked: Block, text: str) -> tuple[Message, ...]:
        """Returns the blocks, then `asked` with the query as its last example. Empty blocks are left out."""
        messages = [Message("system", self.system)] if self.system else []
        pending = self.preamble + self.separator if self.preamble else ""
        for block in (*(block for block in blocks if block.examples), asked):
            pending += self._opening(block)
            for example in block.examples:
                if self.chat_turns:
                    question = pending + _filled(self._question, text=example.text)
                    messages += [Message("user", question), Message("assistant", example.label)]
                    pending = ""
                else:
                    pending += _filled(self.example, **example._asdict()) + self.separator
        return (*messages, Message("user", pending + _filled(self._question, text=text)))


@functools.lru_cache(maxsize=8)
def _markers(pattern: str, control_tokens: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the signs that structure a prompt. Plain words are left alone: on one line they forge nothing."""
    literals = [line.strip() for piece in _FIELD.split(pattern)[::2] for line in piece.splitlines()]
    is_one_line = "\n" not in pattern
    signs = {word for word in literals if re.search(r"[^\w\s]", word) and (len(word) > 1 or is_one_line)}
    longest_first = sorted({*signs, *filter(str.strip, control_tokens)}, key=len, reverse=True)
    # Inside a word, as in "context:", a marker is only text.
    escaped = [rf"{re.escape(word)}|(?<![a-zA-Z])(?i:{re.escape(word)})" for word in longest_first]
    return re.compile("|".join([*escaped, _CONTROL_TOKENS]))


def _broken_up(found: re.Match[str]) -> str:
    sign = found[0]
    return " " if len(sign) == 1 else f"{sign[:-1]} -" if sign.endswith(":") else f"{sign[0]} {sign[1:]}"


def plain_text(messages: Sequence[Message]) -> str:
    """Returns a prompt without a chat template: the system message, if any, heads the text."""
    return "\n\n".join(message.content for message in messages)
