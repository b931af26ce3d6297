"""The time of one of our training steps."""

import dataclasses

from timing import median_seconds

from iccl_jax._src.training.cohort import Cohort, fresh_state
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolved_run import ResolvedRun


def step_seconds(run: ResolvedRun, points: int, *, in_a_row: int) -> float:
    """Times steps on prompts of `points`, sampling and the optimiser included."""
    # A run that has a parent has no curriculum, so every step is of this length.
    run = dataclasses.replace(run, points=points, margin=0, init_from="any")
    state = fresh_state(run, make_recipe(run).initial_params(0, run.architecture))
    cohort = Cohort([run], [state], is_dealt_out=False)
    return median_seconds(lambda: cohort.advance(0, in_a_row)) / in_a_row
