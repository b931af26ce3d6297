import pytest

from iccl_jax._src.llm.data.examples import Example
from iccl_jax._src.llm.experiment import prepare
from iccl_jax._src.llm.replies import Generated
from iccl_jax._src.llm.settings import LLMSettings


@pytest.fixture
def grade(tmp_path):
    def graded(output, keys, labels, query=("", ""), cut_off=False):
        (tmp_path / "a.tsv").write_text(
            "text\tlabel\n" + "".join(f"row {n}\t{y}\n" for n, y in enumerate(labels * 2))
        )
        (tmp_path / "t.toml").write_text(f'[[task]]\nname = "T"\ntrain = "a.tsv"\n{keys}')
        grader = prepare(
            LLMSettings(server="http://127.0.0.1:1/v1", tasks=tmp_path / "t.toml")
        ).grader
        return grader.generation(0, Example(*query), Generated(output, cut_off, grader.stops[0]))

    return graded


@pytest.mark.parametrize(
    ("output", "predicted"),
    [
        (" not spam.", "Not spam"),
        (" **Not**-spam", "Not spam"),
        (" Spam\nLabel: Not spam", "Spam"),
        (" Sports, or spam", None),
        (" Sports, as a sport is meant", "Sport"),
        ("Not bad. good", None),
        ("It isn't good", None),
        ("Not bad", None),
        ("It may be bad, or even good", None),
        ("The answer is good or bad", None),
        ("Spam? Perhaps.\nAnswer: Sport", "Sport"),
        ("good\nA bad one would say so", "good"),
        ("bad?\nIt is good", None),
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
        ("The answer is not bad", None),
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


@pytest.mark.parametrize(
    ("output", "outcome"), [("good, since it", "correct"), ("Is it good? Let me", "cut_off")]
)
def test_a_reply_that_was_cut_off_must_begin_with_its_label(grade, output, outcome):
    assert grade(output, "", ["good", "bad"], ("", "good"), cut_off=True)["outcome"] == outcome


def test_a_minus_sign_counts(grade):
    assert grade("The answer is -1", "", ["-1", "0", "1"])["predicted"] == "-1"
    assert grade("5", 'metric = "f1"', ["-5"], ("2 - 7", "-5"))["score"] == 0


@pytest.mark.parametrize(
    ("output", "predicted"),
    [
        ("5", "5"),
        ("5,000", "5,000"),
        ("5.0", "5"),
        ("5,500", None),
        ("0.5", None),
        ("007", "007"),
        ("7.", "7"),
        ("mW", "mW"),
        ("MW", "MW"),
    ],
)
def test_labels_that_look_alike_are_told_apart(grade, output, predicted):
    assert grade(output, "", ["5", "5,000", "7", "007", "mW", "MW"])["predicted"] == predicted


@pytest.mark.parametrize("metric", ["exact", "f1", "label"])
@pytest.mark.parametrize(
    ("output", "score"), [("Twice nine. #### 18", 1), ("9 and 9 make 18. #### 19", 0)]
)
def test_a_pattern_applies_to_the_right_answer_too(grade, metric, output, score):
    worked = ["9 and 9 make 18. #### 18", "9 and 10 make 19. #### 19"]
    assert (
        grade(
            output, f"metric = '{metric}'\npattern = '#### (\\d+)'", worked, ("9 + 9", worked[0])
        )["score"]
        == score
    )


@pytest.mark.parametrize(
    ("output", "outcome"), [("Ouaga", "cut_off"), ("Paris, which", "wrong_label")]
)
def test_free_text_that_was_cut_off_is_wrong_only_if_it_could_not_become_right(
    grade, output, outcome
):
    assert (
        grade(output, 'metric = "exact"', ["x"], ("", "Ouagadougou"), cut_off=True)["outcome"]
        == outcome
    )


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
