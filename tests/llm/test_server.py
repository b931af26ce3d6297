"""Whole runs against a scripted server on 127.0.0.1."""

import json
import re
import shutil
import threading
from pathlib import Path

import pandas as pd
import pytest
from support import ROOT, iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.llm.backends.registry import language_model
from iccl_jax._src.llm.replies import Stops

pytestmark = pytest.mark.usefixtures("no_figures")


def flags(server, folder, *more):
    return [
        "llm",
        f"--server={server.address}",
        "--model=m",
        f"--out={folder}",
        "--examples=0,2",
        "--queries=6",
        "--draws=3",
        *more,
    ]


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
    assert "model was 'm'" in refusal(capsys, *command, "--model=other")
    server.status = lambda _: 200
    server.requests = []
    assert iccl_command(*command) == 0
    assert len(known & {request["prompt"] for request in server.requests}) == 0
    assert len(lines(tmp_path)) == (2 * 3 * 2 + 1) * 6
    summary = (
        pd.read_csv(tmp_path / "summary.csv")
        .set_index(["task", "examples", "condition"])
        .loc["Review Sentiment"]
    )
    assert (
        summary.other_task[2, "final"],
        summary.unparsed[0, "alone"],
        summary.constant_draws[2, "alone"],
    ) == (
        6,
        6,
        3,
    )
    assert "&lt;b&gt;=1+1" in (tmp_path / "index.html").read_text()
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize("scoring", ["likelihood", "generation"])
def test_a_dry_run_warns_that_a_chat_cannot_score_labels(server, tmp_path, capsys, scoring):
    assert (
        iccl_command(
            *flags(server, tmp_path, "--dry_run", "--chat_template", f"--scoring={scoring}")
        )
        == 0
    )
    assert ("cannot score labels" in capsys.readouterr().err) == (scoring == "likelihood")


def test_whole_labels_are_scored_or_the_server_is_said_to_be_unable(server, tmp_path, capsys):
    server.can_score = False
    assert "cannot score labels" in refusal(capsys, *flags(server, tmp_path))
    server.can_score = True
    assert iccl_command(*flags(server, tmp_path, "--queries=3")) == 0
    assert lines(tmp_path)[0]["scores"] == dict.fromkeys(
        [" Negative", " Positive", " Cooking", " Travel", " Money"], -2
    )


def test_the_best_order_is_confirmed_on_fresh_queries(server, tmp_path):
    settings = iccl.LLMSettings(
        server=server.address, examples=(2,), queries=6, scoring="generation", orders="all"
    )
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


GENERATION = "--scoring=generation"


def text_of(body):
    return body.get("prompt") or "\n".join(message["content"] for message in body["messages"])


def words(body):
    return len(text_of(body).split())


def newest_turns(body):
    """Drops whole turns from the start, as Ollama does in a chat."""
    sizes = [len(message["content"].split()) for message in body["messages"]]
    return next(
        sum(sizes[start:])
        for start in range(len(sizes))
        if sum(sizes[start:]) <= 70 or start == len(sizes) - 1
    )


@pytest.fixture
def chat_tasks(tmp_path):
    shutil.copytree(ROOT / "iccl_jax" / "text_tasks", tmp_path / "tasks")
    with (tmp_path / "tasks" / "demo.toml").open("a") as file:
        file.write("[prompt]\nchat_turns = true")
    return f"--tasks={tmp_path / 'tasks' / 'demo.toml'}"


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_whole_prompt_passes_and_a_cut_one_stops_the_run(
    server, tmp_path, capsys, chat_tasks, is_chat
):
    more = [GENERATION, *[chat_tasks] * is_chat]
    server.count = words
    assert iccl_command(*flags(server, tmp_path / "whole", *more)) == 0
    assert "no usage" not in capsys.readouterr().err
    longest = max(line["prompt_tokens"] for line in lines(tmp_path / "whole"))

    def plateau(body):
        return min(words(body), longest - 1)

    def sawtooth(body):
        return words(body) - 30 * (words(body) > 70)

    for server.count in (plateau, newest_turns if is_chat else sawtooth):
        assert "OLLAMA_CONTEXT_LENGTH" in refusal(capsys, *flags(server, tmp_path / "cut", *more))
        for line in lines(tmp_path / "cut"):
            sent = {"messages": json.loads(line["prompt"])} if is_chat else line
            assert line["prompt_tokens"] == words(sent)
        shutil.rmtree(tmp_path / "cut")


