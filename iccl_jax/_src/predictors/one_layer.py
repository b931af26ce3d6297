"""The errors of one pretrained layer of masked linear attention (Li et al. 2026, section 4)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.predictors.predictor import PlacementCost
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.prompts import PAST_QUERIES
from iccl_jax._src.tasks.tasks import Tasks, require_tasks
from iccl_jax._src.theory import token_weights
from iccl_jax._src.theory.over_examples import errors_over_examples
from iccl_jax._src.theory.results import Forgetting, ForgettingSources, MeanFinalError, Risk, RiskDifference, difference
from iccl_jax._src.theory.risk import Whitened, whiten
from iccl_jax._src.theory.token_weights import Blocks, TokenWeights


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class OneLayer:
    """Predicts the errors of masked linear attention at its pretrained optimum. Make it with `one_layer`.

    Every method takes T `tasks` and `num_examples`: M, a scalar or one value a task, which may be 0, fractional,
    or infinite for the limit.
    """

    train_length: Any
    decay: Any
    train_covariance: Any
    train_noise_std: Any
    past_queries: str = dataclasses.field(default="zero", metadata={"static": True})

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns G_t, the error at each task's own query (Theorem 4.3)."""
        return self._whiten(tasks).risk(token_weights.at_own_query(self._blocks(tasks, num_examples)))

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns H_t, the error on each task at a query after all tasks (Theorem B.4)."""
        return self._whiten(tasks).risk(token_weights.at_final_query(self._blocks(tasks, num_examples)))

    def forgetting(self, tasks: Tasks, num_examples: Numeric) -> Forgetting:
        """Returns F_t, the mean squared change of the prediction between those two queries (Theorem 4.4).

        It is not the change of the error: see `error_increase`. Its `.mean()` is Corollary 4.6.
        """
        return self._whiten(tasks).forgetting(token_weights.change(self._blocks(tasks, num_examples)))

    def error_alone(self, tasks: Tasks, num_examples: Numeric) -> Risk:
        """Returns each task's error in a prompt that holds only its own examples."""
        return self._whiten(tasks).risk(token_weights.alone(self._blocks(tasks, num_examples)))

    def transfer(self, tasks: Tasks, num_examples: Numeric) -> RiskDifference:
        """Returns each task's error alone minus G_t. It is positive where the earlier tasks help."""
        return difference(self.error_alone(tasks, num_examples), self.generalization(tasks, num_examples))

    def error_increase(self, tasks: Tasks, num_examples: Numeric) -> RiskDifference:
        """Returns H_t - G_t, which the continual-learning literature calls forgetting."""
        return difference(self.final_error(tasks, num_examples), self.generalization(tasks, num_examples))

    def forgetting_sources(self, tasks: Tasks, num_examples: Numeric) -> ForgettingSources:
        """Returns F_t split between the tasks up to t and those after it (Corollary B.3, with i <= t < j)."""
        whitened, change = self._whiten(tasks), token_weights.change(self._blocks(tasks, num_examples))
        past, later = (whitened.forgetting(jax.tree.map(part, change)) for part in (jnp.tril, lambda m: jnp.triu(m, 1)))
        total = whitened.forgetting(change).total
        return ForgettingSources(past, later, total - past.total - later.total, total)

    def mean_final_error(self, tasks: Tasks, num_examples: Numeric) -> MeanFinalError:
        """Returns the mean of H_t, with its bias split about the tasks' centre (Corollary B.5)."""
        whitened, weights = self._whiten(tasks), token_weights.at_final_query(self._blocks(tasks, num_examples))
        mean, centre = whitened.risk(weights).mean(), jnp.full_like(weights.sums, 1 / len(tasks))
        deviations = jnp.eye(len(tasks), dtype=centre.dtype) - centre
        spread = whitened.squared_distance(jnp.zeros_like(deviations), deviations).mean()
        return MeanFinalError(
            mean.irreducible, mean.variance, whitened.squared_distance(weights.sums, centre)[0], spread, mean.total
        )

    def _blocks(self, tasks: Tasks, num_examples: Numeric) -> Blocks:
        dtype = require_tasks(tasks).covariance.dtype
        counts = token_weights.checked_counts(num_examples, len(tasks), dtype)
        return Blocks(counts, token_weights.log_decay(self.decay, dtype), self.past_queries)

    def _placement_cost(self, tasks: Tasks, num_examples: Numeric, objective: str) -> PlacementCost | None:
        if self.decay != 1:
            return None
        whitened, blocks = (
            jax.jit(lambda tasks: self._whiten(tasks).compressed())(tasks),
            self._blocks(tasks, num_examples),
        )

        def cost(earlier: Array, own: Array) -> Array:
            at_own, change = token_weights.after_any_of(earlier, own, blocks)
            if objective == "forgetting":
                return whitened.forgetting(change).total
            variance = matmul(at_own.squares, whitened.variance)
            return matmul(own, whitened.irreducible) + variance + whitened.squared_distance(at_own.sums, own)

        return cost

    def _over_examples(self, tasks: Tasks, examples: Array, orders: Array) -> dict[str, Array]:
        """The sweep's fast path, which holds only without decay and in the paper's layout."""
        return errors_over_examples(self._whiten(tasks), examples, orders)

    def _whiten(self, tasks: Tasks) -> Whitened:
        return whiten(tasks, self.train_length, self.train_covariance, self.train_noise_std)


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
        train_length: N, the examples in each pretraining prompt, without the query. May be infinite.
        decay: g in (0, 1]. A key k points before the query gets g^k of its weight; 1 is the paper's mask.
        train_covariance: The inputs' covariance in pretraining. That of the tasks by default.
        train_noise_std: The label noise in pretraining.
        past_queries: They stay with the label `zero`, as in the paper; stay `labelled`; or are `dropped`.

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> same = linear_tasks(jnp.ones((5, 20)) / 20**0.5)
        >>> layer = one_layer(train_length=40)
        >>> [round(float(f(same, 20).total[0]), 3) for f in (layer.forgetting, layer.error_increase)]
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
    """Short for `one_layer(...).generalization(tasks, num_examples)`: the error at each task's own query."""
    return one_layer(train_length=train_length, decay=decay, train_covariance=train_covariance).generalization(
        tasks, num_examples
    )


