"""The settings of `iccl evaluate`."""

import dataclasses

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.base.settings import setting
from iccl_jax._src.measure.sampling import Sampling
from iccl_jax._src.networks.architecture import NetworkFactory
from iccl_jax._src.storage.user_code import NETWORK_HELP
from iccl_jax._src.tables.preparation import Preparation
from iccl_jax._src.tasks.samplers import SamplerFunction
from iccl_jax._src.tasks.shifts import TITLES

STANDARD = "standard"
_NOT_FOR_A_SAMPLER = ("data", "test_tasks", "shifts", "num_tasks", "examples", "num_probes")
# These choose the page's parts, so a later run into the same folder may have others.
CHOICE_OF_PARTS = ("only", "shifts", "calibrate", "surrogate")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Preparation, Sampling):
    model: tuple[str, ...] = setting(
        (),
        help="Shipped names, folders of runs, seeds or a grid, or file.py:function. `data` needs "
        "none.",
    )
    test_tasks: str | None = setting(
        None,
        help=f"A model, on whose training tasks all are measured; or {STANDARD}, for noiseless "
        "linear ones. Default: those that the models were all trained on.",
    )
    sampler: str | SamplerFunction | None = setting(
        None,
        help="Measure on your own prompts: file.py:name of a function (key, points) -> (xs, ys).",
    )
    points: int | None = setting(
        None, help="`sampler`: a prompt's length. Default: the models' own, or 64."
    )
    only: tuple[str, ...] | None = setting(
        None, help="Some of the page's parts, which are listed below."
    )
    shifts: tuple[str, ...] | None = setting(
        None, help=f"Also measure under shifts: all, or some of {', '.join(TITLES)}."
    )
    calibrate: bool = setting(False, help="Also save the model's kernel, at the largest M.")
    surrogate: bool = setting(
        False, help="Also save the model's surrogate, for up to `num_tasks` tasks of any lengths."
    )
    network: str | NetworkFactory | None = setting(None, help=NETWORK_HELP)
    classify: bool = setting(
        False, help="`data`: the target holds classes. A classifier among the models implies it."
    )

    def __post_init__(self) -> None:
        Preparation.__post_init__(self)
        Sampling.__post_init__(self)
        self.require_data()
        if not (self.model or self.data):
            raise InputError("Give `model`, `data` or both.")
        if self.sampler is None and self.points is not None:
            raise InputError("`points` needs a `sampler`. For task sequences, give `examples`.")
        for name in _NOT_FOR_A_SAMPLER if self.sampler is not None else ():
            if getattr(self, name) != getattr(EvaluateSettings, name):
                raise InputError(
                    f"`sampler` makes the prompts, so `{name}` would change nothing. Leave it "
                    "unset."
                )
        if self.data and self.test_tasks:
            raise InputError("`data` brings its own tasks, so it takes no `test_tasks`.")
        if self.data and self.shifts:
            raise InputError("`shifts` changes how inputs are drawn, so it takes no `data`.")
