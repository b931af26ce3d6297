"""The error on a single task, against the number of its examples."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array

from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.evaluation.evaluate import REPLICATES, prompt_chunks
from iccl_jax._src.learners.interface import Learner, as_pytree, predict_probes
from iccl_jax._src.tasks.prompts import Prompts, sequence_layout
from iccl_jax._src.tasks.tasks import Tasks


@jax.jit
def _errors(learner: Learner, prompts: Prompts, counts: Array) -> Array:
    predictions = predict_probes(learner, prompts.xs, prompts.ys, counts, prompts.probes)
    return jnp.mean((predictions - prompts.targets) ** 2, axis=-1)


def learning_curve(
    learners: Mapping[str, Learner], task: Tasks, counts: Sequence[int], *, num_prompts: int, num_probes: int, seed: int
) -> xr.DataArray:
    """Returns the error over (`replicate`, `learner`, `examples`). `num_prompts` is a multiple of the replicates."""
    sums = np.zeros((REPLICATES, len(learners), len(counts)))
    key, layout = seeded_key(seed, Stream.EVALUATION), sequence_layout(1, max(counts), past_queries="dropped")
    for indices, prompts in prompt_chunks(key, task, layout, num_prompts, num_probes):
        errors = [_errors(as_pytree(learner), prompts, np.asarray(counts)) for learner in learners.values()]
        np.add.at(sums, indices % REPLICATES, np.stack(errors, axis=1)[: len(indices)])
    coords = {"learner": list(learners), "examples": list(counts)}
    return xr.DataArray(sums * REPLICATES / num_prompts, coords, ("replicate", *coords), name="error")
