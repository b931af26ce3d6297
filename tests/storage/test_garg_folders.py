import runpy

import jax
import numpy as np
import pytest
import torch
import xarray as xr
import yaml
from support import ROOT, iccl_command

import iccl_jax as iccl
from iccl_jax._src.storage.models import open_model

CONFIG = {
    "model": {
        "family": "gpt2",
        "n_dims": 4,
        "n_positions": 15,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
    },
    "training": {
        "task": "linear_regression",
        "task_kwargs": {},
        "curriculum": {"points": {"end": 11}},
    },
}


@pytest.fixture
def network(tmp_path):
    torch.manual_seed(0)
    model = runpy.run_path(str(ROOT / "benchmarks" / "torch_gpt2.py"))["Regressor"](4, 15, 2, 4, 32)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    return model


@pytest.mark.parametrize("name", ["state.pt", "model_1000.pt"])
def test_predictions_equal_pytorch(tmp_path, network, name):
    weights = network.state_dict() | {"_backbone.h.0.attn.masked_bias": torch.tensor(-1e4)}
    torch.save(
        {"model_state_dict": weights, "train_step": 7} if name == "state.pt" else weights,
        tmp_path / name,
    )
    model = iccl.load_model(tmp_path)
    xs = torch.randn(3, 11, 4)
    ys = torch.randn(3, 11)
    assert (model.dims, model.trained_points, model.max_points) == (4, 11, 15)
    np.testing.assert_allclose(model(xs.numpy(), ys.numpy()), network(xs, ys).detach(), atol=1e-4)


def test_its_insides_equal_pytorch(tmp_path, network):
    torch.save({"model_state_dict": network.state_dict()}, tmp_path / "state.pt")
    network._backbone.set_attn_implementation("eager")
    attention = []
    activations = []
    for block in network._backbone.h:
        block.attn.register_forward_hook(lambda _, __, output: attention.append(output[1].detach()))
        block.register_forward_hook(lambda _, __, output: activations.append(output.detach()))
    xs = torch.randn(3, 11, 4)
    ys = torch.randn(3, 11)
    network(xs, ys)
    seen = iccl.look_inside(iccl.load_model(tmp_path), xs.numpy(), ys.numpy())
    np.testing.assert_allclose(seen.attention, np.stack(attention, axis=1), atol=1e-4)
    np.testing.assert_allclose(seen.activations, np.stack(activations, axis=1), atol=1e-3)


def test_the_report_runs_on_such_a_folder(tmp_path, network):
    torch.save({"model_state_dict": network.state_dict()}, tmp_path / "state.pt")
    flags = [
        f"--model={tmp_path}",
        f"--out={tmp_path / 'report'}",
        "--only=order",
        "--num_prompts=32",
    ]
    assert iccl_command("reproduce", *flags) == 0
    assert "The fixed M is 1" in (tmp_path / "report" / "index.html").read_text()


def test_a_file_with_more_than_weights_is_refused(tmp_path, network):
    torch.save(
        {"model_state_dict": network.state_dict(), "extra": np.random.default_rng()},
        tmp_path / "state.pt",
    )
    with pytest.raises(ValueError, match="unsafe"):
        iccl.load_model(tmp_path)


@pytest.mark.parametrize("pool", ["num_tasks", "num_training_examples"])
def test_live_dimensions_and_a_pool_are_honoured(tmp_path, network, pool):
    curriculum = CONFIG["training"]["curriculum"] | {
        "dims": {"start": 1, "inc": 1, "interval": 10, "end": 3}
    }
    training = CONFIG["training"] | {pool: 8, "curriculum": curriculum}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG | {"training": training}))
    torch.save(network.state_dict(), tmp_path / "model_20.pt")
    stored = open_model(str(tmp_path))
    assert stored.distribution.pool_size == 8
    # The pool's members are not stored, and 8 others would bring a luck that no standard error
    # covers.
    tasks = stored.measured_on.tasks()
    prompts = iccl.sample_prompts(
        jax.random.key(0), tasks, iccl.sequence_layout(1, 5), num_prompts=200
    )
    assert np.asarray(prompts.xs).any(axis=(0, 1)).tolist() == [True, True, False, False]
    weights = np.linalg.pinv(prompts.xs[:, :5]) @ np.asarray(prompts.ys[:, :5, None])
    assert len(np.unique(weights[:, 0, 0].round(2))) > 100


@pytest.mark.slow
def test_least_squares_is_judged_by_the_live_dimensions(tmp_path, network):
    curriculum = CONFIG["training"]["curriculum"] | {"dims": {"end": 1}}
    training = CONFIG["training"] | {"num_tasks": 8, "curriculum": curriculum}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(CONFIG | {"training": training}))
    torch.save(network.state_dict(), tmp_path / "model_20.pt")
    flags = [
        "--num_tasks=1",
        "--examples=1,4,5",
        "--num_prompts=32",
        "--only=influence,sequences_labelled",
    ]
    assert (
        iccl_command("evaluate", f"--model={tmp_path}", f"--out={tmp_path / 'page'}", *flags) == 0
    )
    assert "pool of 8 tasks" in (tmp_path / "page" / "index.html").read_text()
    errors = xr.load_dataset(tmp_path / "page" / "sequences_labelled.nc").generalization.sel(
        learner="least_squares"
    )
    assert np.isfinite(errors).all()  # One live dimension and one noiseless task: the fit is exact.
