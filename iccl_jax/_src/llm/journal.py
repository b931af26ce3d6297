"""`predictions.jsonl`, which grows by whole lines and is all that a run needs to resume."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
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


def _lines(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    return (json.dumps(record) + "\n" for record in records)


def rewrite(folder: Path, records: Iterable[dict[str, Any]], is_kept: Callable[[str], bool]) -> tuple[int, Path | None]:
    """Replaces the journal. Old lines whose prompt is not kept move to a file beside it, first.

    Returns their number, and that file.
    """
    beside = None
    with files.atomic(folder / NAME) as scratch:
        with scratch.open("w", encoding="ascii", newline="") as file:
            file.writelines(_lines(records))
        if unused := [record for record in read(folder) if not is_kept(record["prompt"])]:
            beside = files.free_name(folder, "unused_predictions_{}.jsonl")
            files.write_text(beside, "".join(_lines(unused)))
    return len(unused), beside


def append(folder: Path, records: Iterable[dict[str, Any]]) -> None:
    with files.writing_to(folder / NAME), (folder / NAME).open("a", encoding="ascii", newline="") as file:
        file.write("".join(_lines(records)))
        file.flush()
        os.fsync(file.fileno())
