"""The TOML file that describes text tasks and their prompt."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import MAX_BYTES, Example, Source, label_key, read_examples
from iccl_jax._src.llm.data.template import Template
from iccl_jax._src.tables import files
from iccl_jax._src.tables.options import DELIMITERS

_PRESETS = Path(__file__).parents[3] / "text_tasks"
_COLUMN = (str, int)
_SOURCE_KEYS = {
    "text": (*_COLUMN, list),
    "label": _COLUMN,
    "labels": (dict, list),
    "header": (bool,),
    "quotes": (bool,),
    "encoding": (str,),
    "delimiter": (str,),
}
_SPLIT_KEYS = _SOURCE_KEYS | {"path": (str,), "dataset": (str,), "subset": (str,), "split": (str,)}
_TASK_KEYS = _SOURCE_KEYS | {
    "name": (str,),
    "train": (str, dict),
    "test": (str, dict),
    "keywords": (dict,),
    "instruction": (str,),
    "examples": (int,),
}
_PROMPT_KEYS = {field.name: (type(field.default),) for field in dataclasses.fields(Template)}
_TYPE_NAMES = {str: "a string", int: "a whole number", list: "a list", dict: "a table", bool: "true or false"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTask:
    """A classification task.

    Attributes:
        words: Each label, with the words that count as it in generated text.
        test: None if queries are held out of `train`.
        examples: The task's own number of demonstrations, in place of M.
    """

    name: str
    words: Mapping[str, tuple[str, ...]]
    train: tuple[Example, ...]
    test: tuple[Example, ...] | None
    instruction: str
    examples: int | None


@dataclasses.dataclass(frozen=True)
class TaskFile:
    tasks: tuple[TextTask, ...]
    template: Template
    note: str


def _checked(where: str, table: Any, types: Mapping[str, tuple[type, ...]], *required: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table.")
    for key, value in table.items():
        if key not in types:
            raise InputError(f"{where} has the unknown key {key!r}. The keys are {', '.join(types)}.")
        if type(value) not in types[key]:
            kinds = " or ".join(_TYPE_NAMES[kind] for kind in types[key])
            raise InputError(f"{where}: {key} must be {kinds}, but is {value!r:.60}.")
    if missing := [key for key in required if key not in table]:
        raise InputError(f"{where} lacks {missing[0]}.")
    return table


def _labels(where: str, labels: dict[str, Any] | list[Any]) -> dict[str, str]:
    """A list stands for a file that holds the words themselves."""
    result: dict[str, str] = {}
    for value, word in labels.items() if isinstance(labels, dict) else zip(labels, labels, strict=True):
        if isinstance(word, dict) and len(word) == 1:
            # TOML reads the bare key 0.0 as a table 0 with the key 0.
            value, word = f"{value}.{next(iter(word))}", next(iter(word.values()))
        if not isinstance(word, str) or not word.strip():
            raise InputError(f'{where}: the label {value} needs a word in quotes, as in 0 = "Negative".')
        if result.setdefault(label_key(value), " ".join(word.split())) != " ".join(word.split()):
            raise InputError(f"{where}: labels gives {value} two different words.")
    return result


def _source(where: str, folder: Path, task: dict[str, Any], role: str) -> Source:
    where, entry = f"{where}, {role}", task[role]
    if isinstance(entry, str):
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w-]+", entry) and not (folder / entry.partition("/")[0]).exists()
        entry = {"dataset" if is_hub_id else "path": entry}
    entry = _checked(
        where, {k: task[k] for k in _SOURCE_KEYS if k in task} | entry, _SPLIT_KEYS, "text", "label", "labels"
    )
    if ("path" in entry) == ("dataset" in entry):
        raise InputError(f"{where} needs either a path or a dataset.")
    text = tuple(entry["text"]) if isinstance(entry["text"], list) else (entry["text"],)
    if not text or any(type(column) not in _COLUMN for column in text):
        raise InputError(f"{where}: text must list columns by name or 0-based number, but is {entry['text']!r}.")
    if "delimiter" in entry:
        checks.one_of(f"{where}: delimiter", entry["delimiter"], DELIMITERS)
    return Source(
        path=folder / Path(entry["path"].replace("\\", "/")).expanduser() if "path" in entry else None,
        split=entry.get("split", role),
        text=text,
        label=entry["label"],
        labels=_labels(where, entry["labels"]),
        **{key: entry.get(key) for key in ("dataset", "subset", "header", "quotes", "encoding", "delimiter")},
    )


def _words(where: str, labels: Mapping[str, str], keywords: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    words: dict[str, tuple[str, ...]] = {word: (word,) for word in labels.values()}
    by_key = {label_key(word): word for word in words} | dict(labels)
    for key, value in keywords.items():
        extra = value if isinstance(value, list) else [value]
        if label_key(key) not in by_key or not all(isinstance(word, str) and word.strip() for word in extra):
            raise InputError(
                f'{where}: keywords must map labels to lists of words, as in Science = ["tech"]; see {key}.'
            )
        words[by_key[label_key(key)]] += tuple(word.strip() for word in extra)
    owners: dict[str, str] = {}
    for label, word in ((name, word) for name, own in words.items() for word in own):
        if owners.setdefault(word.casefold(), label) != label:
            raise InputError(f"{where}: {word!r} would count as both {owners[word.casefold()]} and {label}.")
    if len(words) < 2:
        raise InputError(f"{where} needs at least two different labels.")
    return words


def _task(where: str, folder: Path, table: Any) -> TextTask:
    task = _checked(where, table, _TASK_KEYS, "name", "train")
    train = _source(where, folder, task, "train")
    test = _source(where, folder, task, "test") if "test" in task else None
    if test and (unknown := sorted(set(test.labels.values()) - set(train.labels.values()))):
        raise InputError(f"{where}: test has the label {unknown[0]!r}, which train's labels lack.")
    return TextTask(
        name=" ".join(task["name"].split()),
        words=_words(where, train.labels, task.get("keywords", {})),
        train=read_examples(train),
        test=read_examples(test) if test else None,
        instruction=task.get("instruction", "").strip(),
        examples=checks.whole_number(f"{where}: examples", task["examples"], 0) if "examples" in task else None,
    )


def read_task_file(name_or_path: str | os.PathLike) -> TaskFile:
    """Reads a task file and all its data. `iccl:paper` and `iccl:demo` are built in."""
    path = Path(name_or_path).expanduser()
    if os.fspath(name_or_path).startswith("iccl:"):
        presets = {f"iccl:{preset.stem}": preset for preset in sorted(_PRESETS.glob("*.toml"))}
        path = presets[checks.one_of("A built-in task file", os.fspath(name_or_path), presets)]
    try:
        content = tomllib.loads(files.read_text(path, MAX_BYTES, None, "plain letters"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Use straight quotes, and / in paths.") from error
    if isinstance(content.get("task"), dict) or not content.get("task"):
        raise InputError(f"{path} must begin each task with [[task]], in double brackets.")
    _checked(str(path), content, {"task": (list,), "prompt": (dict,), "note": (str,)})
    template = Template(**_checked(f"{path}, [prompt]", content.get("prompt", {}), _PROMPT_KEYS))
    tasks = tuple(_task(f"{path}, task {n}", path.parent, table) for n, table in enumerate(content["task"], 1))
    if len({task.name for task in tasks} - {""}) < len(tasks):
        raise InputError(f"Each task of {path} needs a name of its own.")
    return TaskFile(tasks, template, content.get("note", ""))
