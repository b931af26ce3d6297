"""Text tasks as they have been read."""

import dataclasses
import json
import re
from collections.abc import Mapping

from iccl_jax._src.base.pytrees import short_hash
from iccl_jax._src.llm.data.examples import Example, FileExamples
from iccl_jax._src.llm.data.template import Form, Template

METRICS = ("label", "exact", "f1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTask:
    """A task whose answer is one of some labels, or free text.

    Attributes:
        words: Each label, followed by its keywords. Empty for free text.
        metric: How a reply is judged: by the `label` that it names, as `exact`, or by `f1`.
        pattern: Picks the answer out of a generated text, and out of the right answer.
        test: None if queries are held out of `train`.
        examples: The task's own number of demonstrations, in place of M.
        queries: Its own number of queries.
        text_columns: The columns that the field `text` is made of.
        fixed_draws: Demonstrations that come already drawn, as Task Haystack's do.
    """

    name: str
    form: Form
    train: FileExamples
    test: FileExamples | None = None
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
    """Some tasks, and how their prompt is written.

    Attributes:
        protocol: The name of the protocol by which they are measured.
        skipped: For each task that could not be read and is left out, why.
    """

    tasks: tuple[TextTask, ...]
    template: Template
    note: str
    protocol: str = "language_model"
    skipped: tuple[str, ...] = ()

    @property
    def labels(self) -> dict[str, list[str]]:
        """Each task's labels, by its name. Free text has none."""
        return {task.name: list(task.words) for task in self.tasks}


def data_fingerprint(task_file: TaskFile) -> str:
    """Covers all that prompts are made from. Keywords, patterns and metrics only grade."""
    tasks = [
        [
            task.name,
            vars(task.form),
            task.instruction,
            task.examples,
            task.queries,
            task.fixed_draws,
        ]
        + [rows.examples for rows in (task.train, task.test) if rows]
        # Without a pattern, free text is generated only up to its first line break.
        + (["whole replies"] if task.pattern is not None and not task.words else [])
        for task in task_file.tasks
    ]
    return short_hash(json.dumps([vars(task_file.template), tasks]).encode())
