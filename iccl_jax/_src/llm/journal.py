"""The files of answers, which grow by whole lines and are all that a run needs to resume."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.replies import Answer, Generated, Stops
from iccl_jax._src.storage import files

NAME = "predictions.jsonl"
# Answers to prompts that the present run lacks, and that a later one may have again.
UNUSED = "unused_predictions.jsonl"
Record = dict[str, Any]


def read(path: Path) -> Iterator[Record]:
    """Yields every whole line."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if (
                not isinstance(record, dict)
                or not {"prompt", "scoring", "outcome"} <= record.keys()
            ):
                raise InputError(
                    f"{path}, line {number}, is damaged. Delete it, and it is asked again."
                )
            yield record


def read_all(folder: Path) -> Iterator[Record]:
    yield from read(folder / UNUSED)
    yield from read(folder / NAME)


def write(path: Path, records: Iterable[Record]) -> None:
    with files.atomic(path) as scratch, scratch.open("w", encoding="ascii", newline="") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def append(path: Path, records: Iterable[Record]) -> None:
    with files.writing_to(path), path.open("a", encoding="ascii", newline="") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))
        file.flush()
        os.fsync(file.fileno())


def answer_fields(answer: Answer, scoring: str) -> Record:
    """Returns what a line holds of an answer. All its other fields can be made anew."""
    if scoring != "generation" or answer.generated is None:
        return {"scores": answer.scores}
    generated = answer.generated
    return {"output": generated.text, "cut_off": generated.cut_off, "stops": vars(generated.stops)}


def answer_in(record: Record) -> Answer:
    generated = None
    if "stops" in record:
        stops = Stops(**record["stops"] | {"marks": tuple(record["stops"]["marks"])})
        generated = Generated(record["output"], record["cut_off"], stops)
    return Answer(record.get("scores") or {}, generated, record.get("prompt_tokens"))
