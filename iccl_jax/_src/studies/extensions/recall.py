"""Knowing a task that returns, with no cue: the Bayes learner, and a network."""

import dataclasses
import functools

import jax
import numpy as np
import xarray as xr

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.recall import recall_filter
from iccl_jax._src.learners.recurrent import change_point
from iccl_jax._src.measure.datasets import ci95, summarized
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.measure.savings import savings_replicates
from iccl_jax._src.report import style
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.savings import SAVINGS, TESTED_EXAMPLES
from iccl_jax._src.report.tables import Table, mean_cell, table_of
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.prompts import sample_prompts, schedule_layout

_DIMS = 5
_NOISE = 0.1
_POINTS = 13
_CHANGE_RATE = 1 / _POINTS
_RETURN_RATE = 0.7
_USUAL_BEAM = 8
_TASKS = np.zeros((4, _DIMS), np.float32)
_NO_CUE = Statement(
    "recall_needs_no_cue",
    f"After {TESTED_EXAMPLES} examples of a returning task, its error is under half that of the "
    "best learner that assumes no returns.",
    OUR_SOURCE,
)
_STILL_LEARNS = Statement(
    "recall_still_learns",
    f"After {_POINTS - 1} examples of a new task, its error is below 0.25.",
    OUR_SOURCE,
)
_BEAM = Statement(
    "usual_beam_suffices",
    f"A beam wider than {_USUAL_BEAM} gains less than 0.05 on a returning task.",
    OUR_SOURCE,
)


@dataclasses.dataclass(frozen=True)
class _Design:
    num_prompts: int
    beams: tuple[int, ...]


_FULL = _Design(8192, (1, 2, 4, _USUAL_BEAM, 16, 32, 64))
_TINY = _Design(32, (_USUAL_BEAM,))
_filter = functools.partial(recall_filter, _CHANGE_RATE, _RETURN_RATE, noise_std=_NOISE)


def _belief(seed: int) -> xr.Dataset:
    """Of the first prompt that the seed gives, not of a chosen one."""
    tasks = prior_tasks(_TASKS[:3], noise_std=_NOISE)
    layout = schedule_layout([0, 1, 2, 0], _POINTS)
    prompts = sample_prompts(seeded_key(seed, Stream.EVALUATION), tasks, layout, num_prompts=1)
    belief = jax.device_get(_filter().belief(prompts.xs[:, :-1], prompts.ys[:, :-1]))
    return xr.Dataset({"same_task": (("point", "other_point"), belief.same_task[0])})


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    counts = PromptCounts(num_prompts=design.num_prompts, num_probes=4, seed=context.settings.seed)
    tasks = prior_tasks(_TASKS, noise_std=_NOISE)
    model = load_model("iccl:recall")
    learners: dict[str, Learner] = {
        "recall_filter": _filter(),
        "change_point": change_point(_CHANGE_RATE, noise_std=_NOISE),
        "recall": model,
    }
    found = savings_replicates(learners, tasks, _POINTS, _POINTS - 1, counts)
    beams = {str(beam): _filter(beam=beam) for beam in design.beams}
    by_beam = savings_replicates(beams, tasks, _POINTS, TESTED_EXAMPLES, counts).error
    by_beam = by_beam.isel(age=-1, examples=-1, drop=True).rename(learner="beam")
    found["error_by_beam"] = by_beam.assign_coords(beam=list(design.beams))
    dataset = summarized(found).merge(_belief(counts["seed"])).assign_attrs(found.attrs)
    return made_with(dataset, design, fingerprints({"recall": [model]}))


def _draw(dataset: xr.Dataset, axes: np.ndarray) -> None:
    SAVINGS.draw(dataset, axes[:1])
    belief, beams, unused = axes[1]
    image = belief.imshow(dataset.same_task, cmap="Blues", vmin=0, vmax=1)
    belief.figure.colorbar(image, ax=belief, label="chance of the same task")
    edges = np.arange(0, 4 * _POINTS, _POINTS)
    belief.set(
        title="The filter's belief: A, B, C, A",
        xlabel="point",
        ylabel="point",
        xticks=edges,
        yticks=edges,
    )
    belief.grid(False)
    back = dataset.sel(history="returning")
    look = style.looks(dataset.learner.values)["recall_filter"]
    style.draw(beams, back.beam, back.error_by_beam, ci95(back, "error_by_beam"), look)
    beams.set(
        title=f"Returning, after {TESTED_EXAMPLES} examples",
        xlabel="the filter's beam",
        ylabel="MSE",
    )
    style.log_scale(beams, "x")
    beams.set_ylim(bottom=0)
    unused.remove()


def _claims(dataset: xr.Dataset) -> list[Claim]:
    errors = dataset.error_replicates.isel(age=-1)
    back = errors.sel(history="returning", examples=TESTED_EXAMPLES)
    limit = back.sel(learner="change_point", drop=True) / 2
    recalling = {"learner": ["recall_filter", "recall"]}
    learned = errors.sel(history="new", **recalling).isel(examples=-1)
    by_beam = dataset.error_by_beam_replicates.sel(history="returning")
    gain = by_beam.sel(beam=_USUAL_BEAM) - by_beam.isel(beam=-1)
    return [
        *_NO_CUE.judge_each(
            back.sel(recalling), lambda own: {"half of change_point's, minus its own": limit - own}
        ),
        *_STILL_LEARNS.judge_each(learned, lambda own: {"0.25 minus its error": 0.25 - own}),
        _BEAM.judge("recall_filter", {"0.05 minus the widest beam's gain": 0.05 - gain}),
    ]


def _tables(dataset: xr.Dataset) -> list[Table]:
    columns = {
        name.capitalize(): mean_cell("error_by_beam", history=name) for name in ("returning", "new")
    }
    by_beam = table_of(
        f"The filter's MSE after {TESTED_EXAMPLES} examples", dataset, {"Beam": "beam"}, columns
    )
    return [*SAVINGS.tables(dataset), by_beam]


def _finding(dataset: xr.Dataset) -> str:
    def error(learner: str, history: str = "returning", examples: int = TESTED_EXAMPLES) -> str:
        return mean_cell("error", 2, learner=learner, history=history, examples=examples)(
            dataset.isel(age=-1)
        )

    return (
        f"With no cue, a network knows a returning task from {TESTED_EXAMPLES} examples: its "
        f"error is {error('recall')}, against {error('recall', 'new')} when the same task is new. "
        f"The Bayes learner has {error('recall_filter')}, and the best that assumes no returns "
        f"{error('change_point')}."
    )


STUDY = Study(
    name="recall",
    title="Remembering without being told",
    caption=f"Three tasks of {_POINTS} points at d = {_DIMS}, with the noise {_NOISE}. "
    f"{SAVINGS.caption} The network is one seed, so its intervals cover the prompts alone.",
    run=_run,
    draw=_draw,
    panels=lambda _: (2, 3),
    claims=_claims,
    tables=_tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