def test_with_a_tokenizer_each_count_is_compared(server, tmp_path, capsys, tiny_language_model):
    server.count = lambda body: min(len(body["prompt"].encode()), 300)
    assert "300 tokens of" in refusal(
        capsys, *flags(server, tmp_path, f"--tokenizer={tiny_language_model}")
    )


def test_a_cut_is_noticed_where_one_token_is_too_few_to_ask_for(server, tmp_path, capsys):
    server.count = lambda body: min(words(body), 60)
    server.refusal = lambda body: body["max_tokens"] == 1 and "Too few."
    assert "cut a prompt" in refusal(
        capsys, *flags(server, tmp_path, GENERATION, "--chat_template")
    )


def test_wrapping_stops_the_run_unless_it_is_accepted(server, tmp_path, capsys):
    server.count = lambda body: words(body) + 29
    assert "--accept_chat_wrapping" in refusal(capsys, *flags(server, tmp_path, GENERATION))
    assert iccl_command(*flags(server, tmp_path, GENERATION, "--accept_chat_wrapping")) == 0
    assert "wraps a raw prompt" in (tmp_path / "index.html").read_text()


def test_the_page_names_the_served_model_and_a_resume_notices_another(server, tmp_path, capsys):
    command = [
        flag for flag in flags(server, tmp_path, GENERATION, "--retries=0") if flag != "--model=m"
    ]
    server.models = ["first.gguf"]
    server.status = lambda count: 200 if count < 9 else 500
    assert "no usage" in refusal(capsys, *command)
    server.models = ["second.gguf"]
    server.status = lambda _: 200
    assert "is now 'second.gguf'" in refusal(capsys, *command)
    server.models = ["first.gguf"]
    assert iccl_command(*command) == 0
    for name in ("index.html", "manifest.json"):
        text = (tmp_path / name).read_text()
        assert all(part in text for part in ("first.gguf", "max_new_tokens", "labels"))
        assert "Qwen" not in text
    # No prompt is new now, so only the server's list can show the other model.
    server.models = ["second.gguf"]
    assert "another model" in refusal(capsys, *command)


def test_our_default_model_can_be_chosen_among_a_servers_several(server):
    server.models = ["other", iccl.LLMSettings.model]
    model = language_model(
        iccl.LLMSettings(server=server.address), iccl.LLMRuntime(), is_chat=False
    )
    model.generate("Hello", Stops(4))
    assert model.name == server.requests[0]["model"] == iccl.LLMSettings.model


def test_scores_of_sentencepiece_tokens_and_of_bytes(server, tmp_path):
    (tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"row {n},{['良い', 'bad'][n % 2]}\n" for n in range(12))
    )
    (tmp_path / "t.toml").write_text('[[task]]\nname = "T"\ntrain = "a.csv"')
    server.count = words
    server.spell = lambda token: (
        [token.replace(" ", "▁")] if token.isascii() else ["\ufffd"] * len(token.encode())
    )
    assert iccl_command(*flags(server, tmp_path / "out", f"--tasks={tmp_path / 't.toml'}")) == 0
    assert lines(tmp_path / "out")[0]["scores"] == {" bad": -1, " 良い": -7}


