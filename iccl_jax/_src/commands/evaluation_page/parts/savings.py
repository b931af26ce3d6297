"""Whether a model knows a task that returns."""

import xarray as xr

from iccl_jax._src.commands.evaluation_page.part import Part
from iccl_jax._src.commands.evaluation_page.testbed import Testbed
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.learners.recall import recall_filter
from iccl_jax._src.learners.recurrent import change_point
from iccl_jax._src.measure.datasets import noted
from iccl_jax._src.measure.groups import grouped
from iccl_jax._src.measure.savings import savings_replicates
from iccl_jax._src.report.savings import SAVINGS

_MOST_BLOCKS = 3
_RETURN_RATE = 0.7
_LEAST_NOISE = 0.1
_MOST_FILTER_DIMS = 10


def _filters(testbed: Testbed, examples: int) -> dict[str, Learner]:
    """They are the Bayes learners only for Gaussian weights round 0."""
    family = testbed.distribution
    is_gaussian = (
        family.family in ("linear", "noisy_linear")
        and not any(family.task_mean)
        and not family.pool_size
    )
    if not is_gaussian or family.dims > _MOST_FILTER_DIMS or not family.task_std:
        return {}
    rate = 1 / (examples + 1)
    noise = max(family.noise_std, _LEAST_NOISE * family.task_std)
    return {
        "recall_filter": recall_filter(
            rate, _RETURN_RATE, noise_std=noise, task_std=family.task_std
        ),
        "change_point": change_point(rate, noise_std=noise, task_std=family.task_std),
    }


def _measure(testbed: Testbed) -> xr.Dataset:
    blocks = min(len(testbed.tasks), _MOST_BLOCKS)
    examples = max(
        1, min(max(testbed.asked_examples), testbed.lengths.usable_points // (blocks + 1))
    )
    learners: dict[str, Learner] = {**testbed.named_models, **_filters(testbed, examples)}
    found = savings_replicates(
        learners, testbed.distribution.tasks(blocks + 1), examples, examples - 1, testbed.counts
    )
    return noted(
        grouped(found, testbed.groups), f"{blocks} tasks of {examples} examples come first."
    )


def _applies(testbed: Testbed) -> bool:
    return testbed.has_family and len(testbed.tasks) > 1 and not testbed.cue_dims


def _has_seen_returns(testbed: Testbed) -> bool:
    return any((one.settings or {}).get("return_rate") for one in testbed.models)


PART = Part(55, SAVINGS, _measure, _applies, is_usual=_has_seen_returns)
