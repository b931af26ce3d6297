"""The TOML file that describes text tasks and their prompt."""

import dataclasses
import operator
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.llm.data.examples import FileColumns, FileExamples, examples_of, read_columns
from iccl_jax._src.llm.data.haystack_folder import read_haystack
from iccl_jax._src.llm.data.labels import (
    are_free_text,
    label_key,
    require_classes,
    require_few_enough,
    single_spaced,
    word_for,
)
from iccl_jax._src.llm.data.sources import MAX_BYTES, NO_DELIMITER, Source
from iccl_jax._src.llm.data.tasks import METRICS, TaskFile, TextTask
from iccl_jax._src.llm.data.template import Form, Template, filled
from iccl_jax._src.tables import files
from iccl_jax._src.tables.options import DELIMITERS

_PRESETS = Path(__file__).parents[3] / "text_tasks"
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
_TYPE_NAMES = {
    str: "a string",
    int: "a whole number",
    list: "a list",
    dict: "a table",
    bool: "true or false",
}


def _checked(
    where: str, table: Any, types: Mapping[str, tuple[type, ...]], *required: str
) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"{where} must be a table.")
    for key, value in table.items():
        if key not in types:
            raise InputError(
                f"{where} has the unknown key {key!r}. The keys are {', '.join(types)}."
            )
        if type(value) not in types[key]:
            kinds = " or ".join(_TYPE_NAMES[kind] for kind in types[key])
            raise InputError(f"{where}: {key} must be {kinds}, but is {value!r:.60}.")
    if missing := [key for key in required if key not in table]:
        raise InputError(f"{where} lacks {missing[0]}.")
    return table


def _labels(where: str, labels: dict[str, Any] | list[Any]) -> dict[str, str]:
    """A list stands for a file that holds the words themselves."""
    result: dict[str, str] = {}
    for value, word in (
        labels.items() if isinstance(labels, dict) else zip(labels, labels, strict=True)
    ):
        if isinstance(word, dict) and len(word) == 1:
            # TOML reads the bare key 0.0 as a table 0 with the key 0.
            ((decimals, word),) = word.items()
            value = f"{value}.{decimals}"
        if not isinstance(word, str) or not word.strip():
            raise InputError(
                f'{where}: the label {value} needs a word in quotes, as in 0 = "Negative".'
            )
        if result.setdefault(label_key(value), single_spaced(word)) != single_spaced(word):
            raise InputError(f"{where}: labels gives {value} two different words.")
    return result


def _source(where: str, folder: Path, task: dict[str, Any], role: str) -> Source:
    where = f"{where}, {role}"
    entry = task[role]
    if isinstance(entry, str):
        is_hub_id = (
            re.fullmatch(r"\w[\w.-]*/[\w-]+", entry)
            and not (folder / entry.partition("/")[0]).exists()
        )
        entry = {"dataset" if is_hub_id else "path": entry}
    entry = _checked(
        where,
        {"split": role, **{k: task[k] for k in _SOURCE_KEYS if k in task}, **entry},
        _SPLIT_KEYS,
    )
    if ("path" in entry) == ("dataset" in entry):
        raise InputError(f"{where} needs either a path or a dataset.")
    if (
        re.search(r"\.(txt|lst|csv|tsv)$", str(entry.get("label")))
        and (folder / entry["label"]).is_file()
    ):
        entry["labels_file"] = entry.pop("label")
    for key in entry.keys() & {"path", "labels_file"}:
        entry[key] = folder / Path(entry[key].replace("\\", "/")).expanduser()
    text = entry.get("text", "text")
    entry["text"] = tuple(text) if isinstance(text, list) else (text,)
    if not entry["text"] or any(type(column) not in _COLUMN for column in entry["text"]):
        raise InputError(
            f"{where}: text must list columns by name or 0-based number, but is {text!r}."
        )
    if "delimiter" in entry:
        checks.one_of(f"{where}: delimiter", entry["delimiter"], [*DELIMITERS, NO_DELIMITER])
    entry["labels"] = _labels(where, entry.get("labels", {}))
    entry["skip_labels"] = frozenset(map(label_key, entry.get("skip_labels", ())))
    return Source(**entry)


