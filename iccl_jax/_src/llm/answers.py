"""Every answer so far, so that the model is asked only what is new."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm import journal
from iccl_jax._src.llm.backends.language_model import LanguageModel
from iccl_jax._src.llm.experiment import digest
from iccl_jax._src.llm.replies import Answer, Generated, Request

Receiver = Callable[[Answer], None]


def _require_reply(prompt: str, generated: Generated | None, *, is_chat: bool) -> None:
    """An empty reply says nothing about the task, so it must not count as a wrong answer."""
    if generated is None or not generated.is_empty:
        return
    if generated.cut_off:
        cause = (
            f"was cut off at {generated.stops.max_new_tokens} tokens before any answer, as when a "
            "model thinks first"
        )
        remedy = "Raise `max_new_tokens`"
    else:
        cause = "is empty"
        remedy = (
            "Give the task an instruction"
            if is_chat
            else "If the model is tuned for chats, give `chat_template`"
        )
        remedy += ", or for labels `scoring=likelihood`"
    raise InputError(
        f"The reply to the prompt that ends with {prompt[-80:]!r} {cause}. {remedy}. The answers "
        "so far are kept."
    )


class AnswerCache:
    """An answer belongs to its prompt. `after_answer` follows each new one, and may refuse it."""

    def __init__(
        self,
        model: LanguageModel,
        records: Iterable[journal.Record],
        after_answer: Callable[[], None],
    ) -> None:
        self._model = model
        self._after_answer = after_answer
        self._scores: dict[bytes, dict[str, float]] = {}
        self._generated: dict[bytes, list[Generated]] = {}
        self._prompt_tokens: dict[bytes, int | None] = {}
        for record in records:
            self._learn(record["prompt"], journal.answer_in(record))

    def __len__(self) -> int:
        return len(self._prompt_tokens)

    def _learn(self, prompt: str, answer: Answer) -> None:
        key = digest(prompt)
        self._prompt_tokens[key] = answer.prompt_tokens or self._prompt_tokens.get(key)
        if answer.scores:
            self._scores[key] = self._scores.get(key, {}) | dict(answer.scores)
        if answer.generated and answer.generated not in self._generated.setdefault(key, []):
            self._generated[key].append(answer.generated)

    def known(self, request: Request) -> Answer:
        """Returns as much of the answer as is known."""
        key = digest(request.prompt)
        serving = (
            one
            for one in self._generated.get(key, ())
            if request.stops and one.serves(request.stops)
        )
        return Answer(self._scores.get(key, {}), next(serving, None), self._prompt_tokens.get(key))

    def missing(self, request: Request) -> Request | None:
        """Returns the part of a request that has no answer yet."""
        known = self.known(request)
        candidates = tuple(
            candidate for candidate in request.candidates if candidate not in known.scores
        )
        stops = None if known.generated else request.stops
        return Request(request.prompt, candidates, stops) if candidates or stops else None

    def ask(self, batches: Iterable[Iterable[tuple[Request, Receiver]]]) -> None:
        """Hands each request's answer to its receiver. A batch's prompts should begin alike."""
        waiting: dict[Request, list[tuple[Request, Receiver]]] = {}

        def new_batches() -> Iterator[Sequence[Request]]:
            for batch in batches:
                by_stops = collections.defaultdict(list)
                for request, receive in batch:
                    missing = self.missing(request)
                    if missing is None:
                        receive(self.known(request))
                        continue
                    if missing not in waiting:
                        by_stops[missing.stops].append(missing)
                    waiting.setdefault(missing, []).append((request, receive))
                yield from by_stops.values()

        for asked, answer in self._model.answer(new_batches()):
            self._after_answer()
            _require_reply(asked.prompt, answer.generated, is_chat=self._model.format.is_chat)
            self._learn(asked.prompt, answer)
            for request, receive in waiting.pop(asked):
                receive(self.known(request))
