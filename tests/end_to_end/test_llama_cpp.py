"""A real llama.cpp server on the loopback."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import safetensors.torch
from support import iccl_command, refusal, serving

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not shutil.which("llama-server"),
        reason="llama-server, of conda-forge's llama.cpp, is not on PATH",
    ),
]


def write_gguf(folder, path):
    """Converts a Llama with SmolLM's tokenizer to llama.cpp's format."""
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = json.loads((folder / "vocab.json").read_text())
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t.startswith("<|") else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring coordinates, where transformers pairs a head's two
            # halves.
            tensor = (
                tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        values = tensor.half() if tensor.ndim == 2 else tensor.float()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def command(smol_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    write_gguf(Path(smol_model), path)
    with serving(
        "llama-server",
        "--model",
        path,
        "--ctx-size",
        256,
        "--parallel",
        4,
        "--kv-unified",
        "--threads",
        1,
    ) as address:
        yield [
            "llm",
            f"--server={address}",
            "--queries=3",
            "--draws=1",
            "--max_new_tokens=3",
            "--retries=0",
        ]


def test_generation_where_parallel_requests_overflow(command, smol_model, tmp_path, capsys):
    flags = [
        "--examples=2",
        "--scoring=generation",
        f"--tokenizer={smol_model}",
        f"--out={tmp_path}",
    ]
    assert iccl_command(*command, *flags) == 0
    assert "Going on with" in capsys.readouterr().err
    assert "smol.gguf on a sequence" in (tmp_path / "index.html").read_text()
    lines = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert all(line["predicted"] for line in lines if line["task"] == "Review Sentiment")


def test_a_chat_passes_the_checks_without_a_tokenizer(command, tmp_path):
    assert (
        iccl_command(
            *command,
            "--examples=0",
            "--queries=1",
            "--scoring=generation",
            "--chat_template",
            f"--out={tmp_path}",
        )
        == 0
    )
    assert json.loads((tmp_path / "manifest.json").read_text())["caveats"] == []


def test_what_it_cannot_do_stops_the_run(command, tmp_path, capsys):
    assert "--ctx-size" in refusal(
        capsys, *command, "--examples=9", "--scoring=generation", f"--out={tmp_path}"
    )
    assert "cannot score labels" in refusal(capsys, *command, "--examples=0", f"--out={tmp_path}")