def _caption(name: str, names: Sequence[str]) -> str:
    if re.fullmatch("[A-H]", name):
        return f"{name}."
    outer = name.partition(".")[0]
    words = (
        outer
        if sum(other.partition(".")[0] == outer for other in names) == 1
        else name.rpartition(".")[2]
    )
    words = re.sub(r"[_{}]", " ", words).strip()
    caption = words[:1].upper() + words[1:]
    return caption if caption.endswith(("?", ":")) else f"{caption}:"


def _question_lines(columns: Mapping[int, str | int]) -> list[str]:
    """Each named column gets a line. A title and its body, or numbered columns, share one."""
    names = [column for column in columns.values() if isinstance(column, str)]
    is_titled = len(names) == 2 and re.search("title|headline|subject", names[0], re.IGNORECASE)
    if len(names) < len(columns) or is_titled:
        return ["Text: " + " ".join(f"{{text#{place}}}" for place in columns)]
    return [f"{_caption(str(name), names)} {{text#{place}}}" for place, name in columns.items()]


def _in_own_places(example: str, columns: FileColumns) -> str:
    """Lays several `text` columns out in place of `{text}`, with the options last."""
    names = columns.source.text
    choices = columns.choices
    lines = _question_lines(
        {place: name for place, name in enumerate(names) if place not in choices.places}
    )
    if not choices.places and len(lines) < 2:
        return example
    lines += [
        f"{letter}. {{text#{place}}}"
        for letter, place in zip(choices.letters, choices.places, strict=False)
    ]
    return example.replace(
        "Text: {text}" if example == Template.example else "{text}", "\n".join(lines)
    )


def _form(where: str, task: dict[str, Any], example: str) -> Form:
    """`example` is the pattern for a task that has none of its own."""
    turns = (task["user"], task.get("assistant", "{label}")) if "user" in task else None
    if "assistant" in task and turns is None:
        raise InputError(f"{where} has assistant, and so needs user too.")
    example = task.get("example", "\n".join(turns) if turns else example)
    return Form.checked(where, example, turns, task.get("verbatim", False))


def _words(
    where: str, labels: Mapping[str, str], keywords: Mapping[str, Any]
) -> dict[str, tuple[str, ...]]:
    words: dict[str, tuple[str, ...]] = {word: (word,) for word in labels.values()}
    by_key = {label_key(word): word for word in words} | dict(labels)
    for key, value in keywords.items():
        extra = value if isinstance(value, list) else [value]
        label = word_for(key, by_key)
        if label is None or not all(isinstance(word, str) and word.strip() for word in extra):
            raise InputError(
                f"{where}: keywords must map labels to lists of words, as in Science = "
                f'["tech"]; see {key}.'
            )
        words[label] += tuple(word.strip() for word in extra)
    owners: dict[str, str] = {}
    for label, own in words.items():
        for word in own:
            if owners.setdefault(label_key(word), label) != label:
                raise InputError(
                    f"{where}: {word!r} would count as both {owners[label_key(word)]} and {label}."
                )
    if len(words) < 2:
        raise InputError(f"{where} needs at least two different labels.")
    return words


def _pattern(where: str, pattern: str | None) -> re.Pattern[str] | None:
    try:
        return None if pattern is None else re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"{where}: pattern is no regular expression: {error}. Put it in single quotes."
        ) from error


def _whole_number(where: str, task: dict[str, Any], key: str, least: int) -> int | None:
    return checks.whole_number(f"{where}: {key}", task[key], least) if key in task else None


def _metric(where: str, task: dict[str, Any], train: FileColumns, form: Form) -> str:
    """Returns the task's own metric, or the one that its answers leave no doubt about."""
    if "metric" in task:
        return checks.one_of(f"{where}: metric", task["metric"], METRICS)
    # Listed labels are classes, unless holding a row out would take the only example of its label.
    if train.choices.letters or (train.listed and "test" in task):
        return "label"
    labels = [row.label for row in examples_of(train, form.inputs, verbatim=form.verbatim).examples]
    if are_free_text(labels):
        return "exact"
    if not train.listed:
        require_classes(where, labels)
    return "label"


