"""A model behind an OpenAI-compatible server."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import openai

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.llm.backends.client import REFUSALS, Client, is_overflow, used_tokens
from iccl_jax._src.llm.backends.formats import JsonChat, PromptFormat
from iccl_jax._src.llm.backends.language_model import NO_CHAT_TEMPLATE, LanguageModel
from iccl_jax._src.llm.backends.prompt_guard import RAISE_CONTEXT, PromptGuard
from iccl_jax._src.llm.replies import Answer, Generated, Request, Stops
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings, named_model

_CANNOT_SCORE = (
    "The server cannot score labels: {}. Use `scoring=generation`, or a server such as vLLM."
)
_TUNED_NAME = re.compile(r"instruct|chat|-it\b", re.IGNORECASE)


class _Echo(NamedTuple):
    """A text's own tokens as the server spells them, and their log-probabilities."""

    tokens: list[str]
    values: list[float]


def _candidate_score(prompt: str, candidate: str, whole: _Echo, bare: Callable[[], _Echo]) -> float:
    """Returns NaN if the echo does not hold the candidate."""
    # Counted from the end, since servers differ on whether they echo a start token.
    for start in range(
        len(whole.tokens) - 1, max(0, len(whole.tokens) - 4 * len(candidate) - 1), -1
    ):
        if "".join(whole.tokens[start:]) == candidate and "".join(whole.tokens[:start]).endswith(
            prompt[-1]
        ):
            return sum(whole.values[start:])
    # SentencePiece's tokens and bytes do not add up to the text. The bare echo shows the cut.
    pairs = enumerate(zip(whole.tokens, bare().tokens, strict=False))
    start = next((index for index, (one, other) in pairs if one != other), len(bare().tokens))
    return (
        sum(whole.values[start:]) - sum(bare().values[start:])
        if 0 < start < len(whole.tokens)
        else math.nan
    )


