"""Which rows are queries, and which are demonstrations."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Sequence

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.task_file import TextTask

_DEFAULT_QUERIES = 200


def lot(*parts: object) -> bytes:
    """A seeded sort key. Unlike a generator's stream it depends neither on a file's row order nor on a version."""
    return hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()


def _distinct(examples: Iterable[Example]) -> list[Example]:
    """Keeps each text once. One that comes with two labels has no right answer, and is left out."""
    by_text: dict[str, list[Example]] = {}
    for example in sorted(examples):
        by_text.setdefault(example.text.casefold(), []).append(example)
    return [same[-1] for same in by_text.values() if len({example.label for example in same}) == 1]


@dataclasses.dataclass(frozen=True)
class Split:
    """A task's rows in one run. No text of `pool` is any task's query. `fresh` queries confirm a choice."""

    task: TextTask
    queries: tuple[Example, ...]
    fresh: tuple[Example, ...]
    pool: tuple[Example, ...]

    def drawn(self, seed: int, draw: int) -> list[Example]:
        """Returns the pool in an order whose every beginning is as balanced over the classes as it can be."""
        by_label: dict[str, list[Example]] = {}
        for example in sorted(self.pool, key=lambda example: lot(seed, self.task.name, draw, example.text)):
            by_label.setdefault(example.label, []).append(example)
        # The class that comes first changes with the draw, so that at M = 1 the draws do not all show one label.
        labels = sorted(by_label, key=lambda label: lot(seed, self.task.name, label))
        turned = [by_label[labels[(draw + index) % len(labels)]] for index in range(len(labels))]
        return [example for row in itertools.zip_longest(*turned) for example in row if example]


def split_rows(tasks: Sequence[TextTask], queries: int | None, seed: int, *, confirm: bool) -> list[Split]:
    """Samples each task's queries, twice over if a choice is to be confirmed."""
    sets = 2 if confirm else 1
    rows = [_distinct(task.test or task.train) for task in tasks]
    if queries is None:
        # Without a test file, half of the rows stay for demonstrations.
        room = (len(own) // sets // (1 if task.test else 2) for task, own in zip(tasks, rows, strict=True))
        queries = max(1, min(_DEFAULT_QUERIES, *room))
    chosen = []
    for task, own in zip(tasks, rows, strict=True):
        if len(own) < sets * queries:
            why = ", half of them to confirm the best order" if confirm else ""
            raise InputError(
                f"{task.name} has {len(own)} different texts to ask about, but {sets * queries} are needed{why}. "
                "Lower --queries."
            )
        chosen.append(sorted(own, key=lambda example: lot(seed, example.text.casefold()))[: sets * queries])
    asked = {example.text.casefold() for own in chosen for example in own}
    pools = [_distinct(row for row in task.train if row.text.casefold() not in asked) for task in tasks]
    return [
        Split(task, tuple(own[:queries]), tuple(own[queries:]), tuple(pool))
        for task, own, pool in zip(tasks, chosen, pools, strict=True)
    ]