def _task(where: str, folder: Path, table: Any, template: Template) -> TextTask:
    task = _checked(where, table, _TASK_KEYS, "name", "train")
    sources = [_source(where, folder, task, role) for role in ("train", "test") if role in task]
    form = _form(where, task, template.example)
    splits = [read_columns(source, form.inputs) for source in sources]
    if len({(split.source.text, split.choices.places) for split in splits}) == 1:
        form = _form(where, task, _in_own_places(template.example, splits[0]))
    metric = _metric(where, task, splits[0], form)
    is_free = metric != "label"
    train, *tests = (
        examples_of(split, form.inputs, verbatim=form.verbatim, is_free=is_free) for split in splits
    )

    labels = {
        key: word for key, word in sources[0].labels.items() if key not in sources[0].skip_labels
    }
    if not (is_free or labels):
        # An option may happen never to be right among the demonstrations.
        labelled = [train, *tests] if splits[0].choices.letters else [train]
        found = sorted({row.label for rows in labelled for row in rows.examples})
        require_few_enough(where, found)
        labels = {label_key(word): word for word in found}
    words = _words(where, labels, task.get("keywords", {})) if labels else {}
    return TextTask(
        name=single_spaced(task["name"]),
        form=dataclasses.replace(form, labels=", ".join(words)),
        train=train,
        test=_with_labels_of_train(where, tests[0], words) if tests else None,
        words=words,
        metric=metric,
        text_columns=tuple(sources[0].text),
        pattern=_pattern(where, task.get("pattern")),
        instruction=filled(task.get("instruction", "").strip(), {"labels": ", ".join(words)}),
        examples=_whole_number(where, task, "examples", 0),
        queries=_whole_number(where, task, "queries", 1),
    )


def _with_labels_of_train(where: str, test: FileExamples, words: Collection[str]) -> FileExamples:
    if not words:
        return test
    spellings = {label_key(word): word for word in words}
    if unknown := sorted(
        {row.label for row in test.examples if label_key(row.label) not in spellings}
    ):
        raise InputError(
            f"{where}: test has the label {unknown[0]!r}, which train lacks. skip_labels leaves "
            "it out."
        )
    examples = tuple(row._replace(label=spellings[label_key(row.label)]) for row in test.examples)
    changed = test.changed.copy()
    changed["had their label spelled as in train"] = sum(map(operator.ne, examples, test.examples))
    return dataclasses.replace(test, examples=examples, changed=changed)


def read_task_file(name_or_path: str | os.PathLike) -> TaskFile:
    """Reads a task file and its data, a folder of Task Haystack, or a built-in `iccl:` name."""
    path = Path(name_or_path).expanduser()
    if os.fspath(name_or_path).startswith("iccl:"):
        presets = {f"iccl:{preset.stem}": preset for preset in sorted(_PRESETS.glob("*.toml"))}
        path = presets[checks.one_of("A built-in task file", os.fspath(name_or_path), presets)]
    if path.is_dir():
        return read_haystack(path)
    try:
        content = tomllib.loads(files.read_text(path, MAX_BYTES, None, "plain letters"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Use straight quotes, and / in paths."
        ) from error
    if isinstance(content.get("task"), dict) or not content.get("task"):
        raise InputError(f"{path} must begin each task with [[task]], in double brackets.")
    _checked(str(path), content, {"task": (list,), "prompt": (dict,), "note": (str,)})
    template = Template(**_checked(f"{path}, [prompt]", content.get("prompt", {}), _PROMPT_KEYS))
    tasks = tuple(
        _task(f"{path}, task {n}", path.parent, one, template)
        for n, one in enumerate(content["task"], 1)
    )
    if len({task.name for task in tasks} - {""}) < len(tasks):
        raise InputError(f"Each task of {path} needs a name of its own.")
    labels = {"labels": ", ".join(dict.fromkeys(word for task in tasks for word in task.words))}
    system, preamble = (filled(text, labels) for text in (template.system, template.preamble))
    template = dataclasses.replace(template, system=system, preamble=preamble)
    return TaskFile(tasks, template, content.get("note", ""))
