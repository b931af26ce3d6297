import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax
from sklearn import linear_model, neighbors
from support import assert_mean

import iccl_jax as iccl
from iccl_jax import layers
from iccl_jax._src.learners import baselines
from iccl_jax._src.learners.interface import predict_probes

DIMS = 20
MATRICES = np.random.default_rng(1).normal(size=(2, DIMS + 1, DIMS + 1)) / DIMS
LEARNERS = {
    "attention": lambda: iccl.linear_attention(*MATRICES, decay=0.9),
    "gpt2": lambda: iccl.load_model("iccl:linear"),
    "least_squares": iccl.least_squares,
    "ridge": lambda: iccl.ridge(0.5),
    "averaging": iccl.averaging,
    "nearest_neighbors": iccl.nearest_neighbors,
    "lasso": lambda: iccl.lasso(0.1),
    "gradient_descent": lambda: iccl.gradient_descent(3, 0.1),
    "delta_rule": lambda: iccl.delta_rule(0.5),
    "recursive_least_squares": lambda: iccl.recursive_least_squares(0.9, penalty=1),
    "change_point": lambda: iccl.change_point(0.1, noise_std=0.5),
    "two_parameter": lambda: iccl.two_parameter.layer(*MATRICES),
    "relu_kernel": lambda: baselines.relu_kernel_regression(0.1),
}


def prompts(rng, points=7, dims=DIMS):
    return rng.normal(size=(2, points, dims)).astype(np.float32), rng.normal(
        size=(2, points)
    ).astype(np.float32)


@pytest.mark.parametrize("name", LEARNERS)
def test_every_learner_is_causal_and_treats_rows_apart(rng, name):
    learner = LEARNERS[name]()
    (xs, ys) = prompts(rng)
    before = learner(xs, ys)
    assert np.abs(before[:, 1:]).min() > 0
    for point in range(xs.shape[1]):
        other_xs, other_ys = prompts(rng)
        other_xs[0, : point + 1] = xs[0, : point + 1]
        other_ys[0, :point] = ys[0, :point]
        np.testing.assert_allclose(
            learner(other_xs, other_ys)[0, point], before[0, point], atol=1e-5
        )


@pytest.mark.parametrize("name", LEARNERS)
def test_probes_in_one_pass_equal_one_pass_each(rng, name):
    learner = LEARNERS[name]()
    (xs, ys) = prompts(rng)
    probes = prompts(rng, 6)[0].reshape(2, 3, 2, DIMS)
    arguments = tuple(map(jnp.asarray, (xs, ys, [0, 3, 6], probes)))
    each = predict_probes(lambda xs, ys: learner(xs, ys), *arguments)
    np.testing.assert_allclose(jax.jit(predict_probes)(learner, *arguments), each, atol=1e-4)


def test_no_gradient_reaches_gpt2_from_the_future(rng):
    model = iccl.load_model("iccl:linear")
    (xs, ys) = prompts(rng)
    by_xs, by_ys = jax.jit(jax.jacrev(lambda xs, ys: model(xs[None], ys[None])[0], argnums=(0, 1)))(
        xs[0], ys[0]
    )
    np.testing.assert_array_equal(np.abs(by_xs).sum(axis=-1) > 0, np.tri(7, dtype=bool))
    np.testing.assert_array_equal(by_ys != 0, np.tri(7, k=-1, dtype=bool))


def test_the_attention_learner_is_the_literal_layer(rng):
    xs, ys = prompts(rng)
    literal = [
        layers.masked_linear_self_attention(
            layers.prompt_matrix(xs[0], ys[0] * (np.arange(7) < i)), *MATRICES, decay=0.9
        )[-1, i]
        for i in range(7)
    ]
    np.testing.assert_allclose(LEARNERS["attention"]()(xs, ys)[0], literal, atol=1e-5)


def test_softmax_layer_token_by_token(rng):
    prompt = rng.normal(size=(3, 5))
    (values, queries, keys) = rng.normal(size=(3, 2, 3, 3))
    expected = prompt.copy()
    for j in range(5):
        for v, q, k in zip(values, queries, keys, strict=True):
            seen = prompt[:, : j + 1]
            expected[:, j] += v @ seen @ softmax((k @ seen).T @ q @ prompt[:, j])
    np.testing.assert_allclose(
        layers.causal_softmax_attention(prompt, values, queries, keys), expected, atol=1e-4
    )


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("has_repeats", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (iccl.least_squares, lambda n: linear_model.LinearRegression(fit_intercept=False)),
        (lambda: iccl.ridge(0.3), lambda n: linear_model.Ridge(0.3, fit_intercept=False)),
        (
            lambda: iccl.lasso(0.05),
            lambda n: linear_model.Lasso(0.05, fit_intercept=False, tol=1e-12, max_iter=10**6),
        ),
        (iccl.nearest_neighbors, lambda n: neighbors.KNeighborsRegressor(min(n, 3))),
    ],
)
def test_against_scikit_learn(rng, ours, theirs, has_repeats):
    xs = rng.normal(size=(12, 5))
    ys = rng.normal(size=12)
    if has_repeats:
        xs[[2, 7]] = xs[0]
        ys[[2, 7]] = ys[0]
    expected = [0] + [theirs(n).fit(xs[:n], ys[:n]).predict(xs[n : n + 1])[0] for n in range(1, 12)]
    np.testing.assert_allclose(ours()(xs[None], ys[None])[0], expected, atol=1e-6)


def test_exact_errors_of_the_baselines(rng):
    dims = 4
    seen = np.arange(1, 7)
    xs = rng.normal(size=(20_000, 7, dims))
    ys = np.einsum("bpd,bd->bp", xs, rng.normal(size=(len(xs), dims)))
    for learner, expected in [
        (iccl.least_squares(), np.maximum(0, 1 - seen / dims)),
        (iccl.averaging(), (dims + 1) / seen),
    ]:
        assert_mean(((learner(xs, ys) - ys) ** 2)[:, 1:] / dims, expected)
    # The mask counts the query's own position too, which the best layer makes up for.
    layer = iccl.linear_attention(*layers.optimal_weights(np.eye(dims), train_length=6))
    assert_mean(((layer(xs, ys) * 7 / 6 - ys) ** 2)[:, 6] / dims, (dims + 1) / (6 + dims + 1))


def test_jit_cannot_mistake_one_learner_for_another():
    structures = [jax.tree.structure(make()) for make in LEARNERS.values()]
    kinds = [type(make()) for make in LEARNERS.values()]
    for (one, one_kind), (other, other_kind) in itertools.combinations(
        zip(structures, kinds, strict=True), 2
    ):
        assert one_kind is other_kind or one != other


@pytest.mark.parametrize("units", [[1e3, 1e-3], [1e-6, 1e6], [1e-15, 1e-15]])
def test_least_squares_is_blind_to_the_features_units(rng, units):
    features = rng.normal(size=(1, 30, 2))
    xs = (features * units).astype(np.float32)
    ys = features.sum(axis=-1).astype(np.float32)
    np.testing.assert_allclose(iccl.least_squares()(xs, ys)[0, 3:], ys[0, 3:], atol=1e-4)
