"""A sweep's fastest route against the public methods in float64, up to its longest prompts."""

import itertools

import jax
import numpy as np
import pytest

import iccl_jax as iccl
from iccl_jax._src.predictors.reordering import over_orders
from iccl_jax._src.theory import inner_products

ORDERS = np.array(list(itertools.permutations(range(3))), np.int32)
EXAMPLES = np.array([0, 1, 7, 1300], np.float32)
NOISE = np.array([0.0, 0.1, 0.3])


def layer(**more):
    return iccl.one_layer(train_length=1e4, train_covariance=np.eye(4), **more)


def own_inputs_and_cues(weights):
    covariances = iccl.input_subspaces(num_tasks=3, dims=4, overlap=0.5)
    tasks = iccl.linear_tasks(weights, covariance=covariances, noise_std=NOISE)
    return iccl.with_cues(tasks, iccl.task_cues(3, overlap=0.3))


CASES = {
    "decay": (layer(decay=0.999, past_queries="labelled"), iccl.linear_tasks),
    "own inputs and cues": (layer(decay=0.9), own_inputs_and_cues),
    "delta rule": (
        iccl.delta_layer(0.7, decay=0.99, past_queries="zero"),
        lambda weights: iccl.linear_tasks(weights, covariance=2 * np.eye(4), noise_std=NOISE),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.optimized
def test_it_equals_the_public_methods(rng, name):
    predictor, tasks_of = CASES[name]
    assert inner_products.suits(3, EXAMPLES)
    fast = jax.jit(lambda tasks: over_orders(predictor, tasks, EXAMPLES)(ORDERS, (1, 1, 1)))

    @jax.jit
    def exact(tasks):
        def cell(order, count):
            metrics = ("generalization", "forgetting", "final_error")
            return {one: getattr(predictor, one)(tasks[order], count).total for one in metrics}

        return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(ORDERS, EXAMPLES)

    first, step = rng.normal(size=(2, 4))
    # Equal tasks, and one that is the mean of the others, make the most products cancel.
    for weights in (rng.normal(size=(3, 4)), [first] * 3, [first - step, first, first + step]):
        found = fast(tasks_of(np.array(weights, np.float32)))
        with jax.enable_x64(True):
            expected = exact(tasks_of(np.array(weights, np.float32).astype(float)))
        for metric, values in expected.items():
            np.testing.assert_allclose(found[metric], values, rtol=1e-4, atol=1e-9)
