"""Any learners' errors at every point of a sampler's prompts."""

import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, PRNGKeyArray

from iccl_jax._src.base import checks
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.learners.baselines import Estimator
from iccl_jax._src.learners.interface import (
    Learner,
    ProbingLearner,
    as_pytrees,
    call,
    learner_jit,
    spec_of,
)
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure import heavy_tails
from iccl_jax._src.measure.datasets import as_exhibit, noted
from iccl_jax._src.measure.groups import Seeds, grouped, runs_of
from iccl_jax._src.measure.monte_carlo import Chunk, monte_carlo, replicate_means
from iccl_jax._src.storage import user_code
from iccl_jax._src.tasks.labels import LabelKind, Number
from iccl_jax._src.tasks.losses import Misclassification
from iccl_jax._src.tasks.own_sampler import (
    OwnSampler,
    checked_sampler,
    has_whole_labels,
    prompt_shapes,
)
from iccl_jax._src.tasks.samplers import Sampler, SamplerFunction, sample_batch
from iccl_jax._src.tasks.spec import MAX_POINTS, Spec, require_fit

_CHUNK = 16
_LEAK = 1e-3


@functools.partial(light_jit, static_argnames=("points",))
def _prompts(key: PRNGKeyArray, sampler: Sampler, number: int, points: int) -> tuple[Array, Array]:
    return sample_batch(key, sampler, number, _CHUNK, points)


@functools.partial(learner_jit, static_argnames=("label",))
def _errors(
    learner: Learner, xs: Array, ys: Array, label: LabelKind
) -> Float[Array, "batch quantities points"]:
    """Returns the loss and, for classes, whether the answer is right."""
    predictions = call(learner, xs, label.as_sampled(ys))
    loss = label.loss()
    if predictions.shape[2:] != loss.prediction_shape:
        wanted = ", ".join(["batch", "points", *map(str, loss.prediction_shape)])
        raise InputError(
            f"A learner returned {predictions.shape}, but for {label.description} it must be "
            f"[{wanted}]."
        )
    found = [loss(predictions, ys)]
    if classes := Spec(label=label).classes:
        found.append(1 - Misclassification(classes)(predictions, ys))
    return jnp.stack(found, axis=1)


