import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import iccl_jax as iccl
from iccl_jax._src.base.keys import Stream, seeded_key
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.storage import logs
from iccl_jax._src.training.cohort import Cohort, fresh_state
from iccl_jax._src.training.optimizers import Rates, muon
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolving import resolve


@pytest.mark.parametrize(
    ("family", "first", "growth", "last"),
    [("linear", 11, 2, 41), ("sparse", 11, 2, 41), ("relu", 26, 5, 101), ("tree", 26, 5, 101)],
)
def test_the_garg_recipe_has_the_papers_numbers(family, first, growth, last):
    settings = resolve(iccl.TrainSettings(recipe="garg", family=family))
    assert (settings.steps, settings.batch_size, settings.learning_rate) == (500_000, 64, 1e-4)
    stages = [make_recipe(settings).curriculum.stage(step) for step in range(0, 40_000, 1000)]
    assert [stage[:2] for stage in stages[:3]] == [(5, first), (5, first), (6, first + growth)]
    assert [stages[index][:2] for index in (29, 30, 39)] == [
        (19, last - growth),
        (20, last),
        (20, last),
    ]
    assert len({stage.padded_points for stage in stages}) <= 4


def test_the_garg_recipe_is_plain_adam_from_the_first_position():
    recipe = make_recipe(resolve(iccl.TrainSettings(recipe="garg")))
    gradient = np.array([1e3, -1e-2], np.float32)
    optimizer = recipe.optimizer(Rates(np.float32(1e-4), np.int32(10)))
    updates, _ = optimizer.update(gradient, optimizer.init(gradient))
    np.testing.assert_allclose(updates, [-1e-4, 1e-4], rtol=1e-4)
    assert recipe.spread_over == 0


@pytest.mark.parametrize(("size", "count"), [("tiny", 164_417), ("standard", 9_534_977)])
def test_parameter_counts(size, count):
    shape = resolve(iccl.TrainSettings(size=size, points=101, recipe="garg")).architecture
    assert sum(leaf.size for leaf in jax.tree.leaves(abstract_params(shape))) == count


def test_no_two_streams_share_a_key():
    keys = {
        bytes(jax.random.key_data(seeded_key(seed, stream)))
        for seed in range(4)
        for stream in Stream
    }
    assert len(keys) == 4 * len(Stream)


@pytest.mark.long
@pytest.mark.optimized
def test_the_fast_recipe_leaves_the_first_plateau_at_20_dimensions():
    settings = resolve(iccl.TrainSettings(points=128, seed=3))
    state = fresh_state(
        settings, make_recipe(settings).initial_params(settings.seed, settings.architecture)
    )
    cohort = Cohort([settings], [state], is_dealt_out=True)
    losses = [cohort.advance(done, 50)[0] for done in range(0, 350, 50)][-1]
    assert np.mean(losses[-50:]) < 0.8 * 5


@pytest.mark.long
def test_an_own_family_in_bfloat16_then_further_from_that_model(tmp_path):
    def constant(key, xs):
        return 3 + 0 * xs[:, 0]

    settings = iccl.TrainSettings(
        family=constant, dims=2, layers=1, width=16, steps=150, batch_size=8, precision="bfloat16"
    )
    recording = iccl.Recording(checkpoint_every=25, keep_every=2, tensorboard=True)
    model = iccl.train(tmp_path / "first", settings, recording)
    xs = np.ones((1, 3, 2))
    ys = np.full((1, 3), 3.0)
    np.testing.assert_allclose(model(xs, ys), 3, atol=0.2)
    assert not np.allclose(iccl.load_model(tmp_path / "first", step=50)(xs, ys), model(xs, ys))
    with pytest.raises(ValueError, match="50, 100, 125, 150"):
        iccl.load_model(tmp_path / "first", step=75)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "first" / "tensorboard")).Reload().Scalars("loss")
    np.testing.assert_allclose(
        [event.value for event in events], logs.LOSS.read(tmp_path / "first").loss, rtol=1e-3
    )

    iccl.train(
        tmp_path / "second", dataclasses.replace(settings, init_from=tmp_path / "first", steps=1)
    )
    assert logs.LOSS.read(tmp_path / "second").loss[0] < 0.1


def test_muon_on_stacks_is_optaxs_on_each_matrix(rng):
    shapes = abstract_params(
        resolve(iccl.TrainSettings(network="llama,mamba2,llama", width=8)).architecture
    )
    params, gradient = (
        jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype("f"), shapes) for _ in range(2)
    )

    def is_matrix(path, leaf):
        return path[0].key == "blocks" and path[-1].key == "kernel" and path[-2].key != "step_size"

    plain = optax.contrib.muon(
        lambda _: 1 / 50,
        adam_learning_rate=lambda _: 0.3 / 50,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(
            lambda *leaf: optax.contrib.MuonDimensionNumbers() if is_matrix(*leaf) else None, tree
        ),
    )
    both = (
        optax.chain(optax.clip_by_global_norm(1.0), plain),
        muon(Rates(np.float32(1), np.int32(100))),
    )
    expected, found = (
        jax.jit(lambda one=one: one.update(gradient, one.init(params), params))() for one in both
    )
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-6), found, expected
    )
