"""Which rows are queries, which are demonstrations, and which draw of those each query gets."""

import collections
import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example, FileExamples
from iccl_jax._src.llm.data.tasks import TextTask

DEFAULT_QUERIES = 200


def seeded_key(*parts: object) -> bytes:
    """A random sort key. Unlike a generator's stream, it depends on no row order and no version."""
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()


def distinct(task: TextTask, rows: FileExamples) -> FileExamples:
    """Keeps each text once. One with two labels is dropped; for free text, both are right."""
    by_text = collections.defaultdict(list)
    for row in sorted(rows.examples):
        by_text[row.text if task.form.verbatim else row.text.casefold()].append(row)
    kept = []
    dropped = rows.dropped.copy()
    for same in by_text.values():
        if task.words and len({row.label for row in same}) > 1:
            is_case = len({row.text for row in same}) > 1
            remedy = ", but for its case (verbatim = true tells those apart)" if is_case else ""
            dropped[f"with the text of a row of another label{remedy}"] += len(same)
            continue
        answers = {answer for row in same for answer in row.answers}
        kept.append(same[-1]._replace(other_answers=tuple(sorted(answers - {same[-1].label}))))
        dropped["that repeat another"] += len(same) - 1
    return dataclasses.replace(rows, examples=tuple(kept), dropped=+dropped)


def _skeleton(text: str) -> str:
    """Twins differ only in case, spaces and a sentence's punctuation."""
    return (
        re.sub(r"[\s.,;:!?'\"`\u2018-\u201f]+", "", unicodedata.normalize("NFKC", text).casefold())
        or text
    )


def twins_together(rows: Iterable[Example]) -> list[list[Example]]:
    """Groups the rows whose texts differ only in spelling, in the order of each group's first."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[_skeleton(row.text)].append(row)
    return list(groups.values())


def _class_of(task: TextTask, row: Example) -> str:
    return row.label if task.metric == "label" else ""


def _by_class(task: TextTask, rows: Iterable[Example], *salt: object) -> dict[str, list[Example]]:
    classes = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: seeded_key(*salt, row.text)):
        classes[_class_of(task, row)].append(row)
    return classes


def in_asking_order(
    task: TextTask, rows: Iterable[Example], seed: int, *, is_held_out: bool
) -> list[Example]:
    """Every beginning has the classes in proportion. Held out, each keeps a row to the last."""
    places = {
        row: (
            is_held_out and index == len(own) - 1,
            (index + 0.5) / len(own),
            seeded_key(seed, row.text),
        )
        for own in _by_class(task, rows, seed).values()
        for index, row in enumerate(own)
    }
    return sorted(places, key=places.__getitem__)


@dataclasses.dataclass(frozen=True)
class TaskSample:
    """A task's rows in one run.

    Attributes:
        pool: The rows for demonstrations. None is any task's query; `twins` were left out for that.
        most_queries: How many queries a run could ask.
        reserved: The rows that are drawn first, because no run would ask them.
        is_nested: Whether a run with more queries keeps this one's prompts.
    """

    task: TextTask
    queries: tuple[Example, ...]
    pool: tuple[Example, ...]
    twins: int
    most_queries: int
    reserved: frozenset[Example]
    is_nested: bool

    def drawn(self, seed: int, draw: int) -> list[Example]:
        """Returns the pool in an order whose every beginning is as balanced as it can be."""
        if self.task.fixed_draws:
            return list(self.task.fixed_draws[draw])
        by_label = _by_class(self.task, self.pool, seed, self.task.name, draw)
        for rows in by_label.values():
            rows.sort(key=lambda row: row not in self.reserved)
        # The first class changes with the draw, or at M = 1 all draws would show one label.
        labels = sorted(by_label, key=lambda label: seeded_key(seed, self.task.name, label))
        turned = [by_label[labels[(draw + index) % len(labels)]] for index in range(len(labels))]
        return [example for row in itertools.zip_longest(*turned) for example in row if example]

    def dealt(self, draws: int) -> list[list[Example]]:
        """Returns each draw's queries: equally many, and with its share of every class."""
        if not self.is_nested:
            return [list(self.queries[draw::draws]) for draw in range(draws)]
        hands: list[list[Example]] = [[] for _ in range(draws)]
        held: dict[str, list[int]] = collections.defaultdict(lambda: [0] * draws)
        waiting: list[int] = []
        # A query's draw depends only on the queries before it, so later ones move none.
        for row in self.queries:
            waiting = waiting or list(range(draws))
            of_class = held[_class_of(self.task, row)]
            draw = min(waiting, key=of_class.__getitem__)
            waiting.remove(draw)
            of_class[draw] += 1
            hands[draw].append(row)
        return hands


def _fresh_queries(task: TextTask, rows: Sequence[Example], count: int, seed: int) -> list[Example]:
    spare = in_asking_order(task, task.train.examples, seed, is_held_out=True) if task.test else []
    asked = {_skeleton(row.text) for row in rows[:count]}
    unasked = [
        row
        for row in [*rows[count:], *spare[: len(spare) // 2]]
        if _skeleton(row.text) not in asked
    ]
    if not unasked:
        raise InputError(
            f"{task.name} has no text left to confirm the best order on. Lower `queries`."
        )
    return unasked[:count]


def _sample(
    task: TextTask, wanted: int | None, seed: int, *, is_nested: bool, fresh: bool
) -> TaskSample:
    rows = in_asking_order(
        task, (task.test or task.train).examples, seed, is_held_out=task.test is None
    )
    # Without a test file, the last third of the rows is kept for demonstrations.
    askable = max(1, 2 * len(rows) // 3) if is_nested and task.test is None else len(rows)
    usual = max(1, min(DEFAULT_QUERIES, len(rows) if task.test else len(rows) // 2))
    count = task.queries or min(wanted or usual, askable)
    if not 0 < count <= len(rows):
        raise InputError(
            f"{task.name} has only {len(rows)} different texts to ask about. Add rows, or ask "
            "fewer."
        )
    queries = _fresh_queries(task, rows, count, seed) if fresh else rows[:count]
    if not is_nested:
        queries = [row for _, own in sorted(_by_class(task, queries, seed).items()) for row in own]
    most_queries = task.queries or askable
    return TaskSample(
        task,
        tuple(queries),
        task.train.examples,
        0,
        most_queries,
        frozenset(rows[askable:]),
        is_nested,
    )


def _without_asked(sample: TaskSample, asked: Collection[str]) -> TaskSample:
    if sample.task.fixed_draws:
        return sample
    pool = tuple(row for row in sample.pool if _skeleton(row.text) not in asked)
    held_out = 0 if sample.task.test else len(sample.queries)
    return dataclasses.replace(sample, pool=pool, twins=len(sample.pool) - len(pool) - held_out)


def sample_rows(
    tasks: Sequence[TextTask],
    queries: int | None,
    seed: int,
    *,
    is_nested: bool,
    fresh: bool = False,
) -> list[TaskSample]:
    """Samples up to `queries` of each task. `fresh` ones are others, to confirm a choice on."""
    samples = [_sample(task, queries, seed, is_nested=is_nested, fresh=fresh) for task in tasks]
    asked = {_skeleton(row.text) for sample in samples for row in sample.queries}
    return [_without_asked(sample, asked) for sample in samples]
