import pytest

from iccl_jax._src.llm.backends.formats import PromptFormat
from iccl_jax._src.llm.backends.language_model import LanguageModel
from iccl_jax._src.llm.replies import Generated


@pytest.fixture
def use_model(monkeypatch):
    """Makes a function of the prompt the language model, and returns the prompts that it is sent.

    The function gives a reply, whose characters are its tokens; or labels, the likeliest first.
    """

    def use(rule):
        sent = []

        class Scripted(LanguageModel):
            def _prompt_format(self, is_chat):
                return PromptFormat()

            def score(self, prompt, candidates):
                sent.append(prompt)
                ranked = rule(prompt)
                return {
                    one: -float(ranked.index(one) if one in ranked else len(ranked))
                    for one in candidates
                }

            def generate(self, prompt, stops):
                sent.append(prompt)
                text = rule(prompt)
                return Generated(
                    text[: stops.max_new_tokens], len(text) > stops.max_new_tokens, stops
                ).under(stops)

        monkeypatch.setattr("iccl_jax._src.llm.experiment.language_model", Scripted)
        monkeypatch.setattr("os.fsync", lambda _: None)
        return sent

    return use


@pytest.fixture
def two_tasks(tmp_path):
    """The file of two tasks of 300 rows, in each of which a text's first word is its label."""
    for name, labels in {"Side": ("left", "right"), "Size": ("big", "small")}.items():
        rows = (f"{labels[n % 2]} thing {n},{labels[n % 2]}\n" for n in range(300))
        (tmp_path / f"{name}.csv").write_text("text,label\n" + "".join(rows))
    path = tmp_path / "two.toml"
    path.write_text(
        "".join(f'[[task]]\nname = "{name}"\ntrain = "{name}.csv"\n' for name in ("Side", "Size"))
    )
    return path
