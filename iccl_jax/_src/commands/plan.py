"""`iccl plan`."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from iccl_jax._src.base.devices import float64_on_host
from iccl_jax._src.base.progress import note
from iccl_jax._src.base.statistics import REPLICATES, half_width
from iccl_jax._src.commands.flags import add_flag_groups, add_switch, from_flags
from iccl_jax._src.planning.from_table import PlanSettings, plan
from iccl_jax._src.tables.preparation import Preparation
from iccl_jax._src.tables.sources import TaskSource

EXAMPLE = "iccl plan --weights=tasks.csv --examples=20 --train_length=40 --budget=100"
_QUERIES = {
    "generalization": "each task is asked right after its own examples",
    "forgetting": (
        "each task's prediction right after its own examples is compared with that at the very end"
    ),
    "final_error": "each task is asked at the very end",
}
_SHOWN_EFFECTS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flag_groups(
        parser, PlanSettings, {"your table": TaskSource, "fitting it to a model": Preparation}
    )
    add_switch(parser, "json", "Print one JSON object; notes go to standard error.")


def _scope(result: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Planning for {result['predictor']}. Objective: {result['objective']}, where "
        f"{_QUERIES[result['objective']]} (past queries: {result['past_queries']})."
    )
    if not result["order_changes_final_error"]:
        yield (
            "Without decay, no order can help a query asked at the very end. For that, split the "
            "examples: --objective=final_error --budget=N."
        )
    if misses := result.get("held_out_errors"):
        worst = max(misses, key=lambda miss: miss["value"])
        yield (
            "On unseen cases this predictor's relative error was up to {value:.0%} (sampling "
            "error {noise:.0%})."
        ).format(**worst)


def _cost(value: float | None) -> str:
    return "infinite" if value is None else f"{value:.5g}"


def _orders(result: dict[str, Any], names: Sequence[str]) -> Iterator[str]:
    if not result["order_matters"]:
        yield f"Every order costs {_cost(result['cost'])}: {', '.join(names)}"
        return
    rows = {"Best": "", "Given": "given_", "Worst": "worst_"}
    for title, prefix in rows.items():
        order = result.get(f"{prefix}order", range(len(names)))
        yield (
            f"{title:<6}{_cost(result[f'{prefix}cost']):>11}  "
            f"{', '.join(names[task] for task in order)}"
        )
    gains = [
        f"{max(cost - result['cost'], 0) / (cost or 1):.1%} below the {title.lower()}"
        for title in ("Given", "Worst")
        if (cost := result[f"{rows[title]}cost"]) is not None
    ]
    how = (
        "proved best for this predictor"
        if result["exact"]
        else "found by a local search, and not proved best"
    )
    yield f"The best order is {how}." + (
        f" Its predicted gain: {' and '.join(gains)}." if gains else ""
    )


def _extras(result: dict[str, Any], ordered: Sequence[str]) -> Iterator[str]:
    if split := result.get("split"):
        shares = ", ".join(
            f"{name} {count}" for name, count in zip(ordered, split["examples"], strict=True)
        )
        yield (
            f"Best split{'' if split['exact'] else ' found'}, at the cost {_cost(split['cost'])}: "
            f"{shares}"
        )
    if tuned := result.get("tuned"):
        values = ", ".join(f"{name} {value:.4g}" for name, value in tuned["values"].items())
        yield f"Best values, at the cost {_cost(tuned['cost'])}: {values}"
    for name, effects in zip(ordered, result.get("leave_one_out", ()), strict=False):
        pairs = sorted(
            ((e, other) for e, other in zip(effects, ordered, strict=True) if e),
            key=lambda pair: -abs(pair[0]),
        )
        shown = [
            f"{other} {'helps' if effect > 0 else 'hurts'} by {abs(effect):.3g}"
            for effect, other in pairs[:_SHOWN_EFFECTS]
        ]
        yield f"{name}: {', '.join(shown) or 'no other task has a finite effect'}"


def _measured(found: dict[str, Any], names: Sequence[str]) -> Iterator[str]:
    where = "the model and your rows" if found["on_rows"] else "the model"
    yield (
        f"Measured on {where}, with 95% intervals; each task is asked after its last block or at "
        "the end:"
    )
    for row in found["layouts"]:
        blocks = ", ".join(
            f"{names[task]} ({count})"
            for task, count in zip(row["tasks"], row["examples"], strict=True)
        )
        yield (
            f"  {row['name']:<24}{row['cost']:>9.4g} ± "
            f"{half_width(row['standard_error'], REPLICATES):<7.2g} {blocks}"
        )
    if found["gain"] is None:
        yield "Measured no gain: the given layout did best."
        return
    interval = "{:.3g}, with the 95% interval {:.3g} to {:.3g}".format(*found["gain"])
    verdict = "Measured gain" if found["confirmed"] else "Measured no gain of three standard errors"
    yield (
        f"{verdict}: on fresh prompts, `{found['winner']}` is ahead of the given layout by "
        f"{interval}."
    )


def run(flags: argparse.Namespace) -> None:
    settings = from_flags(PlanSettings, flags)
    # Users' features can have any units, so the theory runs in float64. Models stay in float32.
    with float64_on_host() if settings.model is None else contextlib.nullcontext():
        result = plan(settings)
    if flags.json:
        note("\n".join(_scope(result)))
        print(json.dumps(result, allow_nan=False))
        return
    names = result["names"]
    measured = _measured(result["measured"], names) if "measured" in result else ()
    print(
        *_scope(result),
        *_orders(result, names),
        *_extras(result, [names[t] for t in result["order"]]),
        *measured,
        sep="\n",
    )
