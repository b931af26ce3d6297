"""The sweep, the exact sampler, the planner and the calibration, each beside a peer."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from release import compare, released_checkout
from timing import median_seconds, run_parts

import iccl_jax as iccl
from iccl_jax._src.sweeps.build import make_grid
from iccl_jax._src.sweeps.grid import SweepGrid
from iccl_jax._src.sweeps.predict import PredictedCells

TASKS = 8
DIMS = 20
LENGTH = 40
NAMES = ("generalization", "forgetting", "final_error")
EXAMPLES = np.arange(1, 21, dtype=np.float32)
REFERENCE = [
    "--num_tasks=8",
    "--dims=20",
    "--train_length=40",
    "--geometry=drift",
    "--orders=all",
    "--examples=1:20",
]


def numpy_cell(weights: np.ndarray, count: float) -> np.ndarray:
    """The three errors of one order at one M, for the identity covariance, as one would first write
    them.
    """
    shrink = 1 / (1 + (1 + DIMS) / LENGTH)
    size = TASKS * (count + 1) + 1
    variances = shrink**2 * (DIMS + 1) * np.sum(weights**2, axis=1)
    errors = []
    for task in range(TASKS):
        own = (np.arange(TASKS) <= task) / ((task + 1) * (count + 1))
        final = np.full(TASKS, 1 / size)
        rows = ((own, weights[task]), (final - own, 0), (final, weights[task]))
        errors.append(
            [
                count * w**2 @ variances + np.sum((count * shrink * w @ weights - target) ** 2)
                for w, target in rows
            ]
        )
    return np.transpose(errors)


def by_public_methods(
    layer: iccl.Predictor, tasks: iccl.Tasks, orders: jax.Array
) -> list[jax.Array]:
    def cell(order: jax.Array, count: jax.Array) -> list[jax.Array]:
        return [getattr(layer, name)(tasks[order], count).total for name in NAMES]

    return jax.vmap(jax.vmap(cell, (None, 0)), (0, None))(orders, EXAMPLES)


def all_cells(grid: SweepGrid) -> Callable[[], list[dict[str, np.ndarray]]]:
    """Returns a function that makes every order's cells in a sweep's chunks.

    No call reuses another's table.
    """
    cells = PredictedCells(grid)
    angles = itertools.count(30)
    size = grid.default_chunk_size

    def make() -> list[dict[str, np.ndarray]]:
        angle = float(next(angles))
        count = grid.orders.count
        return [
            cells.between((0,) * len(grid.outer_axes), angle, start, min(start + size, count))
            for start in range(0, count, size)
        ]

    return make


def inner_computation() -> None:
    for decay in (1.0, 0.95):
        grid = make_grid(
            iccl.SweepSettings(num_tasks=TASKS, dims=DIMS, train_length=(LENGTH,), decay=(decay,)),
            None,
            {},
        )
        ours = all_cells(grid)
        tasks = grid.tasks_at(grid.task_point(30.0))
        orders = grid.orders.between(0, 8192)
        chunks = ours()
        share = len(orders) / grid.orders.count
        seconds = median_seconds(ours, 15)
        copying = median_seconds(functools.partial(jax.tree.map, np.array, chunks), 15)
        obvious = (
            median_seconds(
                functools.partial(jax.jit(by_public_methods), grid.predictor, tasks, orders)
            )
            / share
        )
        print(
            f"Decay {decay}: {grid.orders.count * len(EXAMPLES) / seconds / 1e6:.1f} million "
            "cells a second"
        )
        print(f"  {seconds / copying:.1f} times slower than copying its output")
        print(f"  {obvious / seconds:.1f} times faster than jit(vmap(...))")
        if decay == 1:
            rows = np.asarray(tasks.linear_part(), float)
            start = time.perf_counter()
            exact = np.array(
                [[numpy_cell(rows[order], float(m)) for m in EXAMPLES] for order in orders[::256]]
            )
            print(
                f"  {256 * (time.perf_counter() - start) / share / seconds:,.0f} times faster "
                "than a NumPy loop"
            )
            found = np.stack([chunks[0][name][: len(orders) : 256] for name in NAMES], axis=2)
            print(
                "  largest relative gap to that loop's float64: "
                f"{np.abs(found / exact - 1).max():.1e}"
            )


def other_sweeps() -> None:
    def seconds(**changed: Any) -> float:
        settings = iccl.SweepSettings(num_tasks=TASKS, dims=DIMS, **changed)
        return median_seconds(all_cells(make_grid(settings, None, {})), 15)

    plain = seconds()
    others: dict[str, dict] = {
        "The delta rule": {"predictor": "delta_layer"},
        "Own inputs": {"input_overlap": (0.5,)},
        "Own inputs and decay": {"input_overlap": (0.5,), "decay": (0.95,)},
    }
    for name, changed in others.items():
        print(f"{name}: {seconds(**changed) / plain:.1f} times the cost of a plain cell")


def whole_sweeps() -> None:
    command = ("-m", "iccl_jax", "sweep", "--out={out}", *REFERENCE)
    with released_checkout() as released:
        compare("The reference sweep", released, *command, "--degrees=0:90:15")
        compare("Ten times the angles", released, *command, "--degrees=0:69")
        compare("With decay", released, *command, "--degrees=0:90:15", "--decay=0.95")


def sampler() -> None:
    tasks = iccl.linear_tasks(np.random.default_rng(0).normal(size=(5, DIMS)))
    count = 1000
    layer = iccl.linear_attention(*iccl.layers.optimal_weights(np.eye(DIMS), train_length=LENGTH))
    layout = iccl.sequence_layout(5, count, past_queries="zero")
    exact = jax.jit(
        lambda key: iccl.sample_errors(key, tasks, count, train_length=LENGTH, num_samples=16384)
    )
    literal = jax.jit(
        lambda key: iccl.prompt_errors(
            layer, iccl.sample_prompts(key, tasks, layout, num_prompts=64), transfer=False
        )
    )
    ours, theirs = (
        median_seconds(functools.partial(f, jax.random.key(0))) / n
        for f, n in ((exact, 16384), (literal, 64))
    )
    print(
        f"The sampler at M = {count}: {theirs / ours:,.0f} times faster than building the prompts"
    )


def planner() -> None:
    for count in (16, 20):
        weights = np.random.default_rng(0).normal(size=(count, DIMS))
        layer = iccl.one_layer(train_length=LENGTH)
        jax.clear_caches()
        start = time.perf_counter()
        iccl.best_order(iccl.linear_tasks(weights), np.arange(count) + 5, predictor=layer)
        seconds = time.perf_counter() - start
        orders = np.tile(np.arange(count), (4096, 1))
        brute = jax.jit(
            jax.vmap(
                lambda order, w=weights, one=layer: one.generalization(
                    iccl.linear_tasks(w)[order], 9
                ).total.sum()
            )
        )
        years = (
            median_seconds(functools.partial(brute, orders))
            / len(orders)
            * math.factorial(count)
            / 3.156e7
        )
        print(
            f"best_order of {count} tasks: {seconds:.1f} s with compilation; trying every order "
            f"would take {years:.2g} years"
        )


def calibration() -> None:
    for name, count, examples, noise in (("task-sequences-d5", 4, 9, 0.1), ("linear", 5, 19, 0.0)):
        model = iccl.load_model(f"iccl:{name}")
        start = time.perf_counter()
        iccl.calibrate(
            model, dims=model.dims, num_tasks=count, num_examples=examples, noise_std=noise
        )
        print(f"calibrate iccl:{name}: {time.perf_counter() - start:.0f} s")


def surrogates() -> None:
    for name, points, noise in (("task-sequences-d5", 49, 0.1), ("linear-2", 128, 0.0)):
        model = iccl.load_model(f"iccl:{name}")
        start = time.perf_counter()
        iccl.surrogate(model, dims=model.dims, max_tasks=5, max_points=points, noise_std=noise)
        print(f"surrogate iccl:{name}: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    run_parts(
        __doc__,
        whole_sweeps,
        inner_computation,
        other_sweeps,
        planner,
        sampler,
        calibration,
        surrogates,
    )
