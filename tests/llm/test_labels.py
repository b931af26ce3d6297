"""Labels and options stay what the user wrote."""

import json

import pandas as pd
import pytest
from support import write_haystack

from iccl_jax._src.llm.experiment import prepare
from iccl_jax._src.llm.settings import LLMSettings


@pytest.fixture
def read(tmp_path):
    def experiment(rows, keys="", header=True):
        table = pd.DataFrame(rows)
        is_nested = any(isinstance(cell, list | dict) for cell in table.iloc[0])
        content = (
            table.to_json(orient="records", lines=True)
            if is_nested
            else table.to_csv(index=False, header=header)
        )
        name = "a.jsonl" if is_nested else "a.csv"
        (tmp_path / name).write_text(content)
        (tmp_path / "t.toml").write_text(f'[[task]]\nname = "T"\ntrain = "{name}"\n{keys}')
        return prepare(
            LLMSettings(server="http://127.0.0.1:1/v1", tasks=tmp_path / "t.toml", examples=(0,))
        )

    return experiment


def labelled(labels):
    return [{"text": f"row {n}", "label": label} for n, label in enumerate(labels)]


@pytest.mark.parametrize(
    "labels",
    [
        ["5", "5,000", "5.000"],
        ["7", "007"],
        ["1000", "1e3"],
        ["1.1", "1.10"],
        ["US", "us"],
        ["mW", "MW"],
    ],
)
def test_spellings_that_may_differ_in_meaning_stay_apart(read, labels):
    assert set(read(labelled(labels * 3)).tasks[0].words) == set(labels)


def test_spellings_that_cannot_are_joined_and_counted(read):
    experiment = read(labelled(["1", "1.0", "1.0", "True", "True", "TRUE"]))
    assert list(experiment.tasks[0].words) == ["1", "True"]
    assert (
        "2 had the label '1.0' spelled '1'; 1 had the label 'TRUE' spelled 'True'"
        in experiment.accounts[0]
    )


def test_listed_labels_take_no_other_number(read):
    assert list(
        read(labelled(["0,0", "1,0"] * 2), 'labels = { 0 = "No", 1 = "Yes" }').tasks[0].words
    ) == ["No", "Yes"]
    with pytest.raises(ValueError, match="'007' is not among"):
        read(labelled(["7", "8", "007"]), 'labels = ["7", "8"]')


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([str(n * n) for n in range(15)] * 2, "15 different numbers"),
        ([f"${n}.50" for n in range(15)] * 2, "15 different numbers"),
        (["0", "1", "2", "0,2"] * 2, "'0,2' lists several"),
        (["joy|fear", "fear|hope", "hope|joy"] * 2, "lists several"),
        (["[1, 2]", "[2]", "[1]"] * 2, "lists several"),
        (["unknown"] * 30 + [f"town {n}" for n in range(30)], "occur only once"),
    ],
)
def test_answers_that_are_no_classes_stop_with_the_key_that_fits(read, labels, cause):
    with pytest.raises(ValueError, match=f'{cause}.*metric = "exact"'):
        read(labelled(labels))
    assert not read(labelled(labels), 'metric = "exact"').tasks[0].words
    assert len(read(labelled(labels), 'metric = "label"').tasks[0].words) == len(set(labels))


@pytest.mark.parametrize(
    "labels", [[str(n) for n in range(77)], ["Spam", "Spam, but funny", "Ham"]]
)
def test_numbered_classes_and_labels_with_commas_are_classes(read, labels):
    assert len(read(labelled(labels * 2)).tasks[0].words) == len(labels)


OPTIONS = ["red", "green", "blue"]
COLUMNS = 'text = ["q", "choice1", "choice2", "choice3"]'


