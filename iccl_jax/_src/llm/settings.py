"""What a language-model run measures, and how it reaches the model."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.tasks.orders import ORDERS_HELP

# No user name and no query, either of which could hold a key that would then be stored.
_ADDRESS = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^\s?#]*)?")
_DEFAULT_MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
# Enough for a gate at 0.05 to rule out that a few draws lose the task altogether.
DEFAULT_DRAWS = 50
SCORINGS = ("likelihood", "generation")
RANKINGS = ("all", "own")
CONTROLS = ("same_length", "no_header", "no_demonstrations", "shuffled_labels")


def _distinct(values: Any) -> tuple:
    return (values,) if isinstance(values, str | int) else tuple(dict.fromkeys(values))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LLMSettings:
    """The settings of `evaluate_llm`. `iccl llm --help` describes each as a flag."""

    model: str = setting(
        _DEFAULT_MODEL,
        help="A hub name, a folder, or the model's name on `server`. Several, as a,b, are "
        "compared.",
    )
    tasks: str = setting(
        "iccl:demo",
        help="A TOML file, a folder of Task Haystack, iccl:demo, iccl:words or iccl:paper.",
    )
    examples: tuple[int, ...] = setting(
        (1, 3, 5, 19), help="The grid of M, the demonstrations a task."
    )
    queries: int | None = setting(
        None, help="Queries a task, as far as its rows go. Default: 200, or half its rows."
    )
    draws: int | None = setting(
        None,
        help="Independent draws of the demonstrations; at most one for each query. Default: "
        f"{DEFAULT_DRAWS}.",
    )
    scoring: tuple[str, ...] = setting(
        ("likelihood",), help="likelihood, generation, or both in one pass."
    )
    rank_among: str | None = setting(
        None,
        help="likelihood: all, if a label must beat every label in the prompt; or own, its "
        "task's. Default: all.",
    )
    controls: tuple[str, ...] = setting((), help=f"all, or some of {', '.join(CONTROLS)}.")
    control_examples: tuple[int, ...] = setting(
        (), help="The M at which controls and reminders run. Default: each."
    )
    reminders: tuple[int, ...] = setting(
        (), help="Numbers of fresh examples to put before the final query."
    )
    orders: str | None = setting(None, help=f"Compare orders of the tasks: {ORDERS_HELP}")
    chat_template: bool = setting(False, help="Put the prompt into the model's chat template.")
    max_new_tokens: int = setting(32, help="generation: the longest answer.")
    stop_at_line_break: bool = setting(
        False, help="generation: stop at the first line break after some text."
    )
    dtype: str = setting(
        "auto", help="float32, bfloat16, float16, or auto: float32 on a CPU, else the model's own."
    )
    server: str | None = setting(
        None, help="An OpenAI-compatible address, such as http://127.0.0.1:8000/v1."
    )
    tokenizer: str | None = setting(
        None, help="--server: a hub name or folder, to count tokens before the run."
    )
    context_tokens: int | None = setting(
        None, help="The model's context. Default: what its configuration says."
    )
    seed: int = setting(0, help="Seeds the queries, the demonstrations and a sample of orders.")
    max_drop: float | None = setting(
        None,
        help="The gate. Exit 0 if every task is shown to lose less accuracy than this to the "
        "other tasks, 3 if one is shown to lose more, and else 4.",
    )
    accept_chat_wrapping: bool = setting(
        False, help="--server: go on even if it wraps a raw prompt in a chat template."
    )

    def __post_init__(self) -> None:
        controls = CONTROLS if _distinct(self.controls) == ("all",) else _distinct(self.controls)
        changes: dict[str, Any] = {
            "model": os.fspath(self.model),
            "tasks": os.fspath(self.tasks),
            "scoring": tuple(
                checks.one_of("`scoring`", name, SCORINGS) for name in _distinct(self.scoring)
            ),
            "controls": tuple(checks.one_of("`controls`", name, CONTROLS) for name in controls),
        }
        for name in ("examples", "control_examples", "reminders"):
            counts = _distinct(getattr(self, name))
            changes[name] = tuple(
                sorted(checks.whole_number(f"`{name}`", count, 0, 100_000) for count in counts)
            )
        for name, value in changes.items():
            object.__setattr__(self, name, value)
        if not self.examples or not self.scoring:
            raise InputError("`examples` and `scoring` each need at least one value.")
        if not set(self.control_examples) <= set(self.examples):
            raise InputError(f"`control_examples` must be among `examples`, {self.examples}.")
        for name in ("queries", "draws", "max_new_tokens", "context_tokens"):
            if getattr(self, name) is not None:
                checks.whole_number(f"`{name}`", getattr(self, name))
        checks.whole_number("`seed`", self.seed, 0, checks.MAX_SEED)
        checks.one_of("`dtype`", self.dtype, ("auto", "float32", "bfloat16", "float16"))
        if self.rank_among is not None:
            checks.one_of("`rank_among`", self.rank_among, RANKINGS)
        if not all(compared_models(self)):
            raise InputError(f"`model` holds an empty name: {self.model!r}.")
        if self.max_drop is not None and not (
            isinstance(self.max_drop, int | float) and 0 <= self.max_drop < 1
        ):
            raise InputError(
                "`max_drop` must be a share from 0 to below 1, such as 0.05, but got "
                f"{self.max_drop!r}."
            )
        if self.server is None and self.tokenizer is not None:
            raise InputError(
                "`tokenizer` applies only with `server`: a local model brings its own."
            )
        if self.server is not None and not _ADDRESS.fullmatch(self.server):
            raise InputError(
                "`server` must look like http://127.0.0.1:8000/v1. A key goes into OPENAI_API_KEY."
            )


def named_model(settings: LLMSettings) -> str | None:
    """Returns `model`, unless that is our default, which says nothing about what a server runs."""
    return None if settings.model == _DEFAULT_MODEL else settings.model


def compared_models(settings: LLMSettings) -> tuple[str, ...]:
    """Returns the names in `model`. A folder's name may hold a comma."""
    if Path(settings.model).expanduser().is_dir():
        return (settings.model,)
    return _distinct(map(str.strip, settings.model.split(",")))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LLMRuntime:
    """How the model is run. None of it changes the answers, so it may differ when a run resumes."""

    device: str | None = setting(
        None, help="A torch device, such as cpu or cuda:1. Default: a GPU if there is one."
    )
    batch_size: int = setting(16, help="Queries in one pass of a local model.")
    concurrency: int = setting(8, help="--server: requests under way at once.")
    timeout: float = setting(120.0, help="--server: seconds to wait for one answer.")
    retries: int = setting(
        5, help="--server: further tries after a failure, honouring Retry-After."
    )

    def __post_init__(self) -> None:
        checks.whole_number("`batch_size`", self.batch_size, most=1024)
        checks.whole_number("`concurrency`", self.concurrency, most=1024)
        checks.positive_number("`timeout`", self.timeout)
        checks.whole_number("`retries`", self.retries, 0, 100)
