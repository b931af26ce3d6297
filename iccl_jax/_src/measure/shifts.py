"""How learners do on one task whose prompts are shifted away from those of pretraining."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.linalg import map_factorising
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.learners.baselines import least_squares, predict_zero
from iccl_jax._src.learners.interface import Learner, as_pytrees, learner_jit
from iccl_jax._src.measure.beside_theory import solvable_like
from iccl_jax._src.measure.datasets import along
from iccl_jax._src.measure.errors import answers
from iccl_jax._src.measure.heavy_tails import Points, least_squares_tail
from iccl_jax._src.measure.monte_carlo import Chunk, monte_carlo, replicate_means
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.predictors.one_layer import one_layer
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.losses import SquaredLoss
from iccl_jax._src.tasks.shifts import TITLES, Shift, shifted_prompt, shifts
from iccl_jax._src.tasks.tasks import Tasks

_MULTIPLES_OF_DIMS = (0.2, 0.4, 0.6, 0.8, 1.25, 1.5, 2, 3)
_CHUNK = 32


def checked_shifts(names: Sequence[str], distribution: TaskDistribution) -> list[str]:
    """Returns the names to measure. The unshifted prompts always come first."""
    if distribution.classes:
        raise InputError(
            "`shifts` are for regression: they scale the labels, and add noise to them."
        )
    chosen = [checks.one_of("`shifts`", name, ["all", *TITLES]) for name in names]
    return list(TITLES if "all" in chosen else dict.fromkeys(["standard", *chosen]))


@functools.partial(light_jit, static_argnames=("points", "num_probes"))
def _prompts(
    key: PRNGKeyArray,
    first: int,
    tasks: Tasks,
    shift: Shift,
    counts: Array,
    points: int,
    num_probes: int,
) -> tuple:
    def draw(key: PRNGKeyArray) -> tuple:
        return shifted_prompt(key, tasks, shift, counts, points, num_probes)

    return map_factorising(draw, jax.random.split(jax.random.fold_in(key, first), _CHUNK))  # type: ignore[arg-type, return-value]


@learner_jit
def _errors(
    learner: Learner, counts: Array, xs: Array, ys: Array, probes: Array, targets: Array
) -> Array:
    return SquaredLoss()(answers(learner, SquaredLoss(), xs, ys, counts, probes), targets).mean(
        axis=-1
    )


def _theory(
    distribution: TaskDistribution, shift: Shift, counts: np.ndarray, train_length: float
) -> np.ndarray:
    """It applies where the query is drawn like the examples, and turning the inputs turns nothing
    else.
    """
    is_turnable = distribution.covariance is None and not any(distribution.task_mean)
    tasks = solvable_like(distribution, 1, weight_scale=shift.weight_scale * shift.label_scale)
    if (
        tasks is None
        or not shift.keeps_queries_like_examples
        or (shift.is_turned and not is_turnable)
    ):
        return np.full(len(counts), np.nan)
    trained_on = np.asarray(tasks.covariance)
    noise = distribution.noise_std
    if not checks.is_definite(trained_on):
        return np.full(len(counts), np.nan)
    tasks = dataclasses.replace(
        tasks,
        covariance=jax.device_put(
            np.float32(shift.input_scale**2)
            * (np.diag(shift.variances) if shift.is_turned else trained_on)
        ),
        noise_std=jax.device_put(
            np.full(1, shift.label_scale * math.hypot(noise, shift.added_noise), np.float32)
        ),
    )
    layer = one_layer(train_length=train_length, train_covariance=trained_on, train_noise_std=noise)
    return np.array([layer.generalization(tasks, count).total.item() for count in counts])


def shift_errors(
    models: Mapping[str, Learner],
    distribution: TaskDistribution,
    names: Sequence[str],
    *,
    most_examples: int,
    train_length: float,
    counts: PromptCounts,
) -> xr.Dataset:
    """Returns replicates of `error` over (`shift`, `replicate`, `learner`, `examples`)."""
    tasks = distribution.tasks()
    key = seeded_key(counts["seed"], Stream.EVALUATION)
    wanted = np.round(np.multiply(_MULTIPLES_OF_DIMS, distribution.live_dims))
    examples = np.unique(np.clip(wanted, 1, most_examples)).astype(np.int32)
    live = int(np.flatnonzero(np.diag(tasks.covariance))[-1]) + 1
    learners = as_pytrees(
        {**models, "least_squares": least_squares(), "predict_zero": predict_zero()}
    )

    def under(shift: Shift) -> xr.Dataset:
        def measure(first: int) -> Chunk:
            prompts = _prompts(
                key, first, tasks, shift, examples, int(examples[-1]) + 1, counts["num_probes"]
            )
            return {
                name: _errors(learner, examples, *prompts) for name, learner in learners.items()
            }

        means = replicate_means(
            monte_carlo(measure, num_prompts=counts["num_prompts"], size=_CHUNK),
            counts["num_prompts"],
        )
        theory = np.broadcast_to(
            _theory(distribution, shift, examples, train_length), (REPLICATES, 1, len(examples))
        )
        coords = {"learner": [*learners, "theory"], "examples": examples}
        errors = xr.DataArray(
            np.concatenate([means, theory], axis=1), coords, ("replicate", *coords), "error"
        )
        rank = np.count_nonzero(shift.variances if shift.is_turned else np.diag(tasks.covariance))
        points = Points(
            int(rank), distribution.is_linear and not (shift.added_noise or distribution.noise_std)
        )
        errors.loc[:, "least_squares"] += np.array(
            [least_squares_tail(count, points) for count in examples]
        )
        return errors.where(~((errors.examples >= rank) & shift.has_orthogonal_query)).to_dataset()

    return along("shift", names, (under(shifts(live)[name]) for name in names))
