"""Whole runs against a scripted server on 127.0.0.1."""

import json
import re

import pandas as pd
from support import iccl_command, refusal

import iccl_jax as iccl


def flags(server, folder, *more):
    return ["llm", f"--server={server.address}", "--model=m", f"--out={folder}", "--examples=0,2", "--queries=6", *more]


def lines(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def test_a_failure_is_no_answer_and_the_run_resumes_past_a_torn_line(server, tmp_path, capsys):
    command = flags(server, tmp_path, "--scoring=generation", "--retries=1", "--concurrency=1")
    server.status = lambda count: 429 if count == 2 else 200 if count <= 12 else 500
    assert "secret" not in refusal(capsys, *command)
    known = {line["prompt"] for line in lines(tmp_path)}
    assert len(known) >= 10
    with (tmp_path / "predictions.jsonl").open("a") as file:
        file.write('{"task": "Rev')
    assert "seed was 0" in refusal(capsys, *command, "--seed=1")
    server.status, server.requests = lambda _: 200, []
    assert iccl_command(*command) == 0
    assert len(known & {request["prompt"] for request in server.requests}) == 0
    assert len(lines(tmp_path)) == 2 * 3 * 2 * 6
    summary = pd.read_csv(tmp_path / "summary.csv").set_index(["task", "examples", "condition"]).loc["Review Sentiment"]
    assert (summary.other_task[2, "final"], summary.unparsed[0, "alone"], summary.constant_draws[2, "alone"]) == (
        6,
        6,
        3,
    )
    assert "&lt;b&gt;=1+1" in (tmp_path / "index.html").read_text()
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_whole_labels_are_scored_or_the_server_is_said_to_be_unable(server, tmp_path, capsys):
    server.can_score = False
    assert "cannot score labels" in refusal(capsys, *flags(server, tmp_path))
    server.can_score = True
    assert iccl_command(*flags(server, tmp_path, "--queries=3")) == 0
    assert lines(tmp_path)[0]["scores"] == dict.fromkeys(
        [" Negative", " Positive", " Cooking", " Travel", " Money"], -2
    )


def test_the_best_order_is_confirmed_on_fresh_queries(server, tmp_path):
    settings = iccl.LLMSettings(server=server.address, examples=(2,), queries=6, scoring="generation", orders="all")
    result = iccl.evaluate_llm(tmp_path, settings)
    texts = {
        name: {line["text"] for line in lines(tmp_path) if line["condition"] == name}
        for name in ("ordered", "confirmation")
    }
    assert len(texts["confirmation"] - texts["ordered"]) == 12
    prompt = (tmp_path / "best_prompt_0.txt").read_text()
    assert f"--- Task 1: {['Review', 'Message'][result.best_order[0]]}" in prompt
    assert any(line["prompt"] == prompt.replace("{text}", line["text"]) for line in lines(tmp_path))


def test_a_dry_run_counts_the_requests_and_sends_none(server, tmp_path, capsys):
    command = flags(server, tmp_path / "out", "--scoring=generation", "--controls=no_header")
    assert iccl_command(*command, "--dry_run") == 0
    assert not server.requests
    assert not (tmp_path / "out").exists()
    promised = re.search(r"make (\d+) requests", capsys.readouterr().out)[1]
    assert iccl_command(*command) == 0
    assert len(server.requests) == int(promised)
