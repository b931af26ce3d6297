"""The exact errors of the gated delta rule, which is the recurrence of DeltaNet and
its successors.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.metrics import OBJECTIVES
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.predictors.predictor import Estimate, Predictor, Scope
from iccl_jax._src.predictors.reordering import GridErrors, OrderErrors
from iccl_jax._src.tasks.linear import OwnInputTasks
from iccl_jax._src.tasks.prior import PriorTasks
from iccl_jax._src.tasks.prompts import PAST_QUERIES
from iccl_jax._src.tasks.rounding import require_digits
from iccl_jax._src.tasks.tasks import LinearTasks, Tasks, require_tasks
from iccl_jax._src.theory import delta_rule, inner_products
from iccl_jax._src.theory.delta_rule import COUNT_BITS, MOST_SINGLE_STEPS, Rule
from iccl_jax._src.theory.results import SequenceErrors
from iccl_jax._src.theory.token_weights import checked_decay

# Past this many examples, a traced covariance that turns out to be a multiple of the identity is
# not stepped through.
_MOST_STEPS_IF_ISOTROPIC = 4096


def checked_rate(rate: Numeric, normalized: bool, dtype: Any = None) -> Array:
    if not isinstance(normalized, bool | np.bool_):
        raise InputError(f"normalized must be True or False, but got {normalized!r}.")
    if not normalized:
        return checks.positive("rate", rate, dtype=dtype)
    return checks.checked(
        "rate", rate, "above 0 and below 2", lambda x: (x > 0) & (x < 2), ndim=(0,), dtype=dtype
    )


def _covariances(tasks: Tasks) -> Float[Array, "sets d d"]:
    return tasks.covariances if isinstance(tasks, OwnInputTasks) else tasks.covariance[None]


def _is_isotropic(tasks: Tasks) -> Any:
    if isinstance(tasks, OwnInputTasks):
        return False
    xp = checks.array_module(tasks.covariance)
    covariance = xp.asarray(tasks.covariance)
    return xp.all(covariance == covariance[0, 0] * xp.eye(tasks.dims, dtype=covariance.dtype))


def _holds(condition: Any, refusal: str) -> Any:
    """Refuses at once if it can. Under a trace the caller turns a false condition into NaN."""
    if not checks.is_traced(condition) and not condition:
        raise InputError(refusal)
    return condition


def _applies(tasks: Tasks, normalized: bool) -> Any:
    if not isinstance(require_tasks(tasks), LinearTasks | OwnInputTasks):
        raise InputError(
            "delta_layer has a formula only for linear tasks without cues. Measure others with "
            "evaluate."
        )
    require_digits(tasks)
    valid = True
    if isinstance(tasks, OwnInputTasks):
        is_centred = (checks.array_module(tasks.means).asarray(tasks.means) == 0).all()
        refusal = (
            "delta_layer has a formula only for inputs of mean 0. Centre them with `intercept`, "
            "or use one_layer."
        )
        valid &= _holds(is_centred, refusal)
    if isinstance(tasks, PriorTasks):
        valid &= _holds(
            _is_isotropic(tasks),
            "With random weights, delta_layer needs a multiple of the identity covariance.",
        )
    if normalized and tasks.dims < 3:
        is_noiseless = (checks.array_module(tasks.noise_std).asarray(tasks.noise_std) == 0).all()
        valid &= _holds(
            is_noiseless,
            "Below d = 3, normalised keys have an infinite mean error under noise: a short input "
            "makes a huge step. Give `normalized=false` and a small `rate`.",
        )
    if normalized:
        own = tasks.covariances if isinstance(tasks, OwnInputTasks) else tasks.covariance
        if checks.is_traced(own):
            is_definite = jax.lax.map(checks.is_definite, _covariances(tasks)).all()
        else:
            is_definite = all(
                map(checks.is_definite, np.reshape(np.asarray(own), (-1, tasks.dims, tasks.dims)))
            )
        remedy = "Give `normalized=false` and a small `rate`."
        valid &= _holds(
            is_definite, f"Normalised keys need a covariance that is not singular. {remedy}"
        )
    return valid


def _isotropic(rule: Rule, tasks: Tasks, counts: Array) -> SequenceErrors:
    weights = tasks.linear_part()
    random = (
        tasks.task_covariance * jnp.trace(tasks.weight_covariance)
        if isinstance(tasks, PriorTasks)
        else None
    )

    def inner(first: Array, second: Array) -> Array:
        fixed = matmul(matmul(first, weights), matmul(second, weights))
        return fixed if random is None else fixed + matmul(matmul(first, random), second)

    scale = jnp.trace(tasks.covariance) / tasks.dims
    return delta_rule.isotropic(rule, inner, scale, tasks.dims, tasks.noise_std**2, counts)


@functools.partial(light_jit, static_argnames=("route", "most"))
def _errors(
    rule: Rule, tasks: Tasks, counts: Array, valid: Array, route: str, most: int | None
) -> SequenceErrors:
    """`route` is `isotropic`, `steps`, or `either` where only the running program can tell which is
    right.
    """
    if route == "isotropic":
        errors = _isotropic(rule, tasks, counts)
    else:
        skips = route == "either" and _is_isotropic(tasks) & (
            counts.max() > _MOST_STEPS_IF_ISOTROPIC
        )
        steps = jnp.where(skips, 0, counts)
        valid &= steps.max() <= MOST_SINGLE_STEPS
        arrays = (
            tasks.linear_part(),
            _covariances(tasks),
            tasks.noise_std**2,
            jnp.where(valid, steps, 0),
        )
        errors = delta_rule.any_covariances(rule, *arrays, most)
        if route == "either":
            # The shortcut knows only the derivative along the identity, which must not pass for the
            # whole.
            alike = dataclasses.replace(
                tasks, covariance=checks.without_derivative(tasks.covariance, jnp.asarray(skips))
            )
            errors = jax.tree.map(
                functools.partial(jnp.where, skips), _isotropic(rule, alike, counts - steps), errors
            )
    valid &= _are_finite(rule, tasks, counts)
    return jax.tree.map(functools.partial(_finished, valid), errors)


def _are_finite(*arguments: object) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(arguments)]).all()


def _finished(valid: Array, total: Array) -> Array:
    """From valid arguments only an overflow gives NaN, and that is a rule that has diverged."""
    at_least_zero = total - jax.lax.stop_gradient(jnp.minimum(total, 0))
    return checks.nan_unless(valid, jnp.where(jnp.isfinite(total), at_least_zero, jnp.inf))


@jax.custom_jvp
def _whole(counts: Array) -> Array:
    return counts


@_whole.defjvp
def _no_derivative_by_counts(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise InputError(
        "The delta rule takes whole steps, so delta_layer has no gradient by num_examples. Take "
        "the difference between two whole numbers."
    )


def _checked_counts(num_examples: Numeric, tasks: Tasks) -> Array:
    def is_whole(counts: Any) -> Any:
        return (counts >= 0) & (counts == checks.array_module(counts).floor(counts))

    requirement = "whole numbers from 0, as the rule takes whole steps"
    counts = checks.checked(
        "num_examples", num_examples, requirement, is_whole, dtype=tasks.covariance.dtype
    )
    counts = _whole(counts) if checks.is_traced(counts) else counts
    bounded = checks.array_module(counts).minimum(counts, 2.0**COUNT_BITS)
    return checks.per_task("num_examples", bounded.astype(counts.dtype), len(tasks))


def _in_order(
    metric: str, route: str, rule: Rule, tasks: Tasks, valid: Array, order: Array, counts: Array
) -> Array:
    own = _checked_counts(counts[order], tasks)
    return getattr(_errors(rule, tasks[order], own, valid, route, None), metric)


_IN_ORDER = {
    (m, route): functools.partial(_in_order, m, route)
    for m in OBJECTIVES
    for route in ("isotropic", "steps")
}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class DeltaLayer(Predictor):
    """Predicts the errors of `delta_rule`, exactly. Make it with `delta_layer`."""

    rate: Numeric
    decay: Numeric
    normalized: bool = dataclasses.field(metadata={"static": True})
    past_queries: str = dataclasses.field(metadata={"static": True})

    def generalization(self, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns the error at each task's own query."""
        return Estimate(self._errors(tasks, num_examples).generalization)

    def final_error(self, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns the error on each task at a query after all tasks."""
        return Estimate(self._errors(tasks, num_examples).final_error)

    def forgetting(self, tasks: Tasks, num_examples: Numeric) -> Estimate:
        """Returns the mean squared change of the prediction between those two queries."""
        return Estimate(self._errors(tasks, num_examples).forgetting)

    @property
    def description(self) -> str:
        keys = "normalised" if self.normalized else "plain"
        return "the delta rule with {} keys (rate {rate:g}, decay {decay:g})".format(
            keys, **self.tunable
        )

    @property
    def tunable(self) -> Mapping[str, float]:
        return {"rate": float(np.asarray(self.rate)), "decay": float(np.asarray(self.decay))}

    @property
    def scope(self) -> Scope:
        return Scope(
            whole_examples=True,
            infinity_cause="follows a rule that diverges, as its rate is too large",
        )

    def search_grid(self, name: str) -> np.ndarray | None:
        return np.geomspace(1e-4, 1.999, 256) if name == "rate" and self.normalized else None

    def in_any_order(self, metric: str, tasks: Tasks) -> OrderErrors:
        is_isotropic = _is_isotropic(tasks)
        return self._in_any_order(
            metric, tasks, not checks.is_traced(is_isotropic) and is_isotropic
        )

    def over_orders(self, tasks: Tasks, examples: Float[np.ndarray, " M"]) -> GridErrors:
        counts = jnp.broadcast_to(examples[:, None], (len(examples), len(tasks)))

        def cells(is_isotropic: bool, orders: Array) -> dict[str, Array]:
            rows = {
                name: jax.vmap(self._in_any_order(name, tasks, is_isotropic), (None, 0))
                for name in OBJECTIVES
            }
            return {name: jax.vmap(row, (0, None))(orders, counts) for name, row in rows.items()}

        if isinstance(tasks, OwnInputTasks):
            return lambda orders, _: cells(False, orders)
        isotropic: Callable[[Array], dict[str, Array]] = functools.partial(cells, True)
        if not isinstance(tasks, PriorTasks) and inner_products.suits(len(tasks), examples):
            isotropic = self._by_inner_products(tasks, examples)
        general = functools.partial(cells, False)
        return lambda orders, _: jax.lax.cond(_is_isotropic(tasks), isotropic, general, orders)

    def _by_inner_products(
        self, tasks: Tasks, examples: np.ndarray
    ) -> Callable[[Array], dict[str, Array]]:
        rule = self._rule(tasks)
        valid = _applies(tasks, self.normalized)
        counts = jax.vmap(lambda count: _checked_counts(count, tasks))(jnp.asarray(examples))
        scale = jnp.trace(tasks.covariance) / tasks.dims

        def formula(inner: Callable, noise: Array, counts: Array) -> SequenceErrors:
            return delta_rule.isotropic(rule, inner, scale, tasks.dims, noise, counts)

        terms = inner_products.of_linear_formula(
            formula, tasks.linear_part(), tasks.noise_std**2, counts
        )
        errors = inner_products.over_orders(*terms)
        valid &= _are_finite(rule, tasks, counts)
        return lambda orders: jax.tree.map(functools.partial(_finished, valid), errors(orders))

    def _in_any_order(self, metric: str, tasks: Tasks, is_isotropic: bool) -> OrderErrors:
        errors = _IN_ORDER[metric, "isotropic" if is_isotropic else "steps"]
        return jax.tree_util.Partial(
            errors, self._rule(tasks), tasks, _applies(tasks, self.normalized)
        )

    def _rule(self, tasks: Tasks) -> Rule:
        dtype = require_tasks(tasks).covariance.dtype
        decay = checked_decay(self.decay, dtype)
        leak = (
            1 - decay
            if checks.is_traced(self.decay)
            else (1 - np.asarray(self.decay, float)).astype(dtype)
        )
        return Rule(
            checked_rate(self.rate, self.normalized, dtype),
            leak,
            self.normalized,
            self.past_queries,
        )

    def _errors(self, tasks: Tasks, num_examples: Numeric) -> SequenceErrors:
        valid = _applies(tasks, self.normalized)
        counts = _checked_counts(num_examples, tasks)
        is_isotropic = _is_isotropic(tasks)
        given = checks.real_array("num_examples", num_examples)
        most = None if checks.is_traced(given) else float(given.max())
        if isinstance(tasks, PriorTasks) or (not checks.is_traced(is_isotropic) and is_isotropic):
            alike = (
                dataclasses.replace(
                    tasks, covariance=checks.without_derivative(tasks.covariance, np.True_)
                )
                if checks.is_traced(tasks.covariance)
                else tasks
            )
            return _errors(self._rule(tasks), alike, counts, valid, "isotropic", None)
        is_short = most is not None and most <= _MOST_STEPS_IF_ISOTROPIC
        route = "either" if checks.is_traced(is_isotropic) and not is_short else "steps"
        if route == "steps" and most is not None and most > MOST_SINGLE_STEPS:
            raise InputError(
                "Unless the covariance is a multiple of the identity, delta_layer takes each "
                f"step, so num_examples must be at most {MOST_SINGLE_STEPS:,}."
            )
        # Rounded up to a power of two, so that nearby lengths share a compilation.
        bound = 1 << int(most).bit_length() if most is not None and route == "steps" else None
        return _errors(self._rule(tasks), tasks, counts, valid, route, bound)


def delta_layer(
    rate: Numeric, *, decay: Numeric = 1.0, normalized: bool = True, past_queries: str = "dropped"
) -> DeltaLayer:
    """Returns the exact predictor of `delta_rule` with the same arguments, forgetting included.

    w <- decay w + rate (y - decay w . x) k,   k = x / |x|^2, or x without `normalized`

    It takes linear tasks with Gaussian inputs of mean 0, and whole numbers of examples. It can be
    differentiated in all else. With the identity covariance its cost does not grow with M; with any
    other it takes each step, and with normalised keys a gradient needs about 3 MB for each
    covariance at d = 20. A rule that diverges gives errors that grow without bound, and infinity
    once they overflow.

    Args:
        rate: Above 0, and for normalised keys below 2. At 1 these fit each example exactly.
        decay: In (0, 1]: what is left of the state after each point.
        normalized: Whether keys are divided by their squared length. The covariance must then not
            be singular, and with noise d must be at least 3, below which the error is infinite.
        past_queries: They are `dropped`; stay `labelled`; or stay with the label `zero`.

    Examples:
        >>> from iccl_jax import linear_tasks
        >>> tasks = linear_tasks([[1.0, 0.0]])
        >>> delta_layer(1.0).generalization(tasks, 3).total.tolist()  # (1 - 1/d)^3
        [0.125]
    """
    checked_rate(rate, normalized)
    checked_decay(decay)
    rate, decay = (
        value if checks.is_traced(value) else np.asarray(value, float) for value in (rate, decay)
    )
    return DeltaLayer(
        rate, decay, bool(normalized), checks.one_of("past_queries", past_queries, PAST_QUERIES)
    )
