"""A run's logs: CSV files that grow by whole rows, each of which starts with its step."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note
from iccl_jax._src.storage import files


class UnreadableLogError(InputError):
    """A log that is missing, or that another program has saved in its own form."""


@dataclasses.dataclass(frozen=True)
class Log:
    name: str
    columns: tuple[str, ...]

    def rewind(self, run: Path, step: int) -> None:
        """Drops what was logged after `step`, and a line that a kill tore.

        A log that another program saved in its own form is kept under another name.
        """
        path = run / self.name
        header = ",".join(self.columns)
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
        first, *lines = text.split("\n")
        rows = [(line.partition(",")[0], line) for line in lines[:-1] if line]
        if text and (first != header or not all(number.isdigit() for number, _ in rows)):
            kept = files.set_aside(path, f"{path.stem}_edited_{{}}.csv")
            note(
                f"{path} is not as the run wrote it. It is now {kept.name}, and a new log goes on "
                f"from step {step}."
            )
        earlier = [
            line
            for number, line in rows
            if number.isdigit() and int(number) <= step and first == header
        ]
        files.write_text(path, "\n".join([header, *earlier, ""]))

    def append(self, run: Path, rows: Iterable[Sequence[float]]) -> None:
        cells = (
            [f"{value:.5g}" if isinstance(value, float) else str(value) for value in row]
            for row in rows
        )
        with (
            files.writing_to(run / self.name),
            (run / self.name).open("a", encoding="utf-8", newline="") as file,
        ):
            file.writelines(",".join(row) + "\n" for row in cells)
            file.flush()
            os.fsync(file.fileno())

    def read(self, run: Path) -> pd.DataFrame:
        try:
            return pd.read_csv(run / self.name, usecols=list(self.columns)).dropna()
        except (OSError, ValueError) as error:
            raise UnreadableLogError(f"Cannot read the log {run / self.name}: {error}.") from error


LOSS = Log("loss.csv", ("step", "loss", "live_dims", "points"))
EVALUATION = Log("evaluation.csv", ("step", "examples", "error", "error_se"))
