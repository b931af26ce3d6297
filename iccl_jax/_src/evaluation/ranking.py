"""The learners that the studies of remedies compare, on tasks at d = 5 with the noise 0.1."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from iccl_jax._src.evaluation.evaluate import evaluate
from iccl_jax._src.learners import baselines, recurrent
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.layers import optimal_weights
from iccl_jax._src.learners.linear_attention import linear_attention
from iccl_jax._src.storage.models import load_model
from iccl_jax._src.tasks.prior import prior_tasks
from iccl_jax._src.tasks.tasks import Tasks

DIMS, NOISE, TASKS, EXAMPLES, TRAIN_LENGTH = 5, 0.1, 3, 12, 12
MODELS = {"single_task": "iccl:single-task-d5", "task_sequences": "iccl:task-sequences-d5"}
METRICS = ["generalization", "final_error"]
_DECAYS = (0.5, 0.6, 0.7, 0.78, 0.84, 0.88, 0.92, 0.96, 1.0)
GRIDS = {
    "decayed_attention": _DECAYS,
    "delta_rule": (0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1.0, 1.2, 1.4),
    "recursive_least_squares": (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1.0),
}


def independent_tasks(count: int = TASKS) -> Tasks:
    return prior_tasks(np.zeros((count, DIMS), np.float32), noise_std=NOISE)


def with_parameter(name: str, value: float) -> Learner:
    if name == "decayed_attention":
        return linear_attention(*optimal_weights(np.eye(DIMS), train_length=TRAIN_LENGTH), decay=value)
    return recurrent.delta_rule(value) if name == "delta_rule" else recurrent.recursive_least_squares(value)


def measure(learners: Mapping[str, Learner], counts: Mapping[str, Any]) -> xr.Dataset:
    """Returns replicates on three tasks of 13 points each, with true labels."""
    return evaluate(
        learners, independent_tasks(), EXAMPLES, past_queries="labelled", transfer=False, **counts
    ).replicates[METRICS]


def over_grids(counts: Mapping[str, Any]) -> xr.Dataset:
    """Returns replicates of the means over the tasks, over (`family`, `setting`)."""
    found = measure(
        {f"{name} {value}": with_parameter(name, value) for name, grid in GRIDS.items() for value in grid}, counts
    )
    dims = ("replicate", "family", "setting")
    variables = {
        name: (dims, found[name].mean("position").values.reshape(-1, len(GRIDS), len(_DECAYS))) for name in METRICS
    }
    return xr.Dataset(variables, {"family": list(GRIDS), "parameter": (dims[1:], list(GRIDS.values()))})


@dataclasses.dataclass(frozen=True)
class Contenders:
    learners: dict[str, Learner]
    tuned: dict[str, float]


def contenders(counts: Mapping[str, Any]) -> Contenders:
    """Tunes each parameter for generalization, on other prompts than `counts` gives."""
    errors = over_grids({**counts, "seed": counts["seed"] ^ 1}).generalization.mean("replicate")
    tuned = {name: grid[int(errors.sel(family=name).argmin("setting"))] for name, grid in GRIDS.items()}
    learners: dict[str, Learner] = {
        "attention": with_parameter("decayed_attention", 1.0),
        "least_squares": baselines.least_squares(),
        **{name: with_parameter(name, value) for name, value in tuned.items()},
        "change_point": recurrent.change_point(1 / (EXAMPLES + 1), noise_std=NOISE),
        **{name: load_model(shipped) for name, shipped in MODELS.items()},
    }
    return Contenders(learners, tuned)