def errors_of_prompts(
    learners: Mapping[str, Learner], sampler: Sampler, points: int, *, num_prompts: int, seed: int
) -> Iterator[np.ndarray]:
    """Yields `[prompts, learners, quantities, points]`, chunk by chunk."""
    key = seeded_key(seed, Stream.EVALUATION)
    label = sampler.spec.label or Number()

    def measure(first: int) -> Chunk:
        xs, ys = _prompts(key, sampler, first // _CHUNK, points)
        return {name: _errors(learner, xs, ys, label) for name, learner in learners.items()}

    return monte_carlo(measure, num_prompts=num_prompts, size=_CHUNK)


def _require_causal(name: str, learner: Learner, xs: np.ndarray, ys: np.ndarray) -> None:
    """One pass gives a learner every label, so one that reads too far would look perfect."""
    predict = learner_jit(call)
    expected = np.asarray(predict(learner, xs, ys))
    last = xs.shape[1] - 1
    for point in sorted({0, min(1, last), last // 2, last}):
        # From there on, each prompt gets its neighbour's points.
        other_xs = np.concatenate(
            [xs[:, : point + 1], np.roll(xs, 1, axis=0)[:, point + 1 :]], axis=1
        )
        other_ys = np.concatenate([ys[:, :point], np.roll(ys, 1, axis=0)[:, point:]], axis=1)
        found = np.asarray(predict(learner, other_xs, other_ys))
        if not np.allclose(
            found[:, point], expected[:, point], rtol=_LEAK, atol=_LEAK * ys.std(), equal_nan=True
        ):
            raise InputError(
                f"{name} is not causal: its prediction at point {point} changes with that point's "
                "label, or with later points. Prediction i may see only xs[:, :i + 1] and ys[:, "
                ":i]."
            )


def require_takes_prompts(name: str, learner: Learner, sampler: Sampler, points: int) -> None:
    taken = spec_of(learner)
    # A sampler does not say which of its coordinates are a cue.
    dims = (sampler.spec.input_size or 0) - taken.cue_dims
    require_fit(
        name,
        taken,
        Spec(dims=dims, cue_dims=taken.cue_dims, label=sampler.spec.label, max_points=points),
    )


def position_replicates(
    learners: Mapping[str, Learner], sampler: Sampler, points: int, *, num_prompts: int, seed: int
) -> xr.Dataset:
    """Returns `error`, and for classes `accuracy`, over (`replicate`, `learner`, `position`)."""
    pytrees = as_pytrees(learners)
    xs, ys = map(np.asarray, _prompts(seeded_key(seed, Stream.EVALUATION), sampler, 0, points))
    for name, learner in pytrees.items():
        require_takes_prompts(name, learners[name], sampler, points)
        if not isinstance(learner, TrainedModel | Estimator):
            _require_causal(name, learner, xs, (sampler.spec.label or Number()).as_sampled(ys))
    chunks = errors_of_prompts(pytrees, sampler, points, num_prompts=num_prompts, seed=seed)
    means = replicate_means(chunks, num_prompts)
    tails = np.array([heavy_tails.along_prompts(learner, xs, ys) for learner in learners.values()])
    dims_of_values = ("replicate", "learner", "position")
    variables = {"error": (dims_of_values, means[:, :, 0] + tails)}
    if sampler.spec.classes:
        variables["accuracy"] = (dims_of_values, means[:, :, 1])
    coords = {"learner": list(learners), "position": np.arange(points)}
    dataset = xr.Dataset(variables, coords, {"loss": (sampler.spec.label or Number()).loss_name})
    return noted(dataset, heavy_tails.EXPLANATION) if tails.any() else dataset


def sampler_for(
    learners: Mapping[str, Learner], function: SamplerFunction, points: int, classes: int | None
) -> OwnSampler:
    """Checks a user's sampler.

    The number of classes, unless it is given, is that which the learners predict.
    """
    stated = (spec_of(learner).classes for learner in learners.values())
    classes = classes or next(filter(None, stated), None)
    xs, ys = prompt_shapes(function, points)
    if classes is None and ys.ndim == 1 and has_whole_labels(function, points):
        for learner in [one for one in learners.values() if not isinstance(one, ProbingLearner)][
            :1
        ]:
            batch = (jax.ShapeDtypeStruct((1, *part.shape), part.dtype) for part in (xs, ys))
            logits = jax.eval_shape(learner, *batch)
            classes = logits.shape[2] if logits.ndim == 3 else None
    return checked_sampler(function, points, classes)


def errors_by_position(
    learners: Mapping[str, Learner | Seeds],
    sampler: SamplerFunction | str,
    points: int,
    *,
    classes: int | None = None,
    num_prompts: int = 1024,
    seed: int = 0,
) -> xr.Dataset:
    """Measures every learner's error at every point of a sampler's prompts.

    All get the same prompts.

    The error is the squared one for numbers, its mean over the coordinates for vectors, and the
    log-loss for classes.

    Args:
        learners: Each name has a causal function `(xs, ys) -> predictions`, or a group of seeds: a
            list, or the result of `train_seeds`.
        sampler: `(key, points) -> (xs, ys)`, as in `TrainSettings`.
        points: The length of a prompt.
        classes: Their number, if the labels are classes. By default that which the learners
            predict.
        num_prompts: Intervals count these.
        seed: Fixes the prompts, which no training has seen.

    Returns:
        `error` over (`learner`, `position`), where the position is the number of examples before a
        point; for classes also `accuracy`. Each has `_se`, `_ci95`, which is half the width of its
        95% interval over prompts and seeds, and `_replicates` and `_by_run_replicates`, for paired
        contrasts. `draw` draws it.

    Examples:
        >>> from iccl_jax import averaging
        >>> def constant(key, points):
        ...     sign = jax.random.rademacher(key, (), jnp.float32)
        ...     return jnp.ones((points, 1)), jnp.full(points, sign)
        >>> found = errors_by_position({"mean": averaging()}, constant, 3, num_prompts=32)
        >>> found.error.values.tolist()
        [[1.0, 0.0, 0.0]]
    """
    runs, groups = runs_of(learners)
    points = checks.whole_number("points", points, most=MAX_POINTS - 1)
    num_prompts = checks.whole_number("num_prompts", num_prompts, 2)
    checked = sampler_for(as_pytrees(runs), user_code.sampler(sampler), points, classes)
    replicates = position_replicates(runs, checked, points, num_prompts=num_prompts, seed=seed)
    return as_exhibit(grouped(replicates, groups, keeps_runs=True), "errors_by_position")
