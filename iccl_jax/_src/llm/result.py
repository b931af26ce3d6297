"""What a language-model run found."""

import dataclasses

import pandas as pd
import xarray as xr

from iccl_jax._src.llm.settings import LLMSettings
from iccl_jax._src.llm.verdicts import TaskVerdict, gate_of


@dataclasses.dataclass(frozen=True, eq=False)
class LLMResult:
    """What a run found. Several models add `model` to the tables and to `outcomes`.

    Attributes:
        summary: As `summary.csv`: each accuracy and paired difference, with its 95% interval.
        outcomes: What became of each query, without its text; `outcome` is 0 where it was right.
        best_order: The 0-based task at each position, if one model's orders were compared.
        verdicts: One for each task, model after model. Task Haystack has its own test instead.
        headlines: The sentences with which the page opens.
        changes: Each task's paired change from the folder's last run. Empty if nothing changed.
        next_settings: Where more queries or draws should settle a verdict, the settings for those.
    """

    summary: pd.DataFrame
    outcomes: xr.Dataset
    best_order: tuple[int, ...] | None = None
    verdicts: tuple[TaskVerdict, ...] = ()
    headlines: tuple[str, ...] = ()
    changes: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    next_settings: LLMSettings | None = None

    @property
    def gate(self) -> str | None:
        """With `max_drop`: `safe` if every task is shown to lose less, `hurt`, or `cannot_tell`."""
        return gate_of(self.verdicts)

    @property
    def fails_gate(self) -> bool:
        """Whether there is a gate, and some task is not shown to be safe."""
        return any(verdict.fails_gate for verdict in self.verdicts)
