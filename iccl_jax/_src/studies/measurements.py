"""The theory and every learner of the report on the same tasks, with each measurement made once a
run.
"""

import numpy as np
import xarray as xr

from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.base.threads import Shared
from iccl_jax._src.learners.baselines import least_squares
from iccl_jax._src.learners.interface import Learner
from iccl_jax._src.measure.beside_theory import replicates, theory_like
from iccl_jax._src.measure.errors import errors_alone
from iccl_jax._src.measure.heavy_tails import Tails
from iccl_jax._src.measure.monte_carlo import replicated_means
from iccl_jax._src.studies.setup import Setup
from iccl_jax._src.tasks.tasks import Tasks


class Measurements:
    """Several studies show the same cells, so these are kept."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._in_sequence: Shared[xr.Dataset] = Shared()
        self._alone: Shared[xr.DataArray] = Shared()

    def on(self, tasks: Tasks, examples: int, *, transfer: bool = False) -> xr.Dataset:
        """Returns replicates of every error, over (`replicate`, `learner`, `position`)."""
        key = digest(tasks), examples
        measured = self._in_sequence.get(key, lambda: self._measure_in_sequence(tasks, examples))
        if transfer:
            alone = self._alone.get(key, lambda: self._measure_alone(tasks, examples))
            measured = measured.assign(error_alone=alone, transfer=alone - measured.generalization)
        theory = theory_like(measured, self._setup.layer_theory, tasks, examples)
        # Claims pass over a missing value, and an infinite one would decide them.
        return xr.concat([theory, measured.where(np.isfinite(measured))], "learner")

    def at_angle(self, degrees: float, examples: int, *, transfer: bool = True) -> xr.Dataset:
        return self.on(
            self._setup.tasks(self._setup.angle_geometry, degrees), examples, transfer=transfer
        )

    def _measure_in_sequence(self, tasks: Tasks, examples: int) -> xr.Dataset:
        setup = self._setup
        by_layout: dict[str, dict[str, Learner]] = {
            "zero": {"attention": setup.attention(), "gpt2": setup.stored.model},
            "labelled": {"gpt2_labelled": setup.stored.model, "least_squares": least_squares()},
        }
        parts = [
            replicates(learners, tasks, setup.layout(examples, name), setup.settings.counts)
            for name, learners in by_layout.items()
        ]
        return xr.concat(parts, "learner")

    def _measure_alone(self, tasks: Tasks, examples: int) -> xr.DataArray:
        """A task alone has no past queries, so GPT-2 is measured once for both layouts."""
        setup = self._setup
        learners = {
            "attention": setup.attention(),
            "gpt2": setup.stored.model,
            "least_squares": least_squares(),
        }
        means = replicated_means(
            lambda prompts: {
                name: errors_alone(learner, prompts) for name, learner in learners.items()
            },
            tasks,
            setup.layout(examples, "zero"),
            **setup.settings.counts,
        )
        means[:, -1] += Tails(least_squares(), tasks, setup.layout(examples, "zero")).alone()
        names = ["attention", "gpt2", "gpt2_labelled", "least_squares"]
        return xr.DataArray(
            means[:, [0, 1, 1, 2]], {"learner": names}, ("replicate", "learner", "position")
        )
