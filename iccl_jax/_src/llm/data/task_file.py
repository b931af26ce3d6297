"""The TOML file that describes text tasks and their prompt."""

import dataclasses
import functools
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import Example, Rows, read_examples
from iccl_jax._src.llm.data.haystack_folder import read_haystack
from iccl_jax._src.llm.data.sources import MAX_BYTES, NO_DELIMITER, Source, label_key
from iccl_jax._src.llm.data.tasks import METRICS, TaskFile, TextTask
from iccl_jax._src.llm.data.template import Form, Template, filled
from iccl_jax._src.tables import files
from iccl_jax._src.tables.options import DELIMITERS

_PRESETS = Path(__file__).parents[3] / "text_tasks"
_MAX_LABELS = 1000
_COLUMN = (str, int)
_SOURCE_KEYS = {
    "text": (*_COLUMN, list),
    "label": _COLUMN,
    "labels": (dict, list),
    "skip_labels": (list,),
    "header": (bool,),
    "quotes": (bool,),
    **dict.fromkeys(("labels_file", "records", "encoding", "delimiter"), (str,)),
}
_SPLIT_KEYS = _SOURCE_KEYS | dict.fromkeys(("path", "dataset", "subset", "split"), (str,))
_TASK_KEYS = _SOURCE_KEYS | {
    "name": (str,),
    "train": (str, dict),
    "test": (str, dict),
    "keywords": (dict,),
    "examples": (int,),
    "queries": (int,),
    "verbatim": (bool,),
    **dict.fromkeys(("instruction", "example", "user", "assistant", "metric", "pattern"), (str,)),
}
_PROMPT_KEYS = {field.name: (type(field.default),) for field in dataclasses.fields(Template)}
_TYPE_NAMES = {str: "a string", int: "a whole number", list: "a list", dict: "a table", bool: "true or false"}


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
    entry = _checked(where, {"split": role, **{k: task[k] for k in _SOURCE_KEYS if k in task}, **entry}, _SPLIT_KEYS)
    if ("path" in entry) == ("dataset" in entry):
        raise InputError(f"{where} needs either a path or a dataset.")
    if re.search(r"\.(txt|lst|csv|tsv)$", str(entry.get("label"))) and (folder / entry["label"]).is_file():
        entry["labels_file"] = entry.pop("label")
    for key in entry.keys() & {"path", "labels_file"}:
        entry[key] = folder / Path(entry[key].replace("\\", "/")).expanduser()
    text = entry.get("text", "text")
    entry["text"] = tuple(text) if isinstance(text, list) else (text,)
    if not entry["text"] or any(type(column) not in _COLUMN for column in entry["text"]):
        raise InputError(f"{where}: text must list columns by name or 0-based number, but is {text!r}.")
    if "delimiter" in entry:
        checks.one_of(f"{where}: delimiter", entry["delimiter"], [*DELIMITERS, NO_DELIMITER])
    entry["labels"] = _labels(where, entry.get("labels", {}))
    entry["skip_labels"] = frozenset(map(label_key, entry.get("skip_labels", ())))
    return Source(**entry)


def _caption(name: str, names: Sequence[str]) -> str:
    if re.fullmatch("[A-H]", name):
        return f"{name}."
    outer = name.partition(".")[0]
    words = outer if sum(other.partition(".")[0] == outer for other in names) == 1 else name.rpartition(".")[2]
    words = re.sub(r"[_{}]", " ", words).strip()
    caption = words[:1].upper() + words[1:]
    return caption if caption.endswith(("?", ":")) else f"{caption}:"


def _in_own_places(example: str, columns: Sequence[str | int]) -> str:
    """Gives each of several named columns its own line. A title and its body, or numbered columns, stay one text."""
    names = [column for column in columns if isinstance(column, str)]
    is_titled = len(names) == 2 and re.search("title|headline|subject", names[0], re.IGNORECASE)
    if len(columns) < 2 or len(names) < len(columns) or is_titled:
        return example
    lines = "\n".join(f"{_caption(name, names)} {{text#{index}}}" for index, name in enumerate(names))
    return example.replace("Text: {text}" if example == Template.example else "{text}", lines)


def _form(where: str, task: dict[str, Any], template: Template, sources: Sequence[Source]) -> Form:
    turns = (task["user"], task.get("assistant", "{label}")) if "user" in task else None
    if "assistant" in task and turns is None:
        raise InputError(f"{where} has assistant, and so needs user too.")
    example = task.get("example", "\n".join(turns) if turns else template.example)
    if len({source.text for source in sources}) == 1 and "example" not in task and not turns:
        example = _in_own_places(example, sources[0].text)
    return Form.checked(where, example, turns, task.get("verbatim", False))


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


