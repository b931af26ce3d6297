"""What became of a task's rows, in words, so that nothing is changed or dropped in silence."""

import collections
from collections.abc import Iterator, Sequence

from iccl_jax._src.llm.data.choices import letters_among
from iccl_jax._src.llm.data.examples import FileExamples
from iccl_jax._src.llm.data.sampling import TaskSample
from iccl_jax._src.llm.data.tasks import TextTask
from iccl_jax._src.llm.data.template import Form, Template

_MARKERS = (
    "had a marker of the prompt or a control token broken up (verbatim = true keeps the markers)"
)


def _counts(title: str, counts: collections.Counter[str]) -> str:
    listed = "; ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
    return f"{title}: {listed or 'none'}."


def _of_file(
    rows: FileExamples, form: Form, template: Template, control_tokens: tuple[str, ...]
) -> str:
    changed = rows.changed.copy()
    changed[_MARKERS] = sum(
        template.as_text(row, form, control_tokens) != row for row in rows.examples
    )
    read = len(rows.examples) + rows.dropped.total()
    return (
        f"Read {read:,} rows from {rows.origin}. {_counts('Dropped', rows.dropped)} "
        f"{_counts('Changed', changed)}"
    )


def account(sample: TaskSample, template: Template, control_tokens: tuple[str, ...]) -> str:
    task = sample.task
    read = [
        _of_file(rows, task.form, template, control_tokens)
        for rows in (task.train, task.test)
        if rows
    ]
    answers = f"Labels: {task.form.labels:.300}." if task.words else "The answers are free text."
    judged = (
        ""
        if task.metric == "label"
        else f' Generated answers are judged by metric = "{task.metric}".'
    )
    twins = (
        f" Left out of those: {sample.twins:,} that are twins of a query." if sample.twins else ""
    )
    limit = (
        " (its rows give no more)"
        if len(sample.queries) == sample.most_queries and not task.queries
        else ""
    )
    sizes = (
        f"{len(sample.queries):,} queries{limit}, and {len(sample.pool):,} rows for "
        f"demonstrations.{twins}"
    )
    return f"{task.name}: {' '.join(read)} {answers}{judged} {sizes}"


def lone_labels(task: TextTask) -> Iterator[str]:
    """Warns of a label that may be a slip of the pen, such as `good.` among `good`."""
    counts = collections.Counter(row.label for row in task.train.examples)
    lone = [repr(label) for label, count in counts.items() if count == 1]
    if task.metric == "label" and 0 < len(lone) <= len(counts) / 2:
        yield (
            f"{task.name} has only one row labelled {' or '.join(lone):.200}. If that is a slip, "
            "mend or skip it."
        )


def unseen_labels(sample: TaskSample, template: Template, counts: Sequence[int]) -> Iterator[str]:
    """Warns where, with `counts` demonstrations, a model would have to guess a label's name."""
    task = sample.task
    shown = {row.label for row in sample.pool}
    texts = (
        template.system,
        template.preamble,
        template.heading,
        task.instruction,
        task.form.example,
        task.form.user,
    )
    wording = " ".join(texts).casefold()
    is_listed = "{labels}" in wording or all(label.casefold() in wording for label in task.words)
    too_few = sorted({count for count in counts if min(count, len(shown)) < len(task.words)})
    if too_few and task.metric == "label" and not (is_listed or letters_among(task.words)):
        yield (
            f"At M = {', '.join(map(str, too_few))} the prompt shows only some of the "
            f"{len(task.words)} labels of {task.name}, and lists none. To list them, set "
            f'instruction = "Answer with one of {{labels}}."'
        )
