"""Remark A.3 of Li et al. (2026): the training length, the learning rate, the width
and the heads.
"""

import dataclasses
import functools

import xarray as xr

from iccl_jax._src.report import claims
from iccl_jax._src.report.claims import Claim, Statement
from iccl_jax._src.report.grids import GRID, by_setting
from iccl_jax._src.report.tables import mean_cell
from iccl_jax._src.studies.study import Context, Study, made_with
from iccl_jax._src.studies.trained import group_fingerprints, seeds_for
from iccl_jax._src.training.settings import TrainSettings
from iccl_jax.examples import training_effects

_SOURCE = "Remark A.3"
_STABLE = Statement(
    "loss_stabilises_with_length",
    "Past a threshold, the final loss does not depend on the training length; here, 21 and 41 "
    "points agree within 10%.",
    _SOURCE,
)
_NOT_ALWAYS = Statement(
    "longer_training_prompts_not_always_better",
    "Longer training prompts are not always better: on the shortest prompts, the longest training "
    "does worse than some other.",
    _SOURCE,
)
_FACTORS = {"learning_rate": "learning rate", "width": "model's size", "heads": "number of heads"}


@dataclasses.dataclass(frozen=True)
class _Design:
    training: TrainSettings
    grid: dict[str, tuple]
    seeds: int
    num_prompts: int


_FULL = _Design(training_effects.TRAINING, dict(training_effects.GRID), 5, 1024)
_TINY = _Design(
    dataclasses.replace(training_effects.TRAINING, layers=1, steps=1, batch_size=2),
    {"points": (3,), "learning_rate": (0.01,), "width": (8,), "heads": (1,)},
    1,
    32,
)


def _run(context: Context, design: _Design = _FULL) -> xr.Dataset:
    out = context.folder / "runs" / "training_effects"
    seeds = seeds_for(context, design.seeds)
    dataset, cells = training_effects.run(
        out, design.training, design.grid, seeds, design.num_prompts
    )
    return made_with(dataset, design, group_fingerprints(cells))


def _claims(dataset: xr.Dataset) -> list[Claim]:
    by_length = by_setting(dataset, "error", "points").value_replicates
    middle = by_length.isel(points=-2)
    longest = by_length.isel(points=-1)
    share = claims.magnitude(longest - middle, ["seed", "replicate"]) / middle.mean()
    found = [
        _STABLE.judge("gpt2_paired", {"0.1 minus the relative change": 0.1 - share}),
        _NOT_ALWAYS.judge(
            "gpt2_paired", {"at 41 points minus at 11": longest - by_length.isel(points=0)}
        ),
    ]
    for setting, words in _FACTORS.items():
        change = by_setting(dataset, "error", setting).change_replicates.isel({setting: -1})
        statement = Statement(
            f"{setting}_affects_training", f"The {words} affects what is learned.", _SOURCE
        )
        found.append(
            statement.judge(
                "gpt2_paired",
                {"size of the change": claims.magnitude(change, ["seed", "replicate"])},
            )
        )
    return found


def _finding(dataset: xr.Dataset) -> str:
    def change(setting: str) -> str:
        first, *_, last = dataset[setting].values
        own = by_setting(dataset, "error", setting).isel({setting: -1})
        return f"{mean_cell('change')(own)} for {setting} from {first:g} to {last:g}"

    changes = "; ".join(map(change, training_effects.GRID))
    return (
        f"Over the grid the mean loss is {float(dataset.error.mean()):.2f}. It changes by "
        f"{changes}."
    )


STUDY = Study(
    name="training_effects",
    title="Training length, learning rate, width and heads (Remark A.3)",
    caption="GPT-2s of three layers with paired tokens, on noiseless linear tasks at d = "
    f"{training_effects.DIMS}, in five seeds of {_FULL.training.steps} steps each, where the "
    "paper takes 500,000. All are measured on the same prompts of 11 points. Under the fast "
    "recipe, models for 41 points train at that length in every sixth step.",
    run=_run,
    draw=GRID.draw,
    panels=GRID.panels,
    claims=_claims,
    tables=GRID.tables,
    finding=_finding,
    flags=("seed",),
    is_recorded=True,
    trial=functools.partial(_run, design=_TINY),
)
