"""The errors of one pretrained layer of masked linear attention (Li et al. 2026, section 4)."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.metrics import OBJECTIVES
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.predictors.predictor import Predictor
from iccl_jax._src.predictors.reordering import GridErrors, OrderErrors, PlacementCost
from iccl_jax._src.tasks.cues import split_cues
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.prompts import PAST_QUERIES
from iccl_jax._src.tasks.tasks import Tasks, require_solvable
from iccl_jax._src.theory import inner_products, token_weights
from iccl_jax._src.theory.over_orders import any_errors, undecayed_errors
from iccl_jax._src.theory.results import (
    Forgetting,
    ForgettingSources,
    MeanFinalError,
    Risk,
    RiskDifference,
    difference,
)
from iccl_jax._src.theory.risk import Pretraining, Whitened, checked_pretraining, factoring, whiten
from iccl_jax._src.theory.token_weights import Blocks


class _Errors(NamedTuple):
    generalization: Risk
    final_error: Risk
    error_alone: Risk
    forgetting: Forgetting
    transfer: RiskDifference
    error_increase: RiskDifference


@formula_jit
def _errors(tasks: Tasks, pretraining: Pretraining, blocks: Blocks) -> _Errors:
    """All at once: compiling takes far longer than running, and an outer `jit` drops what is
    unused.
    """
    return _errors_of(whiten(tasks, pretraining), blocks)


def _errors_of(whitened: Whitened, blocks: Blocks) -> _Errors:
    own = whitened.risk(token_weights.at_own_query(blocks))
    final = whitened.risk(token_weights.at_final_query(blocks))
    alone = whitened.risk(token_weights.alone(blocks))
    forgetting = whitened.forgetting(token_weights.change(blocks))
    return _Errors(own, final, alone, forgetting, difference(alone, own), difference(final, own))


@formula_jit
def _forgetting_sources(
    tasks: Tasks, pretraining: Pretraining, blocks: Blocks
) -> ForgettingSources:
    whitened = whiten(tasks, pretraining)
    change = token_weights.change(blocks)
    past = whitened.forgetting(jax.tree.map(jnp.tril, change))
    later = whitened.forgetting(jax.tree.map(lambda weights: jnp.triu(weights, 1), change))
    total = whitened.forgetting(change).total
    return ForgettingSources(past, later, total - past.total - later.total, total)


@formula_jit
def _mean_final_error(tasks: Tasks, pretraining: Pretraining, blocks: Blocks) -> MeanFinalError:
    whitened = whiten(tasks, pretraining)
    weights = token_weights.at_final_query(blocks)
    mean = whitened.risk(weights).mean()
    centre = jnp.full_like(weights.sums, 1 / len(tasks))
    offset = whitened.squared_distance(weights.sums, centre)[0]
    return MeanFinalError(mean.irreducible, mean.variance, offset, whitened.spread(), mean.total)


@formula_jit
def _compressed(tasks: Tasks, pretraining: Pretraining) -> Whitened:
    return whiten(tasks, pretraining).compressed()


def _errors_in_order(
    metric: str, whitened: Whitened, blocks: Blocks, order: Array, counts: Array
) -> Array:
    return getattr(
        _errors_of(whitened.reordered(order), blocks.with_counts(counts[order])), metric
    ).total


_IN_ORDER = {metric: functools.partial(_errors_in_order, metric) for metric in OBJECTIVES}


def _generalization_after(whitened: Whitened, blocks: Blocks, earlier: Array, own: Array) -> Array:
    weights, _ = token_weights.after_any_of(earlier, own, blocks)
    return matmul(own, whitened.irreducible) + jnp.add(
        *whitened.variance_and_bias(weights, own, own)
    )


def _forgetting_after(whitened: Whitened, blocks: Blocks, earlier: Array, own: Array) -> Array:
    _, change = token_weights.after_any_of(earlier, own, blocks)
    return jnp.add(*whitened.variance_and_bias(change, 0 * own, own))


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class OneLayer(Predictor):
    """Predicts the errors of masked linear attention at its pretrained optimum.

    Make it with `one_layer`.

    Every method takes T `tasks` and `num_examples`: M, a scalar or one value a task, which may be
    0, fractional, or infinite for the limit.
    """

    train_length: Numeric
    decay: Numeric
    train_covariance: Numeric | None
    train_noise_std: Numeric
    past_queries: str = dataclasses.field(default="zero", metadata={"static": True})

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns G_t, the error at each task's own query (Theorem 4.3)."""
        return _errors(*self._checked(tasks, num_examples)).generalization

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns H_t, the error on each task at a query after all tasks (Theorem B.4)."""
        return _errors(*self._checked(tasks, num_examples)).final_error

    def forgetting(self, tasks: Tasks, num_examples: Numeric) -> Forgetting:
        """Returns F_t, the mean squared change of the prediction between those two queries (Theorem
        4.4).

        It is not the change of the error: see `error_increase`. Its `.mean()` is Corollary 4.6.
        """
        return _errors(*self._checked(tasks, num_examples)).forgetting

    def error_alone(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns each task's error in a prompt that holds only its own examples."""
        return _errors(*self._checked(tasks, num_examples)).error_alone

    def transfer(self, tasks: Tasks, num_examples: Numeric) -> RiskDifference:
        """Returns each task's error alone minus G_t.

        It is positive where the earlier tasks help.
        """
        return _errors(*self._checked(tasks, num_examples)).transfer

    def error_increase(self, tasks: Tasks, num_examples: Numeric) -> RiskDifference:
        """Returns H_t - G_t, which the continual-learning literature calls forgetting."""
        return _errors(*self._checked(tasks, num_examples)).error_increase

    def forgetting_sources(self, tasks: Tasks, num_examples: Numeric) -> ForgettingSources:
        """Returns F_t split between the tasks up to t and those after it (Corollary B.3, with i <=
        t < j).
        """
        return _forgetting_sources(*self._checked(tasks, num_examples))

    def mean_final_error(self, tasks: Tasks, num_examples: Numeric) -> MeanFinalError:
        """Returns the mean of H_t, with its bias split about the tasks' centre (Corollary B.5)."""
        tasks, pretraining, blocks = self._checked(require_solvable(tasks), num_examples)
        return _mean_final_error(tasks, factoring(tasks, pretraining), blocks)

    @property
    def description(self) -> str:
        length = self.tunable["train_length"]
        decay = self.tunable["decay"]
        mask = "no decay" if decay == 1 else f"decay {decay:g}"
        return f"one layer of masked linear attention (N = {length:g}, {mask})"

    @property
    def tunable(self) -> Mapping[str, float]:
        return {
            "train_length": float(np.asarray(self.train_length)),
            "decay": float(np.asarray(self.decay)),
        }

    def search_grid(self, name: str) -> np.ndarray | None:
        return np.append(np.geomspace(0.1, 1e6, 255), 1e12) if name == "train_length" else None

    @property
    def ignores_earlier_order(self) -> bool:
        return not checks.is_traced(self.decay) and bool(np.asarray(self.decay) == 1)

    def in_any_order(self, metric: str, tasks: Tasks) -> OrderErrors:
        _, pretraining, blocks = self._checked(tasks, np.zeros(len(tasks)))
        return jax.tree_util.Partial(_IN_ORDER[metric], _compressed(tasks, pretraining), blocks)

    def over_orders(self, tasks: Tasks, examples: Float[np.ndarray, " M"]) -> GridErrors | None:
        if isinstance(split_cues(tasks)[0], PriorTasks):
            return None
        pretraining = self._pretraining(tasks)
        if not tasks.has_own_probes:
            pretraining = factoring(tasks, pretraining)
        whitened = whiten(tasks, pretraining)
        counts = jnp.asarray(examples)
        is_plain = self.ignores_earlier_order and self.past_queries == "zero"
        if is_plain and not tasks.has_own_probes:
            return lambda orders, _: undecayed_errors(whitened, counts, orders)
        blocks = jax.vmap(lambda count: self._checked(tasks, count)[2])(counts)
        if inner_products.suits(len(tasks), examples):
            errors = inner_products.over_orders(*inner_products.of_layer(whitened, blocks))
            return lambda orders, _: errors(orders)
        if tasks.has_own_probes:
            return None
        return functools.partial(any_errors, whitened.compressed(), blocks)

    def placement_cost(
        self, metric: str, tasks: Tasks, counts: Real[np.ndarray, " T"]
    ) -> PlacementCost:
        tasks, pretraining, blocks = self._checked(tasks, counts)
        cost = _forgetting_after if metric == "forgetting" else _generalization_after
        return jax.tree_util.Partial(cost, _compressed(tasks, pretraining), blocks)

    def _pretraining(self, tasks: Tasks) -> Pretraining:
        return checked_pretraining(
            tasks, self.train_length, self.train_covariance, self.train_noise_std
        )

    def _checked(self, tasks: Tasks, num_examples: Numeric) -> tuple[Tasks, Pretraining, Blocks]:
        pretraining = self._pretraining(tasks)
        dtype = tasks.covariance.dtype
        return (
            tasks,
            pretraining,
            Blocks.checked(num_examples, len(tasks), dtype, self.past_queries, self.decay),
        )