def test_no_penalty_is_asked_for_and_a_reasoning_model_gets_only_what_it_takes(
    server, tmp_path, capsys
):
    def as_openai(body):
        if unknown := body.keys() - {
            "model",
            "messages",
            "max_tokens",
            "max_completion_tokens",
            "temperature",
        }:
            return f"Unsupported parameter: {min(unknown)!r}."
        if "max_tokens" in body:
            return "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        return (
            "temperature" in body
            and "Unsupported value: 'temperature' does not support 0 with this model."
        )

    server.refusal = as_openai
    assert iccl_command(*flags(server, tmp_path, GENERATION, "--chat_template")) == 0
    first = server.requests[0]
    last = server.requests[-1]
    assert (first["repetition_penalty"], first["chat_template_kwargs"]) == (
        1,
        {"enable_thinking": False},
    )
    assert last.keys() == {"model", "messages", "max_completion_tokens"}
    assert "answers are sampled" in capsys.readouterr().err


@pytest.mark.parametrize("refused", ["reasoning_effort", "repeat_penalty", "frequency_penalty"])
@pytest.mark.parametrize("quotes_request", [False, True])
def test_only_the_refused_parameter_is_dropped(server, refused, quotes_request):
    server.refusal = lambda body: (
        refused in body and f"Invalid request {body if quotes_request else ''}"
    )
    model = language_model(iccl.LLMSettings(server=server.address), iccl.LLMRuntime(), is_chat=True)
    for _ in range(2):
        model.generate('[{"role": "user", "content": "Hello"}]', Stops(4))
    assert server.requests[-1].keys() == server.requests[0].keys() - {refused}
    assert any(f"refuses {refused}," in caveat for caveat in model.caveats())


@pytest.mark.parametrize(
    ("text", "finish_reason", "flag"),
    [
        ("", "length", "--max_new_tokens"),
        (None, "length", "--max_new_tokens"),
        ("<think>It is Positive, unless", "length", "--max_new_tokens"),
        (" \n", "stop", "--chat_template"),
        ("<think>Positive</think>", "stop", "--chat_template"),
    ],
)
def test_an_empty_reply_stops_the_run_at_once(server, tmp_path, capsys, text, finish_reason, flag):
    server.answer = lambda _: text
    server.finish_reason = finish_reason
    assert flag in refusal(capsys, *flags(server, tmp_path, GENERATION, "--max_drop=0.05"))
    assert len(server.requests) == 1
    assert not lines(tmp_path)


def test_requests_that_overflow_a_shared_context_go_on_with_fewer(server, tmp_path, capsys):
    server.slots = threading.Semaphore(1)
    assert (
        iccl_command(
            *flags(server, tmp_path, GENERATION, "--examples=2", "--draws=1", "--retries=0")
        )
        == 0
    )
    assert "Going on with 1 at once" in capsys.readouterr().err
    assert len(lines(tmp_path)) == 7 * 6


def test_answers_are_graded_anew_when_keywords_change(server, tmp_path, chat_tasks):
    server.answer = lambda _: "splendid"
    path = Path(chat_tasks.removeprefix("--tasks="))
    command = flags(server, tmp_path / "out", GENERATION, chat_tasks)
    assert iccl_command(*command) == 0
    assert {line["predicted"] for line in lines(tmp_path / "out")} == {None}
    path.write_text(
        path.read_text().replace('"Positive"]', '"Positive"]\nkeywords = { Positive = ["splend"] }')
    )
    server.requests.clear()
    assert iccl_command(*command) == 0
    assert not server.requests
    assert {line["predicted"] for line in lines(tmp_path / "out")} == {"Positive"}


def test_an_exported_prompt_has_one_slot_that_no_demonstration_holds(server, tmp_path, capsys):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(
            "text,label\n" + "".join(f"{name}{n} {{text}},{n % 2}\n" for n in range(12))
        )
    (tmp_path / "t.toml").write_text(
        "".join(f'[[task]]\nname = "{n}"\ntrain = "{n}.csv"\n' for n in "ab")
    )
    assert (
        iccl_command(
            *flags(server, tmp_path / "out", f"--tasks={tmp_path / 't.toml'}", "--orders=all")
        )
        == 0
    )
    assert "with {text_1} in" in capsys.readouterr().out
    prompt = (tmp_path / "out" / "best_prompt_0.txt").read_text()
    assert any(
        line["prompt"] == prompt.replace("{text_1}", line["text"])
        for line in lines(tmp_path / "out")
    )
