"""The one formula, for tasks with their own inputs and with cues, against the literal layer."""

import itertools
import warnings

import jax
import numpy as np
import pytest
import xarray as xr
from support import assert_within_errors, normal_quadrature

import iccl_jax as iccl
from iccl_jax import layers
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.predictors.predictor import predict

TRAINED_ON = np.array([[1.5, 0.3], [0.3, 0.8]])
WEIGHTS = np.array([[1.0, -2.0], [0.5, 1.5]])
MEANS = np.array([[0.7, -0.2], [0.0, 1.1]])
# The second task's inputs lie on a line.
FACTORS = np.array([[[1.0, 0.0], [0.4, 0.6]], [[0.8, 0.0], [-1.2, 0.0]]])
CUES = np.array([[1.0, 0.0], [0.6, 0.8]])


def tasks_of(factors=FACTORS, means=MEANS, cues=CUES, noise_std=0.0):
    return iccl.with_cues(
        iccl.linear_tasks(
            WEIGHTS, covariance=factors @ factors.mT, input_mean=means, noise_std=noise_std
        ),
        cues,
    )


@pytest.mark.parametrize(("decay", "cues"), [(1.0, np.ones((2, 1))), (0.8, CUES)])
def test_against_the_literal_layer_by_quadrature(x64, decay, cues):
    nodes, mass = normal_quadrature(8)
    owner = np.array([0, 0, 1])
    normals = nodes.reshape(-1, 4, 2)
    size = 2 * cues.shape[1]
    examples = MEANS[owner] + np.einsum("pij,npj->npi", FACTORS[owner], normals[:, :3])
    ys = np.insert(np.einsum("npd,pd->np", examples, WEIGHTS[owner]), [2, 3, 3], 0, axis=1)
    optimum = layers.optimal_weights(TRAINED_ON, train_length=7)
    w, v = np.zeros((2, size + 1, size + 1))
    w[-1, -1] = optimum.w[-1, -1]
    v[:-1, :-1] = np.kron(np.eye(cues.shape[1]), optimum.v[:-1, :-1])
    attend = jax.jit(
        jax.vmap(
            lambda x, y: layers.masked_linear_self_attention(
                layers.prompt_matrix(x, y), w, v, decay=decay
            )[-1]
        )
    )
    layer = iccl.one_layer(train_length=7, decay=decay, train_covariance=TRAINED_ON)
    tasks = tasks_of(cues=cues)
    for task, own_query in enumerate((2, 4)):
        query = MEANS[task] + normals[:, 3] @ FACTORS[task].T
        xs = np.insert(examples, [2, 3, 3], query[:, None], axis=1)
        keys = np.einsum("pc,npd->npcd", cues[[0, 0, task, 1, task, task]], xs).reshape(
            len(xs), 6, size
        )
        outputs = np.asarray(attend(keys, ys))
        target = query @ WEIGHTS[task]
        own = outputs[:, own_query]
        final = outputs[:, -1]
        for name, gap in {
            "generalization": own - target,
            "final_error": final - target,
            "forgetting": final - own,
        }.items():
            np.testing.assert_allclose(
                predict(layer, name, tasks, [2, 1]).total[task], mass @ gap**2, rtol=1e-10
            )


def test_gradients_at_a_singular_covariance_equal_differences(x64, rng):
    layer = iccl.one_layer(train_length=7, train_covariance=TRAINED_ON)

    @jax.jit
    def total(covariance, means, cues):
        own = iccl.with_cues(
            iccl.linear_tasks(WEIGHTS, covariance=covariance, input_mean=means), cues
        )
        shared = iccl.linear_tasks(WEIGHTS, covariance=covariance[1])
        return layer.forgetting(own, 5).total.sum() + layer.final_error(shared, 5).total.sum()

    point = (FACTORS @ FACTORS.mT, MEANS, CUES)
    step = (np.stack([np.eye(2)] * 2), *rng.normal(size=(2, 2, 2)))
    slope = sum(
        np.sum(g * s) for g, s in zip(jax.grad(total, (0, 1, 2))(*point), step, strict=True)
    )
    moved = total(*(p + 1e-7 * s for p, s in zip(point, step, strict=True)))
    np.testing.assert_allclose(slope, (moved - total(*point)) / 1e-7, rtol=1e-4)


def test_the_sampled_cued_layer_lands_on_the_theory():
    tasks = tasks_of(noise_std=[0.5, 0.2])
    weights = layers.optimal_weights(TRAINED_ON, train_length=7)
    found = iccl.evaluate(
        {"": iccl.linear_attention(*weights, cue_dims=2)},
        tasks,
        [4, 2],
        past_queries="labelled",
        num_prompts=2**15,
    )
    layer = iccl.one_layer(train_length=7, train_covariance=TRAINED_ON, past_queries="labelled")
    for name in ("generalization", "final_error", "forgetting", "error_alone"):
        assert_within_errors(
            found.by_task[name][0],
            found.by_task[f"{name}_se"][0],
            getattr(layer, name)(tasks, [4, 2]).total,
        )


