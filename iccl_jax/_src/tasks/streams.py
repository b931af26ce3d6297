"""The two standard streams of continual learning, made from any labelled table."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from iccl_jax._src.base import checks
from iccl_jax._src.base.checks import Numeric
from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.keys import Stream
from iccl_jax._src.tasks.rows import checked_rows, data_tasks
from iccl_jax._src.tasks.tasks import Tasks


def _numbered(xs: Numeric, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the rows, each one's class as a number, and the classes' own labels in
    rising order.
    """
    given = np.asarray(labels, dtype=object)
    if (is_missing := pd.isna(given)).any():
        raise InputError(f"The label of row {is_missing.argmax()} is missing. Drop that row.")
    if len({isinstance(label, str) for label in given.ravel()}) > 1:
        raise InputError("The labels mix numbers and texts. Make them all one or the other.")
    for label in given.ravel():
        if isinstance(label, float) and not label.is_integer():
            raise InputError(
                f"The label {label:g} is no class. Classes are whole numbers or texts."
            )
    names, numbers = np.unique(given, return_inverse=True)
    if len(names) < 2:
        raise InputError(
            "The labels hold fewer than two classes, so there is nothing to tell apart."
        )
    return *checked_rows("the table", xs, numbers.reshape(given.shape)), names


def split_classes(
    xs: Numeric, labels: ArrayLike, *, classes_per_task: int = 2, relabel: bool = False
) -> Tasks:
    """Returns tasks that each have the next few classes, in the labels' rising order: {0, 1}, {2,
    3} and so on.

    Args:
        xs: `[rows, d]`.
        labels: Each row's class, as numbers or as texts.
        classes_per_task: It must divide the number of classes.
        relabel: Number the classes from 0 within each task, so that all tasks compete for the same
            few labels.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> rows = np.random.default_rng(0).normal(size=(40, 3))
        >>> len(iccl.split_classes(rows, np.arange(40) % 4))
        2
    """
    rows, numbers, names = _numbered(xs, labels)
    size = checks.whole_number("classes_per_task", classes_per_task, 2)
    if len(names) % size:
        raise InputError(
            f"The table's {len(names)} classes do not split into tasks of {size}. Drop or merge "
            "some."
        )
    members = [numbers // size == task for task in range(len(names) // size)]
    return data_tasks(
        [rows[own] for own in members],
        [numbers[own] % size if relabel else numbers[own] for own in members],
        classes=size if relabel else len(names),
        task_names=["/".join(map(str, group)) for group in names.reshape(-1, size)],
    )


def permuted_features(xs: Numeric, labels: ArrayLike, *, num_tasks: int, seed: int = 0) -> Tasks:
    """Returns tasks with all classes, in each of which but the first the features come in another
    random order.

    The rows are dealt out among the tasks, so that no task is asked about a row that another has
    shown.

    Args:
        xs: The inputs, one a row.
        labels: Each row's class.
        num_tasks: T.
        seed: Fixes the random draws.

    Examples:
        >>> import numpy as np
        >>> import iccl_jax as iccl
        >>> rows = np.random.default_rng(0).normal(size=(40, 3))
        >>> len(iccl.permuted_features(rows, np.arange(40) % 2, num_tasks=3))
        3
    """
    rows, numbers, names = _numbered(xs, labels)
    count = checks.whole_number("num_tasks", num_tasks)
    dims = rows.shape[1]
    if count > math.factorial(min(dims, 12)):
        raise InputError(f"{dims} features have too few orders for {count} different tasks.")
    generator = np.random.default_rng(
        [checks.whole_number("seed", seed, 0, checks.MAX_SEED), int(Stream.TASKS)]
    )
    orders = {tuple(range(dims)): None}
    while len(orders) < count:
        orders[tuple(generator.permutation(dims))] = None
    shares = np.array_split(generator.permutation(len(rows)), count)
    return data_tasks(
        [rows[share][:, order] for share, order in zip(shares, orders, strict=True)],
        [numbers[share] for share in shares],
        classes=len(names),
    )


def standardized(xs: np.ndarray) -> np.ndarray:
    """Returns each column with mean 0 and variance 1. A constant one becomes 0."""
    is_constant = np.ptp(xs, axis=0) == 0
    return np.where(is_constant, 0, xs - xs.mean(axis=0)) / np.where(is_constant, 1, xs.std(axis=0))


def projected(xs: np.ndarray, dims: int) -> np.ndarray:
    """Returns the first `dims` principal components, each with variance 1. Those that the rows lack
    are 0.
    """
    left, values, right = np.linalg.svd(xs - xs.mean(axis=0), full_matrices=False)
    # A component's sign is arbitrary, and must not depend on the library that found it.
    signs = np.sign(right[np.arange(len(right)), np.abs(right).argmax(axis=1)])
    kept = (left * signs * len(xs) ** 0.5)[:, values > 1e-8 * values[0]][:, :dims]
    return np.pad(kept, ((0, 0), (0, dims - kept.shape[1])))
