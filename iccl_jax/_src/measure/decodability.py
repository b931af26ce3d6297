"""How well each task's weights can be read linearly from inside a model."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream
from iccl_jax._src.base.statistics import REPLICATES
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.datasets import ci95, ratio
from iccl_jax._src.measure.groups import Seeds, members_of, over_seeds
from iccl_jax._src.measure.inside import all_records, chosen_records, require_network
from iccl_jax._src.measure.monte_carlo import Chunk, over_prompts
from iccl_jax._src.networks.architecture import ATTENTION_KINDS
from iccl_jax._src.tasks.labels import Number
from iccl_jax._src.tasks.prompts import Layout, Prompts, sequence_layout
from iccl_jax._src.tasks.spec import require_fit
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

SOURCES = ("token", "context", "state")
_PENALTIES = np.geomspace(1e-6, 1e4, 21)
_MOST_FEATURES = 8192
_MOST_NUMBERS = 2**29


def _true_weights(tasks: Tasks, num_prompts: int, seed: int) -> np.ndarray:
    """Returns `[prompts, T, d]`. A prompt's tasks depend on its key alone, so noiseless probes reveal them."""
    clean = dataclasses.replace(tasks, noise_std=0 * tasks.noise_std)

    def solved(prompts: Prompts) -> Chunk:
        probes = np.asarray(prompts.probe_sets, float)[..., : tasks.dims]
        targets = np.asarray(prompts.targets, float)[..., None]
        weights = np.linalg.pinv(probes, rtol=1e-5) @ targets
        if np.linalg.norm(probes @ weights - targets) > 1e-3 * np.linalg.norm(targets):
            raise InputError("Only linear tasks have weights to read. Give prior_tasks, or a linear family.")
        return {"": weights[..., 0]}

    counts = {"num_prompts": num_prompts, "num_probes": 2 * tasks.dims + 2, "seed": seed}
    weights = np.concatenate(list(over_prompts(solved, clean, sequence_layout(len(tasks), 0), **counts)))[:, 0]
    if (weights.var(axis=0).sum(axis=-1) <= 1e-8 * np.mean(weights**2)).any():
        raise InputError("A task has the same weights in every prompt, so there is nothing to read. Give prior_tasks.")
    return weights


def readable_layers(model: TrainedModel, source: str) -> list[int]:
    """Returns the layers that have this source."""
    if source == "context":
        # What a layer attends to is the output of the one before it.
        return [layer for layer, kind in enumerate(model.architecture.kinds[1:]) if kind in ATTENTION_KINDS]
    xs = jnp.zeros((1, 1, model.spec.input_size or 0))
    shapes = jax.eval_shape(all_records, model, xs, jnp.zeros((1, 1)))
    return sorted(shapes.get("state" if source == "state" else "activations", ()))


def _features(
    model: TrainedModel, tasks: Tasks, layout: Layout, source: str, layers: Sequence[int], num_prompts: int, seed: int
) -> np.ndarray:
    """Returns `[prompts, layers, blocks, features]`, at the token where a query after each block is answered."""
    name = "state" if source == "state" else "activations"
    tokens = model.architecture.tokens_per_point * np.asarray(layout.query_position)

    def record(prompts: Prompts) -> Chunk:
        values: Array = chosen_records(model, *model.checked(prompts.xs, prompts.ys), tokens, (name,), tuple(layers))[
            name
        ]
        values = values.reshape(*values.shape[:3], -1)
        size = values.shape[-1] * (len(tokens) if source == "context" else 1)
        if size > _MOST_FEATURES or values[0].size * num_prompts > _MOST_NUMBERS:
            raise InputError(
                f"The {source} has {size:,} numbers a layer, and those of all prompts take "
                f"{4e-9 * values[0].size * num_prompts:.3g} GB. The limits are {_MOST_FEATURES:,} and "
                f"{4e-9 * _MOST_NUMBERS:.3g} GB. Give fewer layers or prompts."
            )
        # A smaller state of a hybrid is padded with NaN.
        return {"": jnp.nan_to_num(values) if source == "state" else values}

    chunks = over_prompts(record, tasks, layout, num_prompts=num_prompts, num_probes=1, seed=seed)
    return np.concatenate([chunk[:, 0].astype(np.float32) for chunk in chunks])


