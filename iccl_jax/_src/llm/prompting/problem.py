"""A search's tasks, queries and folder."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.progress import note, progress
from iccl_jax._src.base.settings import as_json
from iccl_jax._src.llm import journal, run_folder
from iccl_jax._src.llm.answering import Answers
from iccl_jax._src.llm.backends.backend import Backend
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.data.sampling import Split, in_asking_order, twins_together
from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.data.tasks import TaskFile, TextTask
from iccl_jax._src.llm.experiment import prepare, without_repeats
from iccl_jax._src.llm.prompting.candidates import BYTES_A_TOKEN, Writer
from iccl_jax._src.llm.prompting.objective import Objective
from iccl_jax._src.llm.prompting.schedule import Schedule, fitting_schedule, token_costs
from iccl_jax._src.llm.prompting.scoring import Queries, Scorer
from iccl_jax._src.llm.prompting.settings import PromptSettings, StoredPromptSettings
from iccl_jax._src.llm.run_folder import Served
from iccl_jax._src.llm.settings import LLMRuntime
from iccl_jax._src.planning.costs import MAX_TASKS
from iccl_jax._src.storage import files

KIND = "prompt"
_USUAL_QUERIES = 200
ESTIMATED = (
    f"Without --tokenizer, a token is taken to be {BYTES_A_TOKEN} bytes, so all counts of tokens are estimates and the "
    "budget may be passed."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Checked settings with their data. The search sees `searching`, and only the report sees `held_out`."""

    settings: PromptSettings
    writer: Writer
    objective: Objective
    searching: Queries
    held_out: Queries
    schedule: Schedule
    most_tokens: int

    @property
    def names(self) -> list[str]:
        return [task.name for task in self.writer.experiment.task_file.tasks]

    @property
    def most_queries(self) -> int:
        return self.schedule.cost(*([np.ones(len(own)) for own in part] for part in (self.searching, self.held_out)))

    @property
    def is_estimated(self) -> bool:
        return self.writer.experiment.encoder.tokenizer is None


def _with_queries(task: TextTask, wanted: int | None) -> TextTask:
    if task.examples == 0:
        raise InputError(f"{task.name} has examples = 0, but the search gives every task at least one. Raise that.")
    rows = len(task.test.examples) if task.test else 2 * len(task.train.examples) // 3
    return dataclasses.replace(task, queries=task.queries or wanted or max(1, min(_USUAL_QUERIES, rows)))


def _halves(split: Split, seed: int) -> list[list[Example]]:
    """Each half, and every beginning of it, has the classes in their own proportions. Twins stay together."""
    sets = twins_together(split.queries)
    halves = [list(itertools.chain(*sets[turn::2])) for turn in range(2)]
    if min(map(len, halves)) < 2 or not split.pool:
        raise InputError(
            f"{split.task.name} has {len(split.queries)} queries and {len(split.pool)} other rows, but needs at least "
            "4 and 1: to search on, to report on, and to show. Add rows, or change --queries, or the task's own "
            "queries if it has them."
        )
    return [in_asking_order(split.task, half, seed, is_held_out=False) for half in halves]


def problem(settings: PromptSettings, task_file: TaskFile | None = None) -> Problem:
    """Whatever is wrong with the settings or the data shows here, before a model is loaded or a file is written."""
    task_file = task_file or read_task_file(settings.tasks)
    task_file = task_file if task_file.is_haystack else without_repeats(task_file)
    count, weights = len(task_file.tasks), np.array(settings.weights or [1.0] * len(task_file.tasks))
    if count > MAX_TASKS:
        raise InputError(f"The search takes up to {MAX_TASKS} tasks, but {settings.tasks} has {count:,}.")
    if len(weights) != count:
        raise InputError(f"weights must have one value for each of {count} tasks, but has {len(weights)}.")
    tasks = tuple(_with_queries(task, settings.queries) for task in task_file.tasks)
    experiment = prepare(settings.for_llm(), dataclasses.replace(task_file, tasks=tasks), says_unseen_labels=False)
    if experiment.encoder.tokenizer is None:
        note(f"warning: {ESTIMATED}")
    writer = Writer(experiment, settings.budget_tokens)
    searching, held_out = zip(*(_halves(split, settings.seed) for split in experiment.protocol.splits), strict=True)
    costs = token_costs(writer, searching), token_costs(writer, held_out)
    schedule = fitting_schedule(*costs, settings.search_tokens)
    objective = Objective(weights / weights.sum() if settings.objective == "mean" else None)
    held_out = tuple(own[: schedule.held_out_queries] for own in held_out)
    return Problem(settings, writer, objective, searching, held_out, schedule, schedule.cost(*costs))


@contextlib.contextmanager
def scoring_in(folder: Path, found: Problem, runtime: LLMRuntime) -> Iterator[tuple[Scorer, Served]]:
    """Locks the search's folder, and yields a scorer that knows every answer in it."""
    settings, experiment = found.settings, found.writer.experiment
    with files.owned_folder(folder, KIND) as manifest:
        # A search that has no answer yet binds nobody.
        earlier = manifest if manifest and any(journal.read(folder)) else {"settings": {}}
        names = {field.name for field in dataclasses.fields(StoredPromptSettings)}
        identity = StoredPromptSettings(
            **{name: value for name, value in vars(settings).items() if name in names}
            | run_folder.model_identity(experiment.settings, runtime, earlier),
            data_fingerprint=run_folder.data_fingerprint(experiment.task_file),
        )
        if earlier["settings"]:
            files.require_same_settings(folder, earlier, identity)
        served = Served(folder, earlier.get("served_model"), earlier.get("caveats", []))

        def write(backend: Backend | None = None) -> None:
            if backend is None or served.has_news(backend):
                more = {"search": as_json(settings), "served_model": served.model, "caveats": served.caveats}
                files.write_manifest(folder, KIND, as_json(identity), **more)

        write()
        answers = Answers(experiment, runtime, write)
        for record in journal.read(folder):
            answers.learn_from(record)
        # This drops a line that a kill tore, which the next would otherwise continue.
        journal.rewrite(folder, journal.read(folder), lambda _: True)
        if answers:
            note(f"Resuming {folder}: {len(answers):,} prompts have their answers.")
        with progress((), "asking", total=found.most_queries, unit="query") as bar:
            yield Scorer(found.writer, answers, folder, bar), served
