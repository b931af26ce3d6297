"""Which rows are queries, and which are demonstrations."""

import collections
import dataclasses
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example, Rows
from iccl_jax._src.llm.data.tasks import TextTask

_DEFAULT_QUERIES = 200


def lot(*parts: object) -> bytes:
    """A seeded sort key. Unlike a generator's stream it depends neither on a file's row order nor on a version."""
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()


def distinct(task: TextTask, rows: Rows) -> Rows:
    """Keeps each text once. One that comes with two labels has no right answer; for free text, both are right."""
    by_text = collections.defaultdict(list)
    for row in sorted(rows.examples):
        by_text[row.text if task.form.verbatim else row.text.casefold()].append(row)
    kept, dropped = [], rows.dropped.copy()
    for same in by_text.values():
        if task.words and len({row.label for row in same}) > 1:
            is_case = len({row.text for row in same}) > 1
            remedy = ", but for its case (verbatim = true tells those apart)" if is_case else ""
            dropped[f"with the text of a row of another label{remedy}"] += len(same)
            continue
        answers = {answer for row in same for answer in (row.label, *row.other_answers)}
        kept.append(same[-1]._replace(other_answers=tuple(sorted(answers - {same[-1].label}))))
        dropped["that repeat another"] += len(same) - 1
    return dataclasses.replace(rows, examples=tuple(kept), dropped=+dropped)


def _skeleton(text: str) -> str:
    """Twins differ only in case, spaces and a sentence's punctuation."""
    return re.sub(r"[\s.,;:!?'\"`\u2018-\u201f]+", "", unicodedata.normalize("NFKC", text).casefold()) or text


def twins_together(rows: Iterable[Example]) -> list[list[Example]]:
    """Groups the rows whose texts are the same but for their spelling, in the order of each group's first."""
    groups = collections.defaultdict(list)
    for row in rows:
        groups[_skeleton(row.text)].append(row)
    return list(groups.values())


def _by_class(task: TextTask, rows: Iterable[Example], *salt: object) -> dict[str, list[Example]]:
    classes = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: lot(*salt, row.text)):
        classes[row.label if task.metric == "label" else ""].append(row)
    return classes


@dataclasses.dataclass(frozen=True)
class Split:
    """A task's rows in one run. No text of `pool` is any task's query; `twins` counts those left out for that."""

    task: TextTask
    queries: tuple[Example, ...]
    pool: tuple[Example, ...]
    twins: int = 0

    def drawn(self, seed: int, draw: int) -> list[Example]:
        """Returns the pool in an order whose every beginning is as balanced over the classes as it can be."""
        if self.task.fixed_draws:
            return list(self.task.fixed_draws[draw])
        by_label = _by_class(self.task, self.pool, seed, self.task.name, draw)
        # The class that comes first changes with the draw, so that at M = 1 the draws do not all show one label.
        labels = sorted(by_label, key=lambda label: lot(seed, self.task.name, label))
        turned = [by_label[labels[(draw + index) % len(labels)]] for index in range(len(labels))]
        return [example for row in itertools.zip_longest(*turned) for example in row if example]


def in_asking_order(task: TextTask, rows: Iterable[Example], seed: int, *, is_held_out: bool) -> list[Example]:
    """Every beginning has the classes in their own proportions. Held out, each class keeps one row to the last."""
    places = {
        row: (is_held_out and index == len(own) - 1, (index + 0.5) / len(own), lot(seed, row.text))
        for own in _by_class(task, rows, seed).values()
        for index, row in enumerate(own)
    }
    return sorted(places, key=places.__getitem__)


def _queries(task: TextTask, wanted: int | None, seed: int, *, fresh: bool) -> list[Example]:
    rows = in_asking_order(task, (task.test or task.train).examples, seed, is_held_out=task.test is None)
    # Without a test file, half of the rows stay for demonstrations.
    count = task.queries or wanted or max(1, min(_DEFAULT_QUERIES, len(rows) // (1 if task.test else 2)))
    if len(rows) < count:
        raise InputError(
            f"{task.name} has {len(rows)} different texts to ask about, but {count} are needed. Lower --queries, or "
            "give this task its own `queries`."
        )
    chosen = rows[:count]
    if fresh:
        spare = in_asking_order(task, task.train.examples, seed, is_held_out=True) if task.test else []
        asked = {_skeleton(row.text) for row in chosen}
        unasked = [row for row in rows[count:] + spare[: len(spare) // 2] if _skeleton(row.text) not in asked]
        if not (chosen := unasked[:count]):
            raise InputError(f"{task.name} has no text left to confirm the best order on. Lower --queries.")
    # Queries are dealt out to the draws in turn. Sorted by class, they give each draw its share of every class.
    return [row for _, own in sorted(_by_class(task, chosen, seed).items()) for row in own]


def _split(task: TextTask, queries: Sequence[Example], asked: Collection[str]) -> Split:
    pool = tuple(row for row in task.train.examples if _skeleton(row.text) not in asked)
    held_out = 0 if task.test else len(queries)
    return Split(task, tuple(queries), pool, len(task.train.examples) - len(pool) - held_out)


def split_rows(tasks: Sequence[TextTask], queries: int | None, seed: int, *, fresh: bool = False) -> list[Split]:
    """Samples each task's queries. With `fresh` they are other ones, on which a choice can be confirmed."""
    chosen = [_queries(task, queries, seed, fresh=fresh) for task in tasks]
    asked = {_skeleton(row.text) for own in chosen for row in own}
    return [_split(task, own, asked) for task, own in zip(tasks, chosen, strict=True)]
