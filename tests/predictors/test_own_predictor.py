"""A user's predictor goes wherever ours go."""

import dataclasses
import itertools
import json
import runpy

import numpy as np
import pytest
from support import iccl_command, refusal

import iccl_jax as iccl

SOURCE = """
import dataclasses
import jax.numpy as jnp
import iccl_jax as iccl

class Jumps:
    '''Each task costs its squared distance from the task before it, over its examples.'''
    past_queries = "labelled"

    def generalization(self, tasks, num_examples):
        steps = jnp.diff(tasks.linear_part(), axis=0, prepend=0)
        return iccl.Estimate(jnp.sum(steps**2, axis=1) / jnp.asarray(num_examples))

    def final_error(self, tasks, num_examples):
        weights = tasks.linear_part()
        return iccl.Estimate(jnp.sum((weights - weights[-1]) ** 2, axis=1))

class Subclass(Jumps, iccl.Predictor):
    pass

@iccl.pytree
@dataclasses.dataclass(frozen=True)
class Traced(Subclass):
    unused: float = 1.0

duck, subclass, traced = Jumps(), Subclass(), Traced()
"""
WEIGHTS = np.array([[3.0, 0.5], [1.0, 0.25], [4.0, -0.5], [2.25, 0.0]])
ORDERS = np.array(list(itertools.permutations(range(4))))
COSTS = np.sum(np.diff(WEIGHTS[ORDERS], axis=1, prepend=0) ** 2, axis=2) / 5


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SOURCE)
    np.save("w.npy", WEIGHTS)
    return tmp_path


@pytest.mark.parametrize("name", ["duck", "subclass", "traced"])
def test_through_the_sweep_the_planner_and_the_command(folder, name, capsys):
    predictor = runpy.run_path("mine.py")[name]
    best = COSTS.sum(axis=1).argmin()
    swept = iccl.sweep(
        "out",
        iccl.SweepSettings(weights="w.npy", examples=(5,), predictor=predictor, summary=False),
    )
    np.testing.assert_allclose(swept.generalization.squeeze(), COSTS, rtol=1e-5)
    assert "forgetting" not in swept

    plan = iccl.best_order(iccl.linear_tasks(WEIGHTS), 5, predictor=predictor)
    assert (plan.order.tolist(), plan.exact) == (ORDERS[best].tolist(), True)

    assert (
        iccl_command(
            "plan", "--weights=w.npy", "--examples=5", f"--predictor=mine.py:{name}", "--json"
        )
        == 0
    )
    printed = json.loads(capsys.readouterr().out)
    assert (printed["order"], printed["cost"]) == (
        ORDERS[best].tolist(),
        pytest.approx(COSTS[best].sum()),
    )


def test_what_it_lacks_is_refused_by_name(folder, capsys):
    flags = ["plan", "--weights=w.npy", "--predictor=mine.py:subclass"]
    assert "forgetting" in refusal(capsys, *flags, "--objective=forgetting")
    assert "--decay" in refusal(capsys, *flags, "--decay=0.5")
    assert "defines no other" in refusal(capsys, *flags, "--predictor=mine.py:other")


def test_a_predictors_nan_is_not_stored(folder):
    @dataclasses.dataclass(frozen=True)
    class Broken(iccl.Predictor):
        past_queries = "zero"

        def generalization(self, tasks, num_examples):
            return iccl.Estimate(tasks.noise_std / tasks.noise_std)

        final_error = generalization

    with pytest.raises(iccl.InputError, match="is nan"):
        iccl.sweep("out", iccl.SweepSettings(num_tasks=2, examples=(5,), predictor=Broken()))
    assert not (folder / "out" / "sweep.zarr").exists()


class Scaled:
    gain = 2.0
    window = 2

    def generalization(self, tasks, num_examples):
        return iccl.Estimate(
            (self.gain - 3) ** 2 + 0 * tasks.noise_std + len(range(int(self.window)))
        )

    final_error = generalization


def test_any_numeric_field_can_be_swept_and_tuned(folder):
    settings = iccl.SweepSettings(num_tasks=2, degrees=(0,), examples=(5,), predictor=Scaled())
    swept = iccl.sweep("out", dataclasses.replace(settings, grid={"gain": (1, 3, 6)}))
    assert swept.generalization.isel(order=0, position=0).values.ravel().tolist() == [6, 2, 11]
    best = iccl.best_values(iccl.linear_tasks(WEIGHTS), 5, predictor=Scaled(), fields=["gain"])
    assert best.values["gain"] == pytest.approx(3, abs=0.01)
    for name, cause in [
        ("gian", "It has gain, window"),
        ("window", "needs its value"),
        ("decay", "of every sweep"),
    ]:
        with pytest.raises(iccl.InputError, match=cause):
            iccl.sweep("other", dataclasses.replace(settings, grid={name: (1, 2)}))
