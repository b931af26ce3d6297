"""After later tasks, is the first one gone from a model, or only unused?"""

import numpy as np
import xarray as xr

from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.measure.beside_theory import replicates
from iccl_jax._src.measure.datasets import along
from iccl_jax._src.measure.decodability import SOURCES, decodability_replicates, readable_layers
from iccl_jax._src.measure.sampling import PromptCounts
from iccl_jax._src.tasks.prompts import sequence_layout
from iccl_jax._src.tasks.tasks import Tasks

# How many times more the first task's examples count than the later ones.
FACTORS = (1.0, 3.0, 10.0, 30.0, 100.0, 1000.0, 1e6)


def _first_task_read(
    model: TrainedModel, tasks: Tasks, examples: int, num_prompts: int, seed: int
) -> xr.Dataset:
    sources = [source for source in SOURCES if readable_layers(model, source)]
    found = (
        decodability_replicates(model, tasks, examples, one, num_prompts=num_prompts, seed=seed)
        for one in sources
    )
    r2 = along("source", sources, found).r2.sel(task=0, drop=True).reindex(source=list(SOURCES))
    return xr.Dataset(
        {"r2_at_once": r2.isel(block=0, drop=True), "r2_at_the_end": r2.isel(block=-1, drop=True)}
    )


def _first_task_answered(
    model: TrainedModel, tasks: Tasks, examples: int, counts: PromptCounts
) -> xr.Dataset:
    layout = sequence_layout(len(tasks), examples)
    plain = replicates({"": model}, tasks, layout, counts).isel(learner=0, position=0, drop=True)
    reweighted = (plain.final_error * np.nan).expand_dims(factor=list(FACTORS))
    if model.architecture.has_attention:
        is_first = np.asarray(layout.task) == 0
        learners = {
            str(factor): model.with_attention_scaled(np.where(is_first, 1, 1 / factor))
            for factor in FACTORS
        }
        found = replicates(learners, tasks, layout, counts).final_error.isel(position=0, drop=True)
        reweighted = found.rename(learner="factor").assign_coords(factor=list(FACTORS))
    return xr.Dataset(
        {
            "own_error": plain.generalization,
            "final_error": plain.final_error,
            "reweighted": reweighted,
        }
    )


def lost_or_unused(
    model: TrainedModel, tasks: Tasks, examples: int, counts: PromptCounts, probe_prompts: int
) -> xr.Dataset:
    """Returns replicates, all of the first task: how well it is read from each source, and how well
    it is answered.
    """
    read = _first_task_read(model, tasks, examples, probe_prompts, counts["seed"])
    return read.merge(_first_task_answered(model, tasks, examples, counts))
