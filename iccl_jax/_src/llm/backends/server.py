"""A model behind an OpenAI-compatible server."""

import concurrent.futures
import json
import math
import os
from collections.abc import Iterator
from typing import Any

import openai

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.backends.backend import Answer, Request, first_line
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

_CANNOT_SCORE = "The server cannot score labels: {}. Use --scoring=generation, or a server such as vLLM."
_NO_KEY = "no-key-was-set"


class ServerModel:
    def __init__(self, settings: LLMSettings, runtime: LLMRuntime, *, is_chat: bool) -> None:
        if is_chat and "likelihood" in settings.scoring:
            raise InputError(_CANNOT_SCORE.format("the chat endpoint gives no probabilities for a given answer"))
        self._settings, self._concurrency, self._is_chat = settings, runtime.concurrency, is_chat
        if not os.environ.get("OPENAI_API_KEY", "").isascii():
            raise InputError("OPENAI_API_KEY holds characters that no key has, such as curly quotes. Set it again.")
        self._client = openai.OpenAI(
            base_url=settings.server,
            api_key=os.environ.get("OPENAI_API_KEY", "").strip() or _NO_KEY,
            timeout=runtime.timeout,
            max_retries=runtime.retries,
        )

    def _ask(self, prompt: str, **options: Any) -> Any:
        # Without frequency_penalty, `transformers serve` applies the model's own repetition penalty.
        options |= {"model": self._settings.model, "temperature": 0, "frequency_penalty": 0}
        if self._is_chat:
            reply: Any = self._client.chat.completions.create(messages=json.loads(prompt), **options)
        else:
            reply = self._client.completions.create(prompt=prompt, **options)
        if not getattr(reply, "choices", None):
            raise openai.OpenAIError(f"the reply holds no answer: {reply!s:.200}")
        return reply.choices[0]

    def _score(self, prompt: str, candidate: str) -> float:
        try:
            found = self._ask(prompt + candidate, max_tokens=1, echo=True, logprobs=1).logprobs
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            # If the prompt itself is what the server refuses, this raises its own error.
            self._ask(prompt + candidate, max_tokens=1)
            raise InputError(_CANNOT_SCORE.format(self._without_key(error))) from None
        tokens, values = getattr(found, "tokens", None) or [], getattr(found, "token_logprobs", None) or []
        # Counted from the end, since servers differ on whether offsets count a start token. One new token may follow.
        for stop in (len(tokens) - 1, len(tokens)):
            for start in range(stop - 1, max(0, stop - 4 * len(candidate) - 1), -1):
                before, text = "".join(tokens[:start]), "".join(tokens[start:stop])
                if text == candidate and before.endswith(prompt[-1]) and len(values) == len(tokens):
                    total = sum(math.nan if value is None else value for value in values[start:stop])
                    if math.isfinite(total):
                        return total
        raise InputError(_CANNOT_SCORE.format(f"it did not echo the tokens of {candidate!r} with log-probabilities"))

    def _answer(self, prompt: str, request: Request) -> Answer:
        scores = {candidate: self._score(prompt, candidate) for candidate in request.candidates} or None
        if not request.generate:
            return Answer(scores)
        choice = self._ask(prompt, max_tokens=self._settings.max_new_tokens)
        text = getattr(choice.message, "content", None) if self._is_chat else choice.text
        cut_off = choice.finish_reason == "length"
        if choice.finish_reason in ("content_filter", "error", "abort") or (text is None and not cut_off):
            raise openai.OpenAIError(f"it gave no text, with the finish_reason {choice.finish_reason}")
        line = first_line(text or "") if self._settings.stop_at_line_break else None
        return Answer(scores, line or text or "", cut_off and line is None)

    def _without_key(self, error: Exception) -> str:
        return str(error).replace(self._client.api_key, "[key]")[:400].rstrip(".")

    def answer(self, request: Request) -> Iterator[tuple[str, Answer]]:
        """After a failure nothing new is sent, but the answers that are under way are still delivered."""
        pool, failure = concurrent.futures.ThreadPoolExecutor(self._concurrency), None
        waiting = list(reversed(request.prompts))
        running: dict[concurrent.futures.Future, str] = {}
        try:
            while running or (waiting and not failure):
                while waiting and not failure and len(running) < self._concurrency:
                    running[pool.submit(self._answer, waiting[-1], request)] = waiting[-1]
                    waiting.pop()
                for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                    prompt, failure = running.pop(future), failure or future.exception()
                    if future.exception() is None:
                        yield prompt, future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if isinstance(failure, openai.OpenAIError | json.JSONDecodeError):
            raise InputError(
                f"A request to {self._settings.server} failed: {self._without_key(failure)}. The answers so far are "
                "kept; mend the cause and run the command again. The key is read from OPENAI_API_KEY."
            ) from None
        if failure:
            raise failure
