"""What every way of running a language model offers, and how prompts become strings and tokens."""

import dataclasses
import datetime
import json
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.llm.data.template import Message, plain_text

# Some chat templates print the date, which must not change a run's prompts from one day to the next.
_TODAY = datetime.date(2026, 1, 1)
_LINE_AFTER_TEXT = re.compile(r"\s*\S[^\n]*(?=\n)")


@dataclasses.dataclass(frozen=True)
class Request:
    """Prompts that begin alike: score `candidates` after each, if there are any, and generate if asked to."""

    prompts: Sequence[str]
    candidates: Sequence[str]
    generate: bool


@dataclasses.dataclass(frozen=True)
class Answer:
    """`scores` are summed log-probabilities, and `cut_off` says that the token limit ended `output`."""

    scores: dict[str, float] | None = None
    output: str | None = None
    cut_off: bool = False


class Backend(typing.Protocol):
    def answer(self, request: Request) -> Iterator[tuple[str, Answer]]:
        """Yields each prompt with its answer, in any order. A failure raises, and is never an answer."""


def first_line(text: str) -> str | None:
    """Returns the text up to the first line break after some of it, or None if there is no such break."""
    found = _LINE_AFTER_TEXT.match(text)
    return found[0] if found else None


def pretrained(kind: str, name: str, **options: Any) -> Any:
    """Loads a part of a Hugging Face model, such as its `AutoTokenizer`."""
    transformers = optional_module("transformers", "llm")
    try:
        return getattr(transformers, kind).from_pretrained(
            Path(name).expanduser() if name[0] == "~" else name, **options
        )
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Cannot load {name}: {cause:.400} Give --model a hub name or a model's folder.") from error


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns messages into the string that a model gets. Only a server may come without a tokenizer."""

    tokenizer: Any
    is_chat: bool
    is_remote: bool

    @property
    def unit(self) -> str:
        return "characters" if self.tokenizer is None else "tokens"

    @property
    def control_tokens(self) -> tuple[str, ...]:
        if self.tokenizer is None:
            return ()
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return tuple(sorted({*self.tokenizer.all_special_tokens, *added}))

    def prompt(self, messages: Sequence[Message]) -> str:
        """A chat server applies its own template, so its prompt is the messages as JSON."""
        if not self.is_chat:
            return plain_text(messages)
        chat = [message._asdict() for message in messages]
        return json.dumps(chat, ensure_ascii=False) if self.is_remote else self._templated(chat)

    def _templated(self, chat: Any) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("This model has no chat template. Drop --chat_template and chat_turns.")
        try:
            return self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, strftime_now=_TODAY.strftime
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses the prompt: {error}. Change [prompt].") from error

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        # A chat template writes its own special tokens.
        return self.tokenizer(list(texts), add_special_tokens=not self.is_chat, verbose=False)["input_ids"]

    def length(self, text: str) -> int:
        return len(text) if self.tokenizer is None else len(self.tokens([text])[0])

    def prompt_lengths(self, prompts: Sequence[str]) -> list[int]:
        if self.tokenizer is None:
            return list(map(len, prompts))
        is_json = self.is_chat and self.is_remote
        return list(map(len, self.tokens([self._templated(json.loads(p)) if is_json else p for p in prompts])))