def _pattern(where: str, pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern)
    except re.error as error:
        raise InputError(f"{where}: pattern is no regular expression: {error}. Put it in single quotes.") from error


def _looks_free(examples: Sequence[Example]) -> bool:
    """Whether nearly every row has an answer of its own. Such answers are no classes."""
    return len({row.label for row in examples}) > max(5, 0.8 * len(examples))


def _whole_number(where: str, task: dict[str, Any], key: str, least: int) -> int | None:
    return checks.whole_number(f"{where}: {key}", task[key], least) if key in task else None


def _task(where: str, folder: Path, table: Any, template: Template) -> TextTask:
    task = _checked(where, table, _TASK_KEYS, "name", "train")
    sources = [_source(where, folder, task, role) for role in ("train", "test") if role in task]
    form, metric = _form(where, task, template, sources), task.get("metric")
    is_free = metric is not None and checks.one_of(f"{where}: metric", metric, METRICS) != "label"
    read = functools.partial(read_examples, fields=form.inputs, verbatim=form.verbatim)
    labels = {key: word for key, word in sources[0].labels.items() if key not in sources[0].skip_labels}
    train = read(sources[0], is_free=is_free)
    # Listed labels are classes, unless holding a row out would take the only example of its label.
    if metric is None and not (labels and "test" in task) and _looks_free(train.examples):
        metric, is_free, train = "exact", True, read(sources[0], is_free=True)
    metric, tests = metric or "label", [read(source, is_free=is_free) for source in sources[1:]]
    if metric == "label" and not labels:
        labels = {label_key(word): word for word in sorted({row.label for row in train.examples})}
        if len(labels) > _MAX_LABELS:
            raise InputError(f'{where} has over {_MAX_LABELS:,} labels. For free text, set metric = "exact" or "f1".')
    words = _words(where, labels, task.get("keywords", {})) if labels else {}
    test = _with_labels_of_train(where, tests[0], words) if tests else None
    return TextTask(
        name=" ".join(task["name"].split()),
        form=dataclasses.replace(form, labels=", ".join(words)),
        train=train,
        test=test,
        words=words,
        metric=metric,
        text_columns=tuple(sources[0].text),
        pattern=_pattern(where, task.get("pattern")),
        instruction=filled(task.get("instruction", "").strip(), {"labels": ", ".join(words)}),
        examples=_whole_number(where, task, "examples", 0),
        queries=_whole_number(where, task, "queries", 1),
    )


def _with_labels_of_train(where: str, test: Rows, words: Collection[str]) -> Rows:
    if not words:
        return test
    spelling = {label_key(word): word for word in words}
    if unknown := sorted({row.label for row in test.examples if label_key(row.label) not in spelling}):
        raise InputError(f"{where}: test has the label {unknown[0]!r}, which train lacks. skip_labels leaves it out.")
    return dataclasses.replace(
        test, examples=tuple(r._replace(label=spelling[label_key(r.label)]) for r in test.examples)
    )


def read_task_file(name_or_path: str | os.PathLike) -> TaskFile:
    """Reads a task file and all its data, or a folder of Task Haystack. Names that start with `iccl:` are built in."""
    path = Path(name_or_path).expanduser()
    if os.fspath(name_or_path).startswith("iccl:"):
        presets = {f"iccl:{preset.stem}": preset for preset in sorted(_PRESETS.glob("*.toml"))}
        path = presets[checks.one_of("A built-in task file", os.fspath(name_or_path), presets)]
    if path.is_dir():
        return read_haystack(path)
    try:
        content = tomllib.loads(files.read_text(path, MAX_BYTES, None, "plain letters"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Use straight quotes, and / in paths.") from error
    if isinstance(content.get("task"), dict) or not content.get("task"):
        raise InputError(f"{path} must begin each task with [[task]], in double brackets.")
    _checked(str(path), content, {"task": (list,), "prompt": (dict,), "note": (str,)})
    template = Template(**_checked(f"{path}, [prompt]", content.get("prompt", {}), _PROMPT_KEYS))
    tasks = tuple(_task(f"{path}, task {n}", path.parent, one, template) for n, one in enumerate(content["task"], 1))
    if len({task.name for task in tasks} - {""}) < len(tasks):
        raise InputError(f"Each task of {path} needs a name of its own.")
    labels = {"labels": ", ".join(dict.fromkeys(word for task in tasks for word in task.words))}
    system, preamble = (filled(text, labels) for text in (template.system, template.preamble))
    template = dataclasses.replace(template, system=system, preamble=preamble)
    return TaskFile(tasks, template, content.get("note", ""))
