"""How the docstrings' examples run."""

import pytest

# Examples that train, fit, sweep or load a language model.
_LONG_CALLS = (
    "train(",
    "train_seeds(",
    "train_grid(",
    "surrogate(",
    "calibrate(",
    "sweep(",
    "rank_",
)
_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _source(item: pytest.Item) -> str:
    examples = item.dtest.examples if isinstance(item, pytest.DoctestItem) else ()
    return "".join(example.source for example in examples)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if any(words in _source(item) for words in (*_LONG_CALLS, _LANGUAGE_MODEL)):
            item.add_marker(pytest.mark.long)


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
