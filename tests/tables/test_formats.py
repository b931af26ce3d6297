"""Every format reads back what was saved, and an oversize file is refused before it is read to its
end.
"""

import gzip
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from iccl_jax._src.base.errors import InputError
from iccl_jax._src.tables.sources import TaskSource
from iccl_jax._src.tables.task_tables import read_tasks

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
SHAPES = st.sampled_from([(2, 2), (3, 5), (6, 3)])
# Whole numbers and zeros may be ids or totals, which the reader rightly asks about.
FRACTIONS = st.floats(-(2.0**20), 2.0**20, width=32).filter(
    lambda value: abs(value) > 1e-9 and value % 1 != 0
)
WEIGHTS = arrays(float, SHAPES, elements=FRACTIONS)
SAVERS = {
    "t.csv.gz": lambda table, path: table.to_csv(path),
    "t.xlsx": lambda table, path: table.to_excel(path, startrow=1, startcol=2),
    "t.json": lambda table, path: table.to_json(
        path, orient="records", double_precision=15, indent=1
    ),
    "values.json": lambda table, path: table.to_json(path, orient="values", double_precision=15),
    "t.jsonl.gz": lambda table, path: table.to_json(
        path, orient="records", double_precision=15, lines=True
    ),
    "t.parquet": lambda table, path: table.set_axis(table.index.to_numpy() ** 2).to_parquet(path),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def weights_of(path, max_tasks=4096, **options):
    return read_tasks(TaskSource(weights=str(path), **options), max_tasks=max_tasks).tasks.weights


@seeded
@given(
    WEIGHTS,
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), (" ", ".")]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_saved_table_reads_back_equal(folder, weights, marks, index, header, encoding):
    options = {
        "sep": marks[0],
        "decimal": marks[1],
        "index": index,
        "header": header,
        "encoding": encoding,
    }
    pd.DataFrame(weights).to_csv(folder / "t.csv", **options)
    try:
        found = weights_of(folder / "t.csv", totals_row=False)
    except InputError as error:
        # Only numbers that all look like 1,125 leave a doubt.
        assert "--decimal" in str(error)
        found = weights_of(folder / "t.csv", totals_row=False, decimal="comma")
    np.testing.assert_array_equal(found, np.float32(weights))


@seeded
@given(WEIGHTS, st.sampled_from(sorted(SAVERS)), st.sampled_from([None, "comma"]))
def test_every_format_gives_the_same_weights(folder, weights, name, decimal):
    SAVERS[name](pd.DataFrame(weights).add_prefix("w"), folder / name)
    # A number that is stored as a number has no decimal mark to get wrong.
    found = weights_of(folder / name, totals_row=False, decimal=None if "csv" in name else decimal)
    np.testing.assert_allclose(found, weights, rtol=1e-6)


@seeded
@given(
    st.integers(0, 2),
    st.integers(-9, 3000),
    st.integers(1, 50),
    st.sampled_from(["", "id", "store", None]),
)
def test_a_column_that_counts_is_never_a_weight(folder, position, start, step, header):
    table = pd.DataFrame({"a": [0.5, -1.25, 2.5, 0.75], "b": [1.5, 0.25, -3.5, 9.5]})
    expected = table.to_numpy()
    table.insert(position, header or "", start + step * np.arange(4))
    table.to_csv(folder / "t.csv", index=False, header=header is not None)
    try:
        np.testing.assert_array_equal(weights_of(folder / "t.csv"), expected)
    except InputError as error:
        assert "`ignore_columns" in str(error)


@settings(seeded, max_examples=150)
@given(
    st.lists(
        st.sampled_from([*',;\t "#[]{}\n\n\n', "0", "1", "0.5", "task", "y", "NA", "mean"]),
        max_size=25,
    ),
    st.sampled_from(["t.csv", "t.csv", "t.json", "t.xlsx", "t.parquet", "t.gz"]),
    st.sampled_from(["weights", "data"]),
    st.sampled_from([None, True, False]),
)
def test_any_file_is_read_or_refused_with_a_message(folder, parts, name, kind, choice):
    (folder / name).write_text("".join(parts))
    try:
        found = read_tasks(
            TaskSource(**{kind: str(folder / name)}, header=choice, totals_row=choice)
        )
    except InputError as error:
        assert name in str(error)
    else:
        assert np.isfinite(found.tasks.weights).all()


@pytest.mark.parametrize(
    ("name", "row", "broken"),
    [("t.csv", "0.5,1.5\n", "9" * 10**6), ("t.jsonl", '{"a":0.5}\n', "{")],
    ids=["csv", "jsonl"],
)
def test_too_many_rows_are_refused_before_the_rest_is_parsed(tmp_path, name, row, broken):
    (tmp_path / name).write_text(row * 20_000 + broken)
    with pytest.raises(InputError, match="limit is 128 tasks"):
        weights_of(tmp_path / name, max_tasks=128)


def test_the_limit_of_tasks_is_exact(tmp_path):
    (tmp_path / "t.csv").write_text("Title\ntask,x,y\n" + "a,0.5,1.5\nb,2.5,-1\nc,1.5,7\n" * 2)
    np.save(tmp_path / "t.npy", np.ones((6, 2)))
    for kind, name, count in (
        ("weights", "t.csv", 6),
        ("weights", "t.npy", 6),
        ("data", "t.csv", 3),
    ):
        source = TaskSource(**{kind: str(tmp_path / name)})
        assert len(read_tasks(source, max_tasks=count).names) == count
        with pytest.raises(InputError, match=f"has {count} tasks"):
            read_tasks(source, max_tasks=count - 1)


def test_what_unpacks_to_too_much_is_refused(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(bytes(2**20)) * 40)
    with zipfile.ZipFile(
        tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(2**25 + 1))
    for name in ("t.csv.gz", "t.xlsx"):
        with pytest.raises(InputError, match="limit is 32 MB"):
            weights_of(tmp_path / name)
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD9000"] = 0.5
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="XFD9000"):
        weights_of(tmp_path / "t.xlsx")


@pytest.mark.parametrize("count", [5000, 200_000])
def test_too_many_columns_are_refused(tmp_path, count):
    (tmp_path / "t.csv").write_text("0.5," * count)
    with pytest.raises(InputError, match="limit is 4,096"):
        weights_of(tmp_path / "t.csv")


def test_a_workbook_says_which_of_its_sheets_was_read(tmp_path, capsys):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for name, value in (("May", 0.5), ("June", 1.5)):
            pd.DataFrame({"w": [value]}).to_excel(book, sheet_name=name, index=False)
    assert weights_of(tmp_path / "t.xlsx").tolist() == [[0.5]]
    assert "'May'" in capsys.readouterr().err


def test_examples_in_an_array_are_refused_with_the_formats_that_work(tmp_path):
    np.save(tmp_path / "t.npy", np.ones((4, 3)))
    with pytest.raises(InputError, match="must be a table saved as CSV"):
        read_tasks(TaskSource(data=str(tmp_path / "t.npy")))
