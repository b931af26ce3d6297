import jax
import numpy as np
import pytest
from support import assert_mean, random_covariance

import iccl_jax as iccl
from iccl_jax._src.tasks.distribution import TaskDistribution
from iccl_jax._src.tasks.tasks import sample_examples

KEY = jax.random.key(0)


@pytest.mark.parametrize("degrees", [0, 15, 90, 100])
@pytest.mark.parametrize(
    ("geometry", "turns"),
    [
        ("equiangular", lambda s, r: s != r),
        ("clusters", lambda s, r: (s - r) % 2),
        ("from_first", lambda s, r: (s == 0) != (r == 0)),
        ("drift", lambda s, r: s - r),
    ],
)
def test_the_angles_asked_for_are_obtained(geometry, turns, degrees):
    weights = np.asarray(iccl.task_weights(KEY, geometry, num_tasks=5, dims=7, degrees=degrees))
    expected = 7 * np.cos(np.radians(degrees) * np.fromfunction(turns, (5, 5)))
    np.testing.assert_allclose(weights @ weights.T, expected, atol=1e-4)


def test_the_same_base_vectors_serve_every_angle():
    planes = [
        iccl.task_weights(KEY, "drift", num_tasks=2, dims=6, degrees=degrees)
        for degrees in (20, 70)
    ]
    np.testing.assert_allclose(planes[0][0], planes[1][0])
    assert np.linalg.matrix_rank(np.concatenate(planes), tol=1e-4) == 2


def test_a_permutation_moves_the_tasks_and_their_noise(rng):
    weights = rng.normal(size=(3, 2))
    order = [2, 0, 1]
    tasks = iccl.linear_tasks(weights, noise_std=[0, 0, 0.5])[order]
    prompts = iccl.sample_prompts(KEY, tasks, iccl.sequence_layout(3, 2), num_prompts=4000)
    residuals = prompts.targets[..., 0] - prompts.probes[:, 0] @ weights[order].T
    assert_mean(residuals**2, [0.25, 0, 0])
    assert len(list(tasks)) == 3


@pytest.mark.parametrize(
    ("past_queries", "labels"),
    [("zero", [1, 1, 0, 2, 0, 0]), ("labelled", [1, 1, 1, 2, 2, 0]), ("dropped", [1, 1, 2, 0])],
)
def test_past_queries(past_queries, labels):
    layout = iccl.sequence_layout(2, [2, 1], past_queries=past_queries)
    draw = jax.jit(
        jax.vmap(
            lambda key: iccl.sample_prompts(
                key, iccl.linear_tasks([[1], [2]]), layout, num_prompts=1
            )
        )
    )
    prompts = draw(jax.random.split(KEY, 3))
    np.testing.assert_allclose(prompts.ys, prompts.xs[..., 0] * np.array(labels), rtol=1e-6)


def test_each_prompt_may_have_its_own_weights(rng):
    weights = rng.normal(size=(4, 2, 3))
    prompts = iccl.sample_prompts(
        KEY, jax.vmap(iccl.linear_tasks)(weights), iccl.sequence_layout(2, 1), num_prompts=4
    )
    np.testing.assert_allclose(
        prompts.targets, np.einsum("btd,bkd->btk", weights, prompts.probes), atol=1e-5
    )


def draw(family, dims=4, points=2, live_dims=None, count=20_000, **options):
    tasks = iccl.family_tasks(family, num_tasks=1, dims=dims, **options)
    sample = jax.jit(jax.vmap(lambda key: sample_examples(key, tasks, points, live_dims)))
    return tuple(map(np.asarray, sample(jax.random.split(KEY, count))))


@pytest.mark.parametrize(
    ("family", "power"),
    [
        (iccl.LinearFamily(), 4),
        (iccl.LinearFamily(mean=1.0, task_std=0.5), 5),
        (iccl.SparseFamily(3), 3),
        (iccl.ReluFamily(10), 4),
        (iccl.TreeFamily(), 1),
    ],
)
def test_families_have_the_scale_of_garg_et_al(family, power):
    assert_mean(draw(family)[1] ** 2, power)


def test_a_sparse_support_lies_in_the_live_dimensions():
    xs, ys = draw(iccl.SparseFamily(3), dims=20, points=9, live_dims=5, count=50)
    assert not xs[..., 5:].any()
    assert ((abs(np.linalg.pinv(xs[..., :5]) @ ys[..., None]) > 1e-4).sum(axis=1) == 3).all()


def test_only_some_training_tasks_favour_directions():
    even = [{}, {"family": "relu"}, {"covariance": (2.0, 2.0)}, {"task_std": 3.0}]
    uneven = [
        {"family": "sparse"},
        {"covariance": (2.0, 1.0)},
        {"task_mean": (1.0,)},
        {"pool_size": 4},
    ]
    found = [TaskDistribution(dims=2, **changes).favours_directions for changes in even + uneven]
    assert found == [False] * 4 + [True] * 4


def test_a_pool_holds_that_many_tasks():
    family = iccl.LinearFamily(pool_size=3)
    assert (
        len(
            np.unique(
                jax.vmap(lambda key: family.weights(key, 2))(jax.random.split(KEY, 100)), axis=0
            )
        )
        == 3
    )


def test_inputs_have_the_covariance_given(rng):
    covariance = random_covariance(rng, 4)
    xs = draw(iccl.LinearFamily(), covariance=covariance)[0][:, 0]
    assert_mean(xs[:, :, None] * xs[:, None], covariance)


def test_fitted_tasks_recover_the_errors(rng):
    weights = rng.normal(size=(3, 4))
    covariance = random_covariance(rng, 4)
    xs = rng.multivariate_normal(np.zeros(4), covariance, size=(3, 50_000))
    ys = np.einsum("tnd,td->tn", xs, weights) + 0.5 * rng.normal(size=xs.shape[:2])
    pair = (
        iccl.fit_tasks(list(xs), list(ys)),
        iccl.linear_tasks(weights, covariance=covariance, noise_std=0.5),
    )
    # A second moment from n rows has a relative standard error of sqrt(2 / n).
    np.testing.assert_allclose(
        *(iccl.generalization(t, 5, train_length=8).total for t in pair),
        rtol=5 * (2 / 50_000) ** 0.5,
    )


def test_fitting_keeps_unlike_inputs_and_refuses_singular_ones(rng):
    xs = rng.normal(size=(2, 200, 3))
    ys = rng.normal(size=(2, 200))
    assert iccl.fit_tasks([xs[0], 3 * xs[1]], ys).inputs_differ
    with pytest.raises(ValueError, match="singular"):
        iccl.fit_tasks(xs[..., [0, 1, 1]], ys, own_inputs=False)
