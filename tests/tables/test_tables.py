import numpy as np
import pandas as pd
import pytest

import iccl_jax as iccl
from iccl_jax._src.tables.task_tables import TaskSource, read_tasks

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
    assert all(part in found.summary for part in ("3 tasks of 3 weights", "comment (row 1)", "header (row 2)"))


@pytest.mark.parametrize(
    ("content", "flag", "value", "expected"),
    [
        (CLEAN + "1.25,3.0,-1.375\n", "totals_row", True, WEIGHTS),
        (NAMED + "Total,1.25,3.0,-1.375\n", "totals_row", True, WEIGHTS),
        (CLEAN.replace(",", " ").replace(".", ","), "decimal", "comma", WEIGHTS),
        ("0.12,0.33\n0.25,0.14\n0.38,0.46\n", "totals_row", True, np.float32([[0.12, 0.33], [0.25, 0.14]])),
        ("0,5\n1,25\n", "decimal", "comma", [[0.5], [1.25]]),
        ("0,5\n1,25\n", "delimiter", "comma", [[0, 5], [1, 25]]),
        ('"1,234.5",2\n3,4\n', "decimal", "point", [[1234.5, 2], [3, 4]]),
        ("1.234;2\n3;4\n", "decimal", "comma", [[1234, 2], [3, 4]]),
        ("0,1,2\n5,3,4\n", "header", False, [[0, 1, 2], [5, 3, 4]]),
        ("1,7,4\n2,3,3\n3,9,1\n", "row_names", True, [[7, 4], [3, 3], [9, 1]]),
        ("a,0.5,1.0\n#2,1.5,2.0\n", "comments", False, [[0.5, 1], [1.5, 2]]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(tmp_path, content, flag, value, expected):
    with pytest.raises(ValueError, match=f"--{flag}"):
        read(tmp_path, content)
    np.testing.assert_array_equal(read(tmp_path, content, **{flag: value}).tasks.weights, expected)


@pytest.mark.parametrize("cell", ["", "NA", "inf", "1e999", "oops", "1.2.3", "#DIV/0!"])
@pytest.mark.parametrize(("good", "row", "column"), [("0.5", 1, 1), ("-1.25", 1, 2), ("0.125", 3, 3)])
def test_a_bad_cell_names_its_row_and_column(tmp_path, cell, good, row, column):
    with pytest.raises(ValueError, match=f"row {row}, column {column}"):
        read(tmp_path, CLEAN.replace(good, cell, 1))


@pytest.mark.parametrize(
    "content", ["NA,0,1\n2.5,1.5,0.25\n", "A,x,NA\nB,0.5,1.5\n", "New York 0.5 1.5\nRome 2.5 3.5\nOslo 1.5 0.5\n"]
)
def test_a_flawed_first_row_is_never_skipped(tmp_path, content):
    with pytest.raises(ValueError, match="row"):
        read(tmp_path, content)


def test_size_and_encoding(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ValueError, match="limit is 32 MB"):
        read_tasks(TaskSource(weights=str(tmp_path / "big.csv")))
    assert read(tmp_path, NAMED.replace("café", "задача").encode("cp1251"), encoding="cp1251").names[0] == "задача"


def test_examples_are_fitted_whatever_the_columns_order(tmp_path, rng):
    xs, task = rng.normal(size=(90, 3)), np.arange(90) % 3
    table = pd.DataFrame(xs, columns=list("abc")).assign(y=(xs * WEIGHTS[task]).sum(axis=1), task=task)
    for content in (table.to_csv(), table[["task", *"abcy"]].to_csv(index=False, header=False, sep=";", decimal=",")):
        np.testing.assert_allclose(read(tmp_path, content, "data").tasks.weights, WEIGHTS, atol=1e-6)
    with pytest.raises(ValueError, match=r"row 2, column 5 \(y\): the value is missing"):
        read(tmp_path, table[["task", *"abcy"]].assign(y=None).to_csv(index=False), "data")
    assert read(tmp_path, table.rename(columns={"task": "id"})[["id", *"abcy"]].to_csv(index=False), "data").names == (
        "0",
        "1",
        "2",
    )
    whole = table.assign(a=rng.permutation(90) + 5, id=range(90))
    assert read(tmp_path, whole.to_csv(index=False), "data").tasks.dims == 3
    with pytest.raises(ValueError, match="singular"):
        read(tmp_path, table.assign(c=table.a + table.b).to_csv(), "data")
    with pytest.warns(iccl.DataWarning, match="second moments"):
        read(tmp_path, table.assign(a=table.a * 10.0**task).to_csv(), "data")
