"""The page of `iccl prompt`."""

import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.llm.figure import wrapped
from iccl_jax._src.llm.page import data_section
from iccl_jax._src.report import style
from iccl_jax._src.report.exhibit import Exhibit
from iccl_jax._src.report.page import Section, write_page
from iccl_jax._src.report.tables import Table

_LOOKS = {
    "plain": style.Look("Plain prompt", style.GREY, "o"),
    "chosen": style.Look("Chosen prompt", style.RED, "D"),
}


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    tasks, tokens, pairs = axes[0]
    places = np.arange(dataset.sizes["task"])
    names = [wrapped(name, 20, 2 if len(places) < 7 else 1) for name in dataset.task.values]
    for offset, (name, look) in zip((-0.12, 0.12), _LOOKS.items(), strict=True):
        own = dataset.sel(prompt=name)
        value, low, high = own.accuracy.values.T
        tasks.errorbar(
            value,
            places + offset,
            xerr=[value - low, high - value],
            fmt=look.marker,
            color=look.color,
            label=look.label,
        )
        tokens.plot(own.tokens, own.objective, marker=look.marker, color=look.color)
    tasks.set_yticks(places, names)
    tasks.set(
        xlim=(0, 1),
        ylim=(len(places) - 0.5, -0.5),
        xlabel="accuracy, with its 95% interval",
        title="Each task",
    )
    tokens.set(
        xlim=(0, None),
        ylim=(0, 1),
        xlabel="shared tokens",
        ylabel=dataset.attrs["objective_name"],
        title="With fewer examples",
    )
    value, low, high = np.moveaxis(dataset.interference.values, -1, 0)
    reach = max(np.abs(np.nan_to_num(value)).max(), 0.01)
    image = pairs.imshow(value, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
    pairs.figure.colorbar(image, ax=pairs, label="change of the score")
    pairs.plot(
        *np.nonzero((low > 0) | (high < 0))[::-1],
        "*",
        color="black",
        markeredgecolor="white",
        markersize=9,
        label="Its interval excludes 0",
    )
    pairs.set_xticks(places, names, rotation=30, ha="right")
    pairs.set_yticks(places, names)
    pairs.set(xlabel="the task that follows it", title="Interference", facecolor=style.LIGHT_GREY)
    pairs.grid(False)


def _with_interval(parts: xr.DataArray, sign: str = "") -> str:
    value, low, high = parts.values
    return "" if np.isnan(value) else f"{value:{sign}.2f} [{low:{sign}.2f}, {high:{sign}.2f}]"


def _tables(dataset: xr.Dataset) -> list[Table]:
    tasks = [dataset.sel(task=name) for name in dataset.task.values]
    before_and_after = [
        [
            own.task.item(),
            *map(str, own.examples.values),
            *map(_with_interval, own.accuracy),
            _with_interval(own.change, "+"),
        ]
        for own in tasks
    ]
    pairs = [
        [own.task.item(), *(_with_interval(cell, "+") for cell in own.interference)]
        for own in tasks
    ]
    header = [
        "Task",
        "Plain examples",
        "Chosen examples",
        "Plain accuracy",
        "Chosen accuracy",
        "Change",
    ]
    return [
        Table("On unseen queries, with 95% intervals", header, before_and_after),
        Table(
            "What it does to a row's task that a column's task follows it, with 95% intervals",
            ["Task", *dataset.task.values],
            pairs,
        ),
    ]


EXHIBIT = Exhibit(
    name="accuracy",
    title="Before and after",
    caption="The plain prompt has the file's order and as equal shares of examples as fill the "
    "same budget. The middle panel cuts both prompts to smaller budgets. Interference compares "
    "the search's random prompts in which one task follows another with those in which it comes "
    "first. Its score is the probability of the right answer, where the model gives one, and it "
    "holds for the search's own queries. One interval in twenty excludes 0 by chance.",
    draw=_draw,
    panels=lambda _: (1, 3),
    tables=_tables,
)


def usage(content: Mapping[str, Any]) -> str:
    """Returns five lines of Python that ask the first task about something."""
    name, template = next(iter(content["queries"].items()))
    fields = {field: "..." for _, field, _, _ in string.Formatter().parse(template) if field}
    lines = [
        "import json, pathlib",
        'saved = json.loads(pathlib.Path("prompt.json").read_bytes())',
        f"task, fields = {name!r}, {fields!r}",
    ]
    if "messages" in content:
        return "\n".join(
            [
                *lines,
                'messages = saved["messages"]',
                'messages[-1]["content"] += saved["chat_queries"][task].format(**fields)',
            ]
        )
    return "\n".join(
        [
            *lines,
            'prompt = saved["prefix"] + saved["queries"][task].format(**fields)',
            "print(prompt)",
        ]
    )


def write(
    folder: Path,
    introduction: Sequence[str],
    content: Mapping[str, Any],
    dataset: xr.Dataset,
    accounts: Sequence[str],
    settings: Mapping[str, Any],
) -> None:
    texts = Table(
        "What follows it for each task",
        ["Task", "Text"],
        list(content["queries"].items()),
        is_prose=True,
    )
    shared = content["prefix"]
    if "messages" in content:
        shared = "\n\n".join(
            "[{role}]\n{content}".format(**message) for message in content["messages"]
        )
    about = "About " if content["tokens_are_estimated"] else ""
    size = (
        f"{about}{content['tokens']:,} tokens of the budget of {content['budget_tokens']:,}, "
        "which all queries share."
    )
    sections = [
        EXHIBIT.publish(dataset, folder),
        Section("prompt", "The saved prompt", size, tables=[texts], has_figure=False, code=shared),
        Section(
            "use",
            "Using it",
            "prompt.json holds exactly what was measured. Unless a task is verbatim, each text of "
            "a query was put on one line first, and whatever in it would read as a part of the "
            "prompt was broken up.",
            has_figure=False,
            code=usage(content),
        ),
        data_section(accounts),
    ]
    write_page(folder, f"A prompt for {content['model']}", introduction, sections, settings)
