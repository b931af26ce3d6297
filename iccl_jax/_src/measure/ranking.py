"""Every remedy on the same task sequences at d = 5 with the noise 0.1, ranked, with the limits
beside them.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.base.metrics import LABEL_ERRORS
from iccl_jax._src.learners import baselines, recurrent
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.learners.recurrent import unhedged
from iccl_jax._src.measure.evaluate import evaluate
from iccl_jax._src.measure.groups import Seeds, runs_of, summarized_by_group
from iccl_jax._src.measure.monte_carlo import replicated_means
from iccl_jax._src.measure.sampling import PromptCounts, Sampling
from iccl_jax._src.measure.schedules import oracle_errors
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.tasks.tasks import Tasks
from iccl_jax._src.theory.limits import best_token_weights, final_error_floor

DIMS = 5
NOISE = 0.1
TASKS = 3
EXAMPLES = 12
TRAIN_LENGTH = 12
MODELS = {"single_task": "iccl:single-task-d5", "task_sequences": "iccl:task-sequences-d5"}
LIMITS = ("oracle", "best_weights", "floor")
_DECAYS = (0.5, 0.6, 0.7, 0.78, 0.84, 0.88, 0.92, 0.96, 1.0)
GRIDS = {
    "decayed_attention": _DECAYS,
    "delta_rule": (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.2, 1.4),
    "recursive_least_squares": (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0),
}


def more_prompts(sampling: Sampling) -> PromptCounts:
    """These prompts are short, so the report takes four times its usual number."""
    return sampling.counts | {"num_prompts": 4 * sampling.num_prompts}


def independent_tasks(count: int = TASKS) -> Tasks:
    return prior_tasks(np.zeros((count, DIMS), np.float32), noise_std=NOISE)


def with_parameter(name: str, value: float) -> Learner:
    if name == "decayed_attention":
        return linear_attention(
            *optimal_weights(np.eye(DIMS), train_length=TRAIN_LENGTH), decay=value
        )
    return (
        recurrent.delta_rule(value)
        if name == "delta_rule"
        else recurrent.recursive_least_squares(value)
    )


def measure(learners: Mapping[str, Learner], counts: PromptCounts) -> xr.Dataset:
    """Returns replicates on three tasks of 13 points each, with true labels."""
    return evaluate(
        learners, independent_tasks(), EXAMPLES, past_queries="labelled", transfer=False, **counts
    ).replicates[list(LABEL_ERRORS)]


def over_grids(counts: PromptCounts) -> xr.Dataset:
    """Returns replicates of the means over the tasks, over (`family`, `setting`)."""
    found = measure(
        {
            f"{name} {value}": with_parameter(name, value)
            for name, grid in GRIDS.items()
            for value in grid
        },
        counts,
    )
    dims = ("replicate", "family", "setting")
    variables = {
        name: (dims, found[name].mean("position").values.reshape(-1, len(GRIDS), len(_DECAYS)))
        for name in LABEL_ERRORS
    }
    return xr.Dataset(
        variables, {"family": list(GRIDS), "parameter": (dims[1:], list(GRIDS.values()))}
    )


@dataclasses.dataclass(frozen=True)
class Remedies:
    """The learners that are compared, and the value that each tunable one was given."""

    learners: dict[str, Learner]
    tuned: dict[str, float]


def tuned_remedies(counts: PromptCounts) -> Remedies:
    """Tunes each parameter for generalization, on other prompts than `counts` gives."""
    errors = over_grids(
        {**counts, "seed": derived_seed(counts["seed"], Stream.TUNING)}
    ).generalization.mean("replicate")
    tuned = {
        name: grid[int(errors.sel(family=name).argmin("setting"))] for name, grid in GRIDS.items()
    }
    learners: dict[str, Learner] = {
        "attention": with_parameter("decayed_attention", 1.0),
        "least_squares": baselines.least_squares(),
        **{name: with_parameter(name, value) for name, value in tuned.items()},
        "change_point": recurrent.change_point(1 / (EXAMPLES + 1), noise_std=NOISE),
        **{name: load_model(shipped) for name, shipped in MODELS.items()},
    }
    return Remedies(learners, tuned)


@formula_jit
def _exact_limits() -> dict[str, Any]:
    tasks = independent_tasks()
    best = functools.partial(best_token_weights, train_length=TRAIN_LENGTH)
    # At task t's query the earlier tasks also have their own queries' labels.
    own = [best(tasks, EXAMPLES + (np.arange(TASKS) < t)).risk.total[t] for t in range(TASKS)]
    final = best(tasks, EXAMPLES + 1, query="final").risk.total
    return {
        "best_weights": [own, final],
        "floor": [[np.nan] * TASKS, [final_error_floor(tasks)] * TASKS],
    }


def ranked(own: Mapping[str, Learner | Seeds], counts: PromptCounts) -> xr.Dataset:
    remedies = tuned_remedies(counts)
    layout = sequence_layout(TASKS, EXAMPLES, past_queries="labelled")
    if taken := set(own) & {*remedies.learners, "unhedged", *LIMITS}:
        raise InputError(
            f"learners uses the name {taken.pop()!r}, which the table has already. Choose another."
        )
    runs, groups = runs_of(own) if own else ({}, {})
    measured = measure(
        {**remedies.learners, "unhedged": unhedged(remedies.learners["change_point"]), **runs},
        counts,
    )
    oracle = replicated_means(
        lambda prompts: {"oracle": np.stack(oracle_errors(prompts, penalty=NOISE**2), axis=1)},
        independent_tasks(),
        layout,
        **counts,
    )[:, 0]
    limits = np.stack(
        [
            oracle,
            *(
                np.broadcast_to(np.array(values), oracle.shape)
                for values in _exact_limits().values()
            ),
        ],
        axis=1,
    )
    bounds = xr.Dataset(
        {
            name: (measured[name].dims, limits[:, :, index])
            for index, name in enumerate(LABEL_ERRORS)
        },
        {"learner": list(LIMITS), "position": measured.position},
    )
    both = xr.concat([measured, bounds], "learner")
    means = both.mean("position").assign(
        last_task=both.generalization.isel(position=-1, drop=True),
        first_task=both.generalization.isel(position=0, drop=True),
    )
    return (
        summarized_by_group(means, groups)
        .sortby("generalization")
        .assign_attrs(tuned=json.dumps(remedies.tuned))
    )


def rank_learners(
    learners: Mapping[str, Learner | Seeds] | None = None, *, num_prompts: int = 1024, seed: int = 0
) -> pd.DataFrame:
    """Returns the report's ranking with your own learners in it, best generalization first.

    The prompts hold three independent tasks of 13 points at d = 5, with the noise 0.1 and true
    labels. The columns are `generalization` and `final_error`, averaged over the tasks; the first
    and the last task's generalization; and their standard errors. The rows `oracle`, `best_weights`
    and `floor` are limits.

    Args:
        learners: Names, each with a learner or a group of seeds.
        num_prompts: The number of prompts.
        seed: Fixes the random draws.

    Examples:
        >>> import iccl_jax as iccl
        >>> "mine" in iccl.rank_learners({"mine": iccl.ridge(1.0)}, num_prompts=32).index
        True
    """
    dataset = ranked(learners or {}, {"num_prompts": num_prompts, "num_probes": 8, "seed": seed})
    return dataset.drop_dims(["replicate", "run"], errors="ignore").to_dataframe()
