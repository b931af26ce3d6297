"""Sets of task orders: all of them, a seeded sample, or a list."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream

ORDERS_HELP = (
    "all; sample:N for N seeded random ones; or a list of 0-based orders, such as 0,1,2/2,1,0."
)
MAX_SAMPLE = 5_000_000


def _ranked_orders(ranks: np.ndarray, num_tasks: int) -> np.ndarray:
    """Returns the permutations with these ranks in lexicographic order, `[len(ranks), T]`."""
    digits = np.stack(
        [ranks // math.factorial(k) % (k + 1) for k in reversed(range(num_tasks))]
    ).astype(np.int16)
    for position in reversed(range(num_tasks - 1)):
        digits[position + 1 :] += digits[position + 1 :] >= digits[position]
    return np.ascontiguousarray(digits.T)


@dataclasses.dataclass(frozen=True, eq=False)
class Orders:
    """Orders by number.

    Without `listed` they are all permutations, which are made only when asked for.
    """

    num_tasks: int
    listed: np.ndarray | None = None

    @property
    def count(self) -> int:
        return math.factorial(self.num_tasks) if self.listed is None else len(self.listed)

    def numbered(self, numbers: np.ndarray) -> np.ndarray:
        return (
            _ranked_orders(numbers, self.num_tasks) if self.listed is None else self.listed[numbers]
        )

    def between(self, start: int, stop: int) -> np.ndarray:
        return self.numbered(np.arange(start, min(stop, self.count)))


def _sample(count: int, num_tasks: int, seed: int) -> np.ndarray:
    checks.whole_number(
        "The sample of orders", count, most=min(MAX_SAMPLE, math.factorial(num_tasks))
    )
    generator = np.random.default_rng([seed, int(Stream.ORDERS)])
    if num_tasks <= 20:
        return _ranked_orders(
            generator.choice(math.factorial(num_tasks), count, replace=False), num_tasks
        )
    # There are too many orders for a 64-bit rank, and so many that a sample repeats none.
    return generator.permuted(np.tile(np.arange(num_tasks, dtype=np.int16), (count, 1)), axis=1)


def parse_orders(orders: str | Sequence[Sequence[int]], num_tasks: int, seed: int) -> Orders:
    """Reads what `ORDERS_HELP` describes, or takes the orders themselves."""
    rows = orders
    if isinstance(orders, str):
        if orders == "all":
            return Orders(num_tasks)
        if sample := re.fullmatch(r"sample:(\d{1,18})", orders):
            return Orders(num_tasks, _sample(int(sample[1]), num_tasks, seed))
        if not re.fullmatch(r"\d{1,9}(\s*[,/;]\s*\d{1,9})*", orders.strip()):
            raise InputError(f"orders is {orders!r}, but must be {ORDERS_HELP}")
        rows = [[int(task) for task in row.split(",")] for row in re.split("[/;]", orders)]
    for row in rows if len(rows) else [[]]:
        if np.ndim(row) != 1 or sorted(row) != list(range(num_tasks)):
            raise InputError(
                f"orders holds {row}, which does not list each task from 0 to {num_tasks - 1} "
                f"once. Give {ORDERS_HELP}"
            )
    return Orders(num_tasks, np.array(list(dict.fromkeys(map(tuple, rows))), np.int16))
