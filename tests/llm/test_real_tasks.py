"""Tasks in the shapes that people publish, and the prompts that they become."""

import json
from collections import Counter

import pytest

from iccl_jax._src.llm.data.task_file import read_task_file
from iccl_jax._src.llm.experiment import prepare
from iccl_jax._src.llm.settings import LLMSettings

LABELS = ["good", "bad"] * 4
PLAIN = [{"text": f"row {n}", "label": label} for n, label in enumerate(LABELS)]


@pytest.fixture
def prepared(tmp_path):
    def make(rows=PLAIN, keys="", name="a.jsonl", **settings):
        (tmp_path / name).write_text(
            rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
        )
        (tmp_path / "t.toml").write_text(f'[[task]]\nname = "T"\ntrain = "{name}"\n{keys}')
        options = {
            "server": "http://127.0.0.1:1/v1",
            "tasks": tmp_path / "t.toml",
            "examples": (2,),
        }
        return prepare(LLMSettings(**options | settings))

    return make


def first_prompt(experiment):
    return experiment.protocol.prompts(next(experiment.protocol.groups()))[0]


@pytest.mark.parametrize(
    ("row", "keys", "ending"),
    [
        (
            {"premise": "p", "hypothesis": "h"},
            'text = ["premise", "hypothesis"]',
            "Premise: p\nHypothesis: h\nLabel:",
        ),
        ({"title": "t", "body": "b"}, 'text = ["title", "body"]', "Text: t b\nLabel:"),
        (
            {"text": "t", "Q1: Who's it?": "x"},
            'text = ["text", "Q1: Who\'s it?"]',
            "\nText: t\nQ1: Who's it? x\nLabel:",
        ),
        (
            {"subject": "s", "c": {"t": ["x"]}, "q": "q"},
            'text = ["subject", "q", "c.t"]',
            "Q: q\nC: A. x\nLabel:",
        ),
        ({"q": "q", "A": "x", "B": "y"}, 'text = ["q", "A", "B"]', "Q: q\nA. x\nB. y\nLabel:"),
        (
            {"q": "q", "choice0": "x", "choice1": "y"},
            'text = ["q", "choice0", "choice1"]',
            "Q: q\nA. x\nB. y\nLabel:",
        ),
        (
            {"q": "q", "opa": "x", "opb": "y"},
            'text = ["q", "opa", "opb"]\nexample = "{text}\\n>{label}"',
            "q\nA. x\nB. y\n>",
        ),
        ({"o": ["T. rex", "E. coli"]}, 'example = "{o}\\n{label}"', "\nA. T. rex\nB. E. coli\n"),
        (
            {"q": "q", "options": ["x", "y"]},
            'text = ["q", "options"]',
            "Q: q\nOptions:\nA. x\nB. y\nLabel:",
        ),
        ({"o": ["A)x", "B)y"]}, 'example = "{o}\\n{label}"', "\nA)x\nB)y\n"),
        (
            {"m": {"t": "x"}, "my col": "y"},
            'example = "{m.t}/{1} {my col} ({labels}) {label}"',
            "x/y y (A, B)",
        ),
        ({"text": "if x:\n    Label: y"}, "verbatim = true", "Text: if x:\n    Label: y\nLabel:"),
        ({"text": "if x:\n    Label: y"}, "", "Text: if x: Label - y\nLabel:"),
    ],
)
def test_a_query_is_written_as_a_person_would(prepared, row, keys, ending):
    experiment = prepared([row | {"label": "A"}], keys + '\nlabels = ["A", "B"]', examples=(0,))
    assert first_prompt(experiment).endswith(ending)


