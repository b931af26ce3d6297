"""What `iccl prompt` searches for."""

import dataclasses
import os
from typing import Any

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.llm.settings import SCORINGS, LLMSettings, compared_models

_OF_LLM = {field.name: field for field in dataclasses.fields(LLMSettings)}


def _as_in_llm(name: str) -> Any:
    return dataclasses.field(default=_OF_LLM[name].default, metadata=_OF_LLM[name].metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptSettings:
    """The settings of `best_prompt`. `iccl prompt --help` describes each as a flag."""

    budget_tokens: int = setting(help="The most tokens in the text that all queries share.")
    model: str = setting(
        LLMSettings.model, help="A hub name, a folder, or the model's name on `server`."
    )
    tasks: str = _as_in_llm("tasks")
    objective: str = setting(
        "mean", help="mean: the tasks' mean accuracy, weighted by any `weights`. worst: the least."
    )
    weights: tuple[float, ...] | None = setting(
        None, help="One for each task, in the file's order."
    )
    search_tokens: int | None = setting(
        None,
        help="The most tokens to send in all, counting each prompt whole. Default: what a dry run "
        "shows.",
    )
    queries: int | None = setting(
        None,
        help="Queries a task, half to search on and half to report on. Default: up to 200, and "
        "2/3 of the rows.",
    )
    scoring: str = setting(
        "likelihood", help="likelihood or generation. Free text is always generated."
    )
    rank_among: str | None = _as_in_llm("rank_among")
    chat_template: bool = _as_in_llm("chat_template")
    max_new_tokens: int = _as_in_llm("max_new_tokens")
    stop_at_line_break: bool = _as_in_llm("stop_at_line_break")
    dtype: str = _as_in_llm("dtype")
    server: str | None = _as_in_llm("server")
    tokenizer: str | None = _as_in_llm("tokenizer")
    context_tokens: int | None = _as_in_llm("context_tokens")
    accept_chat_wrapping: bool = _as_in_llm("accept_chat_wrapping")
    seed: int = setting(0, help="Seeds the queries, the examples and the search.")

    def __post_init__(self) -> None:
        for name in ("model", "tasks"):
            object.__setattr__(self, name, os.fspath(getattr(self, name)))
        checks.whole_number("`budget_tokens`", self.budget_tokens, most=10**6)
        checks.whole_number(
            "`search_tokens`", 1 if self.search_tokens is None else self.search_tokens, most=10**12
        )
        checks.whole_number("`queries`", 4 if self.queries is None else self.queries, 4)
        checks.one_of("`scoring`", self.scoring, SCORINGS)
        if (
            checks.one_of("`objective`", self.objective, ("mean", "worst")) == "worst"
            and self.weights is not None
        ):
            raise InputError("`weights` apply only to `objective=mean`.")
        if self.weights is not None:
            object.__setattr__(
                self,
                "weights",
                tuple(checks.positive_number("Each of `weights`", w) for w in self.weights),
            )
        if len(compared_models(llm_settings(self))) > 1:
            raise InputError(
                "A prompt is searched for one model at a time. Give each its own `out`."
            )


def llm_settings(settings: PromptSettings) -> LLMSettings:
    """Returns the settings of the experiment whose tasks and model a search uses."""
    shared: dict[str, Any] = {
        name: value for name, value in vars(settings).items() if name in _OF_LLM
    }
    shared |= {"scoring": (settings.scoring,), "examples": (1,)}
    return LLMSettings(**shared)