class ServerModel(LanguageModel):
    def __init__(self, settings: LLMSettings, runtime: LLMRuntime, *, is_chat: bool) -> None:
        super().__init__(settings, runtime, is_chat=is_chat)
        self._concurrency = runtime.concurrency
        self._client = Client(settings, runtime, is_chat=is_chat)
        self._guard = PromptGuard(
            self._count, self.format, accepts_wrapping=settings.accept_chat_wrapping
        )
        # The server's own count of each text that is under way.
        self._reported_tokens: dict[str, int | None] = {}

    def _prompt_format(self, is_chat: bool) -> PromptFormat:
        return (JsonChat if is_chat else PromptFormat).of(self.settings.tokenizer)

    @property
    def name(self) -> str | None:
        return self._client.served_model

    def identity(self) -> dict[str, Any]:
        """The server's list shows another model even where every answer is stored."""
        return super().identity() | {
            "model": named_model(self.settings),
            "model_fingerprint": self._client.listed_model,
        }

    def warnings(self, *, scores_labels: bool) -> Iterator[str]:
        yield from super().warnings(scores_labels=scores_labels)
        if self.format.is_chat and scores_labels:
            yield (
                "A server's chat endpoint cannot score labels, so a run will stop. Give "
                "`scoring=generation`."
            )
        is_only_named = self.format.tokenizer is None and not self.format.is_chat
        if is_only_named and _TUNED_NAME.search(named_model(self.settings) or ""):
            yield NO_CHAT_TEMPLATE

    def caveats(self) -> Iterator[str]:
        yield from self._guard.caveats
        yield from self._client.caveats()

    def remarks_on_cost(self) -> Iterator[str]:
        if self.format.tokenizer is None:
            yield "Give `tokenizer` to count tokens."
        yield "A few more requests check what the server takes, and that it keeps prompts whole."

    def _count(self, prompt: str) -> int | None:
        # Some reasoning models refuse a limit of one token.
        for max_tokens in (1, self.settings.max_new_tokens):
            with contextlib.suppress(*REFUSALS):
                return used_tokens(self._client.ask(prompt, max_tokens))
        return None

    def _ask(self, text: str, max_tokens: int, **options: Any) -> Any:
        reply = self._client.ask(text, max_tokens, **options)
        self._guard.check(text, used_tokens(reply))
        self._reported_tokens[text] = used_tokens(reply)
        return reply

    def _echo(self, text: str) -> _Echo:
        if self.format.is_chat:
            raise InputError(
                _CANNOT_SCORE.format("the chat endpoint gives no probabilities for a given answer")
            )
        try:
            reply = self._ask(text, 1, echo=True, logprobs=1)
        except (*REFUSALS, openai.InternalServerError) as error:
            if is_overflow(error) or (error.status_code >= 500 and "echo" not in str(error)):
                raise
            # If the prompt itself is what the server refuses, this raises its own error.
            self._ask(text, 1)
            raise InputError(_CANNOT_SCORE.format(self._client.without_key(error))) from None
        found = reply.choices[0].logprobs
        tokens = getattr(found, "tokens", None) or []
        values = getattr(found, "token_logprobs", None) or []
        written = getattr(getattr(reply, "usage", None), "completion_tokens", None)
        if written is None:
            written = int(not "".join(tokens).endswith(text[-16:]))
        count = max(len(tokens) - written, 0) if len(values) == len(tokens) else 0
        return _Echo(
            tokens[:count], [math.nan if value is None else value for value in values[:count]]
        )

    def score(self, prompt: str, candidates: Sequence[str]) -> dict[str, float]:
        bare = functools.cache(lambda: self._echo(prompt))
        scores = {}
        for candidate in candidates:
            scores[candidate] = _candidate_score(
                prompt, candidate, self._echo(prompt + candidate), bare
            )
            if not math.isfinite(scores[candidate]):
                raise InputError(
                    _CANNOT_SCORE.format(f"it did not echo {candidate!r} with log-probabilities")
                )
        return scores

    def generate(self, prompt: str, stops: Stops) -> Generated:
        choice = self._ask(prompt, stops.max_new_tokens).choices[0]
        if choice.finish_reason in ("content_filter", "error", "abort"):
            raise openai.OpenAIError(
                f"it gave no text, with the finish_reason {choice.finish_reason}"
            )
        text = getattr(choice.message, "content", None) if self.format.is_chat else choice.text
        return Generated(text or "", choice.finish_reason == "length", stops).under(stops)

    def answer_one(self, request: Request) -> Answer:
        """Adds the prompt's tokens. Where it was only sent with labels, those have at least one."""
        answer = super().answer_one(request)
        with_labels = [
            self._reported_tokens.pop(request.prompt + label, None) for label in request.candidates
        ]
        least = min((count - 1 for count in with_labels if count), default=None)
        return answer._replace(
            prompt_tokens=self._reported_tokens.pop(request.prompt, None) or least
        )

    def _go_on_with_fewer(self, at_once: int) -> None:
        if self._concurrency > at_once // 2:
            self._concurrency = at_once // 2
            note(
                "Parallel requests overflow the server's shared context. Going on with "
                f"{self._concurrency} at once."
            )

    def _explained(self, failure: BaseException) -> BaseException:
        if not isinstance(failure, openai.OpenAIError | json.JSONDecodeError):
            return failure
        remedy = (
            RAISE_CONTEXT
            if is_overflow(failure)
            else "Mend the cause; the key is read from OPENAI_API_KEY"
        )
        return InputError(
            f"A request to {self.settings.server} failed: {self._client.without_key(failure)}. "
            f"{remedy}. The answers so far are kept, and the same command goes on from there."
        )

    def answer(self, batches: Iterable[Sequence[Request]]) -> Iterator[tuple[Request, Answer]]:
        """After a failure nothing new is sent, but the answers under way are still delivered."""
        # The longest goes first, so that a refusal comes before the rest is sent.
        unsent = itertools.chain.from_iterable(
            sorted(batch, key=lambda request: -len(request.prompt.encode())) for batch in batches
        )
        again: collections.deque[Request] = collections.deque()
        running: dict[concurrent.futures.Future, tuple[Request, int]] = {}
        failure = None
        pool = concurrent.futures.ThreadPoolExecutor(self._concurrency)
        try:
            while True:
                at_once = self._concurrency if self.name else 1
                while not failure and len(running) < at_once:
                    request = again.popleft() if again else next(unsent, None)
                    if request is None:
                        break
                    running[pool.submit(self.answer_one, request)] = request, at_once
                if not running:
                    break
                for future in concurrent.futures.wait(running, return_when="FIRST_COMPLETED").done:
                    request, sent_among = running.pop(future)
                    error = future.exception()
                    if error is None:
                        yield request, future.result()
                    elif is_overflow(error) and sent_among > 1:
                        self._go_on_with_fewer(sent_among)
                        again.append(request)
                    else:
                        failure = failure or error
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise self._explained(failure) from None
