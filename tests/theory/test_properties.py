"""What must hold for any tasks, on seeded random ones."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import random_covariance

import iccl_jax as iccl


@jax.jit
def everything(weights, covariance, noise, counts, length, decay):
    tasks = iccl.linear_tasks(weights, covariance=covariance, noise_std=noise)
    layer = iccl.one_layer(train_length=length, decay=decay)
    fitted = iccl.pooled_least_squares()
    methods = (layer.final_error, layer.generalization, layer.forgetting)
    return [method(tasks, counts) for method in methods] + [
        fitted.generalization(tasks, counts + 6),
        fitted.final_error(tasks, counts + 6),
    ]


@st.composite
def cases(draw):
    """Four tasks at d = 3, from nearly equal to unrelated.

    Hypothesis picks the scales, and NumPy the directions.
    """
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    weights = draw(st.booleans()) * rng.normal(size=3) + 10 ** draw(st.floats(-3, 1)) * rng.normal(
        size=(4, 3)
    )
    noise, counts = (
        np.array(draw(st.lists(values, min_size=4, max_size=4)))
        for values in (st.just(0.0) | st.floats(0.01, 1), st.integers(0, 10**5))
    )
    length = draw(st.floats(1, 99))
    decay = draw(st.just(1.0) | st.floats(0.3, 1))
    return weights, random_covariance(rng, 3), noise, counts, length, decay


@given(cases())
def test_parts_sum_to_totals_that_are_not_negative(case):
    for result in everything(*case):
        *parts, total = np.array(jax.tree.leaves(result))
        assert (total >= 0).all()
        assert (result.variance >= 0).all()
        np.testing.assert_allclose(sum(parts), total, atol=1e-5 * np.abs(parts).max())


@given(cases(), st.integers(0, 1000))
def test_a_rotation_of_the_inputs_changes_nothing(case, seed):
    (weights, covariance, *rest) = case
    turn = stats.ortho_group.rvs(3, random_state=seed)
    turned = everything(weights @ turn, turn.T @ covariance @ turn, *rest)
    for before, after in zip(everything(*case), turned, strict=True):
        np.testing.assert_allclose(after.total, before.total, rtol=2e-3, atol=1e-7)


@given(cases(), st.permutations(range(4)))
def test_the_undecayed_final_prediction_ignores_the_order(case, order):
    weights, covariance, noise, counts, length, _ = case
    before, after = (
        everything(weights[own], covariance, noise[own], counts[own], length, 1.0)[0].total
        for own in (np.arange(4), order)
    )
    np.testing.assert_allclose(after, np.asarray(before)[order], rtol=1e-3)


@given(cases(), st.sampled_from([2.0**-20, 2.0**20]))
def test_errors_scale_with_the_square_of_the_labels(case, factor):
    weights, covariance, noise, *rest = case
    scaled = everything(factor * weights, covariance, factor * noise, *rest)
    for before, after in zip(everything(*case), scaled, strict=True):
        np.testing.assert_allclose(after.total / factor**2, before.total, rtol=1e-4, atol=1e-12)
