import numpy as np
import pytest
from scipy import stats

from iccl_jax._src.base import statistics
from iccl_jax._src.base.keys import Stream, derived_seed


def test_chunks_give_the_moments_and_the_replicates_of_the_whole(rng):
    samples = 1e6 + rng.normal(size=(100, 3))
    moments, replicates = statistics.Moments(), statistics.Replicates(8)
    for chunk in np.split(samples, [1, 30, 37]):
        moments, replicates = moments.add(chunk), replicates.add(chunk)
    np.testing.assert_allclose([moments.mean, moments.standard_error], [samples.mean(0), stats.sem(samples)])
    np.testing.assert_allclose(replicates.means, [samples[group::8].mean(axis=0) for group in range(8)], rtol=1e-12)


def test_the_interval_is_students(rng):
    samples = rng.normal(size=6)
    expected = stats.ttest_1samp(samples, 0).confidence_interval(0.95)
    assert statistics.interval(samples)[1:] == pytest.approx(tuple(expected))


def test_neighbouring_seeds_share_no_run():
    seeds = [derived_seed(seed, Stream.RUNS, run) for seed in range(8) for run in range(8)]
    assert len({*seeds, *range(8)}) == 8 * 8 + 8