def final_error(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
) -> Risk:
    """Short for `one_layer(...).final_error(tasks, num_examples)`: the error on each task after all tasks."""
    return one_layer(train_length=train_length, decay=decay, train_covariance=train_covariance).final_error(
        tasks, num_examples
    )


def forgetting(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
) -> Forgetting:
    """Short for `one_layer(...).forgetting(tasks, num_examples)`: the mean squared change of the prediction."""
    return one_layer(train_length=train_length, decay=decay, train_covariance=train_covariance).forgetting(
        tasks, num_examples
    )


def transfer(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    decay: Numeric = 1.0,
    train_covariance: Numeric | None = None,
) -> RiskDifference:
    """Short for `one_layer(...).transfer(tasks, num_examples)`: the error alone minus that in the sequence."""
    return one_layer(train_length=train_length, decay=decay, train_covariance=train_covariance).transfer(
        tasks, num_examples
    )


def unmasked_error(
    tasks: Tasks,
    num_examples: Numeric,
    *,
    train_length: Numeric,
    normalizer: Numeric | None = None,
    train_covariance: Numeric | None = None,
) -> Risk:
    """Returns each task's error under linear attention without a mask (Lemma 4.1), where no order matters.

    Args:
        tasks: T tasks.
        num_examples: M, a scalar or one value a task.
        train_length: N, the examples in each pretraining prompt.
        normalizer: rho; every example has the weight 1 / rho. By default the mean M, as in the lemma, which adds
            the tasks up instead of averaging them.
        train_covariance: The inputs' covariance in pretraining.
    """
    whitened, dtype = whiten(tasks, train_length, train_covariance), tasks.covariance.dtype
    counts = token_weights.checked_counts(num_examples, len(tasks), dtype)[None]
    default = jnp.where(counts.mean() == 0, 1, counts.mean())
    rho = default if normalizer is None else checks.positive("normalizer", normalizer, dtype=dtype)
    return whitened.risk(TokenWeights(counts / rho, counts / rho / rho))


@jax.custom_jvp
def _with_distinct_eigenvalues(covariance: Array) -> Array:
    """The identity, but with the derivative NaN where eigenvectors have none; `eigh` would give a wrong number."""
    return covariance


@_with_distinct_eigenvalues.defjvp
def _nan_at_repeated_eigenvalues(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(primals[0]))
    distinct = jnp.all(jnp.diff(values) > 100 * jnp.finfo(values.dtype).eps * values[-1])
    return primals[0], checks.nan_unless(distinct, tangents[0])


def stationary_train_lengths(tasks: Tasks, num_examples: Numeric, *, decay: Numeric = 1.0) -> Float[Array, "T d"]:
    """Returns N_i*, at which the bias of G_t vanishes along the covariance's i-th eigenvector (section 4.1).

    N_i* = m_i (lambda_i + tr Lambda) / (lambda_i (alpha s_i - m_i))

    Eigenvalues ascend. Only a positive value is a length that exists, and even that does not minimise the risk.
    Where eigenvalues repeat, the directions are `jnp.linalg.eigh`'s, and the gradient by the covariance is NaN.
    """
    sums = token_weights.at_own_query(one_layer(train_length=1, decay=decay)._blocks(tasks, num_examples)).sums
    if isinstance(tasks, PriorTasks):
        raise InputError("tasks must have fixed weights: no length removes the bias of random ones.")
    values, vectors = jnp.linalg.eigh(_with_distinct_eigenvalues(tasks.covariance))
    own = matmul(tasks._linear_part(), vectors)
    return own * (1 + values.sum() / values)[None] / (matmul(sums, own) - own)