def _held_out_predictions(fitted: np.ndarray, targets: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Ridge regression, with each target's penalty chosen by generalised cross-validation (Golub et al. 1979)."""
    centre = fitted.mean(axis=0, dtype=float)
    spread = fitted.std(axis=0, dtype=float)
    scale = np.where(spread > 1e-6 * spread.max(), spread, np.inf) * len(fitted) ** 0.5
    design = (fitted - centre) / scale
    centred = targets - targets.mean(axis=0)
    values, vectors = np.linalg.eigh(design.T @ design)
    values = np.maximum(values, 0)[:, None]
    projected = vectors.T @ (design.T @ centred)

    def score(penalty: float) -> np.ndarray:
        explained = np.sum(projected**2 * (values + 2 * penalty) / (values + penalty) ** 2, axis=0)
        freedom = len(fitted) - 1 - np.sum(values / (values + penalty))
        return (np.sum(centred**2, axis=0) - explained) / max(freedom, 1e-9) ** 2

    penalties = _PENALTIES[np.argmin(list(map(score, _PENALTIES)), axis=0)]
    return (held_out - centre) / scale @ (vectors @ (projected / (values + penalties))) + targets.mean(axis=0)


def decodability_replicates(
    model: TrainedModel,
    tasks: Tasks,
    layout: Layout,
    source: str,
    *,
    layers: Sequence[int] | None = None,
    num_prompts: int,
    seed: int,
) -> xr.Dataset:
    require_fit("The model", require_network(model).spec, dataclasses.replace(tasks.spec, max_points=layout.points))
    if model.spec.label != Number():
        raise InputError("Only linear tasks, whose labels are numbers, have weights to read.")
    possible = readable_layers(model, source)
    if not possible or not set(layers or ()) <= set(possible):
        raise InputError(f"The model has a {source} to read in the layers {possible}, and no others.")
    layers = list(layers or possible)
    weights = _true_weights(tasks, num_prompts, seed)
    features = _features(model, tasks, layout, source, layers, num_prompts, seed)
    held_out = num_prompts // 4 // REPLICATES * REPLICATES
    shuffled = np.random.default_rng([seed, int(Stream.ORDERS)]).permutation(weights[held_out:])
    # The true targets and the shuffled ones share one factorisation.
    targets = np.stack([weights[held_out:], shuffled], axis=1).reshape(num_prompts - held_out, -1)

    def by_replicate(squares: np.ndarray) -> np.ndarray:
        return squares.sum(axis=-1).reshape(REPLICATES, -1, *squares.shape[1:-1]).mean(axis=1)

    def squared_errors(layer: int, block: int) -> np.ndarray:
        own = features[:, layer, : block + 1] if source == "context" else features[:, layer, block]
        own = own.reshape(num_prompts, -1)
        found = _held_out_predictions(own[held_out:], targets, own[:held_out]).reshape(held_out, 2, *weights.shape[1:])
        return by_replicate((found - weights[:held_out, None]) ** 2)

    errors = [[squared_errors(layer, block) for block in range(len(tasks))] for layer in range(len(layers))]
    coords = {"layer": layers, "block": np.arange(len(tasks)), "task": np.arange(len(tasks))}
    unexplained = xr.DataArray(errors, coords, ("layer", "block", "replicate", "control", "task"))
    total = by_replicate((weights[:held_out] - weights[held_out:].mean(axis=0)) ** 2)
    r2 = 1 - ratio(unexplained, xr.DataArray(total, dims=("replicate", "task")))
    return xr.Dataset({"r2": r2.isel(control=0), "r2_shuffled": r2.isel(control=1)})


def decodability(
    model: TrainedModel | Seeds,
    tasks: Tasks,
    num_examples: Numeric,
    *,
    source: str = "token",
    layers: Sequence[int] | None = None,
    num_prompts: int = 4096,
    seed: int = 0,
) -> xr.Dataset:
    """Returns how well a linear probe reads each task's weights from each layer, after each block.

    R^2 = 1 - E|w - probe(features)|^2 / E|w - mean w|^2

    The probe is ridge regression, fitted on three quarters of the prompts and scored on the rest. What it cannot read
    may still be there in another form, and what it can read the model need not use.

    Args:
        model: A trained network, or a group of seeds.
        tasks: Linear tasks that each prompt draws anew, such as `prior_tasks`.
        num_examples: The points in a block, a whole number or one for each task.
        source: `token`, the activations where a query after the block is answered; `context`, those tokens of all
            blocks so far, in the layers whose output attention can still look up; or `state`, a recurrent layer's.
        layers: Counted from 0. By default all that have the source.
        num_prompts: At least 128. Take several times as many as the source has numbers.
        seed: Fixes the prompts.

    Returns:
        `r2` over (`layer`, `block`, `task`), and `r2_shuffled`, of a probe that was fitted to other prompts' weights.
        Each has `_se` and `_ci95`, half the width of its 95% interval.

    Examples:
        >>> from iccl_jax import load_model, prior_tasks
        >>> tasks = prior_tasks(np.zeros((2, 5)), noise_std=0.1)
        >>> found = decodability(load_model("iccl:task-sequences-d5"), tasks, 12, num_prompts=512)
        >>> (found.r2.isel(block=-1).max("layer") > 0.5).values.tolist()
        [False, True]
    """
    checks.one_of("source", source, SOURCES)
    num_prompts = checks.whole_number("num_prompts", num_prompts, 4 * REPLICATES)
    layout = sequence_layout(len(require_tasks(tasks)), num_examples)
    found = over_seeds(
        [
            decodability_replicates(
                require_network(one), tasks, layout, source, layers=layers, num_prompts=num_prompts, seed=seed
            )
            for one in members_of(model)
        ]
    )
    return found.assign({f"{name}_ci95": ci95(found, name) for name in ("r2", "r2_shuffled")})
