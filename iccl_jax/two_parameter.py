"""The two-parameter transformer of Lee (2025): exact losses and flow, the literal layer, and its
prompts.
"""

from iccl_jax._src.learners.two_parameter import layer, learner, matrices, transformer
from iccl_jax._src.tasks.noncentral import sample_prompts
from iccl_jax._src.theory.two_parameter import best_test_time, flow, losses, minimizers, peak_time
from iccl_jax._src.theory.two_parameter_sequences import sequence_errors

__all__ = [
    "best_test_time",
    "flow",
    "layer",
    "learner",
    "losses",
    "matrices",
    "minimizers",
    "peak_time",
    "sample_prompts",
    "sequence_errors",
    "transformer",
]
