"""Text tasks as they have been read."""

import dataclasses
import re
from collections.abc import Mapping

from iccl_jax._src.llm.data.examples import Example, Rows
from iccl_jax._src.llm.data.template import Form, Template

METRICS = ("label", "exact", "f1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTask:
    """A task whose answer is one of some labels, or free text.

    Attributes:
        words: Each label, followed by its keywords. Empty for free text, which can only be generated.
        metric: How a generated answer is judged: by the `label` that it names, as an `exact` match, or by `f1`.
        pattern: Picks the answer out of a generated text.
        test: None if queries are held out of `train`.
        examples: The task's own number of demonstrations, in place of M.
        queries: Its own number of queries.
        text_columns: The columns that the field `text` is made of.
        fixed_draws: Demonstrations that come already drawn, as Task Haystack's do.
    """

    name: str
    form: Form
    train: Rows
    test: Rows | None = None
    words: Mapping[str, tuple[str, ...]]
    metric: str = "label"
    pattern: re.Pattern[str] | None = None
    instruction: str = ""
    examples: int | None = None
    queries: int | None = None
    text_columns: tuple[str | int, ...] = ()
    fixed_draws: tuple[tuple[Example, ...], ...] = ()


@dataclasses.dataclass(frozen=True)
class TaskFile:
    tasks: tuple[TextTask, ...]
    template: Template
    note: str

    @property
    def is_haystack(self) -> bool:
        return bool(self.tasks[0].fixed_draws)
