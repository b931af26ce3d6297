"""Real Hugging Face models, locally and behind `transformers serve`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import iccl_command, refusal, serving

import iccl_jax as iccl
from iccl_jax._src.llm.backends.registry import language_model
from iccl_jax._src.llm.backends.token_tree import TokenTree
from iccl_jax._src.llm.experiment import prepare
from iccl_jax._src.llm.replies import Request, Stops

pytestmark = pytest.mark.usefixtures("no_figures")
SMALL = {"examples": (1,), "queries": 3, "draws": 1, "max_new_tokens": 4}


@pytest.fixture
def folder(smol_model):
    return smol_model


def run(out, **settings):
    iccl.evaluate_llm(
        out,
        iccl.LLMSettings(**SMALL | settings),
        iccl.LLMRuntime(batch_size=2, device="cpu", concurrency=1),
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
            written = model.generate(
                **prompt, max_new_tokens=4, do_sample=False, repetition_penalty=1.0
            )[0, start:]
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
        transformers.MambaConfig(
            hidden_size=16, num_hidden_layers=2, state_size=2, initializer_range=0.5
        ),
    ],
    ids=["learned positions", "sliding window", "alibi", "gpt-neo", "rwkv", "mamba"],
)
def test_other_architectures_with_chat_turns_and_long_labels(folder, tmp_path, config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    own = tmp_path / "model"
    config.vocab_size = len(tokenizer)
    config.eos_token_id = tokenizer.eos_token_id
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(own)
    tokenizer.save_pretrained(own)
    (tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"{'word ' * n},{n % 3}\n" for n in range(1, 9))
    )
    (tmp_path / "t.toml").write_text(
        '[prompt]\nsystem = "Be brief."\nchat_turns = true\n[[task]]\nname = "T"\ntrain = '
        '"a.csv"\ntext = 0\nlabel = 1\nlabels = { 0 = "Spam", 1 = "Not spam at all", 2 = '
        '"Spam, but funny" }\ninstruction = "Sort it."\nexamples = 2'
    )
    lines = run(
        tmp_path / "out", model=own, tasks=tmp_path / "t.toml", scoring=("likelihood", "generation")
    )
    assert lines[0]["prompt"].count("<|im_start|>assistant") == 3
    assert "Spam, but funny<|im_end|>" in lines[0]["scores"]
    assert_equal_to_plain_passes(lines[:4], own)


def test_a_tree_that_differs_from_a_plain_pass_is_given_up(
    tiny_language_model, tmp_path, monkeypatch, capsys
):
    grow = TokenTree.grow
    monkeypatch.setattr(
        TokenTree,
        "grow",
        lambda tree, tokens: grow(tree, [t._replace(position=t.position % 50) for t in tokens]),
    )
    lines = run(tmp_path, model=tiny_language_model, queries=1)
    assert "differs from a plain forward pass" in capsys.readouterr().err
    assert_equal_to_plain_passes(lines[:2], tiny_language_model)


TINY = {
    "vocab_size": 258,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "initializer_range": 0.5,
}
TINY |= {
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "pad_token_id": 256,
    "eos_token_id": 256,
}
START = 257
END = 256


def byte_model(source, folder, config, template="$A"):
    """Saves a random model whose tokenizer puts `template` round a text.

    Returns ours, and a plain score.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer
    tokenizer.add_special_tokens(["<start>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("<end>", END), ("<start>", START)]
    )
    special = {"eos_token": "<end>", "bos_token": "<start>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    network.save_pretrained(folder)

    @torch.inference_mode()
    def plain_score(start, prompt, label):
        ids = torch.tensor([start + tokenizer.encode(prompt + label, add_special_tokens=False).ids])
        steps = network(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[:, 1:].T)
        return steps[-len(label) :].sum().item()

    return language_model(
        iccl.LLMSettings(model=folder), iccl.LLMRuntime(device="cpu"), is_chat=False
    ), plain_score


@pytest.mark.parametrize(
    ("config", "template", "start"),
    [
        (transformers.LlamaConfig(**TINY), "$A <end>", []),
        (transformers.LlamaConfig(**TINY), "<start> $A <end>", [START]),
        (transformers.GemmaConfig(**TINY, head_dim=8), "$A", [START]),
        (transformers.GemmaConfig(**TINY, head_dim=8), "<start> $A", [START]),
    ],
)
def test_a_prompt_keeps_its_first_token_and_gains_no_last_one(
    tiny_language_model, tmp_path, config, template, start
):
    model, plain_score = byte_model(tiny_language_model, tmp_path, config, template)
    expected = {label: plain_score(start, "Label:", label) for label in (" yes", " no")}
    assert model.score("Label:", list(expected)) == pytest.approx(expected, abs=1e-4)
    assert model.count_tokens(["Label:"]) == [len(start) + 6]


def test_longrope_equals_a_plain_pass_on_both_sides_of_its_first_context(
    tiny_language_model, tmp_path
):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    config = transformers.Phi3Config(
        **TINY,
        max_position_embeddings=128,
        original_max_position_embeddings=32,
        rope_parameters=rope,
    )
    model, plain_score = byte_model(tiny_language_model, tmp_path, config)
    text = "The quick brown fox jumps over the lazy dog, and runs away."
    labels = ("x", " maybe")
    for lengths in ([20, 22], [24, 27, 31, 32], [33, 36], [50], [21]):
        for request, answer in model.answer(
            [[Request(text[:length], labels) for length in lengths]]
        ):
            expected = {label: plain_score([], request.prompt, label) for label in labels}
            assert answer.scores == pytest.approx(expected, abs=1e-4)


def test_one_prompt_generates_as_it_does_among_others(tiny_language_model):
    model = language_model(
        iccl.LLMSettings(model=tiny_language_model), iccl.LLMRuntime(), is_chat=False
    )
    together = dict(
        model.answer([[Request(prompt, stops=Stops(3)) for prompt in ("Text: a", "Text: bc")]])
    )
    assert [answer.generated for answer in together.values()] == [
        model.generate(one.prompt, one.stops) for one in together
    ]


def test_answers_that_an_earlier_release_got_after_an_end_token_are_not_reused(
    tiny_language_model, tmp_path, capsys
):
    byte_model(
        tiny_language_model, tmp_path / "model", transformers.LlamaConfig(**TINY), "$A <end>"
    )
    run(tmp_path / "out", model=tmp_path / "model", queries=1)
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    del manifest["kept_defaults"]
    (tmp_path / "out" / "manifest.json").write_text(json.dumps(manifest))
    run(tmp_path / "out", model=tmp_path / "model", queries=1)
    assert "Resuming" not in capsys.readouterr().err
    assert (tmp_path / "out" / "misread_predictions_1.jsonl").exists()


def test_the_output_layer_is_float32(tiny_language_model):
    experiment = prepare(
        iccl.LLMSettings(model=tiny_language_model, dtype="bfloat16"), iccl.LLMRuntime(device="cpu")
    )
    model = experiment.model.network
    assert (model.dtype, model(torch.tensor([[1, 2]])).logits.dtype) == (
        torch.bfloat16,
        torch.float32,
    )


def test_thinking_is_switched_off_and_the_templates_words_round_an_answer_are_scored(
    tiny_language_model, tmp_path
):
    own = shutil.copytree(tiny_language_model, tmp_path / "model")
    (own / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content if m.role == 'user' else '[A] ' + m.content + ' "
        "<end>' }}{% endfor %}{% if add_generation_prompt %}[A]{% if enable_thinking is not false "
        "%}<think>{% endif %}{% endif %}"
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
    monkeypatch.delitem(sys.modules, "iccl_jax._src.llm.backends.local", raising=False)
    assert '".[llm]"' in refusal(capsys, "llm", "--dry_run")


@pytest.fixture
def served(folder):
    program = Path(sys.executable).with_name("transformers")
    with serving(program, "serve", folder, "--dtype=float32", "--device=cpu") as address:
        yield address


@pytest.mark.long
def test_transformers_serve_generates_the_same_text_and_cannot_score(folder, served, tmp_path):
    options = {"model": folder, "server": served, "queries": 1}
    assert_equal_to_plain_passes(
        run(tmp_path / "plain", **options, scoring="generation", tokenizer=folder)[:2], folder
    )
    assert all(
        line["output"]
        for line in run(
            tmp_path / "chat", **options, scoring="generation", chat_template=True, examples=(0,)
        )
    )
    with pytest.raises(ValueError, match="cannot score labels"):
        run(tmp_path / "scores", **options)
