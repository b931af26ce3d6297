"""A pretraining distribution, described by settings that can be stored beside a model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tasks.classes import CLASS_FAMILIES, class_tasks
from iccl_jax._src.tasks.families import Family, LinearFamily, ReluFamily, SparseFamily, TreeFamily
from iccl_jax._src.tasks.from_family import family_tasks
from iccl_jax._src.tasks.tasks import Tasks, count_live_dims, sample_examples

_LINEAR_SETTINGS = ("task_mean", "task_std", "pool_size", "pool_seed")
_OWN_SETTINGS = {
    "linear": _LINEAR_SETTINGS,
    "noisy_linear": _LINEAR_SETTINGS,
    "sparse": ("sparsity",),
    "relu": ("hidden_units",),
    "tree": ("tree_depth",),
    "linear_classes": ("classes",),
    "mixture": ("classes", "separation"),
}
# The settings that only some families have.
FAMILY_SETTINGS = frozenset(name for names in _OWN_SETTINGS.values() for name in names)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskDistribution:
    """A family of tasks with its inputs and its noise. `TrainSettings` describes each field."""

    family: str | Family = "linear"
    dims: int = 20
    noise_std: float = 0.0
    covariance: tuple[float, ...] | None = None
    task_mean: tuple[float, ...] = (0.0,)
    task_std: float = 1.0
    pool_size: int | None = None
    pool_seed: int = 0
    sparsity: int = 3
    hidden_units: int = 100
    tree_depth: int = 4
    classes: int | None = None
    separation: float = 1.0

    @property
    def is_linear(self) -> bool:
        return self.family in ("linear", "noisy_linear", "sparse")

    @property
    def live_dims(self) -> int:
        """The inputs' coordinates that are not always 0."""
        covariance = self.input_covariance()
        return self.dims if covariance is None else count_live_dims(covariance)

    @property
    def favours_directions(self) -> bool:
        """Whether turning all weights and inputs together would change these tasks."""
        covariance = self.input_covariance()
        is_skewed = covariance is not None and not np.allclose(
            covariance, covariance[0, 0] * np.eye(len(covariance))
        )
        return (
            self.family in ("sparse", "tree")
            or any(self.task_mean)
            or self.pool_size is not None
            or is_skewed
        )

    @property
    def description(self) -> str:
        """The family, and every setting that is not at its default."""
        fields = [
            field.name for field in dataclasses.fields(TaskDistribution) if field.name != "family"
        ]
        changed = [
            name
            for name in fields
            if name == "dims" or getattr(self, name) != getattr(TaskDistribution, name)
        ]
        family = f"the family {self.family}" if isinstance(self.family, str) else "your own family"
        return (
            f"{family}, with {', '.join(f'{name}={getattr(self, name)!s:.60}' for name in changed)}"
        )

    def normalized(self) -> Self:
        """Returns checked settings with arrays as flat tuples."""

        def flat(name: str) -> Any:
            values = getattr(self, name)
            return (
                None
                if values is None
                else tuple(checks.real_array(name, values).astype(float).ravel().tolist())
            )

        noise = self.noise_std
        checks.non_negative("noise_std", noise)
        result = dataclasses.replace(
            self, noise_std=float(noise), covariance=flat("covariance"), task_mean=flat("task_mean")
        )
        if self.family in CLASS_FAMILIES:
            result = dataclasses.replace(
                result, classes=2 if self.classes is None else self.classes
            )
            if noise:
                raise InputError("noise_std does not apply to classes. Leave it unset.")
        own = (
            ()
            if callable(self.family)
            else _OWN_SETTINGS[checks.one_of("family", self.family, _OWN_SETTINGS)]
        )
        for family, names in _OWN_SETTINGS.items():
            for name in set(names) - set(own):
                if getattr(result, name) != getattr(TaskDistribution, name):
                    raise InputError(f"{name} applies only to the family {family}. Leave it unset.")
        tasks = result.tasks()
        jax.eval_shape(lambda key: sample_examples(key, tasks, 2), jax.random.key(0))
        return result

    def function_family(self) -> Family:
        if callable(self.family):
            return self.family
        if self.family == "sparse":
            return SparseFamily(self.sparsity)
        if self.family == "relu":
            return ReluFamily(self.hidden_units)
        if self.family == "tree":
            return TreeFamily(self.tree_depth)
        if self.family == "custom":
            raise InputError(
                "This model was trained on your own sampler, tasks or family, which its folder "
                "does not hold. Give `sampler`, `data` or `test_tasks`, or measure it from Python."
            )
        return LinearFamily(self.task_mean, self.task_std, self.pool_size, self.pool_seed)

    def input_covariance(self) -> np.ndarray | None:
        if self.covariance is None:
            return None
        if len(self.covariance) == self.dims:
            return np.diag(self.covariance)
        side = math.isqrt(len(self.covariance))
        if side != self.dims or side**2 != len(self.covariance):
            raise InputError(
                f"covariance must have d or d*d values, with d={self.dims}, but has "
                f"{len(self.covariance)}."
            )
        return np.reshape(self.covariance, (side, side))

    def tasks(self, num_tasks: int = 1) -> Tasks:
        """Returns tasks that each prompt draws anew from this distribution."""
        covariance = self.input_covariance()
        if covariance is None or np.diag(covariance).all():
            return self._tasks(num_tasks, covariance)
        return with_dead_coordinates(functools.partial(self._tasks, num_tasks), covariance)

    def _tasks(self, num_tasks: int, covariance: np.ndarray | None) -> Tasks:
        dims = checks.whole_number("dims", self.dims)
        shared: dict[str, Any] = {"num_tasks": num_tasks, "dims": dims, "covariance": covariance}
        if self.family in CLASS_FAMILIES:
            classes = 2 if self.classes is None else self.classes
            return class_tasks(
                str(self.family), classes=classes, separation=self.separation, **shared
            )
        return family_tasks(self.function_family(), noise_std=self.noise_std, **shared)


def with_dead_coordinates(make: Callable[[np.ndarray], Tasks], covariance: np.ndarray) -> Tasks:
    """Returns `make(covariance)` where some variances are 0, which the makers of random tasks would
    refuse.
    """
    checked = checks.symmetric_matrix("covariance", covariance, None, np.float32, definite=False)
    return dataclasses.replace(
        make(covariance + np.diag(np.diag(covariance) == 0)), covariance=checked
    )
