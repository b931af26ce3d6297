"""A NumPy or PyTorch function as a learner. It runs on the host, called back from compiled code."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.learners.interface import Learner, Model, checked_prompts, probes_by_passes
from iccl_jax._src.tasks.labels import Number
from iccl_jax._src.tasks.spec import MAX_POINTS, Spec

_TOLERANCE = 1e-3
_CHECKED_POINTS = 8


def _with_tensors(function: Any, xs: np.ndarray, ys: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    like = next(function.parameters(), None) if isinstance(function, torch.nn.Module) else None
    with torch.no_grad():
        return function(
            *(
                torch.tensor(array) if like is None else torch.tensor(array).to(like)
                for array in (xs, ys)
            )
        )


def _run(function: Callable, takes_tensors: bool, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    # Copies, as the function may write to its arguments.
    output = (
        _with_tensors(function, xs, ys) if takes_tensors else function(np.array(xs), np.array(ys))
    )
    return np.asarray(
        output.detach().cpu().double() if hasattr(output, "detach") else output, xs.dtype
    )


class _CheckedFunction:
    """Learns on first use how the function is called, and checks it at every new shape."""

    def __init__(self, function: Callable, takes_tensors: bool | None) -> None:
        self.plain = function
        self._takes_tensors = takes_tensors
        self._only_last = False
        self.check = functools.cache(self._check)

    def _call(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        return _run(self.plain, bool(self._takes_tensors), xs, ys)

    def _first_call(self, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
        is_open = self._takes_tensors is None and "torch" in sys.modules
        if is_open and isinstance(self.plain, sys.modules["torch"].nn.Module):
            self._takes_tensors = True
        elif is_open:
            try:
                return self._call(xs, ys)
            except (TypeError, AttributeError):
                self._takes_tensors = True
        return self._call(xs, ys)

    def _check(self, points: int, dims: int, dtype: Any) -> None:
        generator = np.random.default_rng(0)
        batch = 3 if points != 3 else 4
        xs, ys = (
            generator.normal(size=shape).astype(dtype)
            for shape in ((batch, points, dims), (batch, points))
        )
        try:
            shape = self._first_call(xs, ys).shape
            self._only_last = (
                shape != ys.shape if points > 1 else self._only_last or len(shape) == 1
            )
            if self._only_last:
                self._call(xs[:, :2], ys[:, :2])
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise InputError(
                f"The function failed on xs of shape {xs.shape}, or on its first points: {error}. "
                "It must take (xs, ys) of any length, and return one array."
            ) from error
        if shape not in (ys.shape, (batch,), (batch, 1)):
            raise InputError(
                f"The function must return {ys.shape}, or ({batch},) for the last query only, not "
                f"{shape}."
            )
        ends = [
            position
            for position in range(points)
            if position < _CHECKED_POINTS or position >= points - 2
        ]
        for position in ends[-1:] if self._only_last else {*ends, points // 2}:
            self._check_causal(xs, ys, position)

    def _check_causal(self, xs: np.ndarray, ys: np.ndarray, position: int) -> None:
        def first_row(xs: np.ndarray, ys: np.ndarray) -> float:
            return float(
                self._at(xs, ys, position, xs[:, position])[0]
                if self._only_last
                else self._call(xs, ys)[0, position]
            )

        expected = first_row(xs, ys)
        index = np.arange(xs.shape[1])
        if not np.isfinite(expected):
            raise InputError(
                f"The function predicts {expected} at point {position} of a random prompt."
            )
        others = (np.arange(len(xs)) > 0)[:, None]
        changes = {
            "from one call to the next. Switch off dropout, with model.eval()": (xs, ys),
            f"with ys[:, {position}:], so it is not causal": (
                xs,
                ys + 3 * (index >= position)[None].astype(ys.dtype),
            ),
            f"with xs[:, {position + 1}:], so it is not causal": (
                np.where((index > position)[None, :, None], 1 - 2 * xs, xs),
                ys,
            ),
            "with the batch's other rows": (
                np.where(others[..., None], 1 - 2 * xs, xs),
                np.where(others, 3 - ys, ys),
            ),
        }
        for cause, prompts in changes.items():
            if not abs(first_row(*prompts) - expected) <= _TOLERANCE * (1 + abs(expected)):
                raise InputError(f"The function's prediction at point {position} changes {cause}.")

    def _at(self, xs: np.ndarray, ys: np.ndarray, position: int, probe: np.ndarray) -> np.ndarray:
        end = position + 1 if self._only_last else xs.shape[1]
        xs = np.array(xs[:, :end])
        ys = np.array(ys[:, :end])
        xs[:, position] = probe
        ys[:, position] = 0
        output = self._call(xs, ys)
        return output.reshape(len(xs)) if self._only_last else output[:, position]

    def predict(self, xs: Any, ys: Any) -> np.ndarray:
        xs = np.asarray(xs)
        ys = np.asarray(ys)
        if not self._only_last:
            return self._call(xs, ys)
        # With no example to see, such a function may fail; the prediction is then 0, as every
        # baseline's is.
        later = [self._at(xs, ys, position, xs[:, position]) for position in range(1, xs.shape[1])]
        return np.stack([np.zeros_like(ys[:, 0]), *later], axis=1)

    def predict_probes(self, xs: Any, ys: Any, positions: Any, probes: Any) -> np.ndarray:
        xs = np.asarray(xs)
        ys = np.asarray(ys)
        probes = np.asarray(probes)
        result = np.zeros((len(xs), len(positions), probes.shape[2]), xs.dtype)
        for index, position in enumerate(np.asarray(positions).tolist()):
            for probe in range(probes.shape[2]) if position or not self._only_last else ():
                result[:, index, probe] = self._at(xs, ys, position, probes[:, index, probe])
        return result


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class ExternalLearner(Model):
    """Make it with `external_learner`."""

    function: _CheckedFunction = dataclasses.field(metadata={"static": True})
    dims: int | None = dataclasses.field(metadata={"static": True})
    trained_points: int = dataclasses.field(metadata={"static": True})

    @property
    def description(self) -> str:
        return "a user's function"

    def __call__(self, xs: Numeric, ys: Numeric) -> Float[Array, "batch points"]:
        inputs, labels = self._checked(xs, ys)
        return self._on_host(self.function.predict, labels.shape, inputs, labels)

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        shape = probes.shape[:3]
        return self._on_host(
            self.function.predict_probes, shape, *self._checked(xs, ys), positions, probes
        )

    def _on_host(self, function: Callable, shape: tuple[int, ...], *arrays: Array) -> Array:
        if not any(map(checks.is_traced, arrays)):
            return jnp.asarray(function(*arrays))
        result = jax.ShapeDtypeStruct(shape, arrays[0].dtype)
        return jax.pure_callback(function, result, *arrays, vmap_method="sequential")

    def _checked(self, xs: Numeric, ys: Numeric) -> tuple[Array, Array]:
        inputs, labels = checked_prompts(xs, ys, Spec(dims=self.dims))
        if inputs.shape[1] > self.trained_points:
            raise InputError(
                f"The prompt has {inputs.shape[1]} points, but the model takes "
                f"{self.trained_points}."
            )
        # Evaluated now even under a trace, in case the function itself uses JAX.
        with jax.ensure_compile_time_eval():
            self.function.check(*inputs.shape[1:], inputs.dtype)
        return inputs, labels


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class TracedFunction(Model):
    """A user's JAX function as a command's model.

    It is called as it is, so it may take any kind of label.
    """

    function: Learner = dataclasses.field(metadata={"static": True})
    spec: Spec = dataclasses.field(metadata={"static": True})
    trained_points = MAX_POINTS

    @property
    def description(self) -> str:
        return "a user's function"

    def __call__(self, xs: Numeric, ys: Numeric) -> Array:
        inputs, labels = checked_prompts(xs, ys, self.spec)
        try:
            return self.function(inputs, (self.spec.label or Number()).as_sampled(labels))
        except jax.errors.JAXTypeError as error:
            raise InputError(
                "For classes and vectors, a function must be written with jax.numpy."
            ) from error

    def predict_probes(self, xs: Array, ys: Array, positions: Array, probes: Array) -> Array:
        return probes_by_passes(self, xs, ys, positions, probes)


def external_learner(
    function: Callable,
    *,
    dims: int | None = None,
    trained_points: int | None = None,
    takes_tensors: bool | None = None,
) -> ExternalLearner:
    """Returns a function that JAX cannot trace as a learner, which can be jitted and mapped but not
    differentiated.

    On first use it is checked for its output's shape, for causality, and for treating batch rows
    apart.

    Args:
        function: `(xs, ys) -> predictions`, for `[batch, points, d]` and `[batch, points]`. It
            returns `[batch, points]`, or `[batch]` if it predicts only the last point, whose label
            it then gets as 0.
        dims: d, for commands that must know it.
        trained_points: The longest prompt that it should be given.
        takes_tensors: Whether it needs torch tensors. By default a `torch.nn.Module` gets them, and
            so does a function that rejects NumPy arrays.

    Examples:
        >>> previous_label = external_learner(lambda xs, ys: ys[:, -2])
        >>> previous_label(np.ones((1, 3, 1)), [[4.0, 5.0, 6.0]]).tolist()
        [[0.0, 4.0, 5.0]]
    """
    if not callable(function):
        raise InputError(
            f"function must be callable as (xs, ys) -> predictions, but got {function!r:.60}."
        )
    dims = None if dims is None else checks.whole_number("dims", dims)
    points = (
        MAX_POINTS
        if trained_points is None
        else checks.whole_number("trained_points", trained_points)
    )
    return ExternalLearner(_CheckedFunction(function, takes_tensors), dims, points)
