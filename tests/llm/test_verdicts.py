"""Verdicts, the gate, intervals, comparisons and Task Haystack, on models whose
behaviour is known.
"""

import json
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats
from support import iccl_command, write_haystack

import iccl_jax as iccl
from iccl_jax._src.base import statistics

pytestmark = pytest.mark.usefixtures("no_figures")


def truth(prompt):
    return " even" if int(re.findall(r"\d+", prompt)[-1]) % 2 == 0 else " odd"


def forgetful(prompt):
    """Right, except on the first task once the second is in the prompt."""
    is_lost = "Task 2" in prompt and "first" in prompt.rpartition("---\n")[2]
    return {" even": " odd", " odd": " even"}[truth(prompt)] if is_lost else truth(prompt)


@pytest.fixture
def run(server, tmp_path):
    sizes = {"first": 12, "second": 120}
    for name, rows in sizes.items():
        lines = (f"{name} {n},{'odd' if n % 2 else 'even'}\n" for n in range(rows))
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(lines))
    (tmp_path / "t.toml").write_text(
        "".join(f'[[task]]\nname = "{n}"\ntrain = "{n}.csv"\n' for n in sizes)
    )
    flags = [
        f"--server={server.address}",
        f"--tasks={tmp_path / 't.toml'}",
        f"--out={tmp_path / 'out'}",
        "--model=m",
    ]
    return lambda *more: iccl_command("llm", *flags, "--examples=2", "--scoring=generation", *more)


def test_a_fall_gets_a_verdict_and_fails_the_gate(run, server, tmp_path, capsys):
    server.answer = forgetful
    assert run() == 0
    page = (tmp_path / "out" / "index.html").read_text()
    assert (
        page.index("first is hurt")
        < page.index("second is not hurt by more than 0.1")
        < page.index("<h2")
    )
    assert "<td>second</td><td>1.00</td><td>(1.00)</td><td>1.00</td>" in page
    assert "<td>even</td><td>3</td><td>0</td><td>3</td><td>odd (3)</td>" in page
    assert run("--max_drop=0.05") == 3
    assert "The gate fails" in capsys.readouterr().out
    summary = pd.read_csv(tmp_path / "out" / "summary.csv").set_index(["task", "condition"])
    assert summary.queries.groupby("task").max().to_dict() == {"first": 6, "second": 60}
    assert summary.loc["first", "in_sequence minus alone"][["value", "low", "high"]].tolist() == [
        0,
        0,
        0,
    ]
    assert summary.loc["second", "final"][["majority", "balanced"]].tolist() == [0.5, 1]


def test_long_names_stay_within_their_panels(use_model, two_tasks, tmp_path):
    use_model(truth)
    name = (
        "Whether a customer's message asks for a refund, or for something else, in the shop's "
        "northern branches"
    )
    two_tasks.write_text(
        "".join(f'[[task]]\nname = "{name} {n}"\ntrain = "Side.csv"\n' for n in range(4))
    )
    iccl.evaluate_llm(
        tmp_path / "out",
        iccl.LLMSettings(
            model="m", tasks=two_tasks, examples=(1,), queries=2, scoring="generation"
        ),
    )
    figure = iccl.draw(xr.load_dataset(tmp_path / "out" / "outcomes.nc"))
    figure.draw_without_rendering()
    edges = [edge for panel in figure.axes for edge in panel.title.get_window_extent().intervalx]
    assert np.all(np.diff([0, *edges, figure.bbox.width]) > 0)
    assert [panel.get_title()[-1] for panel in figure.axes] == list("0123")


def test_models_are_compared_on_the_same_prompts(run, server, tmp_path):
    server.answer = lambda prompt: (forgetful if server.requests[-1]["model"] == "b" else truth)(
        prompt
    )
    assert run("--model=a,b", "--queries=6", "--concurrency=1", "--max_drop=0.05") == 3
    prompts = [
        {body["prompt"] for body in server.requests if body["model"] == name} for name in "ab"
    ]
    assert prompts[0] == prompts[1]
    gaps = pd.read_csv(tmp_path / "out" / "summary.csv").query(
        "quantity == 'model_difference' and task == 'first'"
    )
    assert gaps.value.tolist() == [0, 0, -1, -1]
    assert "b minus a" in (tmp_path / "out" / "index.html").read_text()


@pytest.mark.parametrize("spread", [0, 0.1, 0.25])
def test_intervals_cover_the_truth_and_are_no_wider_than_they_must_be(rng, spread):
    draws = np.arange(200) % 10
    runs = 400
    for bounds, expected in (((0, 1), 0.7), ((-1, 1), 0.1)):
        found = []
        for _ in range(runs):
            luck = rng.uniform(size=200)
            rates = np.array([[0.7], [0.6]]) + rng.uniform(-spread, spread, (2, 10))
            alone, final = 1.0 * (luck < rates[:, draws])
            found.append(statistics.grouped_interval(alone + bounds[0] * final, draws, bounds))
        values, lows, highs = np.transpose(found)
        assert np.mean((lows <= expected) & (expected <= highs)) > 0.95 - 3 * np.sqrt(
            0.95 * 0.05 / runs
        )
        assert np.mean(highs - lows) < 1.5 * 2 * 1.96 * values.std()


def test_task_haystack_follows_its_protocol(server, tmp_path, rng):
    def answer(prompt):
        """Guesses on `b`. On `a` it errs at random, and more often after the other task."""
        rate = (
            0.5 if "b " in prompt.rpartition("Number: ")[2] else 0.4 if "Sort b" in prompt else 0.05
        )
        return (
            truth(prompt)
            if rng.uniform() > rate
            else {" even": " odd", " odd": " even"}[truth(prompt)]
        )

    server.answer = answer
    folder = write_haystack(tmp_path / "tasks", queries=20)
    settings = iccl.LLMSettings(
        server=server.address, tasks=folder, examples=(1,), scoring="generation"
    )
    result = iccl.evaluate_llm(tmp_path / "out", settings, iccl.LLMRuntime(concurrency=1))
    lines = pd.DataFrame(
        map(json.loads, (tmp_path / "out" / "predictions.jsonl").read_text().splitlines())
    )
    block = "Sort {0}.\nNumber: {0} 110\nKind: even\nNumber: {0} 111\nKind: odd\n".format
    assert block("a") + "Number: a 3\nKind:" in set(lines.prompt)
    assert f"{block('b')}\n{block('a')}\nSort b.\nNumber: b 3\nKind:" in set(lines.prompt)
    by_draw = (
        lines.assign(order=lines.order.map(lambda o: ",".join(map(str, o or ()))))
        .groupby(["task", "order", "draw"])
        .score.mean()
    )
    for cell in result.summary.itertuples():
        test = stats.ttest_rel(by_draw[cell.task, cell.order], by_draw[cell.task, ""])
        assert cell.passes == (not (test.statistic < 0 and test.pvalue < 0.05))
    assert result.summary.query("task == 'a'").passes.tolist() == [False, False]
    assert "is 0%: 0 of 2 cells, over 1 of 2 tasks" in result.headlines[0]
    assert "leaves out the 1 at chance even alone: b." in result.headlines[0]
