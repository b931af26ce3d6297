"""One suite for every network, a user's own among them."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from scipy import stats
from support import finish, iccl_command, refusal, start

import iccl_jax as iccl
from iccl_jax._src.base.pytrees import digest
from iccl_jax._src.learners.interface import probes_by_passes
from iccl_jax._src.learners.trained import TrainedModel
from iccl_jax._src.networks import custom
from iccl_jax._src.networks.architecture import Precision
from iccl_jax._src.networks.network import abstract_params
from iccl_jax._src.networks.stack import Stack
from iccl_jax._src.storage import logs
from iccl_jax._src.training.cohort import make_stepper
from iccl_jax._src.training.recipes import make_recipe
from iccl_jax._src.training.resolving import resolve

GRU_FILE = """
from flax import nnx

class GRU(nnx.Module):
    def __init__(self, width, *, rngs):
        self.layers = nnx.List([nnx.RNN(nnx.GRUCell(width, width, rngs=rngs))])

    def __call__(self, stream):
        return stream + self.layers[0](stream)

class Other(GRU):
    def __call__(self, stream):
        return stream - self.layers[0](stream)
"""
exec(GRU_FILE, defined := {})
NETWORKS = {
    "gpt2": "gpt2",
    "llama": "llama",
    "mamba2": "mamba2",
    "gated_deltanet": "gated_deltanet",
    "hybrid": ["gated_deltanet", "llama", "gpt2", "mamba2"],
    "own": defined["GRU"],
}
# Its one stage and plain Adam compile quickly.
SMALL = {
    "dims": 2,
    "points": 7,
    "width": 8,
    "batch_size": 4,
    "recipe": "garg",
    "learning_rate": 0.01,
    "steps": 4,
}


def settings_of(name, **more):
    return iccl.TrainSettings(
        **SMALL
        | {"network": NETWORKS[name], "layers": None if name in ("hybrid", "own") else 1}
        | more
    )


@pytest.mark.parametrize(
    ("name", "tokens", "layers"),
    [
        *((name, "paired", None if name == "own" else 1) for name in NETWORKS if name != "hybrid"),
        ("hybrid", "interleaved", 4),
        ("mamba2", "interleaved", 4),
    ],
)
def test_it_is_causal_and_its_probes_equal_plain_passes(rng, name, tokens, layers):
    read_out = "weights" if name == "mamba2" else "label"
    settings = settings_of(name, tokens=tokens, layers=layers, points=26, cues=2, read_out=read_out)
    shape = resolve(settings).architecture
    params = jax.tree.map(
        lambda w: rng.normal(0, 0.4, w.shape).astype(np.float32), abstract_params(shape)
    )
    model = TrainedModel(params, shape, 26)
    xs, ys, probes = (
        rng.normal(size=size).astype(np.float32) for size in ((2, 26, 4), (2, 26), (2, 4, 2, 4))
    )
    before = model(xs, ys)
    later_xs = xs.copy()
    later_ys = ys.copy()
    later_xs[0, 10:] = 5
    later_ys[0, 9:] = 5
    later_xs[1] = 5
    after = model(later_xs, later_ys)
    np.testing.assert_allclose(after[0, :10], before[0, :10], atol=1e-5)
    assert abs(after[0, 10] - before[0, 10]) > 1e-4
    positions = np.array([0, 1, 25, 12])
    fast, plain = (
        jax.jit(ask)(model, xs, ys, positions, probes)
        for ask in (type(model).predict_probes, probes_by_passes)
    )
    np.testing.assert_allclose(fast, plain, atol=1e-4)


@pytest.mark.parametrize(("tokens", "points"), [("interleaved", 7), ("paired", 7), ("paired", 8)])
@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "hybrid"])
def test_its_bfloat16_gradient_lowers_for_accelerators_and_passes_cudnns_checks(
    monkeypatch, name, tokens, points
):
    plain = jax.nn.dot_product_attention
    fused_lengths = []

    def checked_as_on_a_gpu(query, key, value, *, is_causal, implementation):
        # JAX passes a placeholder for the missing bias, which its check counts as one.
        cudnn.check_is_flash_attention(query, key, value, 0, 91500, has_bias=True, is_training=True)
        fused_lengths.append(query.shape[1])
        return plain(query, key, value, is_causal=is_causal)

    monkeypatch.setattr(jax.nn, "dot_product_attention", checked_as_on_a_gpu)
    run = resolve(settings_of(name, tokens=tokens, points=points, width=16))
    shape = run.architecture
    stepper = dataclasses.replace(
        make_stepper(run), precision=Precision("bfloat16", fused_attention=True), batch_size=4
    )
    prompts = np.ones((4, points, 2), np.float32), np.ones((4, points), np.float32)
    traced = jax.jit(stepper.loss_and_gradient).trace(abstract_params(shape), *prompts, points)
    for platform in ("cuda", "tpu"):
        lines = traced.lower(lowering_platforms=(platform,)).as_text().splitlines()
        assert any("dot_general" in line and "bf16" in line for line in lines)
    assert bool(fused_lengths) == (name in ("gpt2", "llama") and (tokens, points) != ("paired", 7))


@pytest.mark.parametrize(("name", "least_rate"), [("mamba2", 1), ("gated_deltanet", 0)])
def test_a_recurrent_network_starts_with_its_authors_decays(name, least_rate):
    def mixer(**more):
        run = resolve(
            iccl.TrainSettings(network=name, dims=2, layers=1, heads=256, width=256, **more)
        )
        return make_recipe(run).initial_params(0, run.architecture)["blocks"]["block0"]["mixer"]

    reference = mixer()
    rates = np.exp(reference["log_decay_rate"])
    log_steps = np.log(np.logaddexp(0, reference["step_size"]["bias"]))
    assert stats.kstest(rates, stats.uniform(least_rate, 16 - least_rate).cdf).pvalue > 0.001
    assert stats.kstest(log_steps, stats.uniform(np.log(0.001), np.log(100)).cdf).pvalue > 0.001
    assert np.exp(mixer(variant="long_memory")["log_decay_rate"]).max() == pytest.approx(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid", "own"])
def test_it_resumes_exactly_and_runs_on_as_far_as_it_can(tmp_path, name):
    settings = settings_of(name, tokens="paired")
    recording = iccl.Recording(checkpoint_every=2)
    whole = iccl.train(tmp_path, settings, recording)
    shutil.rmtree(tmp_path / "checkpoints" / "step_4")
    assert digest(iccl.train(tmp_path, settings, recording).params) == digest(whole.params)
    longer = iccl.load_model(tmp_path, allow_longer=True, network=NETWORKS["own"])
    prompt = (np.ones((1, 9, 2)), np.ones((1, 9)))
    with pytest.raises(
        iccl.InputError,
        match="positions for only 7" if name == "hybrid" else "trained for at most 7",
    ):
        (longer if name == "hybrid" else whole)(*prompt)
    assert name == "hybrid" or longer(*prompt).shape == (1, 9)


@pytest.mark.long
def test_seeds_on_two_devices_equal_a_run_alone_whose_batch_they_share(tmp_path):
    flags = [
        "train",
        "--network=gated_deltanet,llama,mamba2,gpt2",
        *(f"--{name}={value}" for name, value in SMALL.items()),
    ]
    finish(start(*flags, "--seeds=0:2", f"--out={tmp_path / 'all'}", devices=2, quickly=True))
    finish(start(*flags, "--seed=2", f"--out={tmp_path / 'one'}", devices=2, quickly=True))
    alone, same, other = (
        logs.LOSS.read(tmp_path / run).loss for run in ("one", "all/seed_2", "all/seed_1")
    )
    np.testing.assert_allclose(same, alone, rtol=1e-3)
    assert not np.allclose(other, alone, rtol=1e-2)


@pytest.mark.long
def test_a_users_network_from_a_file_over_seeds_to_a_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(GRU_FILE)
    flags = [
        "train",
        "--out=runs",
        "--network=mine.py:GRU",
        "--checkpoint_every=2",
        *(f"--{n}={v}" for n, v in SMALL.items()),
    ]
    assert "only its width" in refusal(capsys, *flags, "--layers=2")
    assert iccl_command(*flags, "--seeds=0,1") == 0
    losses = (tmp_path / "runs/seed_1/loss.csv").read_text()
    shutil.rmtree("runs/seed_1/checkpoints/step_4")
    assert iccl_command(*flags, "--seeds=0,1") == 0
    assert (tmp_path / "runs/seed_1/loss.csv").read_text() == losses
    assert "mine.py" not in (tmp_path / "runs/seed_0/manifest.json").read_text()
    evaluate = [
        "evaluate",
        "--model=runs",
        "--out=page",
        "--num_tasks=2",
        "--num_prompts=32",
        "--num_probes=1",
        "--only=continual_table",
    ]
    assert "--network=" in refusal(capsys, *evaluate)
    assert "something else" in refusal(capsys, *evaluate, "--network=mine.py:Other")
    assert "something else" in refusal(capsys, *flags, "--seeds=0,1", "--network=mine.py:Other")
    assert iccl_command(*evaluate, "--network=mine.py:GRU") == 0
    assert list(json.loads((tmp_path / "page/manifest.json").read_text())["groups"]) == [
        "runs (2 seeds)"
    ]
    assert "seeds and prompts" in (tmp_path / "page/continual_table.tex").read_text()


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (lambda stream: stream.at[:, :-1].add(stream[:, 1:]), "not causal"),
        (lambda stream: stream.cumsum(axis=0), "mixes the prompts"),
        (lambda stream: stream[:, -1], "keep the shape"),
    ],
)
def test_a_wrong_network_is_refused_before_anything_is_written(tmp_path, mix, cause):
    class Wrong(nnx.Module):
        def __init__(self, width, rngs):
            # Starting at 0, it would hide its fault from a check at its own weights.
            self.out = nnx.Linear(width, width, kernel_init=nnx.initializers.zeros, rngs=rngs)

        def __call__(self, stream):
            return self.out(mix(stream))

    with pytest.raises(iccl.InputError, match=cause):
        iccl.train(tmp_path / "run", dataclasses.replace(settings_of("own"), network=Wrong))
    assert not (tmp_path / "run").exists()


def test_dropout_inside_attention_is_refused(tmp_path):
    def attention(width, rngs):
        return nnx.MultiHeadAttention(
            2, width, decode=False, dropout_rate=0.1, deterministic=False, rngs=rngs
        )

    with pytest.raises(iccl.InputError, match="dropout in its MultiHeadAttention"):
        iccl.train(tmp_path / "run", dataclasses.replace(settings_of("own"), network=attention))


def test_a_weight_may_start_as_a_plain_number():
    class Scaled(nnx.Module):
        def __init__(self, width, rngs):
            self.scale = nnx.Param(0.5)

    assert custom.initial_params(Scaled, 4, 0) == {"scale": 0.5}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--network=lama", "gated_deltanet"),
        ("--network=mine.py", "mine.py:MyNetwork"),
        ("--network=llama,mamba2 --layers=3", "lists 2 layers"),
        ("--network=llama --state_size=5", "even"),
        ("--state_size=8", "state_size applies"),
        ("--network=mamba2 --positions=99", "positions applies"),
        ("--seeds=1,1", "different"),
        ("--seeds=0:1 --seed=3", "not both"),
        ("--cues=2 --change_rate=0.1", "change_rate"),
        ("--family=mixture --noise_std=1", "classes"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, "train", f"--out={tmp_path / 'run'}", *flags.split())


def test_our_stack_keeps_the_contract_of_a_users_network(tmp_path, rng):
    shape = resolve(settings_of("llama")).architecture

    def stack(width, *, rngs):
        return Stack(shape, Precision(), rngs)

    model = iccl.train(tmp_path, settings_of("own", network=stack))
    assert np.isfinite(model(rng.normal(size=(1, 7, 2)), rng.normal(size=(1, 7)))).all()
