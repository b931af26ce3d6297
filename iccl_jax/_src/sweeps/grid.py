"""A sweep's checked grid, and its division into units of work."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from iccl_jax._src.base import checks
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.progress import note
from iccl_jax._src.learners.interface import Learner, fingerprint
from iccl_jax._src.planning.choice import choose_predictor, described
from iccl_jax._src.predictors.kernel import Kernel
from iccl_jax._src.predictors.predictor import Predictor, metrics_of
from iccl_jax._src.sweeps.settings import SweepSettings
from iccl_jax._src.tables.task_tables import read_tasks
from iccl_jax._src.tasks.geometry import task_weights
from iccl_jax._src.tasks.orders import Orders, parse_orders
from iccl_jax._src.tasks.tasks import Tasks, linear_tasks

OUTER_AXES = ("noise_std", "train_length", "decay")
THEORY = "theory"
_MAX_AXIS, _MAX_TASKS, _MAX_DIMS = 10_000, 256, 4096
_NUMBERS_A_CHUNK, _MAX_SPANS = 2**21, 256


class Unit(NamedTuple):
    """The least work that a resumed sweep skips: one point of the outer axes, some angles, and a span of orders."""

    outer: tuple[int, ...]
    degrees: range
    orders: range

    @property
    def name(self) -> str:
        return "-".join(map(str, (*self.outer, self.degrees.start, self.orders.start)))


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """`axes` holds the values of the outer axes, `degrees` and `examples`. `own_tasks` come from a user's table."""

    settings: SweepSettings
    num_tasks: int
    dims: int
    orders: Orders
    axes: Mapping[str, tuple]
    predictor: Predictor
    own_tasks: Tasks | None
    learners: Mapping[str, Learner]

    @property
    def metrics(self) -> tuple[str, ...]:
        return metrics_of(self.predictor)

    @property
    def variables(self) -> list[str]:
        return [metric + end for metric in self.metrics for end in (("", "_se") if self.learners else ("",))]

    @property
    def cells(self) -> int:
        return self.orders.count * math.prod(map(len, self.axes.values()))

    @property
    def learner_names(self) -> list[str]:
        return [THEORY, *self.learners]

    @property
    def _row(self) -> int:
        return len(self.axes["examples"]) * self.num_tasks

    @property
    def default_chunk_size(self) -> int:
        """Orders at a time. Measuring is slow, so it is saved often."""
        numbers = _NUMBERS_A_CHUNK * jax.local_device_count()
        return 1 if self.learners else 1 << (max(1, numbers // self._row).bit_length() - 1)

    def chunk_shape(self, chunk_size: int) -> tuple[int, int]:
        """Returns the orders and the angles of one chunk."""
        orders = min(chunk_size, self.orders.count)
        angles = 1 if self.learners else _NUMBERS_A_CHUNK // (orders * self._row)
        return orders, min(max(angles, 1), len(self.axes["degrees"]))

    def units(self, chunk_size: int) -> Iterator[Unit]:
        (orders, angles), count, degrees = (
            self.chunk_shape(chunk_size),
            self.orders.count,
            range(len(self.axes["degrees"])),
        )
        span = orders * -(-count // (orders * _MAX_SPANS))
        # The outer axes vary fastest, so that a measurement, which N and decay do not change, is still at hand.
        for start, first in itertools.product(range(0, count, span), degrees[::angles]):
            for outer in np.ndindex(*(len(self.axes[name]) for name in OUTER_AXES)):
                yield Unit(outer, degrees[first : first + angles], range(start, min(start + span, count), orders))

    def predictor_at(self, outer: tuple[int, ...]) -> Predictor:
        if "forgetting" not in self.metrics:
            return self.predictor
        values = {
            name: np.float64(self.axes[name][index]) for name, index in zip(OUTER_AXES[1:], outer[1:], strict=True)
        }
        return dataclasses.replace(self.predictor, **values)  # type: ignore[type-var]

    def tasks_at(self, noise_index: int, degrees: Any) -> Tasks:
        noise = self.axes["noise_std"][noise_index]
        if self.own_tasks is not None:
            own = self.own_tasks
            return (
                own if self.settings.data else dataclasses.replace(own, noise_std=jnp.full_like(own.noise_std, noise))
            )
        key, shape = seeded_key(self.settings.seed, Stream.TASKS), {"num_tasks": self.num_tasks, "dims": self.dims}
        return linear_tasks(task_weights(key, self.settings.geometry, **shape, degrees=degrees), noise_std=noise)

    def identity(self) -> dict[str, Any]:
        """Returns all that must be the same when a sweep resumes. Files count by their content."""

        def digest(tree: Any) -> str:
            return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(tree))).hexdigest()[:16]

        orders = self.settings.orders
        return {
            **{name: getattr(self.settings, name) for name in ("geometry", "summary", "seed")},
            **{
                name: [value if math.isfinite(value) else str(value) for value in axis]
                for name, axis in self.axes.items()
            },
            "num_tasks": self.num_tasks,
            "dims": self.dims,
            "orders": orders if isinstance(orders, str) else np.asarray(orders).tolist(),
            "predictor": f"{described(self.predictor)} {digest(self.predictor)}",
            "past_queries": self.predictor.past_queries,
            "table": None if self.own_tasks is None else digest(self.own_tasks),
            "model": {name: fingerprint(learner, self.dims) for name, learner in self.learners.items()},
            "prompts": self.settings.prompts if self.learners else None,
        }


def _axis(name: str, values: Any, default: Any) -> tuple:
    array = checks.real_array(name, default if values is None else values).ravel()
    if not 0 < len(array) <= _MAX_AXIS:
        raise InputError(f"{name} must have 1 to {_MAX_AXIS:,} values, but has {len(array):,}.")
    return tuple(dict.fromkeys((array if name == "examples" else array.astype(float)).tolist()))


def _agreed(name: str, default: int, most: int, *values: int | None) -> int:
    given = [value for value in values if value is not None]
    if len(set(given)) > 1:
        raise InputError(f"The flags, the table, the kernel and the models must agree on {name}, but have {given}.")
    return checks.whole_number(name, given[0] if given else default, most=most)


def _opened_models(settings: SweepSettings, dims: int | None) -> dict[str, Learner]:
    if not settings.model:
        return {}
    # Imported here, because it loads Flax and Orbax, which a sweep of the theory does without.
    from iccl_jax._src.storage.models import open_model

    names = [settings.model] if isinstance(settings.model, str) else settings.model
    return {name: open_model(name, dims=dims).model for name in names}


def _check_values(grid: Grid) -> None:
    """Tries the ends of every axis concretely, so that a bad value is refused and not stored as NaN."""
    for count in grid.axes["examples"]:
        checks.whole_number("examples", count, 0)
    checks.non_negative("noise_std", grid.axes["noise_std"], ndim=(1,))
    checks.checked("degrees", grid.axes["degrees"])
    checks.checked("train_length", grid.axes["train_length"], "above 0", lambda n: n > 0)
    checks.checked("decay", grid.axes["decay"], "above 0 and at most 1", lambda g: (g > 0) & (g <= 1))
    jax.eval_shape(lambda: [grid.tasks_at(0, choose(grid.axes["degrees"])) for choose in (min, max)])
    if "forgetting" not in grid.metrics:
        positive = [count for count in grid.axes["examples"] if count] or [0]
        for noise, count in itertools.product(
            {0, len(grid.axes["noise_std"]) - 1}, {min(grid.axes["examples"]), min(positive), max(positive)}
        ):
            grid.predictor.generalization(grid.tasks_at(noise, grid.axes["degrees"][0]), count)
    if isinstance(grid.predictor, Kernel) and len(grid.axes["noise_std"]) > 1:
        raise InputError("A kernel holds only for its own noise_std.")


def make_grid(settings: SweepSettings, learners: Mapping[str, Learner]) -> Grid:
    own = None
    if settings.weights or settings.data:
        if settings.degrees is not None:
            raise InputError("Tasks from a table have their own angles, so they take no --degrees.")
        named = read_tasks(settings, None if settings.noise_std is None else 0.0)
        own = named.tasks
        note(named.summary)
    layer = {
        name: None if (axis := getattr(settings, name)) is None else _axis(name, axis, ())[0] for name in OUTER_AXES[1:]
    }
    chosen = choose_predictor(settings.predictor, **layer, past_queries=settings.past_queries, dims=1)
    kernel = chosen if isinstance(chosen, Kernel) else None
    sizes = [settings.dims, None if own is None else own.dims, kernel.dims if kernel else None]
    learners = {**_opened_models(settings, next(filter(None, sizes), None)), **learners}
    if THEORY in learners:
        raise InputError(f"The name {THEORY!r} is taken by the predictor. Call the learner something else.")
    dims = _agreed("dims", 20, _MAX_DIMS, *sizes, *(getattr(learner, "dims", None) for learner in learners.values()))
    count = _agreed(
        "num_tasks",
        5,
        _MAX_TASKS,
        settings.num_tasks,
        None if own is None else len(own),
        len(kernel.num_examples) if kernel else None,
    )
    has_angle = own is None and settings.geometry != "independent"
    defaults = {
        "noise_std": kernel.noise_std if kernel else 0,
        "train_length": getattr(settings.predictor, "train_length", 2 * dims),
        "decay": getattr(settings.predictor, "decay", 1),
        "degrees": np.arange(0, 91, 15) if has_angle else 0,
        "examples": kernel.num_examples[0] if kernel else np.arange(1, 21),
    }
    checks.whole_number("prompts", settings.prompts, 2)
    predictor = kernel or choose_predictor(settings.predictor, **layer, past_queries=settings.past_queries, dims=dims)
    axes = {name: _axis(name, getattr(settings, name), default) for name, default in defaults.items()}
    orders = parse_orders(settings.orders, count, checks.whole_number("seed", settings.seed, 0, checks.MAX_SEED))
    grid = Grid(settings, count, dims, orders, axes, predictor, own, learners)
    _check_values(grid)
    return grid
