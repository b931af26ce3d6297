import numpy as np
import pandas as pd
import pytest

import iccl_jax as iccl
from iccl_jax._src.tables.sources import TaskSource
from iccl_jax._src.tables.task_tables import read_tasks

WEIGHTS = np.array([[0.5, -1.25, 2.0], [1.5, 0.25, -3.5], [-0.75, 4.0, 0.125]])
CLEAN = "0.5,-1.25,2.0\n1.5,0.25,-3.5\n-0.75,4.0,0.125\n"
NAMED = "task,a,b,c\ncafé,0.5,-1.25,2.0\nNA,1.5,0.25,-3.5\nthird one,-0.75,4.0,0.125\n"


def read(tmp_path, content, kind="weights", **options):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_tasks(TaskSource(**{kind: str(path)}, **options))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", "    "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ","),
        CLEAN.replace("\n", ",\n\n"),
        "# saved by NumPy, with a comma\n" + CLEAN.replace(",", " "),
        "Weights of run 3\n\n" + CLEAN,
        "Weights of run 3,,,\n,,,\n" + NAMED + "\nSource: our own\n",
        "sep=;\n" + NAMED.replace(",", ";"),
        NAMED.encode("cp1252"),
        NAMED.replace("a,b,c", "2019,2020,2021"),
        pd.DataFrame(WEIGHTS, list("xyz"), [10, 20, 30]).to_csv(),
        pd.DataFrame(WEIGHTS, columns=list("abc")).rename_axis("Unnamed: 0").reset_index().to_csv(),
        NAMED.replace("-", "\u2212"),
        pd.DataFrame(WEIGHTS, columns=list("abc")).assign(name=list("xyz")).to_csv(),
        NAMED.replace(",", "\t").encode("utf-16"),
        *(
            pd.DataFrame(WEIGHTS).to_csv(index=index, header=header)
            for index in (True, False)
            for header in (True, False)
        ),
        pd.DataFrame(WEIGHTS).assign(name=list("xyz"))[["name", 0, 1, 2]].to_csv(),
        pd.DataFrame(WEIGHTS, columns=list("abc")).to_string(),
        '"V1" "V2" "V3"\n"1" 0.5 -1.25 2\n"2" 1.5 0.25 -3.5\n"3" -0.75 4 0.125\n',
        '"";"V1";"V2";"V3"\n"1";0,5;-1,25;2\n"2";1,5;0,25;-3,5\n"3";-0,75;4;0,125\n',
    ],
)
def test_every_way_of_saving_gives_the_same_weights(tmp_path, content):
    np.testing.assert_array_equal(read(tmp_path, content).tasks.weights, WEIGHTS)


def test_names_and_what_was_skipped(tmp_path):
    found = read(tmp_path, ("# note\n" + NAMED).encode("cp1252"))
    assert found.names == ("café", "NA", "third one")
    assert all(
        part in found.summary
        for part in ("3 tasks of 3 weights", "comment (row 1)", "header (row 2)")
    )


