"""The settings that every page of measurements shares."""

import dataclasses
from typing import TypedDict

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting

# Appendix G of Li et al. (2026).
PAPER_EXAMPLES = (1, 2, 3, 5, 7, 9, 11, 13, 15, 17, 19, 20)
MAX_GRID = 1000


class PromptCounts(TypedDict):
    num_prompts: int
    num_probes: int
    seed: int


def checked_grid(name: str, values: tuple) -> tuple:
    """Returns a grid in rising order, with each value once."""
    if not 0 < len(values) <= MAX_GRID:
        raise InputError(f"{name} must have 1 to {MAX_GRID} values, but has {len(values)}.")
    return tuple(sorted(set(values)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a page measures a model on task sequences."""

    num_tasks: int = setting(5, help="T, the tasks in a prompt. A table brings its own.")
    examples: tuple[int, ...] = setting(PAPER_EXAMPLES, help="The grid of M, the examples a task.")
    dims: int | None = setting(
        None,
        help="d, for a `model=file.py:function` that does not say. Default: the other models', or "
        "20.",
    )
    allow_longer: bool = setting(
        False, help="Go past a model's trained length, up to its last position."
    )
    num_prompts: int = setting(256, help="Prompts for each measurement; a multiple of 32.")
    num_probes: int = setting(8, help="Fresh queries for each prompt.")
    seed: int = setting(0, help="Seeds the tasks and the prompts.")

    @property
    def counts(self) -> PromptCounts:
        """The arguments of `evaluate` that fix its prompts."""
        return {"num_prompts": self.num_prompts, "num_probes": self.num_probes, "seed": self.seed}

    def __post_init__(self) -> None:
        checks.whole_number("num_tasks", self.num_tasks, most=100)
        counts = tuple(checks.whole_number("examples", count, 0) for count in self.examples)
        object.__setattr__(self, "examples", checked_grid("examples", counts))
        if checks.whole_number("num_prompts", self.num_prompts, 32) % 32:
            raise InputError(
                "num_prompts must be a multiple of 32, for 32 equal groups, but got "
                f"{self.num_prompts}."
            )
        checks.whole_number("num_probes", self.num_probes, most=1024)
        checks.whole_number("seed", self.seed, 0, checks.MAX_SEED)