def turns(row):
    return [
        {"role": "user", "content": row["text"]},
        {"role": "assistant", "content": row["label"]},
    ]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.json", json.dumps({"note": "x", "examples": PLAIN}), ""),
        (
            "a.json",
            json.dumps({"data": {"dev": PLAIN[:1], "train": PLAIN}}, indent=1),
            'records = "data.train"',
        ),
        ("a.jsonl", [row | {"label": {"good": 0, "bad": 0, row["label"]: 1}} for row in PLAIN], ""),
        (
            "a.jsonl",
            [{"text": row["text"], "meta": {"gold": row["label"]}} for row in PLAIN],
            'label = "meta.gold"',
        ),
        ("a.jsonl", [{"messages": turns(row)} for row in PLAIN], ""),
        (
            "a.jsonl",
            [{"messages": turns(row)} for row in PLAIN],
            'text = "user"\nlabel = "assistant"',
        ),
        ("a.jsonl", [*PLAIN, {"text": "unsure", "label": -1}], "skip_labels = [-1]"),
        (
            "a.csv",
            "My rows\ntext,label\n" + "".join("{text},{label}\n".format(**row) for row in PLAIN),
            "",
        ),
        (
            "a.csv",
            "".join("{text},{label}\n".format(**row) for row in PLAIN),
            "text = 0\nlabel = 1",
        ),
        ("a.txt", "".join(f"{row['text']}\n" for row in PLAIN), 'labels_file = "labels.txt"'),
    ],
    ids=range(10),
)
def test_every_shape_gives_the_same_rows_and_its_own_labels(
    prepared, tmp_path, name, content, keys
):
    (tmp_path / "labels.txt").write_text("\n".join(LABELS))
    (task,) = prepared(content, keys, name).task_file.tasks
    assert [row[:2] for row in task.train.examples] == [tuple(row.values()) for row in PLAIN]
    assert list(task.words) == ["bad", "good"]


@pytest.mark.parametrize(
    ("rows", "keys", "cause"),
    [
        (json.dumps({"a": PLAIN, "b": PLAIN}), "", "records ="),
        ([*PLAIN, {"text": "x", "label": "so-so"}], 'labels = ["good", "bad"]', "skip_labels"),
        (
            [row | {"label": -1} for row in PLAIN],
            'labels = { 0 = "a", -1 = "b" }',
            "this split has no labels",
        ),
        (PLAIN, 'example = "{txet} {label}"', "no column named 'txet'"),
        (PLAIN, 'example = "{text.x} {label}"', "No row"),
        (PLAIN, 'labels_file = "t.toml"', "t.toml"),
        ([row | {"label": [{"text": "a", "start": 1}]} for row in PLAIN], "", "dotted path"),
        ([row | {"label": {"name": "a", "id": 1}} for row in PLAIN], "", "dotted path"),
        (json.dumps({"text": ["a", "b"], "label": [0, 1]}), "", 'orient="records"'),
        (PLAIN, "pattern = '('", "regular expression"),
    ],
)
def test_mistakes_name_the_remedy(prepared, rows, keys, cause):
    with pytest.raises(ValueError, match=cause):
        prepared(rows, keys)


def test_every_dropped_or_changed_row_is_counted(prepared, tmp_path, capsys):
    odd = [
        ("ROW 0", "bad"),
        ("row 1", "bad"),
        ("", "bad"),
        ("two\nlines", "good"),
        ("Label: x", "good"),
    ]
    (tmp_path / "test.jsonl").write_text(json.dumps({"text": "row 2 .", "label": "good"}))
    experiment = prepared(
        [*PLAIN, *({"text": t, "label": y} for t, y in odd)], 'test = "test.jsonl"', examples=(1, 8)
    )
    said = capsys.readouterr().err
    for part in (
        "Read 13 rows",
        "1 with no text",
        "2 with the text of",
        "1 that repeat",
        "1 put on",
        "1 had a marker",
    ):
        assert part in said
    assert "1 that are twins" in said
    assert "At M = 1 the prompt shows only some" in said
    assert all(
        prompt.count("row 2") == 1
        for group in experiment.protocol.groups()
        for prompt in experiment.protocol.prompts(group)
    )
    assert "one of bad, good." in first_prompt(
        prepared(keys='instruction = "Say one of {labels}."', examples=(1,))
    )
    assert "only some" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "answer"),
    [
        (
            """example = '''<r>{text}</r>\n{"verdict": "{label}"}'''\n"""
            "[prompt]\nchat_turns = true",
            '{"verdict": "%s"}',
        ),
        ('user = "<r>{text}</r>"\nassistant = "It is {label}."', "It is %s."),
    ],
)
def test_chat_turns(prepared, keys, answer):
    *_, question, reply, query = json.loads(first_prompt(prepared(keys=keys, chat_template=True)))
    assert reply["content"] in (answer % "good", answer % "bad")
    assert all(turn["content"].endswith("</r>") for turn in (question, query))