@pytest.mark.parametrize(
    ("decay", "objective"), [(1.0, "generalization"), (1.0, "forgetting"), (0.9, "final_error")]
)
def test_the_planner_finds_the_best_of_all_orders(rng, decay, objective):
    factors = rng.normal(size=(3, 7, 2))
    plain = iccl.linear_tasks(
        rng.normal(size=(3, 7)), covariance=factors @ factors.mT, input_mean=rng.normal(size=(3, 7))
    )
    tasks = iccl.with_cues(plain, rng.normal(size=(3, 2)))
    layer = iccl.one_layer(train_length=9, decay=decay, train_covariance=np.eye(7))
    costs = {
        order: predict(layer, objective, tasks[list(order)], 4).total.sum()
        for order in itertools.permutations(range(3))
    }
    assert tuple(iccl.best_order(tasks, 4, predictor=layer, objective=objective).order) == min(
        costs, key=costs.get
    )


def test_a_sweep_varies_both_overlaps(tmp_path):
    grid = {"degrees": (60,), "examples": (5,), "input_overlap": (0, 0.7), "cue_overlap": (0.4, 1)}
    cells = iccl.sweep(
        tmp_path, iccl.SweepSettings(num_tasks=2, dims=4, weights=None, **grid)
    ).forgetting
    weights = iccl.task_weights(
        seeded_key(0, Stream.TASKS), "drift", num_tasks=2, dims=4, degrees=60
    )
    plain = iccl.linear_tasks(
        weights, covariance=iccl.input_subspaces(num_tasks=2, dims=4, overlap=0.7)
    )
    exact = iccl.one_layer(train_length=8, train_covariance=np.eye(4)).forgetting(
        iccl.with_cues(plain, iccl.task_cues(2, overlap=0.4)), 5
    )
    np.testing.assert_allclose(
        cells.sel(input_overlap=0.7, cue_overlap=0.4, order=0).squeeze(), exact.total, rtol=1e-4
    )


def test_overlaps_are_what_they_say():
    first, second, _ = np.asarray(iccl.input_subspaces(num_tasks=3, dims=7, overlap=0.6))
    np.testing.assert_allclose(np.linalg.svd(first @ second).S[:3], [0.6, 0.6, 0], atol=1e-6)
    cues = iccl.task_cues(3, size=5, overlap=0.3)
    np.testing.assert_allclose(cues @ cues.T, 0.3 + 0.7 * np.eye(3), atol=1e-6)


def test_what_has_no_formula_is_refused():
    singular = iccl.linear_tasks(WEIGHTS, covariance=[[1, 1], [1, 1]])
    assert np.isfinite(iccl.generalization(singular, 5, train_length=9).total).all()
    for refused, cause in [
        (lambda: iccl.generalization(tasks_of(), 5, train_length=9), "train_covariance"),
        (lambda: iccl.generalization(singular, 5, train_length=np.inf), "finite train_length"),
        (lambda: iccl.pooled_least_squares().generalization(singular, 5), "singular"),
        (lambda: iccl.final_error_floor(tasks_of()), "no cues"),
        (lambda: iccl.linear_tasks(WEIGHTS, covariance=[np.eye(2), -np.eye(2)]), "task 1"),
        (lambda: iccl.linear_tasks(WEIGHTS, input_mean=np.ones(3)), "input_mean"),
    ]:
        with pytest.raises(iccl.InputError, match=cause):
            refused()


def test_labels_that_float32_would_lose_are_refused():
    def final_error(dtype):
        weights = np.array([[1, -1], [-1, 1]], dtype)
        tasks = iccl.linear_tasks(weights, covariance=0.3 * np.eye(2), input_mean=[2015.3] * 2)
        return iccl.one_layer(train_length=4).final_error(tasks, 6).total

    with pytest.raises(ValueError, match="float32 loses"):
        final_error(np.float32)
    with jax.enable_x64(True), warnings.catch_warnings(action="error"):
        assert np.all(final_error(np.float64) > 0.6)


@pytest.mark.slow
def test_a_sweep_shows_each_learner_as_much_of_a_cue_as_it_takes(tmp_path):
    learners = {
        "bare": iccl.ridge(0.01),
        "wrapped": iccl.ignoring_cues(iccl.ridge(0.01), 2),
        "two": iccl.cued_ridge(0.01, cue_dims=2),
        "four": iccl.cued_ridge(0.01, cue_dims=4),
    }
    sizes = {
        "num_tasks": 2,
        "dims": 2,
        "orders": "0,1",
        "degrees": (90,),
        "examples": (6,),
        "prompts": 32,
    }
    iccl.sweep(
        tmp_path,
        iccl.SweepSettings(**sizes, cue_overlap=(0,), past_queries="labelled"),
        learners=learners,
    )
    errors = xr.open_dataset(tmp_path / "sweep.zarr").final_error
    np.testing.assert_allclose(errors.sel(learner="bare"), errors.sel(learner="wrapped"), rtol=1e-4)
    np.testing.assert_allclose(errors.sel(learner="two"), errors.sel(learner="four"), atol=1e-5)
