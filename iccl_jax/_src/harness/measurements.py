"""The theory and every learner of the report on the same tasks, with each measurement made once a run."""

import xarray as xr

from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.threads import Shared
from iccl_jax._src.evaluation.beside_theory import replicates, theory_like, without_heavy_tails
from iccl_jax._src.harness.setup import Setup
from iccl_jax._src.learners.baselines import least_squares
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.tasks.tasks import Tasks


class Measurements:
    """Several studies show the same cells, so these are kept."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._cells: Shared[xr.Dataset] = Shared()

    def on(self, tasks: Tasks, examples: int, *, transfer: bool = False) -> xr.Dataset:
        """Returns replicates of every error, over (`replicate`, `learner`, `position`)."""
        key = digest(tasks), examples, transfer
        return self._cells.get(key, lambda: self._measure(tasks, examples, transfer))

    def at_angle(self, degrees: float, examples: int, *, transfer: bool = True) -> xr.Dataset:
        return self.on(self._setup.tasks(self._setup.angle_geometry, degrees), examples, transfer=transfer)

    def _measure(self, tasks: Tasks, examples: int, transfer: bool) -> xr.Dataset:
        setup = self._setup
        by_layout: dict[str, dict[str, Learner]] = {
            "zero": {"attention": setup.attention(), "gpt2": setup.stored.model},
            "labelled": {"gpt2_labelled": setup.stored.model, "least_squares": least_squares()},
        }
        parts = [
            replicates(learners, tasks, setup.layout(examples, name), setup.settings, transfer=transfer)
            for name, learners in by_layout.items()
        ]
        joined = xr.concat([theory_like(parts[0], setup.layer_theory, tasks, examples), *parts], "learner")
        return without_heavy_tails(joined, examples, setup.dims)
