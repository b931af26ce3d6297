"""`iccl prompt`, on models whose behaviour is known."""

import contextlib
import json
import re
import shutil
import zlib

import numpy as np
import pytest
from scipy import stats
from support import iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.llm.data.template import Message
from iccl_jax._src.llm.prompting import page
from iccl_jax._src.llm.prompting.objective import Objective
from iccl_jax._src.llm.prompting.setup import search_setup


def truth(prompt):
    return " even" if int(re.findall(r"\d+", prompt)[-1]) % 2 == 0 else " odd"


def right_if(prompt, is_right):
    return truth(prompt) if is_right else {" even": " odd", " odd": " even"}[truth(prompt)]


def chance(prompt):
    return zlib.crc32(prompt[::-1].encode()) * 2654435761 % 2**32 / 2**32


def harmed_by_c(prompt):
    """It fails on the task a whenever examples of c follow those of a."""
    *shown, asked = re.findall(r"Text: (\w)", prompt)
    return right_if(prompt, not (asked == "a" and "c" in shown[shown.index("a") :]))


@pytest.fixture
def tasks(tmp_path):
    for name in "abc":
        lines = (f"{name} {{{n}}},{'odd' if n % 2 else 'even'}\n" for n in range(90))
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(lines))
    entries = (
        f'[[task]]\nname = "{{{n}}}"\ntrain = "{n}.csv"\ntext = "text"\nlabel = "label"\n'
        for n in "abc"
    )
    (tmp_path / "tasks.toml").write_text("".join(entries))
    return tmp_path / "tasks.toml"


@pytest.fixture
def scripted(use_model, monkeypatch, tasks, tmp_path):
    """Runs a search whose model is a function in this process.

    Returns the result, and the prompts that were sent.
    """

    def run(rule, out="out", draws_page=True, **settings):
        sent = use_model(rule)
        if not draws_page:
            monkeypatch.setattr(page, "write", lambda *_: None)
        chosen = {
            "tasks": tasks,
            "model": "scripted",
            "scoring": "generation",
            "budget_tokens": 200,
        }
        return iccl.best_prompt(tmp_path / out, iccl.PromptSettings(**chosen | settings)), sent

    return run


@pytest.mark.parametrize("objective", ["mean", "worst"])
def test_it_finds_the_harm_and_exports_what_it_measured(scripted, tmp_path, objective):
    result, sent = scripted(harmed_by_c, objective=objective, draws_page=objective == "mean")
    saved = json.loads((tmp_path / "out" / "prompt.json").read_text())
    assert result.shows_gain
    assert result.gain.value == pytest.approx(1 / 3 if objective == "mean" else 1)
    assert saved["order"].index("{c}") < saved["order"].index("{a}")
    assert saved["tokens"] <= saved["budget_tokens"] == 200
    assert (saved["model"], saved["labels"]["{a}"]) == ("scripted", ["even", "odd"])
    assert result.dataset.interference.sel(task="{a}", follower="{c}", part="high") < 0
    assert abs(result.dataset.interference.sel(task="{a}", follower="{b}", part="value")) < 1e-9
    shown = set(re.findall(r"Text: (a \S+)", saved["prefix"]))
    asked = {
        text
        for n in range(90)
        if saved["prefix"] + saved["queries"]["{a}"].format(text=(text := f"a {{{n}}}")) in sent
    }
    assert len(asked) == 60
    assert not asked & shown
    assert scripted(harmed_by_c, objective=objective, draws_page=False)[1] == []


def test_one_example_a_task_is_never_called_interleaved(tasks):
    writer = search_setup(
        iccl.PromptSettings(tasks=tasks, server="http://127.0.0.1:1/v1", budget_tokens=200)
    ).writer
    layout = writer.plain._replace(is_interleaved=True)
    least = writer.tokens(writer.plain._replace(counts=(1, 1, 1)))
    assert not writer.filled(layout, [1, 1, 1], least).is_interleaved
    assert writer.filled(layout, [1, 1, 1]).is_interleaved


def test_a_failed_rerun_leaves_no_old_prompt(scripted, tmp_path):
    first, _ = scripted(harmed_by_c, draws_page=False, queries=4)
    with pytest.raises(ValueError, match="is empty"):
        scripted(lambda _: "", queries=4, budget_tokens=150)
    assert not (tmp_path / "out" / "prompt.json").exists()
    assert json.loads((tmp_path / "out" / "previous" / "prompt.json").read_text()) == first.prompt


def test_a_task_without_examples_is_refused(tasks, capsys):
    tasks.write_text(tasks.read_text() + "examples = 0\n")
    flags = [
        f"--tasks={tasks}",
        "--server=http://127.0.0.1:1/v1",
        "--budget_tokens=200",
        "--dry_run",
    ]
    assert "{c} has examples = 0" in refusal(capsys, "prompt", *flags)


