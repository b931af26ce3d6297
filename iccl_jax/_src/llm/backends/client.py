"""Requests to an OpenAI-compatible server, with the parameters that this server takes."""

import json
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import openai

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

_NO_KEY = "no-key-was-set"
# Without frequency_penalty, `transformers serve` applies the model's own repetition penalty.
_GREEDY = {"temperature": 0, "frequency_penalty": 0}
# The names under which vLLM and llama.cpp take that penalty, and the switches for thinking. Other servers refuse them.
_NO_PENALTY = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none"}
_NOT_STANDARD = {*_NO_PENALTY, *_NO_THINKING}
REFUSALS = (openai.BadRequestError, openai.UnprocessableEntityError)


class Client:
    """`served_model` is what the server calls its model, once it has answered."""

    def __init__(self, settings: LLMSettings, runtime: LLMRuntime, *, is_chat: bool) -> None:
        if not os.environ.get("OPENAI_API_KEY", "").isascii():
            raise InputError("OPENAI_API_KEY holds characters that no key has, such as curly quotes. Set it again.")
        self._openai = openai.OpenAI(
            base_url=settings.server,
            api_key=os.environ.get("OPENAI_API_KEY", "").strip() or _NO_KEY,
            timeout=runtime.timeout,
            max_retries=runtime.retries,
        )
        self._is_chat, self._lock, self._limit_name = is_chat, threading.Lock(), "max_tokens"
        self._parameters: dict[str, Any] = _GREEDY | _NO_PENALTY | (_NO_THINKING if is_chat else {})
        self._model, self._listed_as = self._chosen_model(settings)
        self.served_model: str | None = None
        self._is_ollama = False

    def caveats(self) -> Iterator[str]:
        """Yields each way in which this server may not decode greedily."""
        if "temperature" not in self._parameters:
            yield "The server refuses the temperature 0, so its answers are sampled, and a second run would differ."
        if self._is_ollama:
            yield "No request can switch off Ollama's repetition penalty. Set repeat_penalty to 1 in the Modelfile."

    def without_key(self, error: BaseException) -> str:
        return str(error).replace(self._openai.api_key, "[key]")[:400].rstrip(".")

    def _chosen_model(self, settings: LLMSettings) -> tuple[str, str]:
        """Returns the name to ask for, and what to call the model if the server only repeats that name."""
        try:
            listed = [model.id for model in self._openai.with_options(max_retries=0).models.list().data or ()]
        except (openai.OpenAIError, AttributeError, ValueError):
            listed = []  # Not every server has that list.
        if settings.model in listed:
            return settings.model, settings.model
        if settings.names_model:
            # llama.cpp answers with its one model, whatever is asked for.
            return settings.model, listed[0] if len(listed) == 1 else settings.model
        if len(listed) > 1:
            raise InputError(f"The server has several models: {', '.join(listed):.400}. Choose one with --model.")
        return (listed[0], listed[0]) if listed else (settings.model, "the server's unnamed model")

    def _adapted(self, message: str, sent: dict[str, Any]) -> bool:
        """Gives up a parameter that a refusal names, and returns whether there was one."""
        # A refusal may quote the whole request, so the standard parameters go only if they are called unsupported.
        named = [name for name in _NOT_STANDARD if name in sent and name in message]
        if not named and re.search("unsupported|not support", message, re.IGNORECASE):
            if "max_tokens" in sent and "max_tokens" in message and self._is_chat:
                self._limit_name = "max_completion_tokens"
                return True
            named = [name for name in _GREEDY if name in sent and name in message]
        self._parameters = {name: value for name, value in self._parameters.items() if name not in named}
        return bool(named)

    def _note_model(self, reply: Any) -> None:
        said = getattr(reply, "model", None)
        name = self._listed_as if said in (None, "", self._model) else str(said)
        if self.served_model not in (None, name):
            raise InputError(f"The server changed its model from {self.served_model} to {name}. Restore the first.")
        self.served_model, self._is_ollama = name, getattr(reply, "system_fingerprint", None) == "fp_ollama"

    def _send(self, prompt: str, body: dict[str, Any]) -> Any:
        if self._is_chat:
            return self._openai.chat.completions.create(model=self._model, messages=json.loads(prompt), extra_body=body)
        return self._openai.completions.create(model=self._model, prompt=prompt, extra_body=body)

    def _negotiated(self, prompt: str, max_tokens: int, options: dict[str, Any]) -> Any:
        while True:
            body = self._parameters | options | {self._limit_name: max_tokens}
            try:
                return self._send(prompt, body)
            except REFUSALS as error:
                with self._lock:
                    if self._adapted(str(error), body):
                        continue
                if not body.keys() & _NOT_STANDARD:
                    raise
            # A refusal may name no parameter. If the standard ones alone work, the others were its cause.
            reply = self._send(prompt, {name: value for name, value in body.items() if name not in _NOT_STANDARD})
            self._parameters = {name: value for name, value in self._parameters.items() if name not in _NOT_STANDARD}
            return reply

    def ask(self, prompt: str, max_tokens: int, **options: Any) -> Any:
        """Returns a reply that has at least one choice. A chat's prompt is its messages as JSON."""
        reply = self._negotiated(prompt, max_tokens, options)
        if not getattr(reply, "choices", None):
            raise openai.OpenAIError(f"the reply holds no answer: {reply!s:.200}")
        self._note_model(reply)
        return reply


def used_tokens(reply: Any, kind: str = "prompt_tokens") -> int | None:
    """Some servers report no usage, or a 0 in its place."""
    return getattr(getattr(reply, "usage", None), kind, None) or None
