"""The two-parameter transformer of Lee (2025): its exact losses and their gradient flow.

Inputs are standard normal, tasks are N(mu, sigma^2 I), and the layer's weights are -Shat (alpha mu
+ kappa w), so both parameters go negative. With m = |mu|^2, s = d sigma^2, c = 1 + (d + 1) / n and
the label noise's variance nu:

    train = c [m (alpha + kappa)^2 + s kappa^2] + 2 [m (alpha + kappa) + s kappa] + m + s + nu (1 +
    kappa^2 d / n) test  = train - 2 s kappa
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import formula_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.noncentral import checked_spreads
from iccl_jax._src.theory.token_weights import scaled_expm1

_BRACKETS = 256
_BISECTIONS = 60


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Losses:
    """Mean squared errors where the query has the demonstrations' task (`train`), or an independent
    one (`test`).
    """

    train: Array
    test: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Parameters:
    """`-alpha` is the strength of the prior, and `-kappa` that of the context."""

    alpha: Array
    kappa: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Minimizers:
    """Where each loss is least.

    Where that is not one point, it is the one that a flow from zero reaches.
    """

    train: Parameters
    test: Parameters


class Prior(NamedTuple):
    """The scalars that every formula reads: m, s, nu and d."""

    shared: Array
    own: Array
    noise: Array
    dims: Array


def checked_prior(mean: Numeric, task_std: Numeric, noise_std: Numeric) -> Prior:
    return _prior(*checked_spreads(mean, task_std, noise_std))


@formula_jit
def _prior(mean: Array, task_std: Array, noise_std: Array) -> Prior:
    return Prior(
        jnp.sum(mean**2), len(mean) * task_std**2, noise_std**2, jnp.asarray(len(mean), mean.dtype)
    )


def checked_parameters(alpha: Numeric, kappa: Numeric, prior: Prior) -> tuple[Array, Array]:
    pair = [
        checks.checked(name, value, dtype=prior.own.dtype)
        for name, value in (("alpha", alpha), ("kappa", kappa))
    ]
    try:
        np.broadcast_shapes(pair[0].shape, pair[1].shape)
    except ValueError as error:
        raise InputError(
            f"alpha and kappa must broadcast, but have shapes {pair[0].shape} and {pair[1].shape}."
        ) from error
    return pair[0], pair[1]


def _checked_setting(
    mean: Numeric, task_std: Numeric, noise_std: Numeric, train_length: Numeric
) -> tuple[Prior, Array]:
    prior = checked_prior(mean, task_std, noise_std)
    return prior, checks.checked_train_length(train_length, prior.own.dtype)


def _inflation(prior: Prior, length: Array) -> tuple[Array, Array]:
    """Returns c, and d nu / n."""
    return 1 + (prior.dims + 1) / length, prior.dims * prior.noise / length


def _ratio(numerator: Array, denominator: Array) -> Array:
    """Divides, where a denominator of 0 comes only with a numerator of 0."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


class _Modes(NamedTuple):
    """The flow is d(theta)/dt = -2 (H theta + b).

    These are H's eigenvalues, and b split along its eigenvectors.
    """

    fast: Array
    slow: Array
    gap: Array
    along_fast: Float[Array, " 2"]
    along_slow: Float[Array, " 2"]


def _modes(prior: Prior, length: Array) -> _Modes:
    # H = [[a, a], [a, a + e]] and b = (m, m + s). Every difference that would cancel is written as
    # a ratio.
    (m, s, *_) = prior
    (c, noise) = _inflation(prior, length)
    a = c * m
    e = c * s + noise
    gap = jnp.where(a + e == 0, 0, jnp.hypot(2 * a, jnp.where(a + e == 0, 1, e)))
    g = (gap + e) / 2
    tilt = _ratio(a, g)
    fast_share = _ratio(a * m + g * (m + s), gap)
    slow_share = _ratio(m * (noise - c * s + _ratio(e**2, gap + 2 * a)) / 2, gap)
    along_fast = jnp.stack([tilt * fast_share, fast_share])
    along_slow = jnp.stack([slow_share, -tilt * slow_share])
    return _Modes(a + g, _ratio(a * e, a + g), gap, along_fast, along_slow)