@pytest.mark.parametrize(
    ("content", "flag", "value", "expected"),
    [
        (CLEAN + "1.25,3.0,-1.375\n", "totals_row", True, WEIGHTS),
        (NAMED + "Total,1.25,3.0,-1.375\n", "totals_row", True, WEIGHTS),
        (CLEAN.replace(",", " ").replace(".", ","), "decimal", "comma", WEIGHTS),
        (
            "0.12,0.33\n0.25,0.14\n0.38,0.46\n",
            "totals_row",
            True,
            np.float32([[0.12, 0.33], [0.25, 0.14]]),
        ),
        ("0,5\n1,25\n", "decimal", "comma", [[0.5], [1.25]]),
        ("0,5\n1,25\n", "delimiter", "comma", [[0, 5], [1, 25]]),
        ('"1,234",2\n3,4\n', "decimal", "point", [[1234, 2], [3, 4]]),
        ("1.234;2\n3;4\n", "decimal", "comma", [[1234, 2], [3, 4]]),
        ("0,1,2\n5,3,4\n", "header", False, [[0, 1, 2], [5, 3, 4]]),
        ("1,7,4\n2,3,3\n3,9,1\n", "row_names", True, [[7, 4], [3, 3], [9, 1]]),
        ("a,0.5,1.0\n#2,1.5,2.0\n", "comments", False, [[0.5, 1], [1.5, 2]]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(tmp_path, content, flag, value, expected):
    with pytest.raises(ValueError, match=f"`{flag}"):
        read(tmp_path, content)
    np.testing.assert_array_equal(read(tmp_path, content, **{flag: value}).tasks.weights, expected)


@pytest.mark.parametrize("cell", ["", "NA", "inf", "1e999", "oops", "1.2.3", "#DIV/0!"])
@pytest.mark.parametrize(
    ("good", "row", "column"), [("0.5", 1, 1), ("-1.25", 1, 2), ("0.125", 3, 3)]
)
def test_a_bad_cell_names_its_row_and_column(tmp_path, cell, good, row, column):
    with pytest.raises(ValueError, match=f"row {row}, column {column}"):
        read(tmp_path, CLEAN.replace(good, cell, 1))


@pytest.mark.parametrize(
    "content",
    [
        "NA,0,1\n2.5,1.5,0.25\n",
        "A,x,NA\nB,0.5,1.5\n",
        "New York 0.5 1.5\nRome 2.5 3.5\nOslo 1.5 0.5\n",
    ],
)
def test_a_flawed_first_row_is_never_skipped(tmp_path, content):
    with pytest.raises(ValueError, match="row"):
        read(tmp_path, content)


def test_size_and_encoding(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ValueError, match="limit is 32 MB"):
        read_tasks(TaskSource(weights=str(tmp_path / "big.csv")))
    assert (
        read(tmp_path, NAMED.replace("café", "задача").encode("cp1251"), encoding="cp1251").names[0]
        == "задача"
    )


def test_examples_are_fitted_whatever_the_columns_order(tmp_path, rng):
    xs = rng.normal(size=(90, 3))
    task = np.arange(90) % 3
    table = pd.DataFrame(xs, columns=list("abc")).assign(
        y=(xs * WEIGHTS[task]).sum(axis=1), task=task
    )
    for content in (
        table.to_csv(),
        table[["task", *"abcy"]].to_csv(index=False, header=False, sep=";", decimal=","),
    ):
        np.testing.assert_allclose(
            read(tmp_path, content, "data").tasks.weights, WEIGHTS, atol=1e-6
        )
    with pytest.raises(ValueError, match="every row of task 0 lacks a value"):
        read(tmp_path, table[["task", *"abcy"]].assign(y=None).to_csv(index=False), "data")
    assert read(
        tmp_path, table.rename(columns={"task": "id"})[["id", *"abcy"]].to_csv(index=False), "data"
    ).names == (
        "0",
        "1",
        "2",
    )
    whole = table.assign(a=rng.permutation(90) + 5, id=range(90))
    assert read(tmp_path, whole.to_csv(index=False), "data").tasks.dims == 3
    with pytest.raises(ValueError, match="singular"):
        read(tmp_path, table.assign(c=table.a + table.b).to_csv(), "data")
    unlike = table.assign(a=table.a * 10.0**task).to_csv()
    assert read(tmp_path, unlike, "data").tasks.inputs_differ


def examples(rng, **more):
    """Three tasks of eight rows each, without noise."""
    xs = rng.normal(size=(24, 3))
    task = np.repeat(range(3), 8)
    table = pd.DataFrame(xs, columns=list("abc")).assign(**more, y=(xs * WEIGHTS[task]).sum(axis=1))
    table.insert(0, "task", np.array(["north", "south", "east"])[task])
    return table


def assert_weights(found, expected=WEIGHTS):
    np.testing.assert_allclose(found.tasks.weights, expected, atol=1e-5)


FOUR = pd.DataFrame({"w1": [1.25, -1.5, 0.5, 0.25], "w2": [0.5, 0.25, 4.0, -2.5]})


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "header", ["task_id", "ID", "storeId", "sample id", "Unnamed: 0", "__index_level_0__"]
)
def test_ids_under_a_header_that_says_so_are_names(tmp_path, header, position):
    table = FOUR.copy()
    table.insert(position, header, [17, 4, 230, 9])
    found = read(tmp_path, table.to_csv(index=False))
    assert_weights(found, FOUR)
    assert found.names == ("17", "4", "230", "9")
    assert f"w1, w2. Names: {header}." in found.summary


@pytest.mark.parametrize(
    ("header", "values"),
    [
        ("year", [2000, 2005, 2010, 2015]),
        ("year", [1.0, 2.0, 3.0, 4.0]),
        ("task", [1.1, 1.2, 1.3, 1.4]),
        ("no", [3, 3, 8, 1]),
        ("", [7, 1, 3, 2]),
    ],
)
def test_a_column_that_may_be_ids_waits_for_a_flag(tmp_path, header, values):
    table = FOUR.copy()
    table.insert(1, header, values)
    content = table.to_csv(index=False)
    with pytest.raises(ValueError, match=r"`ignore_columns.*`columns"):
        read(tmp_path, content)
    assert_weights(read(tmp_path, content, ignore_columns=("1",)), FOUR)
    assert_weights(read(tmp_path, content, columns=("W1", "1", "w2")), table)


@pytest.mark.parametrize(
    "values", [[1, 2, 4, 5], [4, 3, 2, 1], [3, 3, 3, 3], [0.5, 1.5, 2.5, 3.5], [0, 1, 0, 1]]
)
def test_other_numbers_are_data(tmp_path, values):
    table = FOUR.assign(humid=values)
    assert_weights(read(tmp_path, table.to_csv(index=False)), table)


def test_tasks_numbered_like_sections_are_names_on_request(tmp_path):
    content = "task,a,b\n1.1,0.5,1.5\n1.10,2.5,-1\n"
    with pytest.raises(ValueError, match="`row_names"):
        read(tmp_path, content)
    assert read(tmp_path, content, row_names=True).names == ("1.1", "1.10")


@pytest.mark.parametrize("takes_turns", [False, True])
def test_an_index_that_starts_again_for_each_task_is_no_feature(tmp_path, rng, takes_turns):
    table = examples(rng, trial=np.tile(range(1, 9), 3))
    table = table.sort_values("trial", kind="stable") if takes_turns else table
    assert_weights(
        read(tmp_path, table.rename(columns={"trial": "id"}).to_csv(index=False), "data")
    )
    assert_weights(read(tmp_path, table.set_index("trial").to_csv(index_label=""), "data"))
    with pytest.raises(ValueError, match="`ignore_columns=trial"):
        read(tmp_path, table.to_csv(index=False), "data")
    assert (
        "Left out: header (row 1); trial."
        in read(tmp_path, table.to_csv(index=False), "data", ignore_columns=("trial",)).summary
    )


def test_a_doubtful_task_or_target_column_waits_for_a_flag(tmp_path, rng):
    table = examples(rng).rename(columns={"task": "store", "y": "price"}).assign(note="fine")
    with pytest.raises(ValueError, match="`task_column"):
        read(tmp_path, table.to_csv(index=False), "data")
    with pytest.raises(ValueError, match="`target_column"):
        read(tmp_path, table.to_csv(index=False), "data", task_column="store")
    found = read(
        tmp_path, table.to_csv(index=False), "data", task_column="store", target_column="price"
    )
    assert_weights(found)
    assert "3 features: a, b, c. Left out: header (row 1); note (no numbers)." in found.summary
    numbered = table.assign(store=np.repeat(range(3), 8), note=np.tile(range(8), 3))
    with pytest.raises(ValueError, match="`task_column"):
        read(
            tmp_path,
            numbered[["note", "store", *"abc", "price"]].to_csv(index=False, header=False),
            "data",
        )


@pytest.mark.parametrize("header", ["store,1,7,30", "store,2021,2020,2019", "store,0,1,2"])
def test_a_header_of_numbers_waits_for_a_flag(tmp_path, header):
    content = NAMED.replace("task,a,b,c", header)
    with pytest.raises(ValueError, match="`header"):
        read(tmp_path, content)
    assert_weights(read(tmp_path, content, header=True))


@pytest.mark.parametrize(
    "names", [["mean", "std"], ["Median"], ["count", "mean", "std", "min", "25%", "max"]]
)
def test_rows_of_statistics_wait_for_a_flag(tmp_path, names):
    rows = "".join(f"{name},0.3,0.7,1.9\n" for name in names)
    with pytest.raises(ValueError, match=r"row 5.*`totals_row"):
        read(tmp_path, NAMED + rows)
    assert_weights(read(tmp_path, NAMED + rows, totals_row=True))
    assert len(read(tmp_path, NAMED + rows, totals_row=False).names) == 3 + len(names)
    with pytest.raises(ValueError, match="`totals_row"):
        read(tmp_path, NAMED.replace("NA,", rows + "NA,"))


@pytest.mark.parametrize(
    "title", ["Weights, fitted in May", "Weights, 2024\nAnn, Bo", "Run 3, by A, B, C, D, and E"]
)
def test_titles_and_notes_are_left_out_and_named(tmp_path, title):
    content = title + "\n" + NAMED.replace("\n", ",good\n").replace("c,good", "c,note")
    found = read(tmp_path, content)
    assert_weights(found)
    assert found.names[0] == "café"
    assert "title or note (row 1" in found.summary
    assert "note (no numbers)" in found.summary


@pytest.mark.parametrize("form", ["{}%", "${}", "{}.5 kg", "[{}]"])
def test_numbers_with_units_are_not_left_out_as_words(tmp_path, form):
    with pytest.raises(ValueError, match=r"row 2, column 3.*`ignore_columns=share"):
        read(
            tmp_path, FOUR.assign(share=[form.format(n) for n in (3, 1, 4, 2)]).to_csv(index=False)
        )


def test_names_that_look_alike_are_one_and_those_that_differ_in_case_are_refused(tmp_path, rng):
    table = examples(rng).rename(columns={"a": "a\u0300"})
    table.loc[:3, "task"] = "caf\u00e9"
    table.loc[4:7, "task"] = "cafe\u0301\u200b"
    found = read(tmp_path, table.to_csv(index=False), "data", columns=("\u00e0", "b", "c"))
    assert found.names == ("café", "south", "east")
    with pytest.raises(ValueError, match="'south' and 'South'"):
        read(tmp_path, table.replace("east", "South").to_csv(index=False), "data")


def test_an_offset_is_fitted(tmp_path, rng):
    table = examples(rng)
    content = table.assign(y=table.y + np.repeat([100, 0, -3], 8)).to_csv(index=False)
    assert_weights(read(tmp_path, content, "data"))
    assert_weights(read(tmp_path, content, "data", intercept=True))
    with pytest.raises(ValueError, match="singular"):
        read(tmp_path, examples(rng, constant=0.1).to_csv(index=False), "data", intercept=True)


def test_the_intercept_gives_the_weights_and_noise_of_least_squares(rng):
    xs = rng.normal(2, size=(9, 2))
    ys = rng.normal(5, size=9)
    weights, (squares,), *_ = np.linalg.lstsq(np.column_stack([xs, np.ones(9)]), ys)
    tasks = iccl.fit_tasks([xs], [ys], intercept=True)
    np.testing.assert_allclose(
        [*tasks.weights[0], tasks.noise_std[0] ** 2], [*weights[:2], squares / 6], rtol=1e-5
    )


@pytest.mark.filterwarnings("error:The targets")
@pytest.mark.filterwarnings("ignore:.*inputs")
@pytest.mark.parametrize("rows", [3, 4, 30])
def test_noise_is_not_taken_for_an_offset(rng, rows):
    xs = rng.normal(size=(100, rows, 2))
    iccl.fit_tasks(xs, xs.sum(axis=2) + rng.normal(size=(100, rows)))
