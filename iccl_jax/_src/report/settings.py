"""The report's settings."""

import dataclasses
from typing import Any

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting

# Appendix G of Li et al. (2026).
PAPER_EXAMPLES = (1, 2, 3, 5, 7, 9, 11, 13, 15, 17, 19, 20)
MAX_GRID = 1000


def checked_grid(name: str, values: tuple) -> tuple:
    """Returns a grid in rising order, with each value once."""
    if not 0 < len(values) <= MAX_GRID:
        raise InputError(f"{name} must have 1 to {MAX_GRID} values, but has {len(values)}.")
    return tuple(sorted(set(values)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How a page measures a model on task sequences."""

    num_tasks: int = setting(5, help="T, the tasks in a prompt.")
    examples: tuple[int, ...] = setting(PAPER_EXAMPLES, help="The grid of M, the examples a task.")
    dims: int | None = setting(None, help="d, for a --model=file.py:function that does not say. Default: 20.")
    allow_longer: bool = setting(False, help="Go past a model's trained length, up to its last position.")
    num_prompts: int = setting(256, help="Prompts for each measurement; a multiple of 32.")
    num_probes: int = setting(8, help="Fresh queries for each prompt.")
    seed: int = setting(0, help="Seeds the tasks and the prompts.")

    @property
    def counts(self) -> dict[str, Any]:
        """The arguments of `evaluate` that fix its prompts."""
        return {"num_prompts": self.num_prompts, "num_probes": self.num_probes, "seed": self.seed}

    def __post_init__(self) -> None:
        checks.whole_number("num_tasks", self.num_tasks, most=100)
        counts = tuple(checks.whole_number("examples", count, 0) for count in self.examples)
        object.__setattr__(self, "examples", checked_grid("examples", counts))
        if checks.whole_number("num_prompts", self.num_prompts, 32) % 32:
            raise InputError(f"num_prompts must be a multiple of 32, for 32 equal groups, but got {self.num_prompts}.")
        checks.whole_number("num_probes", self.num_probes, most=1024)
        checks.whole_number("seed", self.seed, 0, checks.MAX_SEED)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportSettings(Sampling):
    model: str = setting(
        "iccl:linear", help="The GPT-2 to measure: a shipped name, a run's folder, or file.py:function."
    )
    fixed_examples: int = setting(20, help="M wherever it is not varied.")
    degrees: tuple[float, ...] = setting((0, 15, 30, 45, 60, 90), help="The grid of angles between tasks.")
    train_length: float | None = setting(None, help="N of the theory and the attention layer. Default: 2 d.")
    standard_model: str | None = setting(None, help="A larger GPT-2, which model_size compares with --model.")
    language_model: str = setting("HuggingFaceTB/SmolLM2-360M-Instruct", help="--anew: the language model to run.")
    text_tasks: str = setting("iccl:paper", help="--anew: its task file, which must hold SST-2 and then AG News.")
    anew: bool = setting(False, help="Run the recorded studies, which takes over an hour, instead of reading them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("num_tasks", self.num_tasks, 2, 100)
        checks.whole_number("fixed_examples", self.fixed_examples)
        checks.checked("degrees", self.degrees, "from 0 to 180", lambda angle: (angle >= 0) & (angle <= 180))
        object.__setattr__(self, "degrees", checked_grid("degrees", tuple(map(float, self.degrees))))
        if self.train_length is not None:
            checks.positive("train_length", self.train_length)
