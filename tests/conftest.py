import itertools
import os
import tempfile
import threading
import types

import jax
import numpy as np
import pytest
import shapes
from hypothesis import settings
from scripted_server import Server

import iccl_jax as iccl
from iccl_jax._src.commands.main import QUICK_COMPILATION

shapes.enforce()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "end_to_end" or {"small_runs", "report"} & set(
            getattr(item, "fixturenames", ())
        ):
            item.add_marker(pytest.mark.slow)
    # Files of slow tests go first, so that no worker is left alone with one at the end.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


_finished = itertools.count(1)


def pytest_runtest_teardown():
    # Each compiled program keeps some memory maps, and at Linux's 65,530 the compiler crashes:
    # after about 800 tests.
    if next(_finished) % 500 == 0:
        jax.clear_caches()


def pytest_configure(config):
    """Sets what the workers inherit.

    Compiling takes most of the tests' time, so they share what they compile.
    """
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache.name)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # XLA aborts on a flag that it does not know, and this one is gone from JAX 0.11.
    older_emitters = (
        " --xla_cpu_use_fusion_emitters=false" if jax.__version_info__ < (0, 11) else ""
    )
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILATION + older_emitters)
    # With a worker on each core, the threads of torch and BLAS would only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def small_runs(tmp_path_factory):
    """Two barely trained models that differ only in their seed."""
    folders = [tmp_path_factory.mktemp("run") for _ in range(2)]
    for seed, folder in enumerate(folders):
        shape = {"dims": 3, "points": 12, "positions": 20, "layers": 1, "width": 16}
        iccl.train(folder, iccl.TrainSettings(**shape, steps=10, batch_size=8, seed=seed))
    return folders


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes most of a small language-model run's time."""
    monkeypatch.setattr(
        "iccl_jax._src.llm.page.figure",
        types.SimpleNamespace(panels=lambda _: (1, 1), draw_accuracies=lambda *_: None),
    )
    monkeypatch.setattr(
        "iccl_jax._src.report.style.save_figure", lambda _, stem: stem.with_suffix(".png").touch()
    )


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-of-this-test")
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.fixture(scope="session")
def tiny_language_model(tmp_path_factory):
    """The folder of a random GPT-2 whose tokens are bytes."""
    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>"
    ).save_pretrained(folder)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 4096}
    config = transformers.GPT2Config(vocab_size=257, bos_token_id=256, eos_token_id=256, **shape)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    # An empty reply would stop a run, so neither a space nor the end is ever the likeliest token.
    model.lm_head.weight.data[[n for n in range(257) if not tokenizer.decode([n]).strip()]] = 0
    model.save_pretrained(folder)
    return str(folder)
