"""A model that is told which task it is asked about both adapts and remembers."""

import dataclasses
import functools

import numpy as np
import xarray as xr

from iccl_jax._src.base.metrics import LABEL_ERRORS, in_words
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.learners.baselines import cued_ridge, predict_zero
from iccl_jax._src.learners.cue_adapters import ignoring_cues
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.measure import ranking
from iccl_jax._src.measure.cue_controls import control_replicates
from iccl_jax._src.measure.datasets import summarized
from iccl_jax._src.measure.ranking import DIMS, EXAMPLES, NOISE, TASKS, TRAIN_LENGTH
from iccl_jax._src.report import continual_table as matrices
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.continual_table import continual_table
from iccl_jax._src.report.tables import (
    Cell,
    Table,
    columns_along,
    mean_cell,
    table_of,
)
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.tasks.cues import task_cues, with_cues
from iccl_jax._src.theory.limits import final_error_floor

_CUES = 4
_MODELS = {**ranking.MODELS, "cued": "iccl:cued-d5"}


@dataclasses.dataclass(frozen=True)
class _Design:
    """The models in the table, and how many times the report's prompts are measured."""

    models: tuple[str, ...]
    repeats: int


_FULL = _Design(tuple(_MODELS), 16)
_TINY = _Design((), 1)
_BEATS_FLOOR = Statement(
    "cues_beat_the_floor",
    "With cues, every task's final error is under a tenth of the floor without them.",
    OUR_SOURCE,
)
_NO_LEAK = Statement(
    "unseen_cue_gives_nothing",
    "Under an unseen cue the error is at least 95% of that of predicting 0.",
    OUR_SOURCE,
)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    plain = ranking.independent_tasks()
    models = {name: load_model(_MODELS[name]) for name in design.models}
    tasks = with_cues(plain, task_cues(TASKS, size=_CUES))
    counts = context.settings.counts | {
        "num_prompts": design.repeats * context.settings.num_prompts
    }
    limit: dict[str, Learner] = {"cued_ridge": cued_ridge(NOISE**2, cue_dims=_CUES)}
    learners = {
        name: ignoring_cues(model, _CUES - model.cue_dims) for name, model in models.items()
    } | limit
    table = (
        continual_table(learners, tasks, EXAMPLES + 1, **counts)
        .dataset.drop_dims("run")
        .assign_attrs(names="ours")
    )  # type: ignore[arg-type]
    controlled: dict[str, Learner] = {
        **{name: model for name, model in models.items() if model.cue_dims},
        **limit,
        "cued_attention": linear_attention(
            *optimal_weights(np.eye(DIMS), train_length=TRAIN_LENGTH), cue_dims=_CUES
        ),
        "predict_zero": predict_zero(),
    }
    controls = summarized(
        control_replicates(controlled, tasks, EXAMPLES, "labelled", counts)
    ).rename(learner="controlled")  # type: ignore[arg-type]
    dataset = table.merge(controls, combine_attrs="override").assign(
        floor=float(final_error_floor(plain))
    )
    return made_with(
        dataset, design, {name: digest(load_model(name).params) for name in _MODELS.values()}
    )


def _claims(dataset: xr.Dataset) -> list[Claim]:
    errors = dataset.final_error_replicates.drop_vars("learner", errors="ignore").rename(
        controlled="learner"
    )
    guess = errors.sel(learner="predict_zero", cue="unseen", drop=True)
    learners = errors.drop_sel(learner="predict_zero")
    tenth = float(dataset.floor) / 10
    return [
        *_BEATS_FLOOR.judge_each(
            learners.sel(cue="right"),
            lambda own: {
                f"{tenth:.3f} minus task {t + 1}'s": tenth - own.isel(position=t)
                for t in range(TASKS)
            },
        ),
        *_NO_LEAK.judge_each(
            learners.sel(cue="unseen"),
            lambda own: {"its error minus 95% of that": (own - 0.95 * guess).mean("position")},
        ),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    rows = {"Learner": "controlled"}
    by_task: dict[str, Cell] = {}
    for name in LABEL_ERRORS:
        title = f"{in_words(name).capitalize()}, task {{}}"
        by_task |= columns_along(dataset, "position", mean_cell(name, 4, cue="right"), title)
    means = summarized(dataset.final_error_replicates.mean("position").to_dataset(name="error"))
    by_cue = columns_along(means, "cue", mean_cell("error"))
    return [
        matrices.summary_table(dataset),
        table_of(
            f"Under the right cue, with {EXAMPLES} examples before a task's own query",
            dataset,
            rows,
            by_task,
        ),
        table_of("Mean final error by the query's cue, on the same prompts", means, rows, by_cue),
    ]


def _finding(dataset: xr.Dataset) -> str:
    def error(learner: str, digits: int) -> str:
        return mean_cell("average", digits, learner=learner)(dataset)

    return (
        "Say which task you are asking about. After three tasks, a model that only adapts has the "
        f"mean error {error('task_sequences', 1)} on them, and with no cue and no reminder no "
        f"learner gets below {float(dataset.floor):.2f}. A small model trained with cues has "
        f"{error('cued', 3)}, where the limit is {error('cued_ridge', 3)}."
    )


STUDY = Study(
    name="cues",
    title="A model that adapts and remembers",
    caption=f"Three unrelated tasks of {EXAMPLES + 1} points at d = {DIMS}, with the noise "
    f"{NOISE}. Each row adds one task's points to the prompt, and each column asks about one "
    "task; light is good, and predicting 0 costs 5. The two GPT-2s see no cue. The Llama is "
    "iccl:cued-d5, which gets a one-hot cue with every input.",
    run=_run,
    draw=matrices.draw,
    panels=matrices.panels,
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
