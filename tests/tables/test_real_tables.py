"""Tables as they are published give the plan that their rows call for."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
from support import iccl_command, refusal

import iccl_jax as iccl
from iccl_jax._src.tables.rows import read_rows
from iccl_jax._src.tables.sources import DataSource

ROWS = [
    ("a", 1.5, 2.25, 1200.5),
    ("a", 0.5, 7.5, 980.25),
    ("b", 2.5, 1.75, 15300.0),
    ("b", 3.5, 0.25, 2100.75),
]
CLEAN = ["task,heat,wind,y", *(",".join(map(str, row)) for row in ROWS)]


def read(tmp_path, lines, **options):
    (tmp_path / "table.csv").write_text("\n".join(lines) + "\n")
    return read_rows(DataSource(data=str(tmp_path / "table.csv"), **options), max_tasks=9)


@pytest.mark.parametrize(
    "lines",
    [
        [CLEAN[0], ",°C,m/s,1/day", *CLEAN[1:]],
        ["```csv", *CLEAN, "```"],
        [f"| {line.replace(',', ' | ')} |" for line in [CLEAN[0], "---,--:,--:,--:", *CLEAN[1:]]],
        [CLEAN[0], *(f'{task},{heat},{wind},"{y:,}"' for task, heat, wind, y in ROWS)],
        [line.replace(",", ";").replace(".", ",").replace("15300", "15 300") for line in CLEAN],
        [" ".join(f"{cell:<9}" for cell in line.split(",")) for line in CLEAN],
        [
            CLEAN[0].replace(",", "\t"),
            CLEAN[1].replace(",", "\t\t"),
            *(line.replace(",", "\t") for line in CLEAN[2:]),
        ],
        [*CLEAN[:3], "a,NA,1.0,2.0", "b,1.0,2.0,", ",1.0,2.0,3.0", *CLEAN[3:]],
    ],
    ids=["units", "fence", "markdown", "commas", "spaces", "padded", "tabs", "missing"],
)
def test_it_reads_as_the_clean_table(tmp_path, lines):
    rows = read(tmp_path, lines)
    assert np.column_stack([np.concatenate(rows.xs), np.concatenate(rows.ys)]).tolist() == [
        list(r[1:]) for r in ROWS
    ]


def test_incomplete_rows_are_counted(tmp_path):
    assert (
        "2 rows with a missing value (row 6, 7)"
        in read(tmp_path, [*CLEAN, "a,?,1.0,2.0", "b,1.0,2.0,"]).summary
    )
    with pytest.raises(iccl.InputError, match="every row of task c"):
        read(tmp_path, [*CLEAN, "c,,1.0,2.0", "c,,2.0,2.0"])


def seasons(rng, offset=0.0):
    """Tasks whose inputs differ in their spread, as the seasons' weather does."""
    spreads = np.array([[3, 0.2], [0.2, 3], [1, 1]])
    weights = np.array([[0.3, 4], [4, -0.3], [1, 1]])
    xs = rng.normal(size=(3, 60, 2)) * spreads[:, None]
    ys = np.einsum("tpd,td->tp", xs, weights) + 0.1 * rng.normal(size=(3, 60)) + offset
    return pd.DataFrame(
        {
            "task": np.repeat(list("abc"), 60),
            "u": xs[..., 0].ravel(),
            "v": xs[..., 1].ravel(),
            "y": ys.ravel(),
        }
    )


def test_a_plan_is_best_on_the_rows_themselves(tmp_path, rng, capsys):
    table = seasons(rng)
    table.to_csv(tmp_path / "table.csv", index=False)
    flags = ["plan", f"--data={tmp_path / 'table.csv'}", "--examples=10"]
    assert iccl_command(*flags, "--json") == 0
    plan = json.loads(capsys.readouterr().out)
    xs = table[["u", "v"]].to_numpy().reshape(3, 60, 2)
    ys = table.y.to_numpy().reshape(3, 60)
    rows = iccl.data_tasks(xs, ys)
    layer = {
        "layer": iccl.linear_attention(
            *iccl.layers.optimal_weights(rows.covariance, train_length=4)
        )
    }
    costs = {
        order: iccl.evaluate(
            layer, rows[list(order)], 10, num_probes=8, transfer=False
        ).by_task.generalization.values.sum()
        for order in itertools.permutations(range(3))
    }
    assert costs[tuple(plan["order"])] < 1.05 * min(costs.values())
    assert plan["cost"] == pytest.approx(costs[tuple(plan["order"])], rel=0.15)
    assert "--own_inputs=false" in refusal(capsys, *flags, "--predictor=least_squares")


def test_a_target_with_an_offset_is_centred_unasked(tmp_path, rng, capsys):
    seasons(rng, offset=50).to_csv(tmp_path / "table.csv", index=False)

    def cost(*flags):
        assert iccl_command("plan", f"--data={tmp_path / 'table.csv'}", "--json", *flags) == 0
        return json.loads(capsys.readouterr().out)["cost"]

    assert cost() == cost("--intercept") < cost("--intercept=false") / 10


def test_an_empty_task_column_is_named(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("task,x,y\n,1,2\n,3,4\n")
    with pytest.raises(iccl.InputError, match="task is empty in every row"):
        read_rows(DataSource(data=str(path)), max_tasks=10)
