"""What must hold for any tasks, on seeded random ones."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import random_covariance

import iccl_jax as iccl
from iccl_jax._src.tables.task_tables import TaskSource, read_tasks

pytestmark = pytest.mark.parametrize("seed", range(12))


@jax.jit
def everything(weights, covariance, noise, counts, length, decay):
    tasks, layer = (
        iccl.linear_tasks(weights, covariance=covariance, noise_std=noise),
        iccl.one_layer(train_length=length, decay=decay),
    )
    fitted = iccl.pooled_least_squares()
    methods = (layer.final_error, layer.generalization, layer.forgetting)
    return [method(tasks, counts) for method in methods] + [
        fitted.generalization(tasks, counts + 6),
        fitted.final_error(tasks, counts + 6),
    ]


def case(seed):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=3) * rng.integers(2) + rng.normal(size=(4, 3)) * 10 ** rng.uniform(-3, 1)
    counts = rng.integers(0, 10 ** rng.integers(1, 6), 4)
    return [
        weights,
        random_covariance(rng, 3),
        rng.uniform(size=4) * rng.integers(2),
        counts,
        rng.uniform(1, 99),
        min(1.0, rng.uniform(0.3, 1.5)),
    ]


def test_parts_sum_to_totals_that_are_not_negative(seed):
    for result in everything(*case(seed)):
        *parts, total = np.array(jax.tree.leaves(result))
        assert (total >= 0).all()
        assert (result.variance >= 0).all()
        np.testing.assert_allclose(sum(parts), total, atol=1e-5 * np.abs(parts).max())


def test_a_rotation_of_the_inputs_changes_nothing(seed):
    (weights, covariance, *rest), turn = case(seed), stats.ortho_group.rvs(3, random_state=seed)
    for plain, turned in zip(
        everything(weights, covariance, *rest),
        everything(weights @ turn, turn.T @ covariance @ turn, *rest),
        strict=True,
    ):
        np.testing.assert_allclose(turned.total, plain.total, rtol=2e-3, atol=1e-7)


def test_the_undecayed_final_prediction_ignores_the_order(seed):
    (weights, covariance, noise, counts, length, _), order = case(seed), np.random.default_rng(seed).permutation(4)
    given, moved = (
        everything(weights[o], covariance, noise[o], counts[o], length, 1.0)[0].total for o in (np.arange(4), order)
    )
    np.testing.assert_allclose(moved, given[order], rtol=1e-3)


def test_a_saved_table_reads_back_equal(seed, tmp_path):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=rng.integers(2, 9, 2)) * 10.0 ** rng.integers(-7, 7)
    delimiter, decimal = [(",", "."), (";", ","), ("\t", ","), ("\t", "."), (" ", ".")][seed % 5]
    options = {
        "index": seed % 2 == 0,
        "header": seed % 3 > 0,
        "encoding": ["utf-8", "utf-8-sig", "utf-16", "cp1252"][seed // 3],
    }
    pd.DataFrame(weights).to_csv(tmp_path / "t.csv", sep=delimiter, decimal=decimal, **options)
    np.testing.assert_array_equal(
        read_tasks(TaskSource(weights=str(tmp_path / "t.csv"))).tasks.weights, np.float32(weights)
    )
