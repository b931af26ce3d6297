"""Prompts of several tasks: where each point goes, and a sampler that fills them."""

import dataclasses
import enum
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.compiling import light_jit
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.linalg import matmul
from iccl_jax._src.base.pytrees import pytree
from iccl_jax._src.tasks.labels import scored_by
from iccl_jax._src.tasks.losses import Loss, SquaredLoss
from iccl_jax._src.tasks.spec import MAX_POINTS, Spec
from iccl_jax._src.tasks.tasks import Tasks, own_labels, require_tasks

PAST_QUERIES = ("zero", "labelled", "dropped")
# M examples are M points, and no learner is shown a label that is false.
USUAL_PAST_QUERIES = "dropped"


def past_queries_of(subject: object, given: str | None = None) -> str:
    """Returns what stands where a past query stood, for a learner or a predictor.

    Only the paper's layer has zeros.
    """
    return getattr(subject, "past_queries", USUAL_PAST_QUERIES) if given is None else given


class Role(enum.IntEnum):
    """What a point is. The final query, and any padding after it, is `ZERO_QUERY`."""

    EXAMPLE = 0
    ZERO_QUERY = 1
    LABELLED_QUERY = 2


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Each point's task and role, and the 0-based points at which the tasks are asked about.

    Attributes:
        task: The 0-based task of each point.
        role: The `Role` of each point.
        query_position: Where each task's own query stands.
        final_position: Where the final query stands.
        alone_points: A length that holds any one task's examples and a query.
        is_padded: Whether points may follow the final query.
    """

    task: Int[Array, " points"]
    role: Int[Array, " points"]
    query_position: Int[Array, " T"]
    final_position: Int[Array, ""]
    alone_points: int = dataclasses.field(metadata={"static": True})
    is_padded: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def points(self) -> int:
        return len(self.task)

    @property
    def num_tasks(self) -> int:
        return len(self.query_position)

    @property
    def past_queries(self) -> str:
        """What stands where a past query stood, as `sequence_layout` names it."""
        roles = np.asarray(self.role)[: int(self.final_position)]
        return (
            "zero"
            if Role.ZERO_QUERY in roles
            else "labelled"
            if Role.LABELLED_QUERY in roles
            else "dropped"
        )

    def sum_by_task(self, values: Float[Array, "... points"]) -> Float[Array, "... T"]:
        """Sums over each task's labelled points: token weights give `risk` its `sums`, and squared
        its `squares`.
        """
        member = (self.task[:, None] == jnp.arange(self.num_tasks)[None]) & (
            self.role != Role.ZERO_QUERY
        )[:, None]
        values = checks.checked("values", values)
        return matmul(values, member.astype(values.dtype))

    def with_tasks(self, num_tasks: int) -> Self:
        """Adds tasks that the prompt never shows. Their own query is the final one."""
        extra = checks.whole_number("num_tasks", num_tasks, self.num_tasks) - self.num_tasks
        xp = checks.array_module(self.query_position)
        positions = xp.append(self.query_position, xp.full(extra, self.final_position))
        return dataclasses.replace(self, query_position=checks.on_device(positions))

    def padded(self, points: int) -> Self:
        """Adds points after the final query.

        No causal learner notices, and equal lengths share a compilation.
        """
        extra = checks.whole_number("points", points, self.points, MAX_POINTS) - self.points
        return dataclasses.replace(
            self,
            task=jax.device_put(np.pad(self.task, (0, extra), mode="edge")),
            role=jax.device_put(np.pad(self.role, (0, extra), mode="edge")),
            alone_points=max(self.alone_points, (points - 1) // self.num_tasks),
            is_padded=True,
        )


def sequence_layout(
    num_tasks: int, num_examples: Numeric, *, past_queries: str = "dropped"
) -> Layout:
    """Returns the layout in which each task's examples are followed by its query, and all by one
    final query.

    Args:
        num_tasks: T.
        num_examples: M, a whole number or one for each task. It fixes a shape, so it cannot be
            traced.
        past_queries: What becomes of a query once later points follow it. It is `dropped`; stays
            `labelled` with its true label; or stays with the label `zero`, as in Li et al. (2026).

    Examples:
        >>> layout = sequence_layout(2, [1, 2])
        >>> layout.task.tolist(), layout.query_position.tolist(), int(layout.final_position)
        ([0, 1, 1, 1], [1, 3], 3)
    """
    num_tasks = checks.whole_number("num_tasks", num_tasks, most=MAX_POINTS)
    checks.one_of("past_queries", past_queries, PAST_QUERIES)
    raw = checks.real_array("num_examples", num_examples)
    if checks.is_traced(raw):
        raise InputError("num_examples fixes a prompt's length, so it cannot be traced here.")
    requirement = f"a whole number from 0 to {MAX_POINTS:,}"
    checks.checked(
        "num_examples",
        raw,
        requirement,
        lambda m: (m >= 0) & (m <= MAX_POINTS) & (m == np.floor(m)),
    )
    checks.per_task("num_examples", raw, num_tasks)
    counts = np.broadcast_to(raw, num_tasks).astype(int)
    stays = past_queries != "dropped"
    ends = np.cumsum(counts + stays)
    if ends[-1] >= MAX_POINTS:
        raise InputError(
            f"num_examples makes a prompt of {ends[-1] + 1:,} points; the limit is {MAX_POINTS:,}."
        )
    tasks = np.append(np.repeat(np.arange(num_tasks), counts + stays), num_tasks - 1)
    roles = np.append(np.full(ends[-1], Role.EXAMPLE), Role.ZERO_QUERY)
    if stays:
        roles[ends - 1] = Role.ZERO_QUERY if past_queries == "zero" else Role.LABELLED_QUERY
    task, role, queries, final = (
        jax.device_put(np.asarray(array, np.int32))
        for array in (tasks, roles, ends - stays, ends[-1])
    )
    return Layout(task, role, queries, final, int(counts.max()) + 1)


def sequence_points(num_tasks: int, num_examples: int, past_queries: str) -> int:
    """Returns the length of a `sequence_layout`."""
    return num_tasks * (num_examples + (past_queries != "dropped")) + 1


def most_examples(num_tasks: int, points: int, past_queries: str) -> int:
    """Returns the largest M whose `sequence_layout` has at most `points`.

    It is negative if none has.
    """
    return (points - sequence_points(num_tasks, 0, past_queries)) // num_tasks


def reordered(layout: Layout, schedule: np.ndarray) -> Layout:
    """Gives each block of a `sequence_layout` to the task that `schedule` names.

    Own queries stay where they were.
    """
    return dataclasses.replace(
        layout, task=jax.device_put(schedule[np.asarray(layout.task)].astype(np.int32))
    )


def schedule_layout(
    schedule: Numeric, num_examples: Numeric, *, past_queries: str = "dropped"
) -> Layout:
    """Returns a layout whose blocks may repeat and interleave tasks.

    A task's own query follows its last block.

    Args:
        schedule: Each block's 0-based task. Every task up to the highest needs a block, which may
            be empty.
        num_examples: The examples in a block, a whole number or one for each block.
        past_queries: What becomes of the query after each block; see `sequence_layout`.

    Examples:
        >>> schedule_layout([0, 1, 0], [2, 2, 1]).task.tolist()  # the last block is a reminder
        [0, 0, 1, 1, 0, 0]
    """
    order = checks.real_array("schedule", schedule)
    if (
        checks.is_traced(order)
        or order.ndim != 1
        or not np.array_equal(np.unique(order), np.arange(max(1, len(set(order.tolist())))))
    ):
        raise InputError(
            f"schedule must list tasks from 0 upward with none left out, but got {schedule}."
        )
    order, blocks = (
        order.astype(int),
        sequence_layout(len(order), num_examples, past_queries=past_queries),
    )
    task = order[np.asarray(blocks.task)]
    last_blocks = np.array([np.flatnonzero(order == own)[-1] for own in range(order.max() + 1)])
    most = np.bincount(task, np.asarray(blocks.role) == Role.EXAMPLE).max()
    return Layout(
        jax.device_put(task.astype(np.int32)),
        blocks.role,
        jax.device_put(np.asarray(blocks.query_position)[last_blocks]),
        blocks.final_position,
        int(most) + 1,
    )


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Prompts:
    """A batch of prompts, with fresh inputs to ask about.

    Attributes:
        xs: The inputs.
        ys: The labels as a learner sees them.
        probes: Inputs that are in no prompt, so that no learner can look them up. They are
            `[batch, probes, d]`, or `[batch, T, probes, d]` where each task has its own.
        targets: Each task's label for each probe, with its noise.
        layout: Each point's task and role.
        loss: What a prediction is scored by.
        cue_dims: How many of the inputs' last coordinates are a cue.
    """

    xs: Float[Array, "batch points d"]
    ys: Float[Array, "batch points"]
    probes: Float[Array, "batch *task_axis probes d"]
    targets: Float[Array, "batch T probes"]
    layout: Layout
    loss: Loss = dataclasses.field(default=SquaredLoss(), metadata={"static": True})
    cue_dims: int = dataclasses.field(default=0, metadata={"static": True})

    @property
    def spec(self) -> Spec:
        return Spec(
            dims=self.xs.shape[-1] - self.cue_dims,
            cue_dims=self.cue_dims,
            label=scored_by(self.loss),
        )

    @property
    def probe_sets(self) -> Float[Array, "batch sets probes d"]:
        """The probes with an axis of tasks, whose size is 1 where the tasks share them."""
        return self.probes if self.probes.ndim == 4 else self.probes[:, None]

    def probes_of(self, task: Array) -> Float[Array, "batch probes d"]:
        """Returns the probes that a task is asked about."""
        return self.probes[:, task] if self.probes.ndim == 4 else self.probes


def _draw_prompt(
    key: PRNGKeyArray, tasks: Tasks, layout: Layout, num_probes: int
) -> tuple[Array, ...]:
    input_key, probe_key, task_key, label_key, target_key = jax.random.split(key, 5)
    count = len(tasks)
    sets = len(tasks) if tasks.has_own_probes else 1
    task = jnp.asarray(layout.task)
    owners = jnp.repeat(jnp.arange(sets), num_probes)
    inputs, all_labels = tasks.draw([input_key, probe_key], task_key, [task, owners])
    (xs, probes) = jnp.split(inputs, [layout.points])
    (labels, targets) = jnp.split(all_labels, [layout.points], axis=1)
    if tasks.has_own_probes:
        probes = probes.reshape(count, num_probes, -1)
        targets = own_labels(targets, owners).reshape(count, num_probes)
        # Real rows may run out in the padding, which no causal learner reads.
        xs = jnp.where((jnp.arange(layout.points) > layout.final_position)[:, None], 0, xs)
    noise = tasks.noise_std[layout.task] * jax.random.normal(label_key, (layout.points,), xs.dtype)
    ys = jnp.where(
        layout.role == Role.ZERO_QUERY, tasks.loss.no_label, own_labels(labels, task) + noise
    )
    targets += tasks.noise_std[:, None] * jax.random.normal(target_key, targets.shape, xs.dtype)
    return xs, ys, probes, targets


@functools.partial(light_jit, static_argnames=("num_probes",))
def prompts_from_keys(
    keys: Shaped[PRNGKeyArray, " batch"], tasks: Tasks, layout: Layout, num_probes: int
) -> Prompts:
    """Draws one prompt from each key."""
    if layout.num_tasks != len(tasks):
        raise InputError(f"layout has {layout.num_tasks} tasks, but tasks has {len(tasks)}.")
    if tasks.noise_std.shape[:-1] not in ((), keys.shape):
        raise InputError(
            f"tasks holds {tasks.noise_std.shape[:-1]} sequences, but num_prompts is {len(keys)}."
        )
    is_batched = tasks.noise_std.ndim > 1
    draw = jax.vmap(_draw_prompt, in_axes=(0, 0 if is_batched else None, None, None))
    xs, ys, probes, targets = draw(keys, tasks, layout, num_probes)
    return Prompts(xs, ys, probes, targets, layout, tasks.loss, xs.shape[-1] - tasks.dims)


def require_drawable(tasks: Tasks, layout: Layout, num_probes: int) -> None:
    """Refuses a layout that the tasks have too few rows for.

    Under a trace those prompts hold NaN instead.
    """
    if (
        tasks.noise_std.ndim == 1
        and not checks.is_traced(layout.task)
        and layout.num_tasks == len(tasks)
    ):
        shown = np.asarray(layout.task)[: int(np.asarray(layout.final_position)) + 1]
        tasks.require_points(np.bincount(shown, minlength=len(tasks)) + num_probes)


def sample_prompts(
    key: PRNGKeyArray, tasks: Tasks, layout: Layout, *, num_prompts: int, num_probes: int = 1
) -> Prompts:
    """Draws prompts. It can be jitted and mapped, with the two counts static.

    Args:
        key: The source of all randomness.
        tasks: The same for all prompts; random, from `prior_tasks` or `family_tasks`; or one
            sequence for each prompt, from `jax.vmap(linear_tasks)(weights)`.
        layout: From `sequence_layout`.
        num_prompts: The batch's size.
        num_probes: Fresh inputs for each prompt. More of them lower the sampling error.

    Examples:
        >>> import jax
        >>> import iccl_jax as iccl
        >>> tasks = iccl.linear_tasks([[1.0, 0.0], [0.0, 1.0]])
        >>> layout = iccl.sequence_layout(2, 3)
        >>> iccl.sample_prompts(jax.random.key(0), tasks, layout, num_prompts=4).xs.shape
        (4, 7, 2)
    """
    keys = jax.random.split(key, checks.whole_number("num_prompts", num_prompts))
    num_probes = checks.whole_number("num_probes", num_probes)
    require_drawable(require_tasks(tasks, batched=True), layout, num_probes)
    return prompts_from_keys(keys, tasks, layout, num_probes)
