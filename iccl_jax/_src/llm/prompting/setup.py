"""A search's tasks, queries and stages."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm import journal
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.sampling import (
    DEFAULT_QUERIES,
    TaskSample,
    in_asking_order,
    twins_together,
)
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.data.tasks import TaskFile, TextTask
from iccl_jax._src.llm.experiment import Experiment, experiment_of, without_repeats
from iccl_jax._src.llm.folder import answer_folder
from iccl_jax._src.llm.prompting.candidates import BYTES_A_TOKEN, PromptWriter
from iccl_jax._src.llm.prompting.objective import Objective
from iccl_jax._src.llm.prompting.scoring import Queries, Scorer
from iccl_jax._src.llm.prompting.settings import PromptSettings, llm_settings
from iccl_jax._src.llm.prompting.stages import SearchStages, fitting_stages, token_costs
from iccl_jax._src.llm.settings import LLMRuntime

KIND = "prompt"
_MOST_TASKS = 128
_ESTIMATED = (
    f"Without `tokenizer`, a token is taken to be {BYTES_A_TOKEN} bytes, so all counts of tokens "
    "are estimates and the budget may be passed."
)


@dataclasses.dataclass(frozen=True, eq=False)
class SearchSetup:
    """Checked settings with their data. The search sees `searching`, and never `held_out`."""

    settings: PromptSettings
    writer: PromptWriter
    objective: Objective
    searching: Queries
    held_out: Queries
    stages: SearchStages
    most_tokens: int

    @property
    def experiment(self) -> Experiment:
        return self.writer.experiment

    @property
    def names(self) -> list[str]:
        return [task.name for task in self.experiment.tasks]

    @property
    def most_queries(self) -> int:
        return self.stages.cost(
            *([np.ones(len(own)) for own in part] for part in (self.searching, self.held_out))
        )

    @property
    def warnings(self) -> list[str]:
        """Those that the experiment itself does not give."""
        return [_ESTIMATED] if self.writer.is_estimated else []


def _with_queries(task: TextTask, wanted: int | None) -> TextTask:
    if task.examples == 0:
        raise InputError(
            f"{task.name} has examples = 0, but the search gives every task at least one. Raise "
            "that."
        )
    rows = len(task.test.examples) if task.test else 2 * len(task.train.examples) // 3
    return dataclasses.replace(
        task, queries=task.queries or wanted or max(1, min(DEFAULT_QUERIES, rows))
    )


def _halves(sample: TaskSample, seed: int) -> list[list[Example]]:
    """Every beginning of each half has the classes in proportion. Twins stay together."""
    sets = twins_together(sample.queries)
    halves = [list(itertools.chain(*sets[turn::2])) for turn in range(2)]
    if min(map(len, halves)) < 2 or not sample.pool:
        raise InputError(
            f"{sample.task.name} has {len(sample.queries)} queries and {len(sample.pool)} other "
            "rows, but needs at least 4 and 1: to search on, to report on, and to show. Add rows, "
            "or change `queries`, or the task's own queries if it has them."
        )
    return [in_asking_order(sample.task, half, seed, is_held_out=False) for half in halves]


def search_setup(
    settings: PromptSettings, runtime: LLMRuntime | None = None, task_file: TaskFile | None = None
) -> SearchSetup:
    """Whatever is wrong with the settings or the data shows here, before anything is written."""
    task_file = without_repeats(task_file or read_task_file(settings.tasks))
    count = len(task_file.tasks)
    weights = np.array(settings.weights or [1.0] * count)
    if count > _MOST_TASKS:
        raise InputError(
            f"The search takes up to {_MOST_TASKS} tasks, but {settings.tasks} has {count:,}."
        )
    if len(weights) != count:
        raise InputError(
            f"`weights` must have one value for each of {count} tasks, but has {len(weights)}."
        )
    task_file = dataclasses.replace(
        task_file, tasks=tuple(_with_queries(task, settings.queries) for task in task_file.tasks)
    )
    # With other queries a search takes another course, so nesting them would save no answer.
    experiment = experiment_of(
        llm_settings(settings), runtime or LLMRuntime(), task_file, is_nested=False
    )
    experiment.announce()
    writer = PromptWriter(experiment, settings.budget_tokens)
    searching, held_out = zip(
        *(_halves(sample, settings.seed) for sample in experiment.protocol.samples), strict=True
    )
    costs = [token_costs(writer, queries) for queries in (searching, held_out)]
    stages = fitting_stages(costs[0], costs[1], settings.search_tokens)
    setup = SearchSetup(
        settings=dataclasses.replace(settings, rank_among=experiment.settings.rank_among),
        writer=writer,
        objective=Objective(weights / weights.sum() if settings.objective == "mean" else None),
        searching=searching,
        held_out=tuple(own[: stages.held_out_queries] for own in held_out),
        stages=stages,
        most_tokens=stages.cost(*costs),
    )
    for warning in setup.warnings:
        note(f"warning: {warning}")
    return setup


@contextlib.contextmanager
def scoring_in(
    path: Path, setup: SearchSetup, kept_defaults: Mapping[str, Any]
) -> Iterator[Scorer]:
    """Locks the search's folder, and yields a scorer that knows every answer in it."""
    settings = as_json(setup.settings)
    with answer_folder(
        path, KIND, setup.experiment, settings, kept_defaults=kept_defaults
    ) as folder:
        # This drops a line that a kill tore, which the next would otherwise continue.
        journal.write(path / journal.NAME, journal.read(path / journal.NAME))
        if folder.cache:
            note(f"Resuming {path}: {len(folder.cache):,} prompts have their answers.")
        with progress((), "asking", total=setup.most_queries, unit="query") as bar:
            yield Scorer(setup.writer, folder, bar)
