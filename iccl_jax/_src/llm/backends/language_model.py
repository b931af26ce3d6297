"""What every way of running a language model offers."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.backends.formats import PromptFormat
from iccl_jax._src.llm.replies import Answer, Generated, Request, Stops
from iccl_jax._src.llm.settings import LLMRuntime, LLMSettings

NO_CHAT_TEMPLATE = (
    "This model looks instruction-tuned, but runs without its chat template, as in the paper. If "
    "you will use it in a chat, give `chat_template`."
)


class LanguageModel(abc.ABC):
    """A model that scores, generates and counts tokens.

    A back end implements `score`, `generate` and `_prompt_format`, and has a line in `registry.py`.
    It loads no weights and contacts nobody until it is asked, so that a dry run is cheap. Whatever
    fails raises an `InputError`, and is never an answer.

    Attributes:
        format: Turns messages into this model's prompts.
        scores_any_text: Whether `score` is sure to work, even where the user did not ask for it.
    """

    scores_any_text = False

    def __init__(self, settings: LLMSettings, runtime: LLMRuntime, *, is_chat: bool) -> None:
        self.settings = settings
        self.runtime = runtime
        self.format = self._prompt_format(is_chat)
        if settings.context_tokens and self.format.tokenizer is None:
            raise InputError("`context_tokens` needs `tokenizer`, to count the model's tokens.")

    @abc.abstractmethod
    def _prompt_format(self, is_chat: bool) -> PromptFormat: ...

    @abc.abstractmethod
    def score(self, prompt: str, candidates: Sequence[str]) -> dict[str, float]:
        """Returns each candidate's log-probability as the prompt's continuation."""

    @abc.abstractmethod
    def generate(self, prompt: str, stops: Stops) -> Generated:
        """Continues the prompt greedily."""

    def count_tokens(self, prompts: Sequence[str]) -> list[int]:
        """Returns each prompt's length, in the unit of `format`."""
        return self.format.prompt_lengths(prompts)

    @property
    def name(self) -> str | None:
        """What the model calls itself. None if that is not known before it has answered."""
        return self.settings.model

    @property
    def context_tokens(self) -> int | None:
        return self.settings.context_tokens or getattr(
            self.format.config, "max_position_embeddings", None
        )

    def identity(self) -> dict[str, Any]:
        """Returns what tells this model from another. None is for what cannot be found out now."""
        return {
            "model": self.settings.model,
            "dtype": self.settings.dtype,
            "model_fingerprint": None,
        }

    def warnings(self, *, scores_labels: bool) -> Iterator[str]:
        """Yields what a user should know before the run."""
        if getattr(self.format.tokenizer, "chat_template", None) and not self.format.is_chat:
            yield NO_CHAT_TEMPLATE

    def caveats(self) -> Iterator[str]:
        """Yields what readers of the results should know, as far as the answers have shown it."""
        yield from ()

    def times_sent(self, request: Request) -> int:
        """Returns how often the model has to read the request's prompt."""
        return len(request.candidates) + (request.stops is not None)

    def remarks_on_cost(self) -> Iterator[str]:
        """Yields what a dry run's totals leave out."""
        yield from ()

    def answer_one(self, request: Request) -> Answer:
        scores = self.score(request.prompt, request.candidates) if request.candidates else {}
        generated = self.generate(request.prompt, request.stops) if request.stops else None
        return Answer(scores, generated)

    def answer(self, batches: Iterable[Sequence[Request]]) -> Iterator[tuple[Request, Answer]]:
        """Yields each request with its answer, in any order.

        A batch's prompts begin alike, and have the same stops. A back end that can share that work,
        or do several requests at once, overrides this.
        """
        for batch in batches:
            for request in batch:
                yield request, self.answer_one(request)
