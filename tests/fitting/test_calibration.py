import json

import jax
import numpy as np
import pytest
from support import assert_within_errors, iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.fitting.calibration import held_out_error

LAYOUT = {"dims": 3, "num_tasks": 3, "num_examples": 10, "noise_std": 0.3}
LAYER = iccl.linear_attention(*iccl.layers.optimal_weights(np.eye(3), train_length=9), decay=0.9)
TORCH_MODEL = '''
import torch

class Recurrent(torch.nn.Module):
    """A convolution over the products x y of the last eight points."""

    def __init__(self):
        super().__init__()
        self.taps = torch.nn.Parameter(torch.linspace(0.02, 0.18, 8).repeat(3, 1, 1))

    def forward(self, xs, ys):
        products = torch.nn.functional.pad((xs * ys[..., None]).transpose(1, 2), (8, -1))
        sums = torch.nn.functional.conv1d(products, self.taps, groups=3)
        return (sums.transpose(1, 2) * xs).sum(-1)

model = Recurrent()
'''


@pytest.fixture(scope="module")
def kernel():
    return iccl.calibrate(LAYER, **LAYOUT, past_queries="labelled")


def assert_recovers(kernel, predictor, rng):
    weights = rng.normal(size=(6, 3, 3))
    weights[0] = 1
    for name in ("generalization", "final_error"):
        found, exact = (
            jax.jit(
                jax.vmap(
                    lambda w, one=one, name=name: getattr(one, name)(
                        iccl.linear_tasks(w, noise_std=0.3), 10
                    )
                )
            )(weights)
            for one in (kernel, predictor)
        )
        assert_within_errors(found.total, found.standard_error, exact.total)
        assert np.median(found.standard_error / found.total) < 0.05
        assert (found.total >= 0).all()


def test_its_check_leaves_out_the_cases_that_it_refuses():
    found = held_out_error("", np.array([3.0, np.nan]), np.array([[1.0, 9.0], [3.0, 9.0]]))
    assert found.value == 0.5


def test_it_recovers_the_layers_closed_form(kernel, rng):
    assert_recovers(kernel, iccl.one_layer(train_length=9, decay=0.9, past_queries="labelled"), rng)
    assert not kernel.corrections.any()
    assert all(miss.value < 2 * miss.noise for miss in kernel.misses)


def test_it_recovers_least_squares(rng):
    assert_recovers(
        iccl.calibrate(iccl.least_squares(), **LAYOUT, num_prompts=4096),
        iccl.pooled_least_squares(),
        rng,
    )


def test_corrections_follow_an_error_that_is_not_quadratic():
    def mean_square(_, ys):
        return (ys**2).cumsum(axis=1) / 10 - ys**2 / 10

    kernel = iccl.calibrate(mean_square, **LAYOUT | {"num_tasks": 1}, num_prompts=4096)
    for weight in (0.6, 1.0, 1.3):
        found = kernel.generalization(iccl.linear_tasks(np.full((1, 3), weight), noise_std=0.3), 10)
        variance = 3 * weight**2 + 0.3**2
        assert_within_errors(
            found.total, found.standard_error, variance + (1 + 2 / 10) * variance**2
        )
    assert kernel.corrections[0, 0, 0] > 0


def test_a_learner_with_a_prior_mean_gets_a_warning():
    with pytest.warns(iccl.CalibrationWarning, match="fixed weights"):
        iccl.calibrate(lambda xs, _: xs.sum(axis=-1), **LAYOUT, num_prompts=2048)


def test_a_kernel_keeps_to_what_it_measured(kernel):
    ones = np.ones((3, 3))
    good = {"noise_std": 0.3}
    with pytest.raises(ValueError, match="norms"):
        kernel.generalization(iccl.linear_tasks(9 * ones, **good), 10)
    wrong = {
        "num_examples": (iccl.linear_tasks(ones, **good), 9),
        "noise_std": (iccl.linear_tasks(ones), 10),
        "covariance": (iccl.linear_tasks(ones, covariance=2 * np.eye(3), **good), 10),
        "3 tasks at d=3": (iccl.linear_tasks(ones[:2], **good), 10),
    }
    for cause, arguments in wrong.items():
        with pytest.raises(ValueError, match=cause):
            kernel.generalization(*arguments)
    assert np.isnan(jax.jit(kernel.generalization)(*wrong["num_examples"]).total).all()
    slope = jax.grad(lambda w: kernel.generalization(iccl.linear_tasks(w, **good), 10).total.sum())(
        ones
    )
    assert np.isfinite(slope).all()


