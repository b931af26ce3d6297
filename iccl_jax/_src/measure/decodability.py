"""How well each task's weights can be read linearly from inside a model."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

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
from iccl_jax._src.tasks.prompts import Layout, Prompts, Role, sequence_layout
from iccl_jax._src.tasks.spec import require_fit
from iccl_jax._src.tasks.tasks import Tasks, require_tasks

SOURCES = ("token", "context", "state")
_PENALTIES = np.geomspace(1e-6, 1e4, 21)
_SLOPE_PENALTY = 0.01
_MOST_FEATURES = 8192
_MOST_NUMBERS = 2**29


def _true_weights(tasks: Tasks, num_prompts: int, seed: int) -> np.ndarray:
    """Returns `[prompts, T, d]`.

    A prompt's tasks depend on its key alone, so noiseless probes reveal them.
    """
    clean = dataclasses.replace(tasks, noise_std=0 * tasks.noise_std)

    def solved(prompts: Prompts) -> Chunk:
        probes = np.asarray(prompts.probe_sets, float)[..., : tasks.dims]
        targets = np.asarray(prompts.targets, float)[..., None]
        weights = np.linalg.pinv(probes, rtol=1e-5) @ targets
        if np.linalg.norm(probes @ weights - targets) > 1e-3 * np.linalg.norm(targets):
            raise InputError(
                "Only linear tasks have weights to read. Give prior_tasks, or a linear family."
            )
        return {"": weights[..., 0]}

    counts = {"num_prompts": num_prompts, "num_probes": 2 * tasks.dims + 2, "seed": seed}
    weights = np.concatenate(
        list(over_prompts(solved, clean, sequence_layout(len(tasks), 0), **counts))
    )[:, 0]
    if (weights.var(axis=0).sum(axis=-1) <= 1e-8 * np.mean(weights**2)).any():
        raise InputError(
            "A task has the same weights in every prompt, so there is nothing to read. Give "
            "prior_tasks."
        )
    return weights


def readable_layers(model: TrainedModel, source: str) -> list[int]:
    """Returns the layers that have this source."""
    if source == "context":
        # What a layer attends to is the output of the one before it.
        return [
            layer
            for layer, kind in enumerate(model.architecture.kinds[1:])
            if kind in ATTENTION_KINDS
        ]
    xs = jnp.zeros((1, 1, model.spec.input_size or 0))
    shapes = jax.eval_shape(all_records, model, xs, jnp.zeros((1, 1)))
    return sorted(shapes.get("state" if source == "state" else "activations", ()))


def _regressed_on_inputs(activations: np.ndarray, xs: np.ndarray, layout: Layout) -> np.ndarray:
    """`[prompts, layers, examples, width]` to each block's slopes on its inputs,
    `[prompts, layers, blocks, d, width]`.

    Wherever a channel holds w . x for each example, its slopes are w.
    """
    in_block = np.asarray(layout.task)[None, :-1] == np.arange(layout.num_tasks)[:, None]
    is_used = in_block & (np.asarray(layout.role)[None, :-1] == Role.EXAMPLE)
    inputs = is_used[None, :, :, None] * xs[:, None, :-1]
    gram = inputs.mT @ inputs
    penalty = (
        _SLOPE_PENALTY * np.mean(xs**2, axis=(1, 2))[:, None, None, None] * np.eye(xs.shape[-1])
    )
    return np.linalg.solve(gram + penalty, inputs.mT)[:, None] @ activations[:, :, None]


def _require_small(source: str, features: np.ndarray, num_prompts: int) -> None:
    blocks, size = features.shape[2:]
    size *= blocks if source == "context" else 1
    numbers = features[0].size * num_prompts
    if size > _MOST_FEATURES or numbers > _MOST_NUMBERS:
        raise InputError(
            f"The {source} has {size:,} numbers a layer, and those of all prompts take "
            f"{4e-9 * numbers:.3g} GB. The limits are {_MOST_FEATURES:,} and "
            f"{4e-9 * _MOST_NUMBERS:.3g} GB. Give fewer layers or prompts."
        )


def _features_and_queries(
    model: TrainedModel,
    tasks: Tasks,
    layout: Layout,
    source: str,
    layers: Sequence[int],
    num_prompts: int,
    seed: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[prompts, layers, blocks, features]`, and each block's query,
    `[prompts, blocks, d]`.
    """
    name = "state" if source == "state" else "activations"
    positions = np.asarray(layout.query_position)
    per_point = model.architecture.tokens_per_point
    # An example is whole at its label's token, or at the paired token of the next point.
    tokens = (
        per_point * np.arange(layout.points - 1) + 1
        if source == "context"
        else per_point * positions
    )

    def record(prompts: Prompts) -> Chunk:
        found = chosen_records(
            model, *model.checked(prompts.xs, prompts.ys), tokens, (name,), tuple(layers)
        )
        values = np.asarray(found[name])
        xs = np.asarray(prompts.xs)[..., : tasks.dims]
        if source == "context":
            values = _regressed_on_inputs(values, xs, layout)
        if source == "state":
            # A smaller state of a hybrid is padded with NaN.
            values = np.nan_to_num(values)
        values = values.reshape(*values.shape[:3], -1)
        _require_small(source, values, num_prompts)
        return {"": values}

    def queries(prompts: Prompts) -> Chunk:
        return {"": prompts.xs[:, positions, : tasks.dims]}

    def collected(measure: Callable[[Prompts], Chunk]) -> np.ndarray:
        chunks = over_prompts(
            measure, tasks, layout, num_prompts=num_prompts, num_probes=1, seed=seed
        )
        return np.concatenate([chunk[:, 0].astype(np.float32) for chunk in chunks])

    return collected(record), collected(queries)


