"""`jax.jit` for programs that a CPU would take far longer to compile than to run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from iccl_jax._src.base.checks import is_traced

Options: TypeAlias = Mapping[str, int | bool]
_Result = TypeVar("_Result")

# The older code generator compiles twice as fast, but runs a network slower. JAX 0.11 no longer has
# it.
_OLDER_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
LIGHT: Options = {"xla_backend_optimization_level": 1, **_OLDER_GENERATOR}
LEAST: Options = {"xla_backend_optimization_level": 0, **_OLDER_GENERATOR}
_SMALL_NUMBERS = 2**12


def _runs_now_on_a_cpu(arguments: Any) -> bool:
    """Only an outermost `jit` may have options.

    Inside another, even a constant comes back traced.
    """
    is_outermost = not any(map(is_traced, [*jax.tree.leaves(arguments), jax.device_put(0)]))
    return is_outermost and jax.default_backend() == "cpu"


def jit_choosing(
    choose: Callable[..., Options | None],
    function: Callable[..., _Result],
    static_argnames: Sequence[str] = (),
) -> Callable[..., _Result]:
    """Returns `function` jitted, with the compiler's options that `choose` picks from the
    positional arguments.
    """

    @functools.cache
    def jitted(*options: tuple[str, int | bool]) -> Callable:
        return jax.jit(
            function, static_argnames=static_argnames, compiler_options=dict(options) or None
        )

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        # Our options would override that flag of JAX's.
        is_ours_to_choose = not jax.config.read("jax_disable_most_optimizations")
        has_options = is_ours_to_choose and _runs_now_on_a_cpu((arguments, named))
        options = choose(*arguments) if has_options else None
        return jitted(*(options or {}).items())(*arguments, **named)

    return call


def light_jit(
    function: Callable[..., _Result], static_argnames: Sequence[str] = ()
) -> Callable[..., _Result]:
    """For loops and samplers with no network in them: they run as fast, and compile in a fifth of
    the time.
    """
    return jit_choosing(lambda *_: LIGHT, function, static_argnames)


def formula_jit(
    function: Callable[..., _Result], static_argnames: Sequence[str] = ()
) -> Callable[..., _Result]:
    """For closed forms.

    On a few numbers they take a millisecond at most, so they are not optimised at all.
    """

    def choose(*arguments: Any) -> Options:
        return LEAST if sum(map(np.size, jax.tree.leaves(arguments))) <= _SMALL_NUMBERS else LIGHT

    return jit_choosing(choose, function, static_argnames)