@pytest.mark.parametrize(
    ("shape", "keys", "answers"),
    [
        ("named", COLUMNS, "ABC"),
        ("named", COLUMNS, "012"),
        ("named", COLUMNS, "123"),
        ("named", COLUMNS, OPTIONS),
        ("named", COLUMNS, "ABC12c"),
        ("bare", "text = [0, 1, 2, 3]\nlabel = 4", "ABC"),
        ("bare", "text = [0, 1, 2, 3]\nlabel = 4", "AB3"),
        ("bare", 'text = [0, 1, 2, 3]\nlabel = 4\nlabels = { 0 = "A", 1 = "B", 2 = "C" }', "012"),
        ("listed", 'text = ["q", "choices.text"]', "ABC123"),
        ("listed", 'text = ["q", "choices.text"]\nlabels = ["A", "B", "C"]', "A23"),
        ("listed", 'text = ["q", "choices.text"]', "012"),
    ],
)
def test_options_are_lettered_and_the_label_is_the_same_letter(read, shape, keys, answers):
    options = (
        {"choices": {"text": OPTIONS}}
        if shape == "listed"
        else {f"choice{n}": o for n, o in enumerate(OPTIONS, 1)}
    )
    rows = [
        {"q": f"Is it {OPTIONS[n % 3]}, {n}?", **options, "label": answers[n % len(answers)]}
        for n in range(12)
    ]
    experiment = read(rows, keys, header=shape != "bare")
    assert list(experiment.tasks[0].words) == ["A", "B", "C"]
    for group in experiment.protocol.groups():
        for prompt, (_, query) in zip(
            experiment.protocol.prompts(group), group.queries, strict=True
        ):
            assert prompt.endswith("\nA. red\nB. green\nC. blue\nLabel:")
            assert f"Is it {OPTIONS['ABC'.index(query.label)]}," in prompt


def test_numbered_passages_beside_a_list_of_options_get_no_letters(read):
    rows = [
        {"passage1": f"p{n}", "passage2": "q", "options": OPTIONS, "label": "ABC"[n % 3]}
        for n in range(6)
    ]
    protocol = read(rows, 'text = ["passage1", "passage2", "options"]').protocol
    assert protocol.prompts(next(protocol.groups()))[0].endswith(
        "Passage2: q\nOptions:\nA. red\nB. green\nC. blue\nLabel:"
    )


def test_numbered_sentences_are_no_options(read):
    rows = [{"sentence1": f"a {n}", "sentence2": "b", "label": n % 2} for n in range(4)]
    assert list(read(rows, 'text = ["sentence1", "sentence2"]').tasks[0].words) == ["0", "1"]


@pytest.mark.parametrize(
    ("answers", "cause"), [("1212", "from 0 or from 1"), ("01201?", "'.' is the key of no")]
)
def test_numbers_that_leave_an_option_in_doubt_stop(read, answers, cause):
    rows = [
        {"q": f"q{n}", "choice1": "x", "choice2": "y", "choice3": "z", "label": y}
        for n, y in enumerate(answers)
    ]
    with pytest.raises(ValueError, match=cause):
        read(rows, COLUMNS)


def test_task_haystack_mends_or_skips_a_faulty_task_and_says_so(tmp_path):
    folder = write_haystack(tmp_path / "data", queries=6)
    write_haystack(tmp_path / "more", queries=6).joinpath("a").rename(folder / "c")
    rows = [{"number": "a 1", "label": "odd"}, {"number": "a 9", "label": "prime"}]
    with (folder / "a" / "test.jsonl").open("a") as file:
        file.write("".join(f"\n{json.dumps(row)}" for row in rows))
    broken = folder / "c" / "train_3.jsonl"
    broken.write_text(broken.read_text().replace("odd", "uneven"))
    experiment = prepare(
        LLMSettings(server="http://127.0.0.1:1/v1", tasks=tmp_path, examples=(1,), queries=100)
    )
    assert [len(sample.queries) for sample in experiment.protocol.samples] == [6, 6]
    assert (
        "1 with a label that is none of the task's options; 1 that repeat another"
        in experiment.accounts[0]
    )
    assert experiment.accounts[-1].startswith("The task c is skipped")
