"""Real Hugging Face models, locally and behind `transformers serve`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import iccl_command, refusal, serving

import iccl_jax as iccl
from iccl_jax._src.llm.backends.token_tree import TokenTree
from iccl_jax._src.llm.experiment import prepare

SMALL = {"examples": (1,), "queries": 3, "draws": 1, "max_new_tokens": 4}


@pytest.fixture
def folder(smol_model):
    return smol_model


def run(out, **settings):
    iccl.evaluate_llm(
        out, iccl.LLMSettings(**SMALL | settings), iccl.LLMRuntime(batch_size=2, device="cpu", concurrency=1)
    )
    return [json.loads(line) for line in (out / "predictions.jsonl").read_text().splitlines()]


@torch.inference_mode()
def assert_equal_to_plain_passes(lines, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for line in lines:
        prompt = tokenizer(line["prompt"], return_tensors="pt")
        start = prompt.input_ids.shape[1]
        for candidate, score in list(line.get("scores", {}).items())[::2]:
            ids = tokenizer(line["prompt"] + candidate, return_tensors="pt").input_ids
            steps = model(ids).logits[0, start - 1 : -1].log_softmax(-1).gather(1, ids[:, start:].T)
            assert score == pytest.approx(steps.sum().item(), abs=1e-3)
        if "output" in line:
            written = model.generate(**prompt, max_new_tokens=4, do_sample=False, repetition_penalty=1.0)[0, start:]
            assert line["output"] == tokenizer.decode(written, skip_special_tokens=True)


@pytest.mark.long
def test_scores_and_text_equal_plain_passes(folder, tmp_path):
    lines = run(tmp_path, model=folder, scoring=("likelihood", "generation"))
    assert_equal_to_plain_passes(lines[12::6], folder)


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, initializer_range=0.5),
        transformers.MistralConfig(
            hidden_size=16,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            sliding_window=20,
            initializer_range=0.5,
        ),
        transformers.BloomConfig(hidden_size=16, n_layer=2, n_head=2, initializer_range=0.5),
        transformers.GPTNeoConfig(
            hidden_size=16,
            num_layers=2,
            num_heads=2,
            attention_types=[[["global", "local"], 1]],
            window_size=20,
            initializer_range=0.5,
        ),
        transformers.RwkvConfig(hidden_size=16, num_hidden_layers=2),
        transformers.MambaConfig(hidden_size=16, num_hidden_layers=2, state_size=2, initializer_range=0.5),
    ],
    ids=["learned positions", "sliding window", "alibi", "gpt-neo", "rwkv", "mamba"],
)
def test_other_architectures_with_chat_turns_and_long_labels(folder, tmp_path, config):
    tokenizer, own = transformers.AutoTokenizer.from_pretrained(folder), tmp_path / "model"
    config.vocab_size, config.eos_token_id = len(tokenizer), tokenizer.eos_token_id
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(own)
    tokenizer.save_pretrained(own)
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{'word ' * n},{n % 3}\n" for n in range(1, 9)))
    (tmp_path / "t.toml").write_text(
        '[prompt]\nsystem = "Be brief."\nchat_turns = true\n'
        '[[task]]\nname = "T"\ntrain = "a.csv"\ntext = 0\nlabel = 1\n'
        'labels = { 0 = "Spam", 1 = "Not spam at all", 2 = "Spam, but funny" }\ninstruction = "Sort it."\nexamples = 2'
    )
    lines = run(tmp_path / "out", model=own, tasks=tmp_path / "t.toml", scoring=("likelihood", "generation"))
    assert lines[0]["prompt"].count("<|im_start|>assistant") == 3
    assert "Spam, but funny<|im_end|>\n" in lines[0]["scores"]
    assert_equal_to_plain_passes(lines[:4], own)


def test_a_tree_that_differs_from_a_plain_pass_is_given_up(tiny_language_model, tmp_path, monkeypatch, capsys):
    grow = TokenTree.grow
    monkeypatch.setattr(
        TokenTree, "grow", lambda tree, tokens: grow(tree, [t._replace(position=t.position % 50) for t in tokens])
    )
    lines = run(tmp_path, model=tiny_language_model, queries=1)
    assert "differs from a plain forward pass" in capsys.readouterr().err
    assert_equal_to_plain_passes(lines[:2], tiny_language_model)


def test_the_output_layer_is_float32(tiny_language_model):
    experiment = prepare(iccl.LLMSettings(model=tiny_language_model, dtype="bfloat16"))
    model = experiment.backend(iccl.LLMRuntime(device="cpu"))._model
    assert (model.dtype, model(torch.tensor([[1, 2]])).logits.dtype) == (torch.bfloat16, torch.float32)


def test_thinking_is_switched_off_and_the_templates_words_round_an_answer_are_scored(tiny_language_model, tmp_path):
    own = shutil.copytree(tiny_language_model, tmp_path / "model")
    (own / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.role == 'user' else '[A] ' + m.content + ' <end>' }}{% endfor %}"
        "{% if add_generation_prompt %}[A]{% if enable_thinking is not false %}<think>{% endif %}{% endif %}"
    )
    line = run(tmp_path / "out", model=own, chat_template=True, queries=1)[0]
    assert line["prompt"].endswith("Label:[A]")
    assert " Positive <end>" in line["scores"]


def test_a_prompt_past_the_context_is_refused_before_the_run(folder, tmp_path, capsys):
    assert "context holds 200" in refusal(
        capsys, "llm", f"--model={folder}", "--context_tokens=200", f"--out={tmp_path / 'out'}"
    )
    assert not (tmp_path / "out").exists()
    assert iccl_command("llm", f"--model={folder}", "--dry_run") == 0
    out, err = capsys.readouterr()
    assert "tokens =====" in out
    assert "without its chat template" in err


def test_without_the_extra_the_command_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert '".[llm]"' in refusal(capsys, "llm", "--dry_run")


@pytest.fixture
def served(folder):
    program = Path(sys.executable).with_name("transformers")
    with serving(program, "serve", folder, "--dtype=float32", "--device=cpu") as address:
        yield address


@pytest.mark.long
def test_transformers_serve_generates_the_same_text_and_cannot_score(folder, served, tmp_path):
    options = {"model": folder, "server": served, "queries": 1}
    assert_equal_to_plain_passes(run(tmp_path / "plain", **options, scoring="generation", tokenizer=folder)[:2], folder)
    assert all(
        line["output"]
        for line in run(tmp_path / "chat", **options, scoring="generation", chat_template=True, examples=(0,))
    )
    with pytest.raises(ValueError, match="cannot score labels"):
        run(tmp_path / "scores", **options)
