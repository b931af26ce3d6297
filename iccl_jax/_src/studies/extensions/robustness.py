"""What varying the inputs in training does for a model under shifts."""

import dataclasses
import functools

import xarray as xr

from iccl_jax._src.measure.datasets import along, summarized
from iccl_jax._src.measure.ranking import more_prompts
from iccl_jax._src.measure.shifts import shift_errors
from iccl_jax._src.report.claims import OUR_SOURCE, Claim, Statement
from iccl_jax._src.report.shifts import SHIFTS
from iccl_jax._src.report.tables import mean_cell
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import fingerprints, trained
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.shifts import TITLES
from iccl_jax._src.training.settings import TrainSettings

_DIMS = 5
_POINTS = 18
_TRAININGS: dict[str, dict] = {
    "standard_inputs": {},
    "varied_inputs": {"vary_scale": 3.0, "vary_skew": 2.0},
}


@dataclasses.dataclass(frozen=True)
class _Design:
    training: TrainSettings
    seeds: int
    shifts: tuple[str, ...] = tuple(TITLES)
    trainings: tuple[str, ...] = tuple(_TRAININGS)


_TRAINING = TrainSettings(
    dims=_DIMS,
    points=_POINTS,
    network="llama",
    tokens="paired",
    loss="huber",
    steps=2000,
    batch_size=32,
)
_FULL = _Design(_TRAINING, 5)
_TINY = _Design(
    dataclasses.replace(_TRAINING, layers=1, width=8, steps=1, batch_size=2),
    1,
    ("skewed",),
    ("varied_inputs",),
)
_SCALE = Statement(
    "varied_scale_helps",
    "Varying the inputs in training lowers the error on scaled inputs.",
    OUR_SOURCE,
)
_SKEW = Statement(
    "varied_covariance_helps",
    "Varied inputs in training lower the error under a skewed covariance.",
    OUR_SOURCE,
)
_PRICE = Statement(
    "varied_inputs_cost",
    "Varied inputs in training raise the error on unshifted prompts.",
    OUR_SOURCE,
)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    models = {
        name: trained(
            context, name, dataclasses.replace(design.training, **_TRAININGS[name]), design.seeds
        )
        for name in design.trainings
    }

    def of_seed(seed: int) -> xr.Dataset:
        own = {name: seeds[seed] for name, seeds in models.items()}
        counts = more_prompts(context.settings)
        limits = {"most_examples": _POINTS - 1, "train_length": _POINTS - 1}
        return shift_errors(
            own, TaskDistribution(dims=_DIMS), design.shifts, **limits, counts=counts
        )

    dataset = summarized(along("seed", range(design.seeds), map(of_seed, range(design.seeds))))
    # Verdicts read only the most examples, and the rest would make the file ten times as large.
    by_seed = dataset.error_replicates.isel(examples=-1, drop=True)
    return made_with(dataset.assign(error_replicates=by_seed), design, fingerprints(models))


def _claims(dataset: xr.Dataset) -> list[Claim]:
    errors = dataset.error_replicates
    gains = errors.sel(learner="standard_inputs") - errors.sel(learner="varied_inputs")

    def gains_under(*shifts: str) -> dict[str, xr.DataArray]:
        return {f"gain, {TITLES[name].lower()}": gains.sel(shift=name) for name in shifts}

    return [
        _SCALE.judge("varied_inputs", gains_under("inputs_third", "inputs_triple")),
        _SKEW.judge("varied_inputs", gains_under("skewed")),
        _PRICE.judge("varied_inputs", {"error added": -gains.sel(shift="standard")}),
    ]


def _finding(dataset: xr.Dataset) -> str:
    def change(shift: str) -> str:
        own = dataset.isel(examples=-1).sel(shift=shift)
        before, after = (mean_cell("error", 2, learner=name)(own) for name in _TRAININGS)
        return f"from {before} to {after}"

    return (
        "Varying the inputs in training takes a model's error on inputs of three times the size "
        f"{change('inputs_triple')}, and that on ordinary prompts {change('standard')}."
    )


STUDY = Study(
    name="robustness",
    title="Training on varied inputs, against shifts",
    caption=f"Two Llamas at d = {_DIMS}, with the same 2,000 steps in each of five seeds. One "
    "sees only standard normal inputs. For the other, each prompt scales its inputs by a factor "
    "from 1/3 to 3 and skews their covariance, so those shifts lie within its training. "
    f"{SHIFTS.caption}",
    run=_run,
    draw=SHIFTS.draw,
    panels=SHIFTS.panels,
    claims=_claims,
    tables=SHIFTS.tables,
    finding=_finding,
    flags=("num_prompts", "num_probes", "seed"),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