def _ridge_probe(features: np.ndarray, held_out: int) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that fits targets on the prompts after the held-out ones, and predicts
    them on all.

    Each target's penalty is chosen by generalised cross-validation (Golub et al. 1979).
    """
    count = len(features) - held_out
    spread = features[held_out:].std(axis=0, dtype=float)
    scale = np.where(spread > 1e-6 * spread.max(), spread, np.inf) * count**0.5
    design = (features - features[held_out:].mean(axis=0, dtype=float)) / scale
    values, vectors = np.linalg.eigh(design[held_out:].T @ design[held_out:])
    values = np.maximum(values, 0)[:, None]

    def predict(targets: np.ndarray) -> np.ndarray:
        fitted = targets[held_out:].reshape(count, -1)
        centred = fitted - fitted.mean(axis=0)
        projected = vectors.T @ (design[held_out:].T @ centred)

        def score(penalty: float) -> np.ndarray:
            explained = np.sum(
                projected**2 * (values + 2 * penalty) / (values + penalty) ** 2, axis=0
            )
            freedom = count - 1 - np.sum(values / (values + penalty))
            return (np.sum(centred**2, axis=0) - explained) / max(freedom, 1e-9) ** 2

        penalties = _PENALTIES[np.argmin(list(map(score, _PENALTIES)), axis=0)]
        slopes = vectors @ (projected / (values + penalties))
        return (design @ slopes + fitted.mean(axis=0)).reshape(targets.shape)

    return predict


def _read_labels(
    features: np.ndarray, weights: np.ndarray, queries: np.ndarray, held_out: int
) -> np.ndarray:
    """Returns the probes' w . x on the held-out prompts, for `[prompts, controls, T, d]` weights.

    A network may hold the weights as a vector, or only as applied to its query. One probe reads
    each form.
    """
    predict = _ridge_probe(features.reshape(len(features), -1), held_out)
    as_vector = np.einsum("nctd,nd->nct", predict(weights), queries)
    as_applied = predict(np.einsum("nctd,nd->nct", weights, queries) - as_vector)
    return (as_vector + as_applied)[:held_out]


def decodability_replicates(
    model: TrainedModel,
    tasks: Tasks,
    num_examples: Numeric,
    source: str,
    *,
    layers: Sequence[int] | None = None,
    num_prompts: int,
    seed: int,
) -> xr.Dataset:
    # A block's last point is its query, which so has the block's own cue and inputs.
    counts = checks.checked("num_examples", num_examples, "at least 1", lambda count: count >= 1)
    layout = sequence_layout(len(require_tasks(tasks)), counts - 1, past_queries="labelled")
    require_fit(
        "The model",
        require_network(model).spec,
        dataclasses.replace(tasks.spec, max_points=layout.points),
    )
    if model.spec.label != Number():
        raise InputError("Only linear tasks, whose labels are numbers, have weights to read.")
    possible = readable_layers(model, source)
    if not possible or not set(layers or ()) <= set(possible):
        raise InputError(
            f"The model has a {source} to read in the layers {possible}, and no others."
        )
    layers = list(layers or possible)
    weights = _true_weights(tasks, num_prompts, seed)
    features, queries = _features_and_queries(
        model, tasks, layout, source, layers, num_prompts, seed
    )
    held_out = num_prompts // 4 // REPLICATES * REPLICATES
    shuffled = np.random.default_rng([seed, int(Stream.ORDERS)]).permutation(weights)
    targets = np.stack([weights, shuffled], axis=1)
    labels = np.einsum("ntd,nbd->bnt", weights[:held_out], queries[:held_out])
    guesses = np.einsum("td,nbd->bnt", weights[held_out:].mean(axis=0), queries[:held_out])

    def mean_squares(errors: np.ndarray) -> np.ndarray:
        return np.mean(errors.reshape(REPLICATES, -1, *errors.shape[1:]) ** 2, axis=1)

    def probe_errors(layer: int, block: int) -> np.ndarray:
        own = features[:, layer, : block + 1] if source == "context" else features[:, layer, block]
        return mean_squares(
            _read_labels(own, targets, queries[:, block], held_out) - labels[block, :, None]
        )

    errors = [
        [probe_errors(layer, block) for block in range(len(tasks))] for layer in range(len(layers))
    ]
    coords = {"layer": layers, "block": np.arange(len(tasks)), "task": np.arange(len(tasks))}
    unexplained = xr.DataArray(errors, coords, ("layer", "block", "replicate", "control", "task"))
    total = xr.DataArray(
        list(map(mean_squares, labels - guesses)), dims=("block", "replicate", "task")
    )
    r2 = 1 - ratio(unexplained, total)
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

    R^2 = 1 - E(w . x - probe)^2 / E(w . x - mean w . x)^2, where probe = x . A h + b . h

    Here x is the block's last input, whose label is still to come, and h is what is read. A h finds
    weights that are held as a vector, and b . h those that are held only as applied to the query.
    Both are ridge regressions, fitted on three quarters of the prompts and scored on the rest. What
    they cannot read may still be there in another form, and what they can read the model need not
    use.

    Args:
        model: A trained network, or a group of seeds.
        tasks: Linear tasks that each prompt draws anew, such as `prior_tasks`.
        num_examples: The points in a block, a whole number or one for each task.
        source: `token`, the activations where the query is answered; `state`, a recurrent layer's
            at that token; or `context`, all examples' activations that attention can look up, as
            each block's slopes on its inputs.
        layers: Counted from 0. By default all that have the source.
        num_prompts: At least 128. Take several times as many as the source has numbers.
        seed: Fixes the prompts.

    Returns:
        `r2` over (`layer`, `block`, `task`), and `r2_shuffled`, of a probe that was fitted to other
        prompts' weights. Each has `_se` and `_ci95`, half the width of its 95% interval.

    Examples:
        >>> from iccl_jax import load_model, prior_tasks
        >>> tasks = prior_tasks(np.zeros((2, 5)), noise_std=0.1)
        >>> found = decodability(load_model("iccl:task-sequences-d5"), tasks, 12, num_prompts=512)
        >>> (found.r2.isel(block=-1).max("layer") > 0.5).values.tolist()
        [False, True]
    """
    checks.one_of("source", source, SOURCES)
    num_prompts = checks.whole_number("num_prompts", num_prompts, 4 * REPLICATES)
    found = over_seeds(
        [
            decodability_replicates(
                require_network(one),
                tasks,
                num_examples,
                source,
                layers=layers,
                num_prompts=num_prompts,
                seed=seed,
            )
            for one in members_of(model)
        ]
    )
    return found.assign({f"{name}_ci95": ci95(found, name) for name in ("r2", "r2_shuffled")})