def test_a_saved_kernel_plans_and_sweeps(kernel, tmp_path, rng, capsys):
    path = tmp_path / "kernel.json"
    weights = rng.normal(size=(3, 3))
    iccl.save_kernel(kernel, path)
    np.save(tmp_path / "w.npy", weights)
    assert (
        iccl_command("plan", f"--weights={tmp_path / 'w.npy'}", f"--predictor={path}", "--json")
        == 0
    )
    planned = json.loads(capsys.readouterr().out)
    swept = iccl.sweep(
        tmp_path / "out", iccl.SweepSettings(weights=str(tmp_path / "w.npy"), predictor=str(path))
    )
    totals = swept.generalization.sum(["degrees", "examples", "position"])
    assert planned["order"] == swept.task[int(totals.argmin("order"))].values.tolist()
    assert planned["cost"] == pytest.approx(
        iccl.best_order(iccl.linear_tasks(weights, noise_std=0.3), 10, predictor=kernel).cost,
        rel=1e-5,
    )
    assert "num_examples" in refusal(
        capsys, "sweep", f"--out={tmp_path / 'other'}", f"--predictor={path}", "--examples=9,10"
    )


@pytest.mark.long
@pytest.mark.optimized
def test_a_torch_model_is_evaluated_calibrated_and_planned_for(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(TORCH_MODEL)
    (tmp_path / "w.csv").write_text("1.0,1.0,1.0\n-1.0,-1.0,-1.0\n1.0,1.0,0.9\n")
    model = f"--model={tmp_path / 'mine.py'}:model"
    assert (
        iccl_command(
            "evaluate",
            model,
            "--dims=3",
            "--num_tasks=3",
            "--examples=4",
            "--num_prompts=64",
            "--calibrate",
            f"--out={tmp_path / 'out'}",
        )
        == 0
    )
    assert iccl.load_kernel(tmp_path / "out").num_examples == (4, 4, 4)
    capsys.readouterr()
    assert (
        iccl_command(
            "plan",
            model,
            f"--weights={tmp_path / 'w.csv'}",
            "--examples=4",
            "--prompts=256",
            "--json",
        )
        == 0
    )
    plan = json.loads(capsys.readouterr().out)
    assert plan["order"][1] != 1
    assert plan["measured"]["confirmed"]
    assert {sum(row["examples"]) for row in plan["measured"]["layouts"]} == {12}


def last_by_least_squares(xs, ys):
    return np.einsum("bd,bdp,bp->b", xs[:, -1], np.linalg.pinv(xs[:, :-1]), ys[:, :-1])


def test_a_numpy_function_of_the_last_query_equals_our_learner(rng):
    learners = {
        "ours": iccl.least_squares(),
        "theirs": iccl.external_learner(last_by_least_squares),
    }
    found = iccl.evaluate(
        learners, iccl.linear_tasks(rng.normal(size=(2, 3))), 7, num_prompts=32, num_probes=2
    ).by_task
    ours, theirs = (found.sel(learner=name).to_dataarray() for name in learners)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    shares = iccl.influence(learners["theirs"], dims=3, num_examples=8, num_prompts=256)
    assert_within_errors(shares.influence, shares.influence_se, 1 / 8)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda xs, ys: ys, "not causal"),
        (lambda xs, ys: ys * (np.arange(ys.shape[1]) == 1), "not causal"),
        (lambda xs, ys: ys @ np.ones(6), "any length"),
        (lambda xs, ys: xs[:, ::-1, 0], "not causal"),
        (lambda xs, ys: xs[::-1, :, 0], "other rows"),
        (lambda xs, ys: xs, "must return"),
        (lambda xs, ys: np.random.default_rng().normal(size=ys.shape), "dropout"),
    ],
)
def test_a_wrong_function_is_refused_on_first_use(function, cause):
    with pytest.raises(ValueError, match=cause):
        iccl.evaluate({"": iccl.external_learner(function)}, iccl.linear_tasks([[1.0]]), 4)


def test_resemblance_names_a_known_learner_or_none():
    tasks = iccl.prior_tasks(np.zeros((2, 3)))
    found = iccl.resemblance(iccl.gradient_descent(2, 0.45), tasks, 8, num_prompts=64)
    assert found.attrs["verdict"] == "gradient_descent_2"
    assert found.tuned_value.sel(learner="gradient_descent_2") == pytest.approx(0.45)
    assert (
        iccl.resemblance(lambda xs, _: xs[..., 0], tasks, 8, num_prompts=64).attrs["verdict"]
        == "none"
    )
