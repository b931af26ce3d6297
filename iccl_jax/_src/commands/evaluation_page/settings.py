"""The settings of `iccl evaluate`."""

import dataclasses

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.measure.sampling import Sampling
from iccl_jax._src.storage.user_code import NETWORK_HELP
from iccl_jax._src.tables.preparation import Preparation
from iccl_jax._src.tasks.shifts import TITLES

STANDARD = "standard"
# These choose the page's parts, so a later run into the same folder may have others.
CHOICE_OF_PARTS = ("only", "shifts", "calibrate", "surrogate")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Preparation, Sampling):
    model: tuple[str, ...] = setting(
        (), help="Shipped names, runs' folders, folders of seeds, or file.py:function. With `data`, none is needed."
    )
    test_tasks: str | None = setting(
        None,
        help=f"A model, on whose training tasks all are measured; or {STANDARD}, for noiseless linear ones. Default: "
        "those that the models were all trained on.",
    )
    only: tuple[str, ...] | None = setting(None, help="Some of the page's parts, which are listed below.")
    shifts: tuple[str, ...] | None = setting(
        None, help=f"Also measure under shifts: all, or some of {', '.join(TITLES)}."
    )
    calibrate: bool = setting(False, help="Also save the model's kernel, at the largest M.")
    surrogate: bool = setting(
        False, help="Also save the model's surrogate, for up to `num_tasks` tasks of any lengths."
    )
    network: str | None = setting(None, help=NETWORK_HELP)
    classify: bool = setting(False, help="`data`: the target holds classes. A classifier among the models implies it.")

    def __post_init__(self) -> None:
        Preparation.__post_init__(self)
        Sampling.__post_init__(self)
        self.require_data()
        if not (self.model or self.data):
            raise InputError("Give `model`, `data` or both.")
        if self.data and self.test_tasks:
            raise InputError("`data` brings its own tasks, so it takes no `test_tasks`.")
        if self.data and self.shifts:
            raise InputError("`shifts` changes how inputs are drawn, so it takes no `data`.")
