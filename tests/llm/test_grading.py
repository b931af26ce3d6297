import pytest

from iccl_jax._src.llm.backends.backend import Answer
from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.experiment import prepare
from iccl_jax._src.llm.settings import LLMSettings


@pytest.fixture
def grade(tmp_path):
    def graded(output, keys, labels, query=("", ""), cut_off=False):
        (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"row {n}\t{y}\n" for n, y in enumerate(labels * 2)))
        (tmp_path / "t.toml").write_text(f'[[task]]\nname = "T"\ntrain = "a.tsv"\n{keys}')
        grader = prepare(LLMSettings(server="http://127.0.0.1:1/v1", tasks=tmp_path / "t.toml")).grader
        return grader.generation(0, Example(*query), Answer(output=output, cut_off=cut_off))

    return graded


@pytest.mark.parametrize(
    ("output", "predicted"),
    [
        (" not spam.", "Not spam"),
        (" **Not**-spam", "Not spam"),
        (" Spam\nLabel: Not spam", "Spam"),
        (" Sports, or spam", "Sport"),
        (" Technology", "Science"),
        (" Countries", "Country"),
        (" a transport note", None),
        ("Goodness me", None),
        ("Badé", None),
        ("それは良いです", "良い"),
        ("<think>Is it bad? No.</think> good", "good"),
        ("Is it bad? No.</think>\n\ngood", "good"),
        ("<think>It is good", None),
        ("Not bad, so the answer is good", "good"),
        ("The answer is not bad", "bad"),
        (" good\n\nText: the answer is bad", "good"),
    ],
)
def test_the_label_in_a_text(grade, output, predicted):
    labels = ["Spam", "Not spam", "Sport", "Science", "Country", "No", "good", "bad", "良い"]
    assert grade(output, 'keywords = { Science = ["tech"] }', labels)["predicted"] == predicted


@pytest.mark.parametrize(
    ("output", "predicted"),
    [
        ("A good question. The answer is B", "B"),
        ("b", "B"),
        (" (a).", "A"),
        ("The answer is b, surely", "B"),
        ("The answer is A because B is wrong", "A"),
        ("The answer is A\nB is too small", "A"),
        ("B is wrong, so the answer is A since it fits", "A"),
        ("A is right", "A"),
        ("A good question", None),
        ("It is a puzzle", None),
    ],
)
def test_letters(grade, output, predicted):
    assert grade(output, "", ["A", "B"])["predicted"] == predicted


def test_a_minus_sign_counts(grade):
    assert grade("The answer is -1", "", ["-1", "0", "1"])["predicted"] == "-1"
    assert grade("5", 'metric = "f1"', ["-5"], ("2 - 7", "-5"))["score"] == 0


def test_a_tasks_own_pattern(grade):
    keys = "pattern = 'FINAL: (\\w+)'"
    assert grade("bad? FINAL: good", keys, ["good", "bad"])["predicted"] == "good"
    assert grade("bad", keys, ["good", "bad"], cut_off=True)["outcome"] == "cut_off"


@pytest.mark.parametrize(
    ("metric", "output", "score"),
    [
        ("exact", " Chien.\nText: cat", 1),
        ("exact", "<think>chat?\n</think>\nle toutou", 1),
        ("exact", "chien Ltd and a bag of nails", 0),
        ("f1", "le gros toutou brun", 2 * (2 / 4) * (2 / 2) / (2 / 4 + 2 / 2)),
        ("f1", "", 0),
    ],
)
def test_free_text(grade, metric, output, score):
    query = ("dog", "chien", (), ("le toutou",))
    assert grade(output, f'metric = "{metric}"', ["chien"], query)["score"] == pytest.approx(score)
