import numpy as np
import pytest
import xarray as xr
from scipy import stats

from iccl_jax._src.base import statistics
from iccl_jax._src.base.keys import Stream, derived_seed
from iccl_jax._src.report.claims import Statement


def test_chunks_give_the_moments_and_the_replicates_of_the_whole(rng):
    samples = 1e6 + rng.normal(size=(100, 3))
    moments = statistics.Moments()
    replicates = statistics.Replicates(8)
    for chunk in np.split(samples, [1, 30, 37]):
        moments = moments.add(chunk)
        replicates = replicates.add(chunk)
    np.testing.assert_allclose(
        [moments.mean, moments.standard_error], [samples.mean(0), stats.sem(samples)]
    )
    np.testing.assert_allclose(
        replicates.means, [samples[group::8].mean(axis=0) for group in range(8)], rtol=1e-12
    )


def test_the_interval_is_students(rng):
    samples = rng.normal(size=6)
    expected = stats.ttest_1samp(samples, 0).confidence_interval(0.95)
    assert statistics.interval(samples)[1:] == pytest.approx(tuple(expected))


def test_neighbouring_seeds_share_no_run():
    seeds = [derived_seed(seed, Stream.RUNS, run) for seed in range(8) for run in range(8)]
    assert len({*seeds, *range(8)}) == 8 * 8 + 8


@pytest.mark.parametrize("seeds", [2, 3, 5])
@pytest.mark.parametrize(
    ("of_seeds", "of_prompts", "of_both"), [(1, 0, 0), (0, 1, 0), (1, 3, 0), (0.2, 1, 3)]
)
def test_an_interval_over_seeds_and_shared_prompts_covers(
    rng, seeds, of_seeds, of_prompts, of_both
):
    trials = 4000
    samples = (
        of_seeds * rng.normal(size=(seeds, 1, trials))
        + of_prompts * rng.normal(size=(1, 32, trials))
        + of_both * rng.normal(size=(seeds, 32, trials))
    )
    errors = statistics.SeedErrors.of(samples)
    means = samples.mean(axis=(0, 1))
    coverage = np.mean(abs(means) <= errors.half_width())
    slack = 3 * np.sqrt(0.95 * 0.05 / trials)
    assert coverage >= 0.95 - slack
    if not (of_both or (of_seeds and of_prompts)):
        assert coverage <= 0.95 + slack
    assert np.mean(means > errors.half_width(statistics.VERDICT_LEVEL)) < 0.01


def test_three_seeds_that_agree_in_sign_are_no_verdict():
    differences = xr.DataArray(
        np.tile([[0.46], [0.76], [1.53]], 32) - 0.2, dims=("seed", "replicate")
    )
    assert (
        Statement("id", "text", "source").judge("", {"gap": differences}).verdict == "inconclusive"
    )
