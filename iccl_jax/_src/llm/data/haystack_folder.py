"""The folders of Task Haystack (Xu, Ye and Ren 2024): one a task, with five draws each."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.choices import Choices
from iccl_jax._src.llm.data.examples import FileExamples, examples_of, read_columns
from iccl_jax._src.llm.data.labels import label_key, word_for
from iccl_jax._src.llm.data.sources import MAX_BYTES, Source
from iccl_jax._src.llm.data.tasks import TaskFile, TextTask
from iccl_jax._src.llm.data.template import Form, Template
from iccl_jax._src.tables import files

PROTOCOL = "task_haystack"
DRAWS = 5
_TEMPLATE = Template(preamble="", heading="", separator="\n", between_tasks="\n")
_NOTE = (
    "The tasks and the protocol are those of Task Haystack (Xu, Ye and Ren 2024), which credits "
    "each data set."
)
_STRAY = "with a label that is none of the task's options"


def _read(path: Path, form: Form, options: Sequence[str]) -> FileExamples:
    """Leaves out the rows with a stray label, as there is no task file to skip them in."""
    words = {label_key(option): option for option in options}
    found = read_columns(Source(path=path, labels=words), form.inputs)
    strays = {label_key(own[0]) for own in found.answers if own and word_for(own[0], words) is None}
    source = dataclasses.replace(found.source, skip_labels=frozenset(strays))
    rows = examples_of(
        dataclasses.replace(found, source=source, choices=Choices()), form.inputs, verbatim=True
    )
    dropped = rows.dropped.copy()
    dropped[_STRAY] = dropped.pop("by skip_labels", 0)
    return dataclasses.replace(rows, dropped=+dropped)


def _task(folder: Path) -> TextTask:
    path = folder / "config.json"
    try:
        config = json.loads(files.read_text(path, MAX_BYTES, None, "plain letters"))
        options = list(dict.fromkeys(map(str, config["options"])))
        example = str(config["demonstration_prompt"])
        instruction = str(config["instruction"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} must be JSON with options, instruction and demonstration_prompt: {error}."
        ) from error
    form = dataclasses.replace(
        Form.checked(str(path), example, verbatim=True), labels=", ".join(options)
    )
    draws = [_read(folder / f"train_{draw}.jsonl", form, options) for draw in range(DRAWS)]
    for number, draw in enumerate(draws):
        if missing := set(options) - {row.label for row in draw.examples}:
            raise InputError(f"train_{number}.jsonl has no row of the option {min(missing)!r}.")
    train = FileExamples(
        origin=f"train_0.jsonl to train_{DRAWS - 1}.jsonl",
        examples=tuple(row for draw in draws for row in draw.examples),
        changed=sum((draw.changed for draw in draws[1:]), draws[0].changed),
        dropped=sum((draw.dropped for draw in draws[1:]), draws[0].dropped),
    )
    return TextTask(
        name=folder.name,
        form=form,
        train=train,
        test=_read(folder / "test.jsonl", form, options),
        words={option: (option,) for option in options},
        instruction=instruction,
        fixed_draws=tuple(draw.examples for draw in draws),
    )


def read_haystack(folder: Path) -> TaskFile:
    """Reads the tasks' folders, or those in a checkout's `data`. A faulty one is skipped."""
    configs = sorted(folder.glob("[!.]*/config.json")) or sorted(
        folder.glob("data/[!.]*/config.json")
    )
    tasks = []
    skipped = []
    for config in configs:
        try:
            tasks.append(_task(config.parent))
        except InputError as error:
            skipped.append(f"The task {config.parent.name} is skipped: {error}")
    if len(tasks) < 2:
        raise InputError(
            f"{folder} is a folder, but not one of Task Haystack, which has two or more tasks' "
            "folders, each with a config.json. Give `tasks` such a folder, or a TOML file. "
            f"{' '.join(skipped):.600}".strip()
        )
    return TaskFile(tuple(tasks), _TEMPLATE, _NOTE, PROTOCOL, tuple(skipped))
