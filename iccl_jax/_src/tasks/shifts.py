"""The 14 shifts of Garg et al. (2022): ways in which a prompt can differ from those of
pretraining.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from iccl_jax._src.base.linalg import einsum, matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.tasks import Tasks, sample_inputs
from iccl_jax._src.tasks.varied_inputs import random_factor, skewed_variances

_QUERIES = ("fresh", "orthogonal", "repeated")


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Shift:
    """All are numbers, so that one compiled program draws every shift.

    Attributes:
        variances: Of the inputs, along directions that each prompt draws anew, if `is_turned`.
        label_scale: Multiplies the labels, their noise included.
        weight_scale: Multiplies the task.
        added_noise: The standard deviation of further label noise.
        in_orthant: Whether all examples have the same signs.
        query: An index into `_QUERIES`.
    """

    variances: Float[Array, " live"]
    is_turned: bool = False
    input_scale: float = 1.0
    weight_scale: float = 1.0
    added_noise: float = 0.0
    label_scale: float = 1.0
    in_orthant: bool = False
    query: int = 0

    @property
    def keeps_queries_like_examples(self) -> bool:
        return not (self.in_orthant or self.query)

    @property
    def has_orthogonal_query(self) -> bool:
        return _QUERIES[self.query] == "orthogonal"


_FACTORS = {"third": 1 / 3, "half": 1 / 2, "double": 2.0, "triple": 3.0}
TITLES = {
    "standard": "No shift",
    "orthant": "Examples in one orthant",
    "orthogonal_query": "Query orthogonal to the examples",
    "repeated_query": "Query repeats an example",
    "half_subspace": "Inputs in half the dimensions",
    "skewed": "Skewed covariance",
    "noisy_labels": "Label noise of 1",
    **{
        f"{part}_{name}": f"{part.capitalize()} times {factor:.2g}"
        for part in ("inputs", "weights")
        for name, factor in _FACTORS.items()
    },
}


def shifts(dims: int) -> dict[str, Shift]:
    ones = np.ones(dims, np.float32)
    half = max(dims // 2, 1)
    changes: dict[str, dict] = {
        "standard": {},
        "orthant": {"in_orthant": True},
        "orthogonal_query": {"query": _QUERIES.index("orthogonal")},
        "repeated_query": {"query": _QUERIES.index("repeated")},
        "half_subspace": {
            "is_turned": True,
            "variances": ones * (np.arange(dims) < half) * np.float32(dims / half),
        },
        "skewed": {"is_turned": True, "variances": np.asarray(skewed_variances(dims, 2.0))},
        "noisy_labels": {"added_noise": 1.0, "label_scale": math.sqrt(dims / (dims + 1))},
        **{f"inputs_{name}": {"input_scale": factor} for name, factor in _FACTORS.items()},
        **{f"weights_{name}": {"weight_scale": factor} for name, factor in _FACTORS.items()},
    }
    return {name: Shift(**{"variances": ones, **changed}) for name, changed in changes.items()}  # type: ignore[arg-type]


def _orthogonal(xs: Array, counts: Array, probes: Array) -> Array:
    """Takes from each probe its part in the span of the examples before it, and gives it back its
    length.
    """
    basis = jnp.linalg.qr(xs[: xs.shape[1]].T)[0]
    # With d examples nothing is left. Those counts are not reported, and only have to stay finite.
    is_spanned = jnp.arange(basis.shape[1])[None] < jnp.minimum(counts, xs.shape[1] - 1)[:, None]
    rest = probes - einsum("qki,di->qkd", matmul(probes, basis) * is_spanned[:, None], basis)
    lengths = [jnp.linalg.norm(vectors, axis=-1, keepdims=True) for vectors in (probes, rest)]
    return rest * lengths[0] / jnp.where(lengths[1] > 0, lengths[1], 1)


def shifted_prompt(
    key: PRNGKeyArray,
    tasks: Tasks,
    shift: Shift,
    counts: Int[Array, " queries"],
    points: int,
    num_probes: int,
) -> tuple[Array, Array, Array, Array]:
    """Draws xs and ys of the first task, and for each number of examples in `counts` some probes
    with their targets.
    """
    input_key, basis_key, sign_key, repeat_key, task_key, noise_key = jax.random.split(key, 6)
    inputs = shift.input_scale * sample_inputs(
        input_key, tasks.covariance, points + len(counts) * num_probes
    )
    # Only the live dimensions, which come first, are turned.
    live = len(shift.variances)
    turned = inputs.at[:, :live].set(
        matmul(inputs[:, :live], random_factor(basis_key, shift.variances))
    )
    inputs = jnp.where(shift.is_turned, turned, inputs)
    xs = inputs[:points]
    probes = inputs[points:].reshape(len(counts), num_probes, -1)
    xs = jnp.where(
        shift.in_orthant,
        jnp.abs(xs) * jax.random.rademacher(sign_key, (1, tasks.dims), xs.dtype),
        xs,
    )
    repeated = xs[jax.random.randint(repeat_key, probes.shape[:2], 0, counts[:, None], jnp.int32)]
    # Its QR waits for the other one, as `base/linalg.py` explains.
    probes = jnp.stack([probes, _orthogonal(xs, counts, probes), repeated])[shift.query]
    labels = (
        shift.weight_scale
        * tasks.labels(task_key, jnp.concatenate([xs, probes.reshape(-1, tasks.dims)]))[0]
    )
    noise = jnp.hypot(tasks.noise_std[0], shift.added_noise) * jax.random.normal(
        noise_key, labels.shape, xs.dtype
    )
    ys, targets = jnp.split(shift.label_scale * (labels + noise), [points])
    return xs, ys, probes, targets.reshape(probes.shape[:2])
