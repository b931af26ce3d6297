"""A model behind an OpenAI-compatible server."""

import concurrent.futures
import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import openai

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.backends.backend import Answer, Encoder, Request
from iccl_jax._src.llm.backends.client import REFUSALS, Client, used_tokens
from iccl_jax._src.llm.backends.prompt_guard import RAISE_CONTEXT, PromptGuard
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

_CANNOT_SCORE = "The server cannot score labels: {}. Use --scoring=generation, or a server such as vLLM."
_OVERFLOW = re.compile(r"context|kv.cache|memory slot", re.IGNORECASE)


class _Echo(NamedTuple):
    """A text's tokens as the server spells them, without any that it generated, and their log-probabilities."""

    tokens: list[str]
    values: list[float]
    prompt_tokens: int | None


def _is_overflow(error: BaseException | None) -> bool:
    return isinstance(error, openai.APIStatusError) and bool(_OVERFLOW.search(str(error)))


def _candidate_score(prompt: str, candidate: str, whole: _Echo, bare: Callable[[], _Echo]) -> float:
    """Returns NaN if the echo does not hold the candidate."""
    # Counted from the end, since servers differ on whether they echo a start token.
    for start in range(len(whole.tokens) - 1, max(0, len(whole.tokens) - 4 * len(candidate) - 1), -1):
        if "".join(whole.tokens[start:]) == candidate and "".join(whole.tokens[:start]).endswith(prompt[-1]):
            return sum(whole.values[start:])
    # SentencePiece's tokens, and parts of a character, do not add up to the text. The prompt's own echo shows the cut.
    pairs = enumerate(zip(whole.tokens, bare().tokens, strict=False))
    start = next((index for index, (one, other) in pairs if one != other), len(bare().tokens))
    return sum(whole.values[start:]) - sum(bare().values[start:]) if 0 < start < len(whole.tokens) else math.nan


class ServerModel:
    def __init__(self, settings: LLMSettings, runtime: LLMRuntime, encoder: Encoder) -> None:
        self._settings, self._concurrency, self._is_chat = settings, runtime.concurrency, encoder.is_chat
        self._client = Client(settings, runtime, is_chat=encoder.is_chat)
        self._guard = PromptGuard(self._count, encoder, accepts_wrapping=settings.accept_chat_wrapping)

    @property
    def served_model(self) -> str | None:
        return self._client.served_model

    @property
    def caveats(self) -> list[str]:
        return [*self._guard.caveats, *self._client.caveats()]

    def _count(self, prompt: str) -> int | None:
        # Some reasoning models refuse a limit of one token.
        for max_tokens in (1, self._settings.max_new_tokens):
            with contextlib.suppress(*REFUSALS):
                return used_tokens(self._client.ask(prompt, max_tokens))
        return None

    def _ask(self, prompt: str, max_tokens: int, **options: Any) -> Any:
        reply = self._client.ask(prompt, max_tokens, **options)
        self._guard.check(prompt, used_tokens(reply))
        return reply

    def _echo(self, text: str) -> _Echo:
        if self._is_chat:
            raise InputError(_CANNOT_SCORE.format("the chat endpoint gives no probabilities for a given answer"))
        try:
            reply = self._ask(text, 1, echo=True, logprobs=1)
        except (*REFUSALS, openai.InternalServerError) as error:
            if _is_overflow(error) or (error.status_code >= 500 and "echo" not in str(error)):
                raise
            # If the prompt itself is what the server refuses, this raises its own error.
            self._ask(text, 1)
            raise InputError(_CANNOT_SCORE.format(self._client.without_key(error))) from None
        found = reply.choices[0].logprobs
        tokens, values = (getattr(found, name, None) or [] for name in ("tokens", "token_logprobs"))
        written = getattr(getattr(reply, "usage", None), "completion_tokens", None)
        written = int(not "".join(tokens).endswith(text[-16:])) if written is None else written
        count = max(len(tokens) - written, 0) if len(values) == len(tokens) else 0
        return _Echo(
            tokens[:count], [math.nan if value is None else value for value in values[:count]], used_tokens(reply)
        )

    def _answer(self, prompt: str, request: Request) -> Answer:
        scores, prompt_tokens, bare = {}, None, functools.cache(lambda: self._echo(prompt))
        for candidate in request.candidates_of(prompt):
            whole = self._echo(prompt + candidate)
            scores[candidate] = _candidate_score(prompt, candidate, whole, bare)
            if not math.isfinite(scores[candidate]):
                raise InputError(_CANNOT_SCORE.format(f"it did not echo {candidate!r} with log-probabilities"))
            prompt_tokens = whole.prompt_tokens and min(whole.prompt_tokens - 1, prompt_tokens or whole.prompt_tokens)
        if not request.generate:
            return Answer(scores, prompt_tokens=prompt_tokens)
        reply = self._ask(prompt, self._settings.max_new_tokens)
        choice = reply.choices[0]
        text = getattr(choice.message, "content", None) if self._is_chat else choice.text
        cut_off = choice.finish_reason == "length"
        if choice.finish_reason in ("content_filter", "error", "abort") or (text is None and not cut_off):
            raise openai.OpenAIError(f"it gave no text, with the finish_reason {choice.finish_reason}")
        ended = request.stops.ended(text or "")
        return Answer(scores or None, ended or text or "", cut_off and ended is None, used_tokens(reply))

    def _go_on_with_fewer(self, at_once: int) -> None:
        if self._concurrency > at_once // 2:
            self._concurrency = at_once // 2
            note(f"Parallel requests overflow the server's shared context. Going on with {self._concurrency} at once.")

    def answer(self, request: Request) -> Iterator[tuple[str, Answer]]:
        """After a failure nothing new is sent, but the answers that are under way are still delivered."""
        pool, failure = concurrent.futures.ThreadPoolExecutor(self._concurrency), None
        # The longest goes first, and the very first goes alone, so that a refusal comes before the rest is sent.
        waiting = sorted(request.prompts, key=lambda prompt: len(prompt.encode()))
        running: dict[concurrent.futures.Future, tuple[str, int]] = {}
        try:
            while running or (waiting and not failure):
                at_once = self._concurrency if self.served_model else 1
                while waiting and not failure and len(running) < at_once:
                    prompt = waiting.pop()
                    running[pool.submit(self._answer, prompt, request)] = prompt, at_once
                for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                    (prompt, sent_among), error = running.pop(future), future.exception()
                    if error is None:
                        yield prompt, future.result()
                    elif _is_overflow(error) and sent_among > 1:
                        self._go_on_with_fewer(sent_among)
                        waiting.append(prompt)
                    else:
                        failure = failure or error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if isinstance(failure, openai.OpenAIError | json.JSONDecodeError):
            remedy = RAISE_CONTEXT if _is_overflow(failure) else "Mend the cause; the key is read from OPENAI_API_KEY"
            raise InputError(
                f"A request to {self._settings.server} failed: {self._client.without_key(failure)}. {remedy}. The "
                "answers so far are kept, and the same command goes on from there."
            ) from None
        if failure:
            raise failure
