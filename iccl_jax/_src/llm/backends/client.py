"""Requests to an OpenAI-compatible server, with the parameters that this server takes."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import openai

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings, named_model

_NO_KEY = "no-key-was-set"
_GREEDY = {
    "temperature": 0,
    # Without it, `transformers serve` applies the model's own repetition penalty.
    "frequency_penalty": 0,
    # vLLM's name for that penalty, and llama.cpp's.
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,
}
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}
_OVERFLOW = re.compile(r"context|kv.cache|memory slot", re.IGNORECASE)
REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError)


def is_overflow(error: BaseException | None) -> bool:
    return isinstance(error, openai.APIStatusError) and bool(_OVERFLOW.search(str(error)))


def used_tokens(reply: Any) -> int | None:
    """Some servers report no usage, or a 0 in its place."""
    return getattr(getattr(reply, "usage", None), "prompt_tokens", None) or None


class Client:
    """The first request must go alone, since it finds out what the server takes.

    Attributes:
        served_model: What the server calls its model, once it has answered.
    """

    def __init__(self, settings: LLMSettings, runtime: LLMRuntime, *, is_chat: bool) -> None:
        if not os.environ.get("OPENAI_API_KEY", "").isascii():
            raise InputError(
                "OPENAI_API_KEY holds characters that no key has, such as curly quotes. Set it "
                "again."
            )
        self._openai = openai.OpenAI(
            base_url=settings.server,
            api_key=os.environ.get("OPENAI_API_KEY", "").strip() or _NO_KEY,
            timeout=runtime.timeout,
            max_retries=runtime.retries,
        )
        self._settings = settings
        self._is_chat = is_chat
        self._limit_name = "max_tokens"
        self._parameters: dict[str, Any] = _GREEDY | (_NO_THINKING if is_chat else {})
        self._refused: list[str] = []
        self._is_ollama = False
        self.served_model: str | None = None

    def caveats(self) -> Iterator[str]:
        """Yields each way in which this server may not decode greedily."""
        if self._refused:
            yield f"The server refuses {', '.join(self._refused)}, so its own default holds there."
        if "temperature" in self._refused:
            yield (
                "Without the temperature 0 its answers are sampled, and a second run would differ."
            )
        if self._is_ollama:
            yield (
                "No request can switch off Ollama's repetition penalty. Set repeat_penalty to 1 "
                "in the Modelfile."
            )

    def without_key(self, error: BaseException) -> str:
        return str(error).replace(self._openai.api_key, "[key]")[:400].rstrip(".")

    @functools.cached_property
    def listed_model(self) -> str | None:
        """The model in the server's list that will answer. Not every server has such a list."""
        try:
            listed = [
                model.id
                for model in self._openai.with_options(max_retries=0).models.list().data or ()
            ]
        except (openai.OpenAIError, AttributeError, ValueError):
            return None
        if self._settings.model in listed:
            return self._settings.model
        if len(listed) > 1 and named_model(self._settings) is None:
            raise InputError(
                f"The server has several models: {', '.join(listed):.400}. Choose one with `model`."
            )
        # llama.cpp answers with its one model, whatever is asked for.
        return listed[0] if len(listed) == 1 else None

    @property
    def _asked_model(self) -> str:
        return named_model(self._settings) or self.listed_model or self._settings.model

    def _note_model(self, reply: Any) -> None:
        said = getattr(reply, "model", None)
        known_as = self.listed_model or named_model(self._settings) or "the server's unnamed model"
        name = known_as if said in (None, "", self._asked_model) else str(said)
        if self.served_model not in (None, name):
            raise InputError(
                f"The server changed its model from {self.served_model} to {name}. Restore the "
                "first."
            )
        self.served_model = name
        self._is_ollama = getattr(reply, "system_fingerprint", None) == "fp_ollama"

    def _send(self, prompt: str, max_tokens: int, parameters: Mapping[str, Any]) -> Any:
        body = {**parameters, self._limit_name: max_tokens}
        if self._is_chat:
            messages = json.loads(prompt)
            return self._openai.chat.completions.create(
                model=self._asked_model, messages=messages, extra_body=body
            )
        return self._openai.completions.create(
            model=self._asked_model, prompt=prompt, extra_body=body
        )

    def _send_bare(self, prompt: str, max_tokens: int, options: Mapping[str, Any]) -> Any:
        """Leaves out all that is optional. Reasoning models have another name for the limit."""
        try:
            return self._send(prompt, max_tokens, options)
        except REFUSALS as error:
            if not (self._is_chat and "max_completion_tokens" in str(error)):
                raise
        self._limit_name = "max_completion_tokens"
        return self._send(prompt, max_tokens, options)

    def _negotiate(self, prompt: str, max_tokens: int, options: Mapping[str, Any]) -> Any:
        """Tries the optional parameters one by one, as a refusal may name none of them, or all."""
        reply = self._send_bare(prompt, max_tokens, options)
        taken: dict[str, Any] = {}
        for name, value in self._parameters.items():
            try:
                reply = self._send(prompt, max_tokens, {**taken, name: value, **options})
            except REFUSALS:
                self._refused.append(name)
            else:
                taken[name] = value
        self._parameters = taken
        return reply

    def ask(self, prompt: str, max_tokens: int, **options: Any) -> Any:
        """Returns a reply that has at least one choice. A chat's prompt is its messages as JSON."""
        try:
            reply = self._send(prompt, max_tokens, self._parameters | options)
        except REFUSALS:
            # Parameters that have worked once are not the cause.
            if self.served_model is not None:
                raise
            reply = self._negotiate(prompt, max_tokens, options)
        if not getattr(reply, "choices", None):
            raise openai.OpenAIError(f"the reply holds no answer: {reply!s:.200}")
        self._note_model(reply)
        return reply
