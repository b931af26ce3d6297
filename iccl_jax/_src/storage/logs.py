"""A run's logs: CSV files that grow by whole rows, each of which starts with its step."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.storage import files


@dataclasses.dataclass(frozen=True)
class Log:
    name: str
    columns: tuple[str, ...]

    def rewind(self, run: Path, step: int) -> None:
        """Drops what was logged after `step`, and a line that a kill tore."""
        path = run / self.name
        lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[1:-1] if path.exists() else []
        kept = [line for line in lines if (first := line.partition(",")[0]).isdigit() and int(first) <= step]
        files.write_text(path, "\n".join([",".join(self.columns), *kept, ""]))

    def append(self, run: Path, rows: Iterable[Sequence[float]]) -> None:
        cells = ([f"{value:.5g}" if isinstance(value, float) else str(value) for value in row] for row in rows)
        with files.writing_to(run / self.name), (run / self.name).open("a", encoding="utf-8", newline="") as file:
            file.writelines(",".join(row) + "\n" for row in cells)
            file.flush()
            os.fsync(file.fileno())

    def read(self, run: Path) -> pd.DataFrame:
        try:
            return pd.read_csv(run / self.name, usecols=list(self.columns)).dropna()
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the log {run / self.name}: {error}.") from error


LOSS = Log("loss.csv", ("step", "loss", "live_dims", "points"))
EVALUATION = Log("evaluation.csv", ("step", "examples", "error", "error_se"))
