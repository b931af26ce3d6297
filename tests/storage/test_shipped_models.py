import numpy as np
import pytest
from support import ROOT

import iccl_jax as iccl

MODELS = ROOT / "iccl_jax" / "models"
pytestmark = [pytest.mark.slow, pytest.mark.optimized]


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_sizes():
    assert size(MODELS / "linear") < 1e6
    assert size(MODELS / "linear-2") < 3e6
    assert size(MODELS / "sparse-2") < 3e6
    assert size(MODELS / "cued-d5") < 2e6
    assert size(MODELS / "recall") < 2e6
    assert size(MODELS) < 14e6


def test_the_linear_model_meets_its_targets(rng):
    xs = rng.normal(size=(1024, 101, 20))
    ys = np.einsum("bpd,bd->bp", xs, rng.normal(size=(1024, 20)))
    model = iccl.load_model("iccl:linear")
    errors = np.concatenate(
        [(model(x, y) - y) ** 2 for x, y in zip(np.split(xs, 32), np.split(ys, 32), strict=True)]
    )
    assert errors[:, 40].mean() / 20 <= 0.07
    assert errors[:, 100].mean() / 20 <= 0.02


@pytest.mark.parametrize(
    ("name", "family", "least"),
    [
        ("linear", iccl.LinearFamily(), 0.05),
        ("sparse", iccl.SparseFamily(), 0.03),
        ("relu", iccl.ReluFamily(), 0.03),
    ],
)
@pytest.mark.long
def test_no_model_ignores_a_stretch_of_the_reports_prompts(name, family, least):
    model = iccl.load_model(f"iccl:{name}")
    for examples in (100, 105):
        shares = iccl.influence(
            model, dims=20, num_examples=examples, family=family, num_prompts=256
        ).influence.values
        tens = shares[-100:].reshape(10, 10).sum(axis=1) / shares.sum()
        assert least <= tens.min() <= tens.max() <= 0.2 - least, tens


def test_a_longer_prompt_is_refused_unless_allowed():
    xs = np.zeros((1, 129, 20))
    ys = np.zeros((1, 129))
    with pytest.raises(ValueError, match="trained for at most 40"):
        iccl.load_model("iccl:sparse-41")(xs[:, :42], ys[:, :42])
    longer = iccl.load_model("iccl:sparse-41", allow_longer=True)
    assert longer(xs[:, :42], ys[:, :42]).shape == (1, 42)
    with pytest.raises(ValueError, match="positions for only 128"):
        longer(xs, ys)


def test_pretraining_on_sequences_meets_its_targets():
    learners = {
        name: iccl.load_model(f"iccl:{name}-d5") for name in ("single-task", "task-sequences")
    }
    learners["bayes"] = iccl.change_point(1 / 13, noise_std=0.1)
    tasks = iccl.prior_tasks(np.zeros((3, 5)), noise_std=0.1)
    found = iccl.evaluate(
        learners, tasks, 12, past_queries="labelled", num_prompts=512, num_probes=4, transfer=False
    )
    single, sequences, bayes = found.by_task.generalization.values / 5
    assert single[0] <= 0.03
    assert sequences[-1] <= min(single[-1] / 5, 4 * bayes[-1])


def test_the_single_task_model_at_5_dimensions_ignores_no_stretch():
    shares = iccl.influence(
        iccl.load_model("iccl:single-task-d5"), dims=5, num_examples=45, num_prompts=256
    ).influence
    assert shares.values.reshape(5, 9).sum(axis=1).min() > 0.1


@pytest.mark.long
def test_the_second_linear_and_sparse_models_meet_their_targets():
    for name, family, examples, target in (
        ("linear-2", iccl.LinearFamily(), 40, 0.01),
        ("sparse-2", iccl.SparseFamily(), 10, 0.04),
    ):
        tasks = iccl.family_tasks(family, num_tasks=1, dims=20)
        model = iccl.load_model(f"iccl:{name}")
        assert (
            iccl.evaluate(
                {name: model}, tasks, examples, num_probes=4, transfer=False
            ).averaged.generalization
            / 20
            <= target
        )
    shares = iccl.influence(
        iccl.load_model("iccl:linear-2"), dims=20, num_examples=120, num_prompts=128
    ).influence.values
    assert shares.reshape(12, 10).sum(axis=1).min() > 0.5 / 12


def test_the_cued_model_adapts_and_remembers():
    model = iccl.load_model("iccl:cued-d5")
    tasks = iccl.with_cues(
        iccl.prior_tasks(np.zeros((3, 5)), noise_std=0.1), iccl.task_cues(3, size=model.cue_dims)
    )
    found = iccl.cue_controls({"": model}, tasks, 12, num_prompts=512)
    assert found[["generalization", "final_error"]].sel(cue="right").to_dataarray().max() <= 0.035
    assert found.final_error.sel(cue="unseen").mean() > 0.9 * 5


@pytest.mark.parametrize(
    "name",
    [
        "task-sequences-d5",
        "single-task-d5",
        *(pytest.param(n, marks=pytest.mark.long) for n in ("linear", "sparse-41")),
    ],
)
def test_a_model_uses_the_last_examples_of_the_longest_prompt_that_it_accepts(name):
    model = iccl.load_model(f"iccl:{name}")
    examples = model.trained_points - 1
    shares = iccl.influence(
        model, dims=model.dims, num_examples=examples, num_prompts=64
    ).influence.values
    assert shares[-4:].min() > 0.3 * shares[-8:].mean()
