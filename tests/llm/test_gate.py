"""The gate: on simulated outcomes, and on whole runs of models whose behaviour is known."""

import json
import re
import shlex
import zlib

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.llm.verdicts import Evidence

pytestmark = pytest.mark.usefixtures("no_figures")
LIMIT = 0.05
OTHER = {"left": "right", "right": "left", "big": "small", "small": "big"}


def simulated(rng, queries, drops, accuracy=1.0, flips=0.0):
    """Each draw loses its own share of the queries, and `flips` change either way."""
    draw = np.arange(queries) % len(drops)
    luck = rng.random(queries)
    alone = luck < accuracy
    final = (luck < accuracy + flips) & (luck >= flips + drops[draw])
    shared = {"draw": draw, "majority_score": np.arange(queries) % 10 == 0}
    conditions = [
        shared | {"score": 1.0 * right, "outcome": 1 - right, "prompt": np.full(queries, prompt)}
        for prompt, right in enumerate((alone, final))
    ]
    return Evidence(*conditions, LIMIT)


# Each has the mean drop 0.1. The first is the worst case: one draw in ten loses the task
# altogether.
SPREADS = {
    "rare": lambda rng, draws: rng.binomial(1, 0.1, draws) * 1.0,
    "rare on top": lambda rng, draws: 0.04 + rng.binomial(1, 0.0625, draws) * 0.96,
    "half": lambda rng, draws: rng.binomial(1, 0.5, draws) * 0.2,
    "even": lambda rng, draws: np.full(draws, 0.1),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("draws", [2, 10, 50])
def test_a_drop_of_twice_the_limit_passes_under_once_in_a_hundred(rng, spread, draws):
    runs = 100
    passes = sum(
        simulated(rng, size, SPREADS[spread](rng, draws)).gate == "safe"
        for size in (100, 800) * (runs // 2)
    )
    assert passes <= stats.binom.ppf(0.999, runs, 0.01)


def test_the_draws_that_pass_would_have_met_a_ruinous_one(rng):
    """The worst case exactly: it passes only where no draw was one of the tenth that lose all."""
    passing = [
        draws for draws in range(2, 60) if simulated(rng, 400, np.zeros(draws)).gate == "safe"
    ]
    assert passing == [draws for draws in range(2, 60) if 0.9**draws < 0.01]


@pytest.mark.parametrize(
    ("drop", "flips", "gate"), [(0, 0, "safe"), (0, 0.02, "safe"), (0.15, 0.02, "hurt")]
)
def test_the_advised_size_mostly_settles_it(rng, drop, flips, gate):
    settled = []
    for _ in range(40):
        if needed := simulated(rng, 60, np.full(50, drop), 0.9, flips).needed:
            settled.append(
                simulated(
                    rng, min(needed.queries, 5000), np.full(needed.draws, drop), 0.9, flips
                ).gate
                == gate
            )
    assert np.mean(settled) > 0.5


def truth(prompt):
    return re.findall(r"Text: (\w+)", prompt)[-1]


def is_crowded(prompt):
    """Whether the first task is asked after the second."""
    return truth(prompt) in ("left", "right") and "Size" in prompt


def chance(prompt):
    return zlib.crc32(prompt.rpartition("Text:")[2].encode()) / 2**32


@pytest.fixture
def command(two_tasks, tmp_path):
    return [
        "llm",
        "--model=m",
        f"--tasks={two_tasks}",
        f"--out={tmp_path / 'out'}",
        "--examples=2",
        "--max_drop=0.05",
    ]


@pytest.mark.parametrize(
    ("rule", "status", "said"),
    [
        (truth, 0, "The gate passes"),
        (
            lambda p: OTHER[truth(p)] if is_crowded(p) and chance(p) < 0.4 else truth(p),
            3,
            "exceed 0.05 for Side.",
        ),
        (
            lambda p: OTHER[truth(p)] if is_crowded(p) and chance(p) < 0.06 else truth(p),
            4,
            "would do",
        ),
        (
            lambda p: "left" if truth(p) in ("left", "right") else truth(p),
            4,
            "no better than a constant answer",
        ),
        (lambda p: f"Not {OTHER[truth(p)]}. {truth(p)}", 4, "100 of 100 replies give no answer"),
        # Unread replies alone would hide a drop that is as large.
        (
            lambda p: truth(p) if chance(p) > 0.2 else OTHER[truth(p)] if is_crowded(p) else "Hm",
            4,
            "no answer",
        ),
        (lambda p: "Well, " * 9 + truth(p), 4, "raise --max_new_tokens"),
    ],
    ids=["right", "falls", "slips", "constant", "negates", "mumbles", "rambles"],
)
def test_it_passes_only_what_is_shown_to_be_safe(use_model, command, capsys, rule, status, said):
    use_model(rule)
    assert iccl_command(*command, "--scoring=generation", "--queries=100") == status
    assert said in capsys.readouterr().out


def test_free_text_that_is_never_right_cannot_pass(use_model, two_tasks, tmp_path):
    use_model(lambda _: "something")
    two_tasks.write_text(two_tasks.read_text().replace("train =", 'metric = "exact"\ntrain ='))
    settings = iccl.LLMSettings(
        model="m", tasks=two_tasks, examples=(1,), queries=100, max_drop=0.05
    )
    result = iccl.evaluate_llm(tmp_path / "out", settings)
    assert (result.gate, result.fails_gate) == ("cannot_tell", True)
    assert {one.verdict for one in result.verdicts} == {"no_better_than_baseline"}


def test_a_label_must_beat_every_label_in_the_prompt(use_model, command, tmp_path):
    """This model would always say "big", which is in the first task's prompt only
    after the second.
    """
    sent = use_model(lambda p: [" big"] * (truth(p) in ("left", "right")) + [f" {truth(p)}"])
    assert iccl_command(*command, "--queries=100") == 3
    side = (
        pd.read_csv(tmp_path / "out" / "summary.csv").set_index(["task", "condition"]).loc["Side"]
    )
    assert side.loc[["alone", "final"], ["value", "among_all", "among_own"]].values.tolist() == [
        [1, 1, 1],
        [0, 0, 1],
    ]
    assert (
        "<td>its own labels</td><td>1.000</td><td>1.000</td>"
        in (tmp_path / "out" / "index.html").read_text()
    )
    sent.clear()
    assert iccl_command(*command, "--queries=100", "--rank_among=own") == 0
    assert not sent


def test_a_tie_is_not_right(use_model, two_tasks, tmp_path):
    use_model(lambda _: [])
    result = iccl.evaluate_llm(
        tmp_path / "out", iccl.LLMSettings(model="m", tasks=two_tasks, examples=(1,), queries=4)
    )
    assert result.outcomes.score.max() == 0


def test_the_printed_command_asks_only_what_is_new_and_settles_it(
    use_model, command, tmp_path, capsys
):
    sent = use_model(truth)
    assert iccl_command(*command, "--scoring=generation", "--queries=20") == 4
    before = set(sent)
    sent.clear()
    assert (
        iccl_command(
            *shlex.split(re.search(r"^  iccl (.*)", capsys.readouterr().out, re.MULTILINE)[1])
        )
        == 0
    )
    lines = (tmp_path / "out" / "predictions.jsonl").read_text().splitlines()
    assert sorted(sent) == sorted({json.loads(line)["prompt"] for line in lines} - before)
    assert not (tmp_path / "out" / "unused_predictions.jsonl").exists()


def test_an_edit_asks_only_its_prompts_and_shows_each_tasks_change(use_model, two_tasks, tmp_path):
    sent = use_model(
        lambda p: (
            OTHER[truth(p)] if "Guess." in p and is_crowded(p) and chance(p) < 0.5 else truth(p)
        )
    )
    settings = iccl.LLMSettings(
        model="m", tasks=two_tasks, examples=(2,), queries=30, scoring="generation"
    )
    original = two_tasks.read_text()
    assert iccl.evaluate_llm(tmp_path / "out", settings).changes.empty
    sent.clear()
    two_tasks.write_text(original + 'instruction = "Guess."')
    changes = iccl.evaluate_llm(tmp_path / "out", settings).changes.set_index(["task", "condition"])
    assert len(sent) == 4 * 30
    assert all("Guess." in prompt for prompt in sent)
    lost = sum(is_crowded(prompt) and chance(prompt) < 0.5 for prompt in sent)
    assert changes.value.tolist() == pytest.approx([0, -lost / 30, 0, 0])
    assert changes.high["Side", "final"] < 0 == changes.high["Side", "alone"]
    assert "Since the last run" in (tmp_path / "out" / "index.html").read_text()
    sent.clear()
    two_tasks.write_text(original)
    assert iccl.evaluate_llm(tmp_path / "out", settings).changes.value.max() == pytest.approx(
        lost / 30
    )
    assert not sent


def test_more_new_tokens_ask_again_only_what_was_cut_off(use_model, command):
    sent = use_model(lambda p: "Well, " * 9 * (truth(p) == "big") + truth(p))
    command += ["--scoring=generation", "--queries=4"]
    iccl_command(*command)
    cut_off = {prompt for prompt in sent if truth(prompt) == "big"}
    sent.clear()
    iccl_command(*command, "--max_new_tokens=99")
    assert set(sent) == cut_off


def test_a_failed_rerun_leaves_no_old_result_beside_its_manifest(
    use_model, command, tmp_path, capsys
):
    out = tmp_path / "out"
    use_model(truth)
    iccl_command(*command, "--scoring=generation", "--queries=4")
    page = (out / "index.html").read_text()
    use_model(lambda _: "")
    for _ in range(2):
        refusal(capsys, *command, "--scoring=generation", "--queries=8")
    assert {path.name for path in out.glob("[!.]*")} == {
        "manifest.json",
        "predictions.jsonl",
        "previous",
    }
    assert (out / "previous" / "index.html").read_text() == page
    assert json.loads((out / "previous" / "manifest.json").read_text())["settings"]["queries"] == 4
