"""A user's rows, made fit for a model that was trained on standard normal inputs."""

import dataclasses

import numpy as np

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.tables.rows import TaskRows
from iccl_jax._src.tables.sources import DataSource
from iccl_jax._src.tables.task_tables import with_intercept
from iccl_jax._src.tasks.rows import data_tasks
from iccl_jax._src.tasks.streams import projected, standardized
from iccl_jax._src.tasks.tasks import Tasks

_FAR = 3.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preparation(DataSource):
    standardize: bool | None = setting(
        None,
        help="`data`: give each feature mean 0 and variance 1, and the target mean 0 and variance "
        "d.",
    )
    project: bool = setting(
        False, help="`data`: take as many principal components as the model has dimensions."
    )

    def require_data(self) -> None:
        for name in ("standardize", "project", "intercept"):
            if getattr(self, name) and self.data is None:
                raise InputError(f"`{name}` needs `data`.")


def prepared(
    rows: TaskRows, settings: Preparation, dims: int | None, *, for_networks: bool = False
) -> TaskRows:
    """Does what the settings ask for, and centres each task's rows if a target then still has an
    offset.

    Args:
        rows: As they were read.
        settings: What to do.
        dims: The model's d, if one is known.
        for_networks: Whether a trained network gets them, which knows only inputs of about unit
            size.
    """
    found = _transformed(rows, settings, dims)
    needs_centring, remark = (
        with_intercept(found, None) if settings.intercept is None else (False, "")
    )
    if needs_centring:
        rows = dataclasses.replace(rows, summary=rows.summary + remark)
        found = _transformed(rows, dataclasses.replace(settings, intercept=True), dims)
    if for_networks and settings.standardize is None and (remarks := scale_remarks(found)):
        raise InputError(
            f"{remarks[0]} Give `standardize`, or `standardize=false` to measure just that."
        )
    return found


def _transformed(rows: TaskRows, settings: Preparation, dims: int | None) -> TaskRows:
    """Standardising and projecting use the statistics of all rows together."""
    xs = list(rows.xs)
    ys = list(rows.ys)
    features = rows.features
    done = []
    if settings.intercept:
        if rows.classes:
            raise InputError("`intercept` does not apply to classes.")
        xs, ys = ([values - values.mean(axis=0) for values in part] for part in (xs, ys))
    inputs = np.concatenate(xs)
    labels = np.concatenate(ys)
    if settings.standardize:
        inputs = standardized(inputs)
        done.append("Each feature is standardised.")
    if settings.project:
        if dims is None:
            raise InputError("`project` needs a `model`, whose d it takes.")
        inputs = projected(inputs, dims)
        features = tuple(f"component {index + 1}" for index in range(dims))
        done.append(
            f"The features are replaced by their first {dims} principal components, each with "
            "variance 1."
        )
        if lacking := int((~inputs.any(axis=0)).sum()):
            done.append(f"The rows lack {lacking} of those, which are 0.")
    if dims not in (None, inputs.shape[1]):
        raise InputError(
            f"{settings.data} has {inputs.shape[1]} features, but the model takes d={dims}. Add "
            "`project`."
        )
    if (settings.standardize or settings.project) and not rows.classes:
        # Centred features with a target that is not would need an intercept, which no learner here
        # fits.
        unit = (labels.std() / inputs.shape[1] ** 0.5 or 1.0) if settings.standardize else 1.0
        labels = (labels - labels.mean()) / unit
        done.append("The target is centred.")
        if unit != 1:
            done.append(
                f"It is divided by {unit:.4g}: an error of 1 is {unit**2:.4g} in its own units."
            )
    cuts = np.cumsum([len(own) for own in xs])[:-1]
    return TaskRows(
        np.split(inputs, cuts),
        np.split(labels, cuts),
        rows.names,
        features,
        " ".join([rows.summary, *done]),
        rows.classes,
    )


def without_padding(rows: TaskRows) -> TaskRows:
    """Leaves out the components that `--project` added only to fill a model's d."""
    is_live = np.concatenate(rows.xs).any(axis=0)
    features = tuple(rows.features[index] for index in np.flatnonzero(is_live))
    return dataclasses.replace(rows, xs=[own[:, is_live] for own in rows.xs], features=features)


def scale_remarks(rows: TaskRows) -> list[str]:
    """Says where the rows are far from the unit inputs that models, and the baselines for classes,
    are made for.
    """
    inputs = np.concatenate(rows.xs)
    labels = np.concatenate(rows.ys)
    sizes = {"features": np.sqrt(np.mean(inputs**2, axis=0))[inputs.any(axis=0)]}
    if not rows.classes:
        sizes["targets"] = np.sqrt(np.mean(labels**2, keepdims=True) / inputs.shape[1])
    return [
        f"The {name} are up to {max(size.max(), 1 / size.min()):.3g} times larger or smaller than "
        "the learners expect, so their errors may mostly measure that."
        for name, size in sizes.items()
        if size.size and size.all() and not 1 / _FAR < size.min() <= size.max() < _FAR
    ]


def row_tasks(rows: TaskRows, classes: int | None = None) -> Tasks:
    """`classes` is the number that the models tell apart, which may be more than the rows have."""
    if rows.classes and classes and len(rows.classes) > classes:
        raise InputError(
            f"The table has {len(rows.classes)} classes, but the model tells only {classes} apart."
        )
    for name, labels in zip(rows.names, rows.ys, strict=True):
        if rows.classes and not np.ptp(labels):
            raise InputError(
                f"Task {name} has only the class {rows.classes[int(labels[0])]}, so there is "
                "nothing to tell apart."
            )
    return data_tasks(rows.xs, rows.ys, classes=classes, task_names=rows.names)
