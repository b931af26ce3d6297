"""The folders of Task Haystack (Xu, Ye and Ren 2024): one for each task, with five draws of demonstrations."""

import dataclasses
import json
from pathlib import Path

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import read_examples
from iccl_jax._src.llm.data.sources import MAX_BYTES, Source, label_key
from iccl_jax._src.llm.data.tasks import TaskFile, TextTask
from iccl_jax._src.llm.data.template import Form, Template
from iccl_jax._src.tables import files

DRAWS = 5
_TEMPLATE = Template(preamble="", heading="", separator="\n", between_tasks="\n")
_NOTE = "The tasks and the protocol are those of Task Haystack (Xu, Ye and Ren 2024), which credits each data set."


def _task(folder: Path) -> TextTask:
    path = folder / "config.json"
    try:
        config = json.loads(files.read_text(path, MAX_BYTES, None, "plain letters"))
        options = [str(option) for option in config["options"]]
        example, instruction = str(config["demonstration_prompt"]), str(config["instruction"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} must be JSON with options, instruction and demonstration_prompt: {error}") from error
    form = dataclasses.replace(Form.checked(str(path), example, verbatim=True), labels=", ".join(options))
    labels = {label_key(option): option for option in options}
    names = [*(f"train_{draw}.jsonl" for draw in range(DRAWS)), "test.jsonl"]
    *draws, test = (read_examples(Source(path=folder / n, labels=labels), form.inputs, verbatim=True) for n in names)
    return TextTask(
        name=folder.name,
        form=form,
        train=draws[0],
        test=test,
        words={option: (option,) for option in options},
        instruction=instruction,
        fixed_draws=tuple(draw.examples for draw in draws),
    )


def read_haystack(folder: Path) -> TaskFile:
    paths = sorted(path.parent for path in folder.glob("[!.]*/config.json"))
    if len(paths) < 2:
        raise InputError(
            f"{folder} is a folder, but not one of Task Haystack, which has two or more tasks' folders, each with a "
            "config.json. Give --tasks such a folder, or a TOML file."
        )
    return TaskFile(tuple(map(_task, paths)), _TEMPLATE, _NOTE)
