"""What it does to one task that another follows it, from the search's random prompts."""

import itertools
from collections.abc import Mapping

import numpy as np

from iccl_jax._src.base import statistics
from iccl_jax._src.llm.prompting.candidates import Candidate


def interference(scores: Mapping[Candidate, np.ndarray]) -> np.ndarray:
    """Returns `[T, T, 3]`: at `[t, s]`, what s does to t by following it, with a 95% interval.

    An early task is followed by all others, so each is a least-squares coefficient beside those of
    the other followers and of its own examples. Interleaved prompts, in which all follow all,
    are left out. The diagonal is NaN.
    """
    num_tasks = len(next(iter(scores)).order)
    found = np.full((num_tasks, num_tasks, 3), np.nan)
    in_blocks = [candidate for candidate in scores if not candidate.is_interleaved]
    if not in_blocks:
        return found
    places = np.argsort([candidate.order for candidate in in_blocks], axis=1)
    log_counts = np.log([candidate.counts for candidate in in_blocks])
    measured = np.array([scores[candidate] for candidate in in_blocks])
    for task, other in itertools.permutations(range(num_tasks), 2):
        follows = 1.0 * (places > places[:, [task]])
        beside = np.column_stack(
            [np.ones(len(places)), log_counts[:, task], np.delete(follows, other, axis=1)]
        )
        found[task, other] = statistics.coefficient_interval(
            follows[:, other], beside, measured[:, task]
        )
    return found