def one_layer(
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
    train_noise_std: Numeric = 0.0,
    past_queries: str = "zero",
) -> OneLayer:
    """Returns the predictor of one masked linear attention layer's errors.

    Args:
        train_length: N, the examples in each pretraining prompt, without the query. May be
            infinite.
        decay: g in (0, 1]. A key k points before the query gets g^k of its weight; 1 is the paper's
            mask.
        train_covariance: The inputs' covariance in pretraining. By default that of the tasks, so
            their `covariance` alone makes no shift. Tasks whose inputs differ need it, unless they
            are from `fit_tasks`.
        train_noise_std: The label noise in pretraining.
        past_queries: They stay with the label `zero`, as in the paper; stay `labelled`; or are
            `dropped`.

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> same = linear_tasks(jnp.ones((5, 20)) / 20**0.5)
        >>> layer = one_layer(train_length=40)
        >>> measures = layer.forgetting, layer.error_increase
        >>> [round(float(measure(same, 20).total[0]), 3) for measure in measures]
        [0.328, -0.325]
    """
    checks.checked_train_length(train_length)
    token_weights.checked_decay(decay)
    checks.non_negative("train_noise_std", train_noise_std)
    if train_covariance is not None:
        checks.symmetric_matrix("train_covariance", train_covariance, None)

    def leaf(name: str, value: Numeric | None) -> Any:
        # Concrete values stay in float64 until the tasks' dtype is known.
        array = None if value is None else checks.real_array(name, value)
        return array if array is None or checks.is_traced(array) else np.asarray(array, float)

    return OneLayer(
        leaf("train_length", train_length),
        leaf("decay", decay),
        leaf("train_covariance", train_covariance),
        leaf("train_noise_std", train_noise_std),
        checks.one_of("past_queries", past_queries, PAST_QUERIES),
    )


