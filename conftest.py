"""How tests are compiled, and how the docstrings' examples run."""

import os

import pytest

# Examples that train, fit, sweep or load a language model.
_HEAVY_CALLS = ("surrogate(", "calibrate(")
_LONG_CALLS = ("train(", "train_seeds(", "train_grid(", "sweep(", "rank_", *_HEAVY_CALLS)
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _source(item: pytest.Item) -> str:
    examples = item.dtest.examples if isinstance(item, pytest.DoctestItem) else ()
    return "".join(example.source for example in examples)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if any(words in _source(item) for words in (*_LONG_CALLS, _LANGUAGE_MODEL)):
            item.add_marker(pytest.mark.long)
        if any(words in _source(item) for words in _HEAVY_CALLS):
            item.add_marker(pytest.mark.optimized)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Most tests' programs run for milliseconds, and take seconds to optimise."""
    import jax

    is_quick = not item.get_closest_marker("optimized")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(is_quick))


@pytest.fixture(scope="session")
def smol_model() -> str:
    """The folder of a real, small, instruction-tuned model."""
    import huggingface_hub

    files = ["*.json", "*.txt", "model.safetensors"]
    try:
        return huggingface_hub.snapshot_download(_LANGUAGE_MODEL, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{_LANGUAGE_MODEL} cannot be downloaded: {error}")


@pytest.fixture(autouse=True)
def _examples_get_an_empty_folder(request: pytest.FixtureRequest) -> None:
    if source := _source(request.node):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    if _LANGUAGE_MODEL in source:
        request.getfixturevalue("smol_model")
