"""The settings that name a user's table, and its columns."""

import dataclasses

from iccl_jax._src.base.settings import setting
from iccl_jax._src.tables.options import TableFormat


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSource(TableFormat):
    """A user's table of examples."""

    data: str | None = setting(
        None, help="A table of examples: a task column, features and a target."
    )
    task_column: str | int | None = setting(
        None, help="`data`: a name or 0-based number. Default: `task`, or the first."
    )
    target_column: str | int | None = setting(
        None, help="`data`: a name or 0-based number. Default: `y`, or the last."
    )
    columns: tuple[str | int, ...] | None = setting(
        None, help="The weights or features, by name or 0-based number."
    )
    ignore_columns: tuple[str | int, ...] | None = setting(
        None, help="Columns to leave out, by name or 0-based number."
    )
    intercept: bool | None = setting(
        None,
        help="`data`: allow each task an intercept, by centring its rows. Default: where a target "
        "has an offset.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskSource(DataSource):
    """A user's tasks."""

    weights: str | None = setting(
        None, help="A table with a row of weights for each task, or a .npy file."
    )
    own_inputs: bool | None = setting(
        None,
        help="`data`: give each task its own inputs' mean and covariance. Default: true; but for "
        "predictors that need shared inputs, only where they plainly differ.",
    )
