import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate
from support import assert_mean, assert_within_errors

import iccl_jax as iccl
from iccl_jax import two_parameter as model
from iccl_jax._src.training.layer import descend

MEAN = np.array([2.0, 0, 0, 0, 0])
N = {"train_length": 20}
CASES = [
    (MEAN, 0.6, 0.0),
    (MEAN, 0.6, 1.5),
    (MEAN, 0.2, 4.0),
    (MEAN, 0.0, 0.0),
    (MEAN, 0.0, 1.0),
    (0 * MEAN, 0.6, 0.5),
    (0 * MEAN, 0.0, 0.0),
]
losses, flow, minimizers = (jax.jit(f) for f in (model.losses, model.flow, model.minimizers))
peak_time = jax.jit(model.peak_time)
best_test_time = jax.jit(model.best_test_time)


@pytest.mark.parametrize("shift", [False, True])
def test_losses_against_the_literal_layer(shift):
    xs, ys = model.sample_prompts(
        jax.random.key(0), MEAN, 0.6, **N, num_prompts=50_000, noise_std=0.7, concept_shift=shift
    )
    p, q = model.matrices(-0.3, -0.5, MEAN)
    literal = jax.jit(
        jax.vmap(
            lambda x, y: model.transformer(iccl.layers.prompt_matrix(x, y.at[-1].set(0)), p, q)
        )
    )(xs, ys)
    exact = model.losses(-0.3, -0.5, MEAN, 0.6, **N, noise_std=0.7)
    assert_mean((literal - ys[:, -1]) ** 2, exact.test if shift else exact.train)


def test_the_learner_is_the_literal_layer_for_any_p_and_q(rng):
    (p, q) = rng.normal(size=(2, 4, 4))
    xs = rng.normal(size=(1, 6, 3))
    ys = rng.normal(size=(1, 6))
    literal = [
        model.transformer(iccl.layers.prompt_matrix(xs[0, : n + 1], np.append(ys[0, :n], 0)), p, q)
        for n in (0, 5)
    ]
    np.testing.assert_allclose(model.layer(p, q)(xs, ys)[0, ::5], literal, atol=1e-4)


@pytest.mark.parametrize(("mean", "spread", "noise"), CASES)
def test_the_flow_and_its_times_against_an_ode_solver(x64, mean, spread, noise):
    # A copy, because JAX remembers each NumPy array's dtype across `enable_x64`.
    options = {"mean": mean.copy(), "task_std": spread, **N, "noise_std": noise}
    gradient = jax.jit(jax.grad(lambda theta: losses(*theta, **options).train))
    times = np.append(0, np.geomspace(1e-4, 200, 4000))
    solved = integrate.solve_ivp(
        lambda _, theta: -gradient(theta),
        (0, 200),
        [0.0, 0.0],
        "LSODA",
        times,
        rtol=1e-11,
        atol=1e-13,
    ).y
    np.testing.assert_allclose(jax.tree.leaves(flow(times, **options)), solved, atol=1e-8)
    least = minimizers(**options)
    for end in (flow(np.inf, **options), least.train):
        np.testing.assert_allclose(jax.tree.leaves(end), solved[:, -1], atol=1e-8)
    slope = jax.grad(lambda theta: losses(*theta, **options).test)(
        jnp.array(jax.tree.leaves(least.test))
    )
    np.testing.assert_allclose(slope, 0, atol=1e-12)
    for found, curve in (
        (peak_time, solved[0]),
        (best_test_time, np.asarray(losses(*solved, **options).test)),
    ):
        expected = times[curve.argmin()] if curve.min() < curve[-1] - 1e-9 else np.inf
        np.testing.assert_allclose(found(**options), expected, rtol=0.01)


@pytest.mark.parametrize(("mean", "spread", "noise"), CASES)
def test_gradients_are_finite_at_the_edges(mean, spread, noise):
    assert all(np.isfinite(leaf).all() for leaf in _gradients(mean, spread, noise))


@jax.jit
@jax.grad
def _gradient_of_everything(arguments):
    options = dict(zip(("mean", "task_std", "noise_std"), arguments, strict=True)) | N
    times = jnp.stack([model.peak_time(**options), model.best_test_time(**options)])
    return (
        sum(jax.tree.leaves(model.flow(0.3, **options)))
        + jnp.where(jnp.isinf(times), 0, times).sum()
    )


def _gradients(*arguments):
    return _gradient_of_everything(arguments)


def test_gradients_match_differences(x64):
    mean = MEAN.copy()

    def total(spread):
        return sum(jax.tree.leaves(flow(0.3, mean, spread, **N, noise_std=0.5))) + sum(
            f(mean, spread, **N, noise_std=0.5) for f in (peak_time, best_test_time)
        )

    np.testing.assert_allclose(
        _gradients(mean, 0.6, 0.5)[1], (total(0.6 + 1e-6) - total(0.6 - 1e-6)) / 2e-6, rtol=1e-6
    )


def test_optax_on_sampled_prompts_follows_the_flow():
    def loss(theta, key):
        xs, ys = model.sample_prompts(key, MEAN, 0.6, **N, num_prompts=32)
        return jnp.mean((model.learner(*theta, MEAN)(xs, ys)[:, -1] - ys[:, -1]) ** 2)

    ends = jax.jit(jax.vmap(lambda key: descend(key, loss, jnp.zeros(2), optax.sgd(1e-3), 300)[0]))(
        jax.random.split(jax.random.key(0), 8)
    )
    # Steps of 0.001 leave a bias of about that size.
    assert_within_errors(
        ends.mean(axis=0),
        ends.std(axis=0) / 8**0.5,
        jax.tree.leaves(flow(0.3, MEAN, 0.6, **N)),
        slack=1e-3,
    )


def test_strengths_recover_the_parameters():
    found = iccl.strengths(model.learner(-0.3, -0.5, MEAN), MEAN, 0.6, num_examples=20)
    exact = model.losses(-0.3, -0.5, MEAN, 0.6, **N)
    expected = {
        "prior": 0.3,
        "context": 0.5,
        "train_loss": exact.train,
        "test_loss": exact.test,
        "no_demonstrations_loss": 5.8,
    }
    for name, value in expected.items():
        assert_within_errors(found[name], found[f"{name}_se"], value, sigmas=4)
        assert 0 < found[f"{name}_se"] < 0.04 * value


def test_sequence_errors_against_the_masked_layer():
    mean = np.array([1.5, 0.5])
    counts = [2, 0, 3]
    p, q = model.matrices(-0.6, -0.4, mean)
    tasks = iccl.prior_tasks(
        np.tile(mean, (3, 1)), weight_covariance=0.49 * np.eye(2), noise_std=0.5
    )
    found = iccl.evaluate(
        {"": iccl.linear_attention(-p, q)},
        tasks,
        counts,
        num_prompts=60_000,
        num_probes=4,
        transfer=False,
    ).by_task
    exact = model.sequence_errors(
        -0.6, -0.4, mean, 0.7, num_tasks=3, num_examples=counts, noise_std=0.5
    )
    for name, values in vars(exact).items():
        assert_within_errors(found[name][0], found[f"{name}_se"][0], values)


@pytest.mark.parametrize(
    ("name", "value"),
    [("time", -1), ("task_std", -1), ("mean", [[1.0]]), ("mean", 1.0), ("noise_std", np.nan)],
)
def test_bad_arguments(name, value):
    with pytest.raises(ValueError, match=name):
        model.flow(**{"time": 1, "mean": MEAN, "task_std": 1, **N, name: value})
