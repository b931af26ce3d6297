import numpy as np
import pytest
from support import ROOT

import iccl_jax as iccl

MODELS = ROOT / "iccl_jax" / "models"


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_sizes():
    assert size(MODELS / "linear") < 1e6
    assert size(MODELS) < 6e6


def test_the_linear_model_meets_its_targets(rng):
    xs = rng.normal(size=(1024, 101, 20))
    ys = np.einsum("bpd,bd->bp", xs, rng.normal(size=(1024, 20)))
    model = iccl.load_model("iccl:linear")
    errors = np.concatenate([(model(x, y) - y) ** 2 for x, y in zip(np.split(xs, 32), np.split(ys, 32), strict=True)])
    assert errors[:, 40].mean() / 20 <= 0.07
    assert errors[:, 100].mean() / 20 <= 0.02


@pytest.mark.parametrize(
    ("name", "family", "least"),
    [("linear", iccl.LinearFamily(), 0.05), ("sparse", iccl.SparseFamily(), 0.03), ("relu", iccl.ReluFamily(), 0.03)],
)
def test_no_model_ignores_a_stretch_of_the_reports_prompts(name, family, least):
    model = iccl.load_model(f"iccl:{name}")
    for examples in (100, 105):
        shares = iccl.influence(model, dims=20, num_examples=examples, family=family, num_prompts=256).influence.values
        tens = shares[-100:].reshape(10, 10).sum(axis=1) / shares.sum()
        assert least <= tens.min() <= tens.max() <= 0.2 - least, tens


def test_a_longer_prompt_is_refused_unless_allowed():
    xs, ys = np.zeros((1, 129, 20)), np.zeros((1, 129))
    with pytest.raises(ValueError, match="trained on at most 41"):
        iccl.load_model("iccl:sparse-41")(xs[:, :42], ys[:, :42])
    longer = iccl.load_model("iccl:sparse-41", allow_longer=True)
    assert longer(xs[:, :42], ys[:, :42]).shape == (1, 42)
    with pytest.raises(ValueError, match="positions for only 128"):
        longer(xs, ys)