def losses(
    alpha: Numeric,
    kappa: Numeric,
    mean: Numeric,
    task_std: Numeric,
    *,
    train_length: Numeric,
    noise_std: Numeric = 0.0,
) -> Losses:
    """Returns the exact training loss, and the test loss under concept shift.

    Args:
        alpha: The prior's parameter; any shape that broadcasts with `kappa`.
        kappa: The context's parameter.
        mean: mu, `[d]`.
        task_std: sigma, each weight's spread round the mean.
        train_length: n, the demonstrations in a prompt. May be infinite.
        noise_std: The label noise, on the query too.

    Examples:
        >>> losses(0.0, 0.0, [2.0], 1.0, train_length=20).train.item()
        5.0
    """
    prior, length = _checked_setting(mean, task_std, noise_std, train_length)
    return _losses(*checked_parameters(alpha, kappa, prior), prior, length)


@formula_jit
def _losses(alpha: Array, kappa: Array, prior: Prior, length: Array) -> Losses:
    (m, s, nu, _) = prior
    (c, noise) = _inflation(prior, length)
    both = alpha + kappa
    shared = m * (both + 1) ** 2 + (c - 1) * (m * both**2 + s * kappa**2) + noise * kappa**2 + nu
    return Losses(shared + s * (kappa + 1) ** 2, shared + s * (kappa**2 + 1))


def flow(
    time: Numeric,
    mean: Numeric,
    task_std: Numeric,
    *,
    train_length: Numeric,
    noise_std: Numeric = 0.0,
) -> Parameters:
    """Returns the parameters of the gradient flow d(theta)/dt = -grad train, started at zero.

    `time` has any shape and may be infinite. The other arguments are those of `losses`.

    Examples:
        >>> round(flow(0.114, [2.0, 0, 0, 0, 0], 0.6, train_length=20).alpha.item(), 3)
        -0.27
    """
    prior, length = _checked_setting(mean, task_std, noise_std, train_length)
    return _flow(
        checks.checked("time", time, "at least 0", lambda t: t >= 0, dtype=length.dtype),
        prior,
        length,
    )


@formula_jit
def _flow(time: Array, prior: Prior, length: Array) -> Parameters:
    modes = _modes(prior, length)

    def covered(rate: Array) -> Array:
        elapsed = scaled_expm1(2 * jnp.where(jnp.isinf(time), 0, time), -rate)
        return jnp.where(jnp.isinf(time), _ratio(jnp.ones_like(rate), rate), elapsed)

    fast = covered(modes.fast)
    slow = covered(modes.slow)
    return Parameters(
        *(-fast * modes.along_fast[index] - slow * modes.along_slow[index] for index in range(2))
    )


def minimizers(
    mean: Numeric, task_std: Numeric, *, train_length: Numeric, noise_std: Numeric = 0.0
) -> Minimizers:
    """Returns the minimisers of both losses. Without noise they are (0, -1/c) and (-1/c, 0).

    Args:
        mean: The centre of the tasks' weights.
        task_std: Each weight's spread round it.
        train_length: N, the examples in a pretraining prompt.
        noise_std: The label noise.

    Examples:
        >>> import iccl_jax as iccl
        >>> best = iccl.two_parameter.minimizers([2.0, 0.0], 0.6, train_length=20)
        >>> round(float(best.train.kappa), 2)
        -0.87
    """
    return _minimizers(*_checked_setting(mean, task_std, noise_std, train_length))


@formula_jit
def _minimizers(prior: Prior, length: Array) -> Minimizers:
    c, noise = _inflation(prior, length)
    both = jnp.where(prior.shared == 0, 0, -1 / c)
    stiffness = c * prior.own + noise
    kappa = jnp.where(stiffness == 0, both / 2, -_ratio(prior.own, stiffness))
    shifted = jnp.where(stiffness == 0, both / 2, 0 * stiffness)
    return Minimizers(
        Parameters(jnp.where(prior.shared == 0, 0, both - kappa), kappa),
        Parameters(both - shifted, shifted),
    )