def generalization(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
) -> Risk:
    """Short for `one_layer(...).generalization(tasks, num_examples)`: the error at each task's own
    query.

    Args:
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        train_length: N, the examples in a pretraining prompt.
        decay: In (0, 1]. A point k places back gets this to the k-th power of its weight.
        train_covariance: The inputs' covariance in pretraining. By default the tasks'.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> errors = iccl.generalization(tasks, 10, train_length=10)
        >>> np.array(errors.total, float).round(2).tolist()
        [0.24, 0.62]
    """
    return one_layer(
        train_length=train_length, decay=decay, train_covariance=train_covariance
    ).generalization(tasks, num_examples)


def final_error(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
) -> Risk:
    """Short for `one_layer(...).final_error(tasks, num_examples)`: the error on each task after all
    tasks.

    Args:
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        train_length: N, the examples in a pretraining prompt.
        decay: In (0, 1]. A point k places back gets this to the k-th power of its weight.
        train_covariance: The inputs' covariance in pretraining. By default the tasks'.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> errors = iccl.final_error(tasks, 10, train_length=10)
        >>> np.array(errors.total, float).round(2).tolist()
        [0.62, 0.62]
    """
    return one_layer(
        train_length=train_length, decay=decay, train_covariance=train_covariance
    ).final_error(tasks, num_examples)


def forgetting(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
) -> Forgetting:
    """Short for `one_layer(...).forgetting(tasks, num_examples)`: the mean squared change of the
    prediction.

    Args:
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        train_length: N, the examples in a pretraining prompt.
        decay: In (0, 1]. A point k places back gets this to the k-th power of its weight.
        train_covariance: The inputs' covariance in pretraining. By default the tasks'.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> errors = iccl.forgetting(tasks, 10, train_length=10)
        >>> np.array(errors.total, float).round(2).tolist()
        [0.32, 0.0]
    """
    return one_layer(
        train_length=train_length, decay=decay, train_covariance=train_covariance
    ).forgetting(tasks, num_examples)


def transfer(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
) -> RiskDifference:
    """Short for `one_layer(...).transfer(tasks, num_examples)`: the error alone minus that in the
    sequence.

    Args:
        tasks: T tasks.
        num_examples: M: one value, or one for each task.
        train_length: N, the examples in a pretraining prompt.
        decay: In (0, 1]. A point k places back gets this to the k-th power of its weight.
        train_covariance: The inputs' covariance in pretraining. By default the tasks'.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> errors = iccl.transfer(tasks, 10, train_length=10)
        >>> np.array(errors.total, float).round(2).tolist()
        [0.0, -0.38]
    """
    return one_layer(
        train_length=train_length, decay=decay, train_covariance=train_covariance
    ).transfer(tasks, num_examples)
