"""Looking inside models, editing them, and reading weights from them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_mean, assert_within_errors

import iccl_jax as iccl
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.networks.architecture import Architecture
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.studies.li2026.task_vectors import cosine_of_means

POINTS = 6
HYBRID = Architecture(
    2, POINTS, 4, 2, 8, "gated_deltanet,llama,mamba2,gpt2", "paired", state_size=4
)


def random_model(shape):
    rng = np.random.default_rng(1)
    params = jax.tree.map(
        lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), abstract_params(shape)
    )
    return TrainedModel(params, shape, POINTS)


@pytest.fixture(scope="module")
def hybrid():
    return random_model(HYBRID)


@pytest.fixture
def prompts(rng):
    return rng.normal(size=(3, POINTS, 2)), rng.normal(size=(3, POINTS))


def test_every_layer_gives_what_it_has_and_a_choice_is_a_part_of_the_whole(hybrid, prompts):
    seen = iccl.look_inside(hybrid, *prompts)
    assert seen.attention.dims == ("prompt", "layer", "head", "query_token", "key_token")
    assert seen.state.notnull().any(
        [dim for dim in seen.state.dims if dim != "layer"]
    ).values.tolist() == [1, 0, 1, 0]
    assert not np.triu(seen.attention, 1).any()
    np.testing.assert_allclose(seen.attention.sel(layer=[1, 3]).sum("key_token"), 1, atol=1e-5)
    assert seen.key_example.values.tolist() == [-1, 0, 1, 2, 3, 4]
    part = iccl.look_inside(hybrid, *prompts, only="activations", layers=[-1, 1], tokens=2)
    np.testing.assert_allclose(
        part.activations, seen.activations.sel(layer=[3, 1], token=[2]), atol=1e-5
    )


def test_a_request_past_the_memory_limit_is_refused_with_its_size(hybrid, prompts):
    with pytest.raises(ValueError, match="GB"):
        iccl.look_inside(hybrid, *prompts, max_gigabytes=1e-6)


def test_without_its_heads_no_point_reaches_another(hybrid, prompts):
    xs, ys = prompts
    every = [(layer, head) for layer in range(4) for head in range(2)]

    def last_follows_the_first_label(model):
        return not np.allclose(
            model(xs, ys)[:, -1], model(xs, ys + np.eye(POINTS)[3])[:, -1], atol=1e-6
        )

    assert not last_follows_the_first_label(hybrid.without_heads(every))
    for kept in every:
        assert last_follows_the_first_label(hybrid.without_heads(set(every) - {kept}))
    with pytest.raises(ValueError, match="head"):
        hybrid.without_heads([(0, 2)])


def test_patching_the_last_layer_gives_the_other_prompts_answer(hybrid, prompts):
    xs, ys = prompts
    own = np.array(hybrid(xs, ys))
    patched = hybrid.with_activations_from((xs[0], ys[0]), layers=[3], points=[4])
    own[:, 4] = own[0, 4]
    np.testing.assert_allclose(patched(xs, ys), own, atol=1e-4)


def test_attention_scaled_to_zero_hides_examples(prompts):
    model = random_model(Architecture(2, POINTS, 2, 2, 8, "llama", "interleaved"))
    xs, ys = prompts
    np.testing.assert_allclose(model.with_attention_scaled([1.0])(xs, ys), model(xs, ys), atol=1e-4)
    # Rotary positions are relative, so hiding the first examples is leaving them out.
    hidden = model.with_attention_scaled([0.0, 0.0])(xs, ys)[:, 2:]
    np.testing.assert_allclose(hidden, model(xs[:, 2:], ys[:, 2:]), atol=1e-4)


class RunningMean(nnx.Module):
    def __init__(self, width, *, rngs):
        self.mix = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, stream):
        mean = jnp.cumsum(stream, axis=1) / jnp.arange(1, stream.shape[1] + 1)[None, :, None]
        self.sow(nnx.Intermediate, "mean", mean)
        return self.mix(mean)


def test_a_users_network_joins_by_naming_what_it_records(prompts):
    model = random_model(
        dataclasses.replace(HYBRID, network=RunningMean, layers=1, state_size=None)
    )
    seen = iccl.look_inside(model, *prompts)
    assert set(seen) == {"mean", "activations"}
    assert seen["mean"].dims[:3] == ("prompt", "layer", "token")


def test_the_last_task_is_read_from_the_token_and_the_first_only_from_the_context():
    model = iccl.load_model("iccl:task-sequences-d5")
    tasks = iccl.prior_tasks(np.zeros((2, 5)), noise_std=0.1)
    token = iccl.decodability(model, tasks, 13, layers=[7], num_prompts=512).isel(layer=0)
    assert token.r2.sel(block=1, task=1) > 0.9
    # No probe can read a task that is still to come, or other prompts' weights.
    to_come = token.sel(block=0, task=1)
    assert_within_errors(to_come.r2, to_come.r2_se, 0, slack=0.05)
    assert_within_errors(token.r2_shuffled, token.r2_shuffled_se, 0, slack=0.05)
    assert token.r2.sel(block=1, task=0) < 0.1
    context = iccl.decodability(model, tasks, 13, source="context", layers=[0], num_prompts=512)
    assert context.r2.sel(block=1).min() > 0.9


def test_only_drawn_linear_tasks_have_weights_to_read(hybrid):
    with pytest.raises(ValueError, match="same weights in every prompt"):
        iccl.decodability(hybrid, iccl.linear_tasks(np.eye(2)), 2, num_prompts=128)


def test_the_cosine_of_task_vectors_is_not_shrunk_by_noise(rng):
    first, second = np.eye(400)[0], np.eye(400)[:2].T @ [0.6, 0.8]
    noises = 0.1 * rng.normal(size=(2, 32, 200, 400))
    assert_mean(cosine_of_means(first + noises[0], second + noises[1]), 0.6)