def peak_time(
    mean: Numeric, task_std: Numeric, *, train_length: Numeric, noise_std: Numeric = 0.0
) -> Array:
    """Returns the time at which the flow's |alpha| peaks, or infinity if it never turns back.

    Args:
        mean: The centre of the tasks' weights.
        task_std: Each weight's spread round it.
        train_length: N, the examples in a pretraining prompt.
        noise_std: The label noise.

    Examples:
        >>> import iccl_jax as iccl
        >>> round(float(iccl.two_parameter.peak_time([2.0, 0.0], 0.6, train_length=20)), 2)
        0.17
    """
    return _peak_time(*_checked_setting(mean, task_std, noise_std, train_length))


@formula_jit
def _peak_time(prior: Prior, length: Array) -> Array:
    modes = _modes(prior, length)
    never = modes.along_slow[0] >= 0
    return jnp.where(
        never,
        jnp.inf,
        _ratio(jnp.log1p(prior.shared / jnp.where(never, 1, -modes.along_slow[0])), 2 * modes.gap),
    )


def best_test_time(
    mean: Numeric, task_std: Numeric, *, train_length: Numeric, noise_std: Numeric = 0.0
) -> Array:
    """Returns the time at which the flow's test loss is least.

    It is infinity if no finite time is as good as the limit, and 0 if the loss only rises, as it
    does at `mean = 0`.

    Args:
        mean: The centre of the tasks' weights.
        task_std: Each weight's spread round it.
        train_length: N, the examples in a pretraining prompt.
        noise_std: The label noise.

    Examples:
        >>> import iccl_jax as iccl
        >>> round(float(iccl.two_parameter.best_test_time([2.0, 0.0], 0.6, train_length=20)), 2)
        0.12
    """
    return _best_test_time(*_checked_setting(mean, task_std, noise_std, train_length))


@formula_jit
def _best_test_time(prior: Prior, length: Array) -> Array:
    m = prior.shared
    s = prior.own
    modes = _modes(prior, length)
    pulls = s * modes.along_fast[1], s * modes.along_slow[1]
    sizes = jnp.sum(modes.along_fast**2), jnp.sum(modes.along_slow**2)

    def slope(time: Array) -> Array:
        """Has the sign of the test loss's slope; the slow mode's decay is divided out, so that
        nothing underflows.
        """
        fast, slow, relative = (jnp.exp(-2 * rate * time) for rate in modes[:3])
        return relative * (pulls[0] - fast * sizes[0]) + pulls[1] - slow * sizes[1]

    def above_limit(time: Array) -> Array:
        left = [jnp.exp(-2 * rate * time) for rate in modes[:2]]
        fast, slow = (
            _ratio(x * (x * n - 2 * p), rate)
            for x, n, p, rate in zip(left, sizes, pulls, modes[:2], strict=True)
        )
        return fast + slow

    def bisect(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        return jnp.where(slope(middle) > 0, ends[0], middle), jnp.where(
            slope(middle) > 0, middle, ends[1]
        )

    # With noise the slope can change sign three times, so every bracket is searched and the lowest
    # wins.
    fast, slow = (jnp.where(rate == 0, 1, rate) for rate in modes[:2])
    grid = jnp.pad(
        jnp.geomspace(1e-3 / fast, 40 / jnp.minimum(slow, fast), _BRACKETS), (1, 0)
    ).astype(m.dtype)
    roots = jax.lax.fori_loop(0, _BISECTIONS, bisect, (grid[:-1], grid[1:]))[1]
    is_rising = (slope(grid) > 0).at[0].set(False)
    depths = jnp.where(~is_rising[:-1] & is_rising[1:], above_limit(roots), jnp.inf)
    exists = (depths.min() < 0) & (m > 0)
    time = jax.lax.stop_gradient(jnp.where(exists, roots[depths.argmin()], 0))
    # Two Newton steps from the root leave it in place, and give it its first and second
    # derivatives.
    for _ in range(2):
        value, derivative = jax.jvp(slope, (time,), (jnp.ones_like(time),))
        time = time - jnp.where(exists, value, 0) / jnp.where(exists, derivative, 1)
    return jnp.where(exists, time, jnp.where((m == 0) & (s > 0), 0, jnp.inf)) + 0 * modes.fast