def test_queries_are_held_out_by_class_and_nothing_else_moves_them(prepared, tmp_path):
    rows = [{"text": f"row {n}", "label": "rare" if n < 8 else "common"} for n in range(80)]
    (tmp_path / "b.csv").write_text(
        "text,label\n" + "".join(f"other {n},{n % 2}\n" for n in range(6))
    )
    other = '[[task]]\nname = "U"\ntrain = "b.csv"'

    def own_prompts(experiment):
        groups = (group for group in experiment.protocol.groups() if group[:3] == (0, "alone", 2))
        return [experiment.protocol.prompts(group) for group in groups]

    for seed in range(5):
        assert (
            Counter(row.label for row in prepared(rows, seed=seed).protocol.samples[0].queries)[
                "rare"
            ]
            == 4
        )
    more = prepared(rows, other, orders="all", controls=("no_header",), examples=(1, 2))
    assert [len(sample.queries) for sample in more.protocol.samples] == [40, 3]
    assert own_prompts(more) == own_prompts(prepared(rows))


def test_free_text_keeps_its_answers_and_says_what_it_left_out(prepared, capsys):
    answers = ["11,000", "02103", "Sure.\nHere", "a", "b", "c"]
    system = {"role": "system", "content": "Be brief."}
    rows = [
        {"messages": [system, *turns({"text": f"1 {sign} 6", "label": y})]}
        for sign, y in zip("+-*/<>", answers, strict=True)
    ]
    (task,) = prepared(rows).task_file.tasks
    assert (task.metric, {row.label for row in task.train.examples}) == (
        "exact",
        {" ".join(y.split()) for y in answers},
    )
    said = capsys.readouterr().err
    assert all(
        part in said
        for part in ("6 lost all but the last exchange", "1 put on one line", "3 rows for demo")
    )


def test_a_label_that_only_one_row_has_gets_a_warning(prepared, capsys):
    prepared([*PLAIN, {"text": "one more", "label": "good."}])
    assert "only one row labelled 'good.'" in capsys.readouterr().err


def test_listed_labels_stay_classes_with_one_example_each(prepared):
    rows = [{"text": f"row {label}", "label": label} for label in "uvwxyz"]
    keys = f'test = "a.jsonl"\nlabels = {list("uvwxyz")}'
    assert prepared(rows, keys, examples=(0,)).task_file.tasks[0].metric == "label"


def test_a_file_of_labels_is_joined_by_a_shared_column(prepared, tmp_path):
    (tmp_path / "y.csv").write_text(
        "id,label\n" + "".join(f"{n},{LABELS[n]}\n" for n in reversed(range(8)))
    )
    (task,) = prepared(
        [{"id": n, "text": f"row {n}"} for n in range(8)], 'labels_file = "y.csv"'
    ).task_file.tasks
    assert [row.label for row in task.train.examples] == LABELS


def test_the_word_tasks():
    tasks = {task.name: task for task in read_task_file("iccl:words").tasks}
    assert [len({row.text for row in task.train.examples}) >= 100 for task in tasks.values()] == [
        True
    ] * 5
    assert {("city", "cities"), ("mouse", "mice")} <= {
        row[:2] for row in tasks["Plural"].train.examples
    }