@pytest.mark.slow
@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_a_local_chat_exports_messages_that_give_the_measured_text(
    tiny_language_model, tasks, tmp_path, content
):
    folder = shutil.copytree(tiny_language_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        f"{{% for m in messages %}}<{{{{ {content} }}}}>{{% endfor %}}"
    )
    tasks.write_text('[prompt]\nexample = "Q: {text}\\nA:\\n{label}"\n' + tasks.read_text())
    found = search_setup(
        iccl.PromptSettings(model=folder, tasks=tasks, chat_template=True, budget_tokens=300)
    )
    writer = found.writer
    query = found.searching[0][0]
    prompt = writer.exported(writer.plain)
    message = Message(
        "user", prompt.messages[-1].content + prompt.chat_queries[0].format(text=query.text)
    )
    assert writer.text(prompt, 0, query) == writer.experiment.model.format.prompt([message])


def test_the_search_never_sees_a_held_out_query(scripted):
    _, sent = scripted(harmed_by_c, draws_page=False, queries=20)
    prefixes = {}
    for prompt in sent:
        prefix, _, query = prompt.rpartition("--- Task")
        prefixes.setdefault(query.partition("Text:")[2], set()).add(prefix)
    queries = [prompt.rpartition("Text:")[2] for prompt in sent]
    searched = set(list(prefixes)[:30])
    first_held_out = next(index for index, query in enumerate(queries) if query not in searched)
    assert len(prefixes) == 60
    assert not searched & set(queries[first_held_out:])


@pytest.mark.slow
def test_a_model_that_no_prompt_helps_gets_no_more_gains_than_the_level_allows(scripted):
    def by_hash(prompt):
        return right_if(prompt, chance(prompt) < 0.6)

    runs = [
        scripted(by_hash, f"run{seed}", False, seed=seed, search_tokens=150_000, budget_tokens=120)[
            0
        ]
        for seed in range(40)
    ]
    assert sum(run.shows_gain for run in runs) <= stats.binom.ppf(0.999, 40, 0.00135)
    assert sum(run.gain.low > 0 for run in runs) <= stats.binom.ppf(0.999, 40, 0.025)
    assert abs(np.mean([run.gain.value for run in runs])) < 4 * stats.sem(
        [run.gain.value for run in runs]
    )


@pytest.mark.parametrize("weights", [np.array([0.7, 0.2, 0.1]), None])
def test_the_interval_covers_the_true_gain(rng, weights):
    objective = Objective(weights)
    new = np.array([0.5, 0.55, 0.9])
    old = np.array([0.6, 0.4, 0.45])
    covered = 0
    for _ in range(200):
        scores = (
            [1.0 * (rng.random(size) < own) for own, size in zip(rates, (20, 40, 30), strict=True)]
            for rates in (new, old)
        )
        _, low, high = objective.gain(*scores, (0, 1))
        covered += low <= objective(new) - objective(old) <= high
    assert covered >= stats.binom.ppf(0.001, 200, 0.95)


def test_a_chat_server_within_a_bound(no_figures, server, tasks, tmp_path, capsys):
    server.answer = truth
    flags = [
        "prompt",
        f"--server={server.address}",
        f"--tasks={tasks}",
        "--scoring=generation",
        "--chat_template",
        f"--out={tmp_path / 'out'}",
    ]
    least = re.search(r"--budget_tokens=(\d+)", refusal(capsys, *flags, "--budget_tokens=20"))[1]
    flags.append(f"--budget_tokens={least}")
    assert "--search_tokens=" in refusal(capsys, *flags, "--search_tokens=10")
    assert iccl_command(*flags, "--dry_run") == 0
    assert not server.requests
    assert iccl_command(*flags, "--search_tokens=25000") == 0
    assert "No gain" in capsys.readouterr().out
    chats = [request["messages"] for request in server.requests]
    assert sum(len(chat[-1]["content"]) / 3 for chat in chats) <= 25000
    saved = json.loads((tmp_path / "out" / "prompt.json").read_text())
    assert set(saved["examples"].values()) == {1}
    endings = (saved["chat_queries"]["{b}"].format(text=f"b {{{n}}}") for n in range(90))
    assert any(
        [{"role": "user", "content": saved["messages"][0]["content"] + ending}] in chats
        for ending in endings
    )
    with contextlib.chdir(tmp_path / "out"):
        exec(page.usage(saved), used := {})
    assert used["messages"][-1]["content"].endswith("Text: ...\nLabel:")


@pytest.mark.slow
def test_a_local_model_on_free_text(no_figures, tiny_language_model, tmp_path):
    settings = {
        "tasks": "iccl:words",
        "budget_tokens": 220,
        "queries": 4,
        "max_new_tokens": 1,
        "search_tokens": 40_000,
    }
    result = iccl.best_prompt(tmp_path, iccl.PromptSettings(model=tiny_language_model, **settings))
    assert result.prompt["tokens"] == len(result.prompt["prefix"].encode()) <= 220
    records = [
        json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()
    ]
    assert {record["scoring"] for record in records} == {"probability", "generation"}
