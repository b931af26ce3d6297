import itertools
import json

import jax
import numpy as np
import pytest
from support import iccl_command, random_covariance, refusal

import iccl_jax as iccl

LAYER = iccl.one_layer(train_length=12)


@pytest.fixture
def tasks(rng):
    return iccl.linear_tasks(
        rng.normal(size=(5, 3)), covariance=random_covariance(rng, 3), noise_std=rng.uniform(size=5)
    )


def every_cost(predictor, objective, tasks, counts, orders):
    def cost(order):
        return getattr(predictor, objective)(
            tasks[order], jax.numpy.asarray(counts)[order]
        ).total.sum()

    return jax.jit(jax.vmap(cost))(np.array(list(orders)))


@pytest.mark.parametrize(
    ("predictor", "objective"),
    [
        (LAYER, "generalization"),
        (LAYER, "forgetting"),
        (iccl.one_layer(train_length=12, past_queries="labelled"), "forgetting"),
        (iccl.one_layer(train_length=12, past_queries="dropped"), "generalization"),
        (iccl.one_layer(train_length=12, decay=0.8), "final_error"),
        (iccl.pooled_least_squares(past_queries="zero"), "generalization"),
    ],
)
def test_the_best_order_against_brute_force(tasks, predictor, objective):
    counts = [3, 9, 4, 20, 6]
    plan = iccl.best_order(tasks, counts, predictor=predictor, objective=objective)
    costs = every_cost(
        predictor, objective, tasks, counts, [plan.order, *itertools.permutations(range(5))]
    )
    assert plan.exact
    np.testing.assert_allclose([costs[0], costs.min()], plan.cost, rtol=1e-5)


@pytest.mark.parametrize("objective", ["generalization", "forgetting"])
@pytest.mark.parametrize("past_queries", ["zero", "labelled", "dropped"])
def test_a_placement_is_priced_as_the_closed_form_does(tasks, objective, past_queries):
    layer = iccl.one_layer(train_length=12, past_queries=past_queries)
    counts = [3, 9, 4, 20, 6]
    costs = layer.placement_cost(objective, tasks, np.array(counts))(
        jax.numpy.tri(5, k=-1), jax.numpy.eye(5)
    )
    np.testing.assert_allclose(costs, getattr(layer, objective)(tasks, counts).total, rtol=1e-4)


def test_the_local_search_says_so_and_comes_near_the_exact_search(rng):
    tasks = iccl.linear_tasks(rng.normal(size=(10, 4)))
    exact, searched = (
        iccl.best_order(tasks, 9, predictor=iccl.one_layer(train_length=12, decay=g))
        for g in (1, 1 - 1e-7)
    )
    assert exact.exact
    assert not searched.exact
    assert exact.cost * 0.9999 <= searched.cost <= exact.cost * 1.01


@pytest.mark.parametrize("enumerated", [200_000, 0])
@pytest.mark.parametrize(
    ("predictor", "objective"),
    [(LAYER, "final_error"), (iccl.pooled_least_squares(), "generalization")],
)
def test_the_best_split_against_exhaustive_search(
    rng, monkeypatch, predictor, objective, enumerated
):
    monkeypatch.setattr("iccl_jax._src.planning.budget._MAX_ENUMERATED", enumerated)
    tasks = iccl.linear_tasks(rng.normal(size=(3, 3)), noise_std=[1, 0.2, 0.5])
    splits = np.array([row for row in itertools.product(range(1, 25), repeat=3) if sum(row) == 24])
    costs = jax.jit(
        jax.vmap(lambda counts: getattr(predictor, objective)(tasks, counts).total.sum())
    )(splits)
    found = iccl.best_split(tasks, 24, predictor=predictor, objective=objective, at_least=1)
    assert (found.num_examples.sum(), found.exact) == (24, bool(enumerated))
    np.testing.assert_allclose(found.cost, costs.min(), rtol=1e-5)


def test_the_best_decay_against_a_grid(tasks):
    grid = np.linspace(0.01, 1, 2000)
    costs = jax.jit(
        jax.vmap(
            lambda decay: iccl.generalization(tasks, 15, train_length=12, decay=decay).total.sum()
        )
    )(grid)
    found = iccl.best_values(tasks, 15, fields=["decay"], predictor=LAYER)
    np.testing.assert_allclose(
        [found.values["decay"], found.cost], [grid[costs.argmin()], costs.min()], rtol=2e-3
    )
    with pytest.raises(ValueError, match="never forgets"):
        iccl.best_values(tasks, 15, fields=["decay"], predictor=LAYER, objective="forgetting")


def test_leaving_out_the_only_other_task_is_the_transfer():
    tasks = iccl.linear_tasks([[1.0, 0.2], [1.0, 0.0]])
    expected = [[0, 0], [LAYER.transfer(tasks, 3).total[1], 0]]
    np.testing.assert_allclose(iccl.leave_one_out(tasks, 3, predictor=LAYER), expected, atol=1e-6)


def test_the_command(tmp_path, capsys):
    path = tmp_path / "tasks.csv"
    path.write_text("task,a,b\nup,1.0,0.5\ndown,-1.0,0.2\nup again,0.9,0.4\n")
    flags = ["plan", f"--weights={path}", "--examples=9,5,7", "--train_length=12"]
    assert iccl_command(*flags, "--json") == 0
    out, err = capsys.readouterr()
    expected = iccl.best_order(
        iccl.linear_tasks([[1, 0.5], [-1, 0.2], [0.9, 0.4]]), [9, 5, 7], predictor=LAYER
    )
    assert json.loads(out)["order"] == expected.order.tolist()
    assert json.loads(out)["cost"] == pytest.approx(expected.cost, rel=1e-5)
    assert "3 tasks of 2 weights" in err
    assert iccl_command(*flags, "--budget=21", "--tune=decay", "--leave_one_out") == 0
    text = capsys.readouterr().out
    assert all(
        part in text
        for part in ("up again", "Worst", "very end", "Best split", "Best values", "hurts")
    )
    least_squares = ["plan", f"--weights={path}", "--predictor=least_squares"]
    assert "nearest number of examples that works is 2" in refusal(
        capsys, *least_squares, "--examples=1"
    )
    assert "--decay is no numeric field" in refusal(capsys, *least_squares, "--decay=0.9")
    assert "Only one_layer" in refusal(capsys, *least_squares, "--objective=forgetting")
