"""Whole runs against a scripted server on 127.0.0.1."""

import http.server
import json
import re
import threading

import pandas as pd
import pytest
from support import iccl_command, refusal

import iccl_jax as iccl


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers with the label of the last demonstration, and scores as vLLM's completions endpoint does."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        status = self.server.status(len(self.server.requests))
        labels = re.findall(r"Label:( \w+)\n", body["prompt"])
        choice = {"text": labels[-1] if labels else " <b>=1+1", "finish_reason": "stop"}
        if body.get("echo") and self.server.can_score:
            tokens = [*re.findall(r" ?\w{1,4}|\W", body["prompt"]), "\n"]
            choice["logprobs"] = {"tokens": tokens, "token_logprobs": [None, *(-1.0 for _ in tokens[1:])]}
        reply = {"choices": [choice]} if status == 200 else {"error": self.headers["Authorization"]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-of-this-test")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.status, running.can_score = [], lambda _: 200, True
        running.address = f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever).start()
        yield running
        running.shutdown()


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
