"""`predictions.jsonl`, which grows by whole lines and is all that a run needs to resume."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.storage import files

NAME = "predictions.jsonl"


def read(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields every whole line."""
    if not (folder / NAME).exists():
        return
    with (folder / NAME).open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if not isinstance(record, dict) or not {"prompt", "scoring", "outcome"} <= record.keys():
                raise InputError(f"{folder / NAME}, line {number}, is damaged. Delete it, and it is asked again.")
            yield record


def drop_torn_line(folder: Path) -> None:
    path = folder / NAME
    if path.exists():
        with files.writing_to(path), path.open("rb+") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))


def append(folder: Path, records: Iterable[dict[str, Any]]) -> None:
    with files.writing_to(folder / NAME), (folder / NAME).open("a", encoding="ascii", newline="") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))
        file.flush()
        os.fsync(file.fileno())
