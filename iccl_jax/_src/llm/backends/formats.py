"""How messages become the string that a model gets, and how that string becomes tokens."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import jinja2

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.extras import optional_module
from iccl_jax._src.llm.data.template import Message, plain_text

# Some chat templates print the date, which must not change a run's prompts from day to day.
_TODAY = datetime.date(2026, 1, 1)
# Stands in for a text, to see what a chat template puts round it.
_MARK = "\u2063mark\u2063"


def pretrained(kind: str, name: str, **options: Any) -> Any:
    """Loads a part of a Hugging Face model, such as its `AutoTokenizer`."""
    transformers = optional_module("transformers", "llm")
    location = Path(name).expanduser() if name.startswith("~") else name
    try:
        return getattr(transformers, kind).from_pretrained(location, **options)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(
            f"Cannot load {name}: {cause:.400} Give a hub name or a model's folder."
        ) from error


@dataclasses.dataclass(frozen=True)
class PromptFormat:
    """Plain text, which the formats of chats build on.

    Attributes:
        tokenizer: Hugging Face's. Without one, lengths are counted in characters.
        config: The model's Hugging Face configuration, if it has a tokenizer.
    """

    is_chat: ClassVar[bool] = False
    tokenizer: Any = None
    config: Any = None

    @classmethod
    def of(cls, name: str | None) -> "PromptFormat":
        """Returns the format with the tokenizer of a hub name or a folder."""
        if name is None:
            return cls()
        config = pretrained("AutoConfig", name).get_text_config()
        return cls(pretrained("AutoTokenizer", name), config)

    @property
    def unit(self) -> str:
        return "characters" if self.tokenizer is None else "tokens"

    @functools.cached_property
    def control_tokens(self) -> tuple[str, ...]:
        if self.tokenizer is None:
            return ()
        added = [
            token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special
        ]
        return tuple(sorted({*self.tokenizer.all_special_tokens, *added}))

    def prompt(self, messages: Sequence[Message]) -> str:
        """Returns what is sent."""
        return plain_text(messages)

    def as_text(self, messages: Sequence[Message]) -> str:
        """Returns a prompt as one running text."""
        return self.prompt(messages)

    def beginning(self, messages: Sequence[Message]) -> str:
        """Returns that text up to the end of the last message, which a query may continue."""
        *earlier, last = messages
        return self.as_text([*earlier, Message(last.role, last.content + _MARK)]).rpartition(_MARK)[
            0
        ]

    def beginning_length(self, messages: Sequence[Message]) -> int:
        return self.length(self.beginning(messages))

    def closing(self, messages: Sequence[Message], ending: str = "") -> str:
        """Returns what becomes of a further message's `ending`, with all that follows it."""
        return self.as_text([*messages, Message("user", _MARK + ending)]).rpartition(_MARK)[2]

    @functools.cached_property
    def around_answer(self) -> tuple[str, str]:
        """What stands between a prompt and its answer, and what ends that answer."""
        return "", ""

    def first_token(self, text: str) -> str:
        """Returns the start of `text` that makes one token after a prompt, or else all of it."""
        if self.tokenizer is None or not self.tokenizer.is_fast:
            return text
        spans = self.tokenizer(f":{text}", add_special_tokens=False, return_offsets_mapping=True)[
            "offset_mapping"
        ]
        return next((text[: end - 1] for _, end in spans if text[: max(end - 1, 0)].strip()), text)

    def bare_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    @functools.cached_property
    def _start_tokens(self) -> list[int]:
        """What the tokenizer puts before a text. What it puts after one would end the prompt."""
        # Gemma is lost without its first token, which some of its tokenizers do not add.
        if "gemma" in self.config.model_type and self.tokenizer.bos_token_id is not None:
            return [self.tokenizer.bos_token_id]
        if self.is_chat:
            return []  # The template writes its own.
        whole = self.tokenizer("a")["input_ids"]
        return whole[: whole.index(self.bare_tokens(["a"])[0][0])]

    def tokens(self, prompts: Sequence[str]) -> list[list[int]]:
        start = self._start_tokens
        return [
            ids if ids[: len(start)] == start else start + ids for ids in self.bare_tokens(prompts)
        ]

    def length(self, text: str) -> int:
        return len(text) if self.tokenizer is None else len(self.tokens([text])[0])

    def prompt_lengths(self, prompts: Sequence[str]) -> list[int]:
        return list(map(len, prompts if self.tokenizer is None else self.tokens(prompts)))


def _templated(tokenizer: Any, chat: list[dict[str, str]], *, is_open: bool = True) -> str:
    if not tokenizer.chat_template:
        raise InputError("This model has no chat template. Drop `chat_template` and chat_turns.")
    try:
        text = tokenizer.apply_chat_template(
            chat,
            tokenize=False,
            add_generation_prompt=is_open,
            enable_thinking=False,
            strftime_now=_TODAY.strftime,
        )
    except jinja2.TemplateError as error:
        raise InputError(
            f"The model's chat template refuses the prompt: {error}. Change [prompt]."
        ) from error
    # Some templates open the thinking whatever they are told, so it is closed at once.
    return f"{text}\n</think>\n\n" if text.rstrip().endswith("<think>") else text


class TemplatedChat(PromptFormat):
    """A chat that we put into the model's own template."""

    is_chat = True

    def prompt(self, messages: Sequence[Message]) -> str:
        return _templated(self.tokenizer, [message._asdict() for message in messages])

    @functools.cached_property
    def around_answer(self) -> tuple[str, str]:
        question = [{"role": "user", "content": "question"}]
        prompt = _templated(self.tokenizer, question)
        whole = _templated(
            self.tokenizer, [*question, {"role": "assistant", "content": _MARK}], is_open=False
        )
        before, _, after = whole.partition(_MARK)
        # The model stops at its end-of-turn token, so it never learnt to write what follows that.
        ends = [
            after.index(token) + len(token)
            for token in self.control_tokens
            if token.strip() and token in after
        ]
        closing = after[: min(ends)] if ends else after.rstrip() or after
        return before[len(prompt) :] if before.startswith(prompt) else "", closing


class JsonChat(PromptFormat):
    """A chat as a JSON list of messages, for a back end that applies the template itself."""

    is_chat = True

    def prompt(self, messages: Sequence[Message]) -> str:
        return json.dumps([message._asdict() for message in messages], ensure_ascii=False)

    def as_text(self, messages: Sequence[Message]) -> str:
        return plain_text(messages)

    def beginning_length(self, messages: Sequence[Message]) -> int:
        """The template's tokens count too."""
        return self.prompt_lengths([self.prompt(messages)])[0]

    def prompt_lengths(self, prompts: Sequence[str]) -> list[int]:
        if self.tokenizer is not None:
            prompts = [_templated(self.tokenizer, json.loads(prompt)) for prompt in prompts]
        return super().prompt_lengths(prompts)
