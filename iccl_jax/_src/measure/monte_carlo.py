"""The one Monte Carlo loop: a measurement of many prompts, chunk by chunk, in constant memory."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from iccl_jax._src.base.compiling import LEAST, LIGHT, jit_choosing
from iccl_jax._src.base.errors import DataWarning
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.base.progress import progress
from iccl_jax._src.base.statistics import REPLICATES, Replicates
from iccl_jax._src.base.threads import stop_if_asked
from iccl_jax._src.tasks.prompts import Layout, Prompts, prompts_from_keys, require_drawable
from iccl_jax._src.tasks.tasks import Tasks

# Each learner's name, with its values for a chunk's prompts along the first axis.
Chunk = Mapping[str, Array | np.ndarray]
# Where no prompt depends on the chunks' size, larger ones save the host's time.
_CHUNKS_AT_ONCE = 4
# Drawing so few numbers takes far less time than optimising the program that draws them.
_FEW_NUMBERS = 2**17


class NonFiniteWarning(UserWarning):
    """A learner gave NaN or infinity, which its results now hold."""


def chunk_size(layout: Layout, num_probes: int) -> int:
    """Returns how many prompts to measure at once.

    Calibration keys its prompts by chunk, so this must not change.
    """
    points_at_once = 2**11 if jax.default_backend() == "cpu" else 2**16
    fitting = max(1, points_at_once // (layout.points + num_probes))
    return 1 << (fitting.bit_length() - 1)


def monte_carlo(
    measure: Callable[[int], Chunk], *, num_prompts: int, size: int
) -> Iterator[np.ndarray]:
    """Yields float64 arrays `[prompts, learners, ...]` that together hold `num_prompts` prompts.

    Args:
        measure: Takes the number of a chunk's first prompt, and measures `size` prompts from there
            on. All chunks have that size, so that one compiled program serves them; the last one's
            extra prompts are dropped.
        num_prompts: The prompts in all.
        size: The prompts in a chunk.
    """
    not_finite: dict[str, int] = {}
    ahead = measure(0)
    for first in progress(range(0, num_prompts, size), "measuring"):
        stop_if_asked()
        # The device works on the next chunk while the host reduces this one.
        chunk = ahead
        ahead = measure(first + size) if first + size < num_prompts else {}
        values = np.stack(jax.device_get(list(chunk.values())), axis=1, dtype=float)[
            : num_prompts - first
        ]
        is_spoiled = ~np.isfinite(values).reshape(*values.shape[:2], -1).all(axis=2)
        for name, count in zip(chunk, is_spoiled.sum(axis=0).tolist(), strict=True):
            not_finite[name] = not_finite.get(name, 0) + count
        yield values
    for name, count in not_finite.items():
        if count:
            message = (
                f"{name or 'The learner'} gave NaN or infinity on {count:,} of {num_prompts:,} "
                "prompts, so some of its results are not finite. Check its predictions, and the "
                "scale of the tasks."
            )
            warnings.warn(message, NonFiniteWarning, stacklevel=3)


def _numbered_prompts(
    key: PRNGKeyArray, first: Array, tasks: Tasks, layout: Layout, size: int, num_probes: int
) -> Prompts:
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(
        key, first + np.arange(size, dtype=np.uint32)
    )
    return prompts_from_keys(keys, tasks, layout, num_probes)


_STATIC = ("size", "num_probes")
_draw_few = jit_choosing(lambda *_: LEAST, _numbered_prompts, _STATIC)
_draw_many = jit_choosing(lambda *_: LIGHT, _numbered_prompts, _STATIC)


def over_prompts(
    measure: Callable[..., Chunk],
    tasks: Tasks,
    *layouts: Layout,
    num_prompts: int,
    num_probes: int,
    seed: int,
) -> Iterator[np.ndarray]:
    """`monte_carlo` on prompts of `tasks`, each of which depends only on `seed` and its own number.

    `measure` takes a batch of prompts for each layout. They have the same tasks and probes.
    """
    for layout in layouts:
        require_drawable(tasks, layout, num_probes)
    if tasks.caveat:
        warnings.warn(tasks.caveat, DataWarning, stacklevel=3)
    key = seeded_key(seed, Stream.EVALUATION)
    size = min(num_prompts, _CHUNKS_AT_ONCE * chunk_size(layouts[0], num_probes))
    is_few = num_prompts * layouts[0].points * tasks.dims <= _FEW_NUMBERS
    draw = _draw_few if is_few else _draw_many

    def measure_from(first: int) -> Chunk:
        prompts = (draw(key, np.uint32(first), tasks, one, size, num_probes) for one in layouts)
        return measure(*prompts)

    return monte_carlo(measure_from, num_prompts=num_prompts, size=size)


def over_learners(
    measure: Callable[[str, Prompts], Array],
    tasks: Tasks,
    layouts: Mapping[str, Layout],
    *,
    num_prompts: int,
    num_probes: int,
    seed: int,
) -> Iterator[np.ndarray]:
    """`over_prompts` for learners with a layout each.

    `measure` takes a learner's name and its prompts.
    """
    distinct = list(dict.fromkeys(layouts.values()))

    def measure_all(*prompts: Prompts) -> Chunk:
        return {
            name: measure(name, prompts[distinct.index(layout)]) for name, layout in layouts.items()
        }

    return over_prompts(
        measure_all, tasks, *distinct, num_prompts=num_prompts, num_probes=num_probes, seed=seed
    )


def replicate_means(chunks: Iterable[np.ndarray], num_prompts: int) -> np.ndarray:
    """Returns `[replicates, learners, ...]`: the means over up to 32 disjoint groups of prompts."""
    replicates = Replicates(min(REPLICATES, num_prompts))
    for values in chunks:
        replicates = replicates.add(values)
    return replicates.means


def replicated_means(
    measure: Callable[[Prompts], Chunk],
    tasks: Tasks,
    layout: Layout,
    *,
    num_prompts: int,
    num_probes: int,
    seed: int,
) -> np.ndarray:
    """`replicate_means` of `over_prompts`."""
    chunks = over_prompts(
        measure, tasks, layout, num_prompts=num_prompts, num_probes=num_probes, seed=seed
    )
    return replicate_means(chunks, num_prompts)
