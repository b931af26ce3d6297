"""What a sweep covers."""

import dataclasses
from collections.abc import Mapping, Sequence

from iccl_jax._src.base.settings import setting
from iccl_jax._src.planning.choice import NORMALIZED_HELP, PAST_QUERIES_HELP, PREDICTOR_HELP
from iccl_jax._src.predictors.predictor import Predictor
from iccl_jax._src.storage.user_code import NETWORK_HELP
from iccl_jax._src.tables.sources import TaskSource
from iccl_jax._src.tasks.geometry import GEOMETRIES
from iccl_jax._src.tasks.orders import ORDERS_HELP


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepSettings(TaskSource):
    """The settings of `sweep`. Each is also a flag of `iccl sweep`, whose `--help` describes it."""

    num_tasks: int | None = setting(None, help="T. Default: 5, or a kernel's or a table's own.")
    dims: int | None = setting(
        None, help="d. Default: 20, or a model's, a kernel's or a table's own."
    )
    geometry: str = setting("drift", help=f"{', '.join(GEOMETRIES)}.")
    orders: str | Sequence[Sequence[int]] = setting("all", help=ORDERS_HELP)
    degrees: tuple[float, ...] | None = setting(None, help="The grid of angles. Default: 0:90:15.")
    examples: tuple[int, ...] | None = setting(
        None, help="The grid of M. Default: 1:20, or a kernel's own."
    )
    train_length: tuple[float, ...] | None = setting(
        None, help="one_layer: the grid of N. Default: 2 d."
    )
    decay: tuple[float, ...] | None = setting(
        None, help="one_layer and delta_layer: the grid of decays. Default: 1."
    )
    rate: tuple[float, ...] | None = setting(
        None, help="delta_layer: the grid of rates. Default: 1."
    )
    grid: Mapping[str, Sequence[float]] | None = setting(
        None,
        help="The grid of any other numeric field of the predictor, as NAME=A,B. It may be "
        "repeated.",
    )
    normalized: bool | None = setting(None, help=NORMALIZED_HELP)
    input_overlap: tuple[float, ...] | None = setting(
        None,
        help="Gives each task's inputs a subspace of d // T dimensions: the grid of their "
        "overlaps, from 0 to 1.",
    )
    cue_overlap: tuple[float, ...] | None = setting(
        None, help="Gives each task a cue: the grid of their overlaps."
    )
    noise_std: tuple[float, ...] | None = setting(
        None, help="The grid of label noise. Default: 0, or a kernel's own."
    )
    predictor: str | Predictor = setting("one_layer", help=PREDICTOR_HELP)
    past_queries: str | None = setting(None, help=PAST_QUERIES_HELP)
    model: tuple[str, ...] = setting(
        (), help="Also measure these: shipped names, runs' folders, or file.py:function."
    )
    network: str | None = setting(None, help=NETWORK_HELP)
    prompts: int = setting(256, help="`model`: the prompts for each cell.")
    summary: bool = setting(
        False, help="Keep only the mean, spread, best and worst over the orders."
    )
    seed: int = setting(0, help="Seeds the tasks, a sample of orders and the prompts.")
