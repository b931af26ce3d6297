"""The closed forms under jit, vmap, grad and hessian, and in float32."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import random_covariance

import iccl_jax as iccl
from iccl_jax._src.base.compiling import formula_jit

CLOSED_FORMS = [iccl.generalization, iccl.final_error, iccl.forgetting]


@pytest.mark.parametrize("closed_form", CLOSED_FORMS)
def test_vmap_over_orders_angles_and_examples(closed_form):
    def errors(order, degrees, examples):
        weights = iccl.task_weights(
            jax.random.key(0), "drift", num_tasks=3, dims=4, degrees=degrees
        )
        return closed_form(iccl.linear_tasks(weights)[order], examples, train_length=8).total

    orders = np.array(list(itertools.permutations(range(3))))
    angles = np.linspace(0, 90, 6)
    counts = np.arange(6)
    mapped = jax.jit(jax.vmap(errors))(orders, angles, counts)
    np.testing.assert_allclose(
        mapped,
        [errors(*cell) for cell in zip(orders, angles, counts, strict=True)],
        rtol=1e-4,
        atol=1e-6,
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("closed_form", CLOSED_FORMS)
def test_derivatives_at_repeated_eigenvalues(rng, closed_form):
    @formula_jit
    def error(weights, factor, examples, length, noise):
        tasks = iccl.linear_tasks(weights, covariance=factor @ factor.T, noise_std=noise)
        return closed_form(tasks, examples, train_length=length).total.sum()

    for diagonal in ([1.0, 1, 1], [2.0, 2, 1]):
        check_grads(
            error,
            (rng.normal(size=(2, 3)), np.diag(diagonal), 2.5, 7.0, 0.3),
            1,
            modes=["rev"],
            eps=1e-5,
        )


def one_sided_derivatives(function, at, step):
    values = np.array([function(at + index * step) for index in range(6)])
    coefficients = np.polyfit(np.arange(6), values, 5)
    return coefficients[-2] / step, 2 * coefficients[-3] / step**2


@pytest.mark.parametrize("closed_form", CLOSED_FORMS)
@pytest.mark.parametrize(("name", "at", "step"), [("decay", 1.0, -3e-4), ("degrees", 0.0, 0.3)])
def test_derivatives_at_the_edge_of_the_domain(closed_form, name, at, step):
    def error(value, dtype):
        given = {"decay": 0.95, "degrees": 40.0} | {name: value}
        weights = iccl.task_weights(
            jax.random.key(0),
            "equiangular",
            num_tasks=3,
            dims=3,
            degrees=given["degrees"],
            dtype=dtype,
        )
        return closed_form(
            iccl.linear_tasks(weights), 20.5, train_length=8, decay=given["decay"]
        ).total.sum()

    def derivatives(dtype):
        # One forward pass over the gradient gives both, and compiles in a fraction of the time.
        both = formula_jit(
            lambda x: jax.jvp(jax.grad(lambda x: error(x, dtype)), (x,), (jnp.ones_like(x),))
        )
        return both(jnp.asarray(at, dtype))

    with jax.enable_x64(True):
        expected = one_sided_derivatives(formula_jit(lambda x: error(x, jnp.float64)), at, step)
        np.testing.assert_allclose(derivatives(jnp.float64), expected, rtol=1e-4, atol=1e-8)
    np.testing.assert_allclose(derivatives(jnp.float32), expected, rtol=2e-3, atol=1e-6)


@pytest.mark.parametrize("closed_form", CLOSED_FORMS)
def test_float32_keeps_four_digits(rng, closed_form):
    covariance = random_covariance(rng, 20).astype(np.float32)
    varied = rng.normal(size=(5, 20)).astype(np.float32)
    cases = itertools.product(
        [varied, np.tile(varied[:1], (5, 1))], [1, 20, 1e6], [1, 0.999999, 0.9]
    )
    for weights, examples, decay in cases:
        totals = []
        for dtype in (np.float32, np.float64):
            with jax.enable_x64(dtype == np.float64):
                tasks = iccl.linear_tasks(weights.astype(dtype), covariance=covariance)
                totals.append(
                    np.asarray(closed_form(tasks, examples, train_length=40, decay=decay).total)
                )
                assert totals[-1].dtype == dtype
        np.testing.assert_allclose(*totals, rtol=1e-4)


def test_products_ask_for_full_precision_on_a_gpu():
    def error(weights):
        return iccl.forgetting(iccl.linear_tasks(weights), 3, train_length=4, decay=0.9).total.sum()

    lowered = (
        jax.jit(jax.grad(error))
        .trace(jnp.ones((2, 3)))
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )
    products = [line for line in lowered.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    "bad", [{"examples": -1.0}, {"decay": 1.5}, {"length": 0.0}, {"order": np.array([0, 2])}]
)
def test_a_traced_bad_value_gives_nan(bad):
    @jax.jit
    def errors(examples, decay, length, order):
        return iccl.generalization(
            iccl.linear_tasks(np.eye(2))[order], examples, train_length=length, decay=decay
        ).total

    assert np.isnan(
        errors(**({"examples": 1.0, "decay": 1.0, "length": 4.0, "order": np.array([0, 1])} | bad))
    ).all()


@pytest.mark.parametrize("predictor", [iccl.pooled_least_squares(), iccl.one_layer(train_length=8)])
def test_the_float32_gradient_by_a_large_number_of_examples(x64, rng, predictor):
    def total(examples, weights):
        return predictor.generalization(iccl.linear_tasks(weights), examples).total.sum()

    weights = rng.normal(size=(3, 4))
    exact = jax.jit(total)
    found = jax.jit(jax.grad(total))(np.float32(1e6), weights.astype(np.float32))
    np.testing.assert_allclose(
        found, (exact(1e6 + 1e3, weights) - exact(1e6 - 1e3, weights)) / 2e3, rtol=1e-3
    )


def test_mapping_over_orders_factorises_once():
    def errors(tasks, orders):
        return jax.vmap(
            lambda order: [form(tasks[order], 3, train_length=8).total for form in CLOSED_FORMS]
        )(orders)

    orders = np.array(list(itertools.permutations(range(3))))
    program = jax.jit(errors).lower(iccl.linear_tasks(np.eye(3, 4)), orders).compile().as_text()
    (call,) = (
        line
        for line in program.splitlines()
        if "custom-call(" in line and re.search('potrf|cholesky"', line)
    )
    assert "f32[4,4]" in call


def test_a_mapped_gradient_factorises_no_batch_of_matrices():
    """Two such batches side by side hang jaxlib on a CPU. benchmarks/mapped_gradients.py runs them
    all at size.
    """

    def error(covariance):
        tasks = iccl.linear_tasks(np.eye(3)[:2], covariance=covariance)
        layer = iccl.one_layer(train_length=8)
        return (
            layer.generalization(tasks, 9).total.sum()
            + iccl.pooled_least_squares().generalization(tasks, 9).total.sum()
            + iccl.best_token_weights(tasks, 9, train_length=8).risk.total.sum()
            + iccl.stationary_train_lengths(tasks, 9).sum()
        )

    program = jax.jit(jax.vmap(jax.grad(error))).lower(np.ones((77, 3, 3), np.float32)).as_text()
    calls = [line for line in program.splitlines() if "lapack" in line]
    assert calls
    assert not [line for line in calls if "77x" in line]


def test_least_squares_gives_no_gradient_by_a_covariance_below_d_points():
    def error(covariance, examples):
        tasks = iccl.linear_tasks(np.arange(5.0)[None], covariance=covariance)
        return iccl.pooled_least_squares().generalization(tasks, examples).total.sum()

    assert np.isnan(jax.grad(error)(np.eye(5), 2)).all()
    assert np.isfinite(jax.grad(error)(np.eye(5), 9)).all()
