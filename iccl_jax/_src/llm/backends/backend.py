"""What every way of running a language model offers, and how prompts become strings and tokens."""

import dataclasses
import datetime
import functools
import json
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.llm.data.template import Message, plain_text
from iccl_jax._src.llm.replies import Stops

# Some chat templates print the date, which must not change a run's prompts from one day to the next.
_TODAY = datetime.date(2026, 1, 1)
_ANSWER = "\u2063answer\u2063"


@dataclasses.dataclass(frozen=True)
class Request:
    """Prompts that begin alike: score `candidates` after each, if there are any, and generate if asked to.

    `own_candidates` holds a prompt's own in their place.
    """

    prompts: Sequence[str]
    candidates: Sequence[str]
    generate: bool
    stops: Stops = dataclasses.field(default_factory=Stops)
    own_candidates: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def candidates_of(self, prompt: str) -> Sequence[str]:
        return self.own_candidates.get(prompt, self.candidates)


@dataclasses.dataclass(frozen=True)
class Answer:
    """`scores` are summed log-probabilities, and `cut_off` says that the token limit ended `output`."""

    scores: dict[str, float] | None = None
    output: str | None = None
    cut_off: bool = False
    prompt_tokens: int | None = None


class Backend(typing.Protocol):
    @property
    def served_model(self) -> str | None:
        """What a server calls its model, once it has answered. None for a local one."""

    @property
    def caveats(self) -> Sequence[str]:
        """What readers of the results should know about how the model was run."""

    def answer(self, request: Request) -> Iterator[tuple[str, Answer]]:
        """Yields each prompt with its answer, in any order. A failure raises, and is never an answer."""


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

    @functools.cached_property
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

    def _templated(self, chat: Any, *, is_open: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise InputError("This model has no chat template. Drop --chat_template and chat_turns.")
        try:
            text = self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=is_open, enable_thinking=False, strftime_now=_TODAY.strftime
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses the prompt: {error}. Change [prompt].") from error
        # Some templates open the thinking whatever they are told. Closed at once, it is switched off all the same.
        return f"{text}\n</think>\n\n" if text.rstrip().endswith("<think>") else text

    def around_answer(self) -> tuple[str, str]:
        """Returns what a local chat template puts between a prompt and its answer, and after that answer."""
        if not self.is_chat or self.is_remote:
            return "", ""
        question = [{"role": "user", "content": "question"}]
        prompt = self._templated(question)
        whole = self._templated([*question, {"role": "assistant", "content": _ANSWER}], is_open=False)
        before, _, after = whole.partition(_ANSWER)
        return before[len(prompt) :] if before.startswith(prompt) else "", after

    def first_token(self, text: str) -> str:
        """Returns the start of `text` that makes one token after a prompt, or all of it where that is not known."""
        if self.tokenizer is None or not self.tokenizer.is_fast:
            return text
        spans = self.tokenizer(f":{text}", add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        return next((text[: end - 1] for _, end in spans if text[: max(end - 1, 0)].strip()), text)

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
